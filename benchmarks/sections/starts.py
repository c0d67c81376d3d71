"""A new process to its first result, and its peak memory."""

from __future__ import annotations

import functools
import shutil
import sys
from collections.abc import Callable
from statistics import median

from catalog import BASELINE, ENGINES, OPENVINO, ORT, OURS
from suite import WORKLOADS, Result, Suite

from onnxops.tools.cli.bench_rounds import Contestant

STARTS = 3
TENSORS = "run(...)"
WARM_UP = "mlp"
RATIOS = {
    "process_seconds": "ratio",
    "first_call_seconds": "first_call_ratio",
    "result_seconds": "result_ratio",
    "peak_bytes": "memory_ratio",
}

Makers = dict[str, Callable[[], Contestant]]


def cold(suite: Suite, model: str) -> Result:
    makers = {OURS: lambda: uncached(suite, model), ORT: lambda: suite.contestant(model, ORT)}
    return medians(take_starts(suite, model, makers), ORT)


def warm(suite: Suite, model: str) -> Result:
    makers = _makers(suite, model)
    for engine in suite.with_baseline([OURS]):
        if not suite.cache(model, engine).exists():
            start(suite, model, makers[engine]())
    starts = take_starts(suite, model, makers)
    if suite.device == "CPU" and any(one.get("compiles") for one in starts[OURS] + starts[TENSORS]):
        print(f"{model} compiled again, although its cache was warm", file=sys.stderr)
    result = medians(starts, ORT)
    if suite.baseline:
        against = medians(starts, BASELINE)[OURS]
        result[OURS] |= {f"baseline_{ratio}": against.get(ratio) for ratio in RATIOS.values()}
    return result


def warm_up(suite: Suite) -> None:
    """Has each engine's modules read from the disk and turned into bytecode, before any start is timed."""
    with suite.ready(WARM_UP, [make() for make in _makers(suite, WARM_UP).values()]):
        pass


def _makers(suite: Suite, model: str) -> Makers:
    makers: Makers = {name: functools.partial(suite.contestant, model, name) for name in suite.with_baseline(ENGINES)}
    return makers | {TENSORS: lambda: suite.contestant(model, opener=(WORKLOADS, "through_tensors"))}


def uncached(suite: Suite, model: str, debug: int = 0) -> Contestant:
    shutil.rmtree(suite.cache(model), ignore_errors=True)
    return suite.contestant(model, debug=debug)


def start(suite: Suite, model: str, contestant: Contestant) -> Result:
    """Returns once the process has ended: a cold one writes its cache after its first result."""
    with suite.ready(model, [contestant]):
        pass
    result = contestant.summary()
    if "load_seconds" in result:  # from the engine's import to its first result
        result["result_seconds"] = result["load_seconds"] + result["first_call_seconds"]
    return result


def take_starts(suite: Suite, model: str, makers: Makers) -> dict[str, list[Result]]:
    starts: dict[str, list[Result]] = {label: [] for label in makers}
    for _ in range(min(STARTS, suite.rounds)):
        for label, done in starts.items():
            if label != OPENVINO or not done:  # it has no target, and is the slowest to start
                done.append(start(suite, model, makers[label]()))
    return starts


def medians(starts: dict[str, list[Result]], reference: str) -> Result:
    return {label: _median_start(done, starts[reference]) for label, done in starts.items()}


def _median_start(starts: list[Result], references: list[Result]) -> Result:
    """The medians of some starts, with the status of any that went wrong."""
    result = next((start for start in starts if start["status"] != "ok"), starts[0]).copy()
    for key, ratio in RATIOS.items():
        if all(key in start for start in starts):
            result[key] = median(start[key] for start in starts)
            if all(key in start for start in references):
                result[ratio] = median(ours[key] / theirs[key] for ours, theirs in zip(starts, references))
                result[f"more_{key}"] = median(ours[key] - theirs[key] for ours, theirs in zip(starts, references))
    return result
