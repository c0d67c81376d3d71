"""Gradients in torch, beside the original model and beside other converters."""

from __future__ import annotations

from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path

from catalog import OURS
from suite import WORKLOADS, Contestants, Result, Suite, started, summaries

from onnxops.tools.validation.comparison import Tolerance

TORCH, CONVERT, MODULE = "torch", "onnxops.torch.convert", "onnxops.torch.Module"
CONVERTERS = ["onnx2torch", "onnx2pytorch", "onnx2fx"]
WORKERS = str(Path(WORKLOADS).with_name("in_torch.py"))
SAME_LOSSES = Tolerance(rtol=1e-4, atol=0)
SAME_OUTPUTS = Tolerance(atol=1e30, l2=1e-4)
SAME_SALIENCY = Tolerance(atol=1e30, l2=1e-2)  # rounding can move a ReLU or a pool's maximum


def training(suite: Suite, model: str) -> Result:
    engines = {OURS: CONVERT, TORCH: TORCH} | {name: name for name in CONVERTERS if find_spec(name)}
    contestants = {
        label: suite.contestant(model, engine, opener=(WORKERS, "training")) for label, engine in engines.items()
    }
    with ExitStack() as stack:
        for contestant in contestants.values():  # one at a time, since the first steps are timed
            stack.enter_context(contestant).start({})
        _compare(contestants, SAME_LOSSES, "apply", WORKERS, "first_losses")
        if outputs := contestants[OURS].ask("apply", WORKERS, "written_back"):
            contestants[OURS].compare(*outputs, SAME_OUTPUTS)
        for contestant in contestants.values():
            contestant.ask("prepare")
        suite.alternate(contestants.values())
    result = summaries(contestants, TORCH)
    if working := [name for name in engines if name in CONVERTERS and result[name]["status"] == "ok"]:
        best = min(working, key=lambda name: result[name]["median_seconds"])
        result[OURS] |= {"best_converter": best, "converter_ratio": contestants[OURS].ratio_to(contestants[best])}
    return result


def saliency(suite: Suite, model: str) -> Result:
    """Ours starts with empty caches."""
    opener = WORKERS, "saliency"
    contestants = {
        OURS: suite.contestant(model, MODULE, suite.caches / "saliency", opener=opener),
        TORCH: suite.contestant(model, TORCH, opener=opener),
    }
    with started([contestants[OURS]], {}), started([contestants[TORCH]], {}):
        _compare(contestants, SAME_SALIENCY, "prepare")
        suite.alternate(contestants.values())
    result = summaries(contestants, TORCH)
    if result[OURS]["ratio"]:
        result[OURS]["first_ratio"] = result[OURS]["first_call_seconds"] / result[TORCH]["median_seconds"]
    return result


def _compare(contestants: Contestants, tolerance: Tolerance, *request: str) -> None:
    answers = {label: contestant.ask(*request) for label, contestant in contestants.items()}
    for label, contestant in contestants.items():
        if answers[label] and answers[TORCH]:
            contestant.compare(answers[label], answers[TORCH], tolerance)
