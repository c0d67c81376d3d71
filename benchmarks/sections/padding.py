"""Padded batches of texts: `unpad=` beside our own padded call, and beside CTranslate2, which drops padding too."""

from __future__ import annotations

import numpy as np
from catalog import CT2, ORT, OURS, model_of, number_of
from suite import WORKLOADS, Result, Suite, started

from onnxops.tools.validation.comparison import Tolerance

MIXED, FULL, SHORT = CASES = [f"minilm:{number}" for number in range(3)]
TITLES = {MIXED: "32 of 8 to 128 tokens", FULL: "32 of 128 tokens", SHORT: "256 of 4 to 16 tokens"}
PADDED, PEER = "padded", CT2
PRECISIONS = {"float32": None, "int8": "int8"}
ROUNDED = Tolerance(atol=1e30, l2=0.15)  # for 8 bits, against float32
REPOSITORY, OUTPUT = "sentence-transformers/all-MiniLM-L6-v2", "last_hidden_state"


def texts(case: str) -> Result:
    rng = np.random.default_rng(0)
    mixed = np.append([8, 128], rng.lognormal(np.log(31), 0.7, 30).clip(8, 128)).astype(int)
    lengths = [mixed, np.full(32, 128), rng.integers(4, 17, 256)][number_of(case)]
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = rng.integers(1000, 30000, mask.shape) * mask
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def padding(suite: Suite, case: str) -> Result:
    model, feeds = model_of(case), texts(case)
    real = feeds["attention_mask"][..., None].astype(np.float32)
    with started([oracle := suite.contestant(model, ORT)], feeds):
        expected = {OUTPUT: oracle.ask("prepare")[OUTPUT] * real}
    result = {}
    for name, precision in PRECISIONS.items():
        contestants = {
            OURS: suite.contestant(model, precision=precision, opener=(WORKLOADS, "unpadded")),
            PADDED: suite.contestant(model, precision=precision),
        }
        if suite.converted(model, REPOSITORY):
            contestants[PEER] = suite.contestant(model, PEER, precision=name, opener=(WORKLOADS, "ctranslate2_encoder"))
        with started(contestants.values(), feeds):
            for label, contestant in contestants.items():
                if outputs := contestant.ask("prepare"):  # only ours must have zeros at the padded positions
                    got = outputs[OUTPUT] if label == OURS else outputs[OUTPUT] * real
                    contestant.compare({OUTPUT: got}, expected, ROUNDED if precision else suite.tolerance(model))
            suite.alternate(contestants.values())
        result |= {f"{label} {name}": contestant.summary() for label, contestant in contestants.items()}
        ours = contestants.pop(OURS)
        result[f"{OURS} {name}"] |= {f"{label}_ratio": ours.ratio_to(other) for label, other in contestants.items()}
        result[f"{OURS} {name}"]["share"] = float(real.mean())
    return result
