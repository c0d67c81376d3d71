"""onnxops on a tinygrad device, beside tinygrad's own ONNX runner on the same one."""

from __future__ import annotations

from catalog import ORT, OURS
from suite import WORKLOADS, Result, Suite, started, summaries

from .lengths import mixed_sentences

RUNNER, AGAIN = "tinygrad", f"{OURS} again"


def device(suite: Suite, model: str) -> Result:
    """From arrays to arrays, and then a second process on the cache that the first has filled."""
    data, cache = suite.data(model), suite.caches / "device"
    contestants = {
        OURS: suite.contestant(model, cache=cache, opener=(WORKLOADS, "from_arrays")),
        RUNNER: suite.contestant(model, RUNNER, opener=(WORKLOADS, "tinygrad_runner")),
    }
    with suite.ready(model, contestants.values()):
        suite.alternate(contestants.values())
    with suite.contestant(model, cache=cache) as again:
        again.start(data.inputs)
        if answer := again.ask("apply", WORKLOADS, "encode", [data.inputs]):
            again.compare(answer[1][0], data.outputs, suite.tolerance(model))
        again.facts["kernels_compiled"] = again.ask("apply", WORKLOADS, "kernels_compiled")
    return summaries(contestants, RUNNER) | {AGAIN: again.summary()}


def recordings(suite: Suite, model: str) -> Result:
    """How often sentences of mixed lengths are recorded. onnxruntime checks every result."""
    feeds = mixed_sentences()
    ours, oracle = suite.contestant(model, cache=suite.caches / "device"), suite.contestant(model, ORT)
    with started([ours, oracle], feeds[0]):
        answers = [one.ask("apply", WORKLOADS, "encode", feeds) for one in (ours, oracle)]
        ours.facts |= ours.ask("describe") or {}
    if all(answers):
        for got, wanted in zip(answers[0][1], answers[1][1]):
            ours.compare(got, wanted, suite.tolerance(model))
    return {OURS: ours.summary() | {"lengths": len({one["input_ids"].size for one in feeds})}}
