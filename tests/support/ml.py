"""Random tree ensembles and parameters for the ops of ai.onnx.ml."""

import numpy as np

from support import normal

ML = "ai.onnx.ml"
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ"]


def floats(count, seed=0):
    return normal(count, seed=seed).tolist()


def trees(seed, kind, targets, low=-1):
    """Three full trees of depth 3, with ids that are not positions."""
    rng = np.random.default_rng(seed)
    tree, at = np.divmod(np.arange(45), 15)
    votes = [(t, 2 * a, target) for t, a in zip(tree, at) if a >= 7 for target in range(targets)]
    columns = {
        "nodes_treeids": tree,
        "nodes_nodeids": 2 * at,
        "nodes_featureids": rng.integers(0, 4, 45),
        "nodes_modes": np.where(at < 7, rng.choice(MODES, 45), "LEAF"),
        "nodes_values": rng.integers(-1, 2, 45) * 1.0,
        "nodes_truenodeids": (4 * at + 2) * (at < 7),
        "nodes_falsenodeids": (4 * at + 4) * (at < 7),
        "nodes_missing_value_tracks_true": rng.integers(0, 2, 45),
        f"{kind}_weights": rng.uniform(low, 1, len(votes)) / 3,
        **dict(zip([f"{kind}_treeids", f"{kind}_nodeids", f"{kind}_ids"], np.transpose(votes))),
    }
    return {name: values.tolist() for name, values in columns.items()}
