"""A model inside tinygrad, torch and the debugger, over `run.arrays`."""

from __future__ import annotations

from statistics import median

from catalog import OURS
from suite import WORKLOADS, Result, Suite, summaries

from .starts import medians, take_starts, uncached

ARRAYS, COLD, COLD_ARRAYS = "run.arrays", "cold", "cold run.arrays"


def frozen(suite: Suite, model: str) -> Result:
    return _beside_arrays(suite, model, "time_frozen")


def torch(suite: Suite, model: str) -> Result:
    return _beside_arrays(suite, model, "time_module")


def debug(suite: Suite, model: str) -> Result:
    """`DEBUGONNX=4`: its first call with empty caches, and then its later ones. It prints to the log."""
    makers = {COLD: lambda: uncached(suite, model, debug=4), COLD_ARRAYS: lambda: uncached(suite, model)}
    cold = medians(take_starts(suite, model, makers), COLD_ARRAYS)
    pair = {OURS: suite.contestant(model, debug=4), ARRAYS: suite.contestant(model)}
    with suite.ready(model, pair.values()):
        suite.alternate(pair.values())
    return cold | summaries(pair, ARRAYS)


def validate(suite: Suite, model: str) -> Result:
    """A comparison with `resnet50`, over one call of each model at `DEBUGONNX=4`."""
    with suite.ready(model, [ours := suite.contestant(model)]):
        files = [str(suite.models / name / "model.onnx") for name in (model, "resnet50")]
        if answer := ours.ask("apply", WORKLOADS, "time_validate", *files, suite.cores, -(-suite.rounds // 2)):
            rounds, reasons = answer
            ours.wrong = ours.wrong or next(filter(None, reasons), "")
            ours.facts |= {
                "debug_seconds": median(debug for debug, *_ in rounds),
                "seconds": median(loaded for _, loaded, _ in rounds),
                "ratio": median(loaded / debug for debug, loaded, _ in rounds),
                "files_seconds": median(files for *_, files in rounds),
                "files_ratio": median(files / debug for debug, _, files in rounds),
            }
    return {OURS: ours.summary()}


def _beside_arrays(suite: Suite, model: str, workload: str) -> Result:
    """The two calls take turns in one process."""
    with suite.ready(model, [ours := suite.contestant(model)]):
        if answer := ours.ask("apply", WORKLOADS, workload, suite.rounds):
            rounds, outputs = answer
            ours.compare(outputs, suite.data(model).outputs, suite.tolerance(model))
            ours.facts |= {
                "seconds": median(own for own, _ in rounds),
                "arrays_seconds": median(arrays for _, arrays in rounds),
                "more_seconds": median(own - arrays for own, arrays in rounds),
                "ratio": median(own / arrays for own, arrays in rounds),
            }
    return {OURS: ours.summary()}
