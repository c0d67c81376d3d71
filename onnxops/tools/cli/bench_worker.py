"""The process in which one engine is measured. It answers the pickled requests on its standard input.

It is run as a script, and imports only numpy and that engine, so that its start-up and memory are the engine's own.
"""

from __future__ import annotations

import functools
import importlib.util
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from onnxops import Model

Values = dict[str, Any]


class Bench:
    def start(self, job: dict[str, Any], feeds: Values) -> Values:
        began = time.perf_counter()
        self.feeds, self.device = feeds, job["device"]
        self.model = _load(job) if job["engine"] == "onnxops" else None
        self.call: Callable[[Values], Values]
        if opener := job["opener"]:
            self.call = getattr(_module_at(opener[0]), opener[1])(self, job)
        else:
            self.call = self.model.arrays if self.model else _open_peer(job)
        loaded = time.perf_counter()
        self.call(feeds)
        self.resident: OnDevice | None = None
        return {"load_seconds": loaded - began, "first_call_seconds": time.perf_counter() - loaded}

    def describe(self) -> Values:
        facts: Values = {"peak_bytes": _peak_memory()}
        if self.model:
            report = self.model.report()
            facts |= {"compiles": report.compiles, "fusions": report.fusions, "placement": report.placement}
        return facts

    def prepare(self) -> Values:
        """Returns the outputs of the very call that will be timed."""
        if self.model and self.device != "CPU":
            try:
                self.resident = OnDevice(self.model, self.feeds, self.device)
                return self.resident.outputs()
            except Exception as error:  # a graph that reads its data on the host cannot be recorded
                self.resident = None
                print(f"the inputs cannot stay on the device, so times include copies: {error}", file=sys.stderr)
        began = time.perf_counter()
        outputs = self.call(self.feeds)
        self.is_slow = time.perf_counter() - began > 0.1
        return outputs

    def time_calls(self, calls: int | None, seconds: float) -> tuple[list[float], list[float]]:
        """The time of each call and, off the CPU, of enqueueing it."""
        resident, feeds, clock = self.resident, self.feeds, time.perf_counter
        call = resident.call if resident else self.call
        if resident or not self.is_slow:  # wakes the threads, and refills the CPU's caches after the last engine
            call(feeds)
        times: list[float] = []
        end = clock() + seconds
        while len(times) < calls if calls else not times or clock() < end:
            began = clock()
            call(feeds)
            times.append(clock() - began)
        return times, resident.enqueues[-len(times) :] if resident else []

    def apply(self, path: str, function: str, *args: object) -> object:
        """Calls `function(self, *args)`, which the file at `path` defines. benchmarks/ adds its workloads so."""
        return getattr(_module_at(path), function)(self, *args)


class OnDevice:
    """The model under TinyJit, with its inputs and outputs left on the device."""

    def __init__(self, model: Model, feeds: Values, device: str) -> None:
        from tinygrad import Device, Tensor, TinyJit

        self._tensors = {
            name: Tensor(value.copy(), device=device).realize()  # OpenCL takes no read-only array
            for name, value in feeds.items()
            if isinstance(value, np.ndarray) and value.size and value.dtype.kind in "biuf"
        }
        self._step = TinyJit(lambda **tensors: model(feeds | tensors))
        self._synchronize = Device[device].synchronize
        self.enqueues: list[float] = []
        for _ in range(2):  # TinyJit records the second call
            self.call(feeds)

    def call(self, _: Values) -> Values:
        began = time.perf_counter()
        results = self._step(**self._tensors)
        self.enqueues.append(time.perf_counter() - began)
        self._synchronize()
        return results

    def outputs(self) -> Values:
        return {name: tensor.numpy() for name, tensor in self.call({}).items()}


def _load(job: dict[str, Any]) -> Model:
    sys.path.append(str(Path(__file__).parents[3]))  # for a checkout that is not installed
    import onnxops

    if job["compiled"]:
        return onnxops.load_compiled(job["source"], threads=job["threads"])
    return onnxops.load(job["source"], **{name: job[name] for name in ("device", "threads", "precision", "seed")})


def _open_peer(job: dict[str, Any]) -> Callable[[Values], Values]:
    runtimes, path = _module_at(str(Path(__file__).parents[1] / "validation/runtimes.py")), Path(job["source"])
    return runtimes.open_runtime(job["engine"], path, path.parent, job["threads"], job["as_written"])


@functools.cache
def _module_at(path: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(Path(path).stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _peak_memory() -> int:
    return _module_at(str(Path(__file__).parents[2] / "system/platforms.py")).HERE.peak_memory()


def settle() -> None:
    """Waits, for a second at most, until this process's threads stop spinning: they would slow the next engine."""
    for _ in range(50):
        used = time.process_time()
        time.sleep(0.02)
        if time.process_time() - used < 0.001:
            return


def main() -> None:
    bench, requests, answers = Bench(), open(0, "rb"), open(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints goes to the log
    while requests.peek(1):
        try:
            action, args = pickle.load(requests)
            answer = pickle.dumps((None, None, getattr(bench, action)(*args)))
            if action != "start":
                settle()
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            answer = pickle.dumps((type(error).__name__, " ".join(str(error).split()) or type(error).__name__, None))
        answers.write(answer)
        answers.flush()


if __name__ == "__main__":
    main()
