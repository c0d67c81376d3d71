"""What a user's choices cost: threads, Tensors, new weights and half precision."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from catalog import ENGINES, OURS
from suite import WORKLOADS, Result, Suite, summaries

from onnxops.tools.cli.bench_rounds import turns
from onnxops.tools.validation.comparison import Tolerance

SPIN = "import time\nprint(flush=True)\nend = time.monotonic() + 10\nwhile time.monotonic() < end: pass"


def threads(suite: Suite, model: str) -> Result:
    """One thread, two, and two while another process wants one of their two cores."""
    cores = sorted(os.sched_getaffinity(0))[:2]
    cases = {
        (engine, case): suite.contestant(model, engine, threads=1 if case == "one" else 2)
        for engine in ENGINES
        for case in ("one", "two", "busy")
    }
    busy = [contestant for (_, case), contestant in cases.items() if case == "busy"]
    with _pinned(cores), suite.ready(model, cases.values()):
        for _, contestant in turns(list(cases.values()), suite.rounds):
            with _busy(cores[-1]) if contestant in busy else ExitStack():
                contestant.time_round(3)
    return {
        f"{engine} {case}": contestant.summary() | {"ratio": contestant.ratio_to(cases[engine, "one"])}
        for (engine, case), contestant in cases.items()
    }


def tensors(suite: Suite, model: str) -> Result:
    with suite.ready(model, [ours := suite.contestant(model)]):
        ours.facts["seconds"] = ours.ask("apply", WORKLOADS, "tensor_cost", suite.rounds)
    return {OURS: ours.summary()}


def update(suite: Suite, model: str) -> Result:
    """In a process that has just compiled the model, and then in one that starts from that cache."""
    return {label: _update(suite, model) for label in ("cold", OURS)}


def precision(suite: Suite, model: str) -> Result:
    contestants = {
        precision or "float32": suite.contestant(model, precision=precision)
        for precision in (None, "float16", "bfloat16")
    }
    # Errors are reported here, not judged: only a wrong shape, or a NaN, is wrong.
    with suite.ready(model, contestants.values(), tolerance=Tolerance(atol=1e30)):
        suite.alternate(contestants.values())
    return summaries(contestants, "float32")


def _update(suite: Suite, model: str) -> Result:
    with suite.ready(model, [ours := suite.contestant(model, cache=suite.caches / "update")]):
        if answer := ours.ask("apply", WORKLOADS, "update_weights"):
            (ours.facts["seconds"], changed), (ours.facts["seconds_again"], restored) = answer
            ours.compare(restored, suite.data(model).outputs, suite.tolerance(model))
            if all(np.array_equal(changed[key], restored[key]) for key in restored):
                ours.wrong = "new weights left the outputs as they were"
            if ours.ask("describe")["compiles"] > ours.facts["compiles"]:
                ours.wrong = "new weights cost a compile"
    return ours.summary()


@contextmanager
def _pinned(cores: list[int]) -> Iterator[None]:
    """Processes that start meanwhile stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def _busy(core: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN], stdout=subprocess.PIPE) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            process.stdout.readline()
            yield
        finally:
            process.kill()
