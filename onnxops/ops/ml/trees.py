"""The tree ensembles of ai.onnx.ml: what each makes of its forest's raw scores."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from ...core.graph import Node, Value
from ...core.registry import Context, host_op
from .forest import column, forest_of
from .scores import ML, TRANSFORMS, as_rows, class_labels, for_two_classes, transformed

Finish = Callable[[Node, np.ndarray, np.dtype], Value]
# For each op, the step from `Forest.evaluate`'s scores and the input's type to its outputs.
FINISH: dict[str, Finish] = {}
ENSEMBLES: list[Callable[..., Value]] = []
_SHARED = (
    "post_transform nodes_modes nodes_featureids nodes_truenodeids nodes_falsenodeids nodes_hitrates "
    "nodes_missing_value_tracks_true "
)
_BY_IDS = (
    "nodes_treeids nodes_nodeids nodes_values nodes_values_as_tensor nodes_hitrates_as_tensor base_values "
    "base_values_as_tensor {0}_treeids {0}_nodeids {0}_ids {0}_weights {0}_weights_as_tensor "
)


def _ensemble(name: str, attributes: str, since: int = 1) -> Callable[[Finish], Finish]:
    """Registers an op that takes `attributes`, which `forest_of` and `finish` read from the node."""

    def register(finish: Finish) -> Finish:
        def run(x: np.ndarray, *, ctx: Context, **attrs: Any) -> Value:
            return finish(ctx.node, forest_of(ctx.node).evaluate(as_rows(x)), x.dtype)

        x, ctx, _ = inspect.signature(run).parameters.values()
        keywords = [ctx.replace(name=key, default=None) for key in (_SHARED + attributes).split()]
        run.__signature__ = inspect.Signature([x, ctx, *keywords])  # type: ignore[attr-defined]
        FINISH[name] = finish
        ENSEMBLES.append(host_op(name, since=since, domain=ML)(run))
        return finish

    return register


def _with_base(node: Node, scores: np.ndarray) -> np.ndarray:
    base, count = column(node.attrs, "base_values", np.float64), scores.shape[1]
    if len(base) not in (0, 1, count):
        raise ValueError(f"base_values has {len(base)} entries, and needs {count}")
    return scores + np.append(base, np.zeros(count - len(base)))


@_ensemble(
    "TreeEnsemble",
    "aggregate_function n_targets tree_roots nodes_splits nodes_trueleafs nodes_falseleafs "
    "leaf_targetids leaf_weights membership_values",
    since=5,
)
def finish_ensemble(node: Node, scores: np.ndarray, dtype: np.dtype) -> np.ndarray:
    code = node.attrs.get("post_transform", 0)
    return transformed(scores, dict(enumerate(TRANSFORMS)).get(code, code)).astype(dtype)


@_ensemble("TreeEnsembleRegressor", _BY_IDS.format("target") + "aggregate_function n_targets")
def finish_regressor(node: Node, scores: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return transformed(_with_base(node, scores), node.attrs.get("post_transform", "NONE")).astype(np.float32)


@_ensemble("TreeEnsembleClassifier", _BY_IDS.format("class") + "classlabels_int64s classlabels_strings")
def finish_classifier(node: Node, scores: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    labels = class_labels(node.attrs.get("classlabels_int64s"), node.attrs.get("classlabels_strings"))
    transform, forest = node.attrs.get("post_transform", "NONE"), forest_of(node)
    scores = _with_base(node, scores).astype(np.float32)
    if len(labels) != 2 or len(forest.voted) != 1:
        return labels[scores.argmax(1)], transformed(scores, transform)
    # With two classes and votes for only one, they speak for the second. If none is negative, they are a probability.
    score = scores[:, forest.voted]
    winners = labels[(score[:, 0] > (0.5 if forest.never_negative else 0)).astype(np.int64)]
    if forest.voted[0] == 1:
        return winners, transformed(scores, transform)
    return winners, for_two_classes(score, transform, int(forest.never_negative))


@host_op("TreeScores", domain="onnxops")
def tree_scores_array(x: np.ndarray, *, ensemble: Node) -> np.ndarray:
    """The compiled path cuts an ensemble into this op, which has a kernel, and `TreeOutputs`."""
    return forest_of(ensemble).evaluate(x)


@host_op("TreeOutputs", domain="onnxops")
def tree_outputs(scores: np.ndarray, *, ensemble: Node) -> Value:
    return FINISH[ensemble.op](ensemble, scores, np.dtype(np.float32))
