"""`enable_profiling`: each run's and each kernel's time, in the format of Chrome's traces."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..runtime.engine import Call
from ..system.chrome_trace import trace_event

MAX_EVENTS = 1_000_000


class Profile:
    def __init__(self, prefix: str) -> None:
        self.prefix, self.start = prefix, time.time_ns()
        self.events: list[dict[str, object]] = []

    @contextmanager
    def timing(self, call: Call) -> Iterator[None]:
        """Only kernels' durations are measured, so they are laid end to end from the run's start."""
        call.times, clock = [], time.time_ns()
        yield
        self._add("Session", "model_run", clock, time.time_ns() - clock)
        for bound, times in call.times:
            for kernel, (duration, _) in zip(bound.plan.kernels, times.tolist()):
                name, ops = f"{(*kernel.nodes, kernel.name)[0]}_kernel_time", "+".join(kernel.ops)
                self._add("Node", name, clock, duration, op_name=ops, provider="CPUExecutionProvider")
                clock += duration

    def _add(self, category: str, name: str, start: int, duration: int, **args: str) -> None:
        if len(self.events) < MAX_EVENTS:
            self.events.append(trace_event(category, name, start - self.start, duration, **args))

    def write(self) -> str:
        path = f"{self.prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start % 10**9:09}.json"
        with open(path, "w") as file:
            json.dump(self.events, file)
        self.events = []
        return path

    def __del__(self) -> None:
        """As in onnxruntime, a session that ends without `end_profiling` still leaves its profile."""
        if self.events:
            with suppress(OSError):
                self.write()
