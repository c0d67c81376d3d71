"""One call, repeated, once the model is compiled."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import limits
import numpy as np
from catalog import ENGINES, ORT, OURS, model_of, number_of
from suite import Contestants, Result, Suite, started, summaries

TRIPS = 800, 8000
_measure_machine = functools.cache(limits.measure_machine)


def steady(suite: Suite, case: str, engines: list[str] = ENGINES) -> Result:
    model = model_of(case)
    contestants = {engine: suite.contestant(model, engine) for engine in suite.with_baseline(engines)}
    with suite.ready(model, contestants.values(), number_of(case)):
        suite.alternate(contestants.values())
    return summaries(contestants, ORT)


def small(suite: Suite, case: str) -> Result:
    return steady(suite, case, [OURS, ORT])


def loop(suite: Suite, model: str) -> Result:
    """A Loop that appends, over few trips and over many. Each time is set against that engine's for the few."""
    few, many = ({"x": np.random.default_rng(0).standard_normal((trips, 1, 16), np.float32)} for trips in TRIPS)
    with _beside_onnxruntime(suite, model, few) as short, _beside_onnxruntime(suite, model, many) as long:
        suite.alternate([*short.values(), *long.values()])
    return {
        f"{engine} {trips}": pair[engine].summary() | {"ratio": pair[engine].ratio_to(short[engine])}
        for engine in short
        for trips, pair in zip(TRIPS, (short, long))
    }


def batch(suite: Suite, case: str) -> Result:
    """A decoder's step for some sequences, each with a token of its own."""
    model, count = model_of(case), number_of(case)
    feeds = {name: np.repeat(value, count, axis=0) for name, value in suite.data(model).inputs.items()}
    feeds["input_ids"] += np.arange(count)[:, None]
    with _beside_onnxruntime(suite, model, feeds) as pair:
        suite.alternate(pair.values())
    return summaries(pair, ORT)


def work(suite: Suite, model: str) -> Result:
    """What a call has to do, and how fast these cores can do it."""
    return {
        "work": limits.count_work(suite.models / model / "model.onnx", suite.data(model).inputs),
        "machine": _measure_machine(suite.cores),
    }


@contextmanager
def _beside_onnxruntime(suite: Suite, model: str, feeds: Mapping[str, np.ndarray]) -> Iterator[Contestants]:
    """For inputs that have no stored outputs: ours are checked against onnxruntime's."""
    pair = {engine: suite.contestant(model, engine) for engine in (OURS, ORT)}
    with started(pair.values(), feeds):
        pair[OURS].check(pair[ORT].ask("prepare"), suite.tolerance(model))
        yield pair
