"""Series of calls whose shapes keep changing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from catalog import ENGINES, ORT, OURS
from suite import WORKLOADS, Result, Suite, started

from onnxops.tools.cli.bench_rounds import turns

SENTENCES, TOKENS, SLICES = 200, 128, 16


def mixed_sentences() -> list[Result]:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(24), 0.7, SENTENCES).clip(4, 128).astype(int)
    return [
        {
            "input_ids": rng.integers(1000, 30000, (1, n)),
            "attention_mask": np.ones((1, n), np.int64),
            "token_type_ids": np.zeros((1, n), np.int64),
        }
        for n in lengths
    ]


def sentences(suite: Suite, model: str) -> Result:
    feeds = mixed_sentences()
    return _series(suite, model, "encode", feeds[0], [feeds[i::SLICES] for i in range(SLICES)])


def decode(suite: Suite, model: str) -> Result:
    return _series(suite, model, "decode", suite.data(model, 1).inputs, [TOKENS // SLICES] * SLICES)


def _series(suite: Suite, model: str, function: str, first: Result, slices: Sequence[Any]) -> Result:
    """Runs a workload with empty caches, then in a new process, taking turns with the peers slice by slice.

    No shape comes twice, so the times are summed: what an engine spends on a new shape counts.
    """
    cache = suite.caches / function
    with suite.contestant(model, cache=cache) as cold:
        cold.start(first)
        answers = {cold: [cold.ask("apply", WORKLOADS, function, part) for part in slices]}
        cold.facts |= cold.ask("describe") or {}
    warm = {engine: suite.contestant(model, engine, cache) for engine in ENGINES}
    with started(warm.values(), first):
        for index, contestant in turns(list(warm.values()), len(slices)):
            answers.setdefault(contestant, []).append(contestant.ask("apply", WORKLOADS, function, slices[index]))
        warm[OURS].facts |= warm[OURS].ask("describe") or {}
    finished = {
        contestant: (sum(seconds for seconds, _ in parts), [one for _, part in parts for one in part])
        for contestant, parts in answers.items()
        if not contestant.error
    }
    their_seconds, expected = finished.get(warm[ORT], (None, []))
    tolerance = suite.tolerance(model)
    for contestant, (seconds, results) in finished.items():
        contestant.facts |= {"seconds": seconds, "ratio": their_seconds and seconds / their_seconds}
        for got, wanted in zip(results, expected):
            contestant.compare(got, wanted, tolerance)
    return {label: contestant.summary() for label, contestant in (warm | {"cold": cold}).items()}
