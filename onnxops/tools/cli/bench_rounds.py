"""Measures engines fairly: each in a process of its own, one at a time, in many short rounds."""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from ...parse.graph import Value
from ..validation.comparison import Tolerance, compare_outputs
from .bench_worker import settle

WORKER = Path(__file__).with_name("bench_worker.py")
ROUND_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    engine: str
    source: str
    threads: int
    as_written: bool = False  # keeps onnxruntime from rewriting the graph
    opener: tuple[str, str] | None = None  # a file, and its function that opens the model and returns the call
    device: str = "CPU"  # only onnxops reads the fields from here on
    precision: str | None = None
    seed: int | None = None
    compiled: bool = False


class Contestant:
    """One engine holding one model. Once it has failed, `error` says why, and it answers None to everything."""

    def __init__(self, job: Job, log: Path, environment: Mapping[str, str] | None = None) -> None:
        self.job, self.log, self._environment = job, log, {**os.environ, **(environment or {})}
        self.error: str | None = None
        self.error_class: str | None = None
        self.wrong: str | None = None  # empty where the outputs are right, and None where they are unchecked
        self.facts: dict[str, Any] = {}
        self.rounds: list[list[float]] = []  # the seconds of each call
        self.enqueues: list[float] = []
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Contestant:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.close(kill=kind is not None)

    def start(self, feeds: Mapping[str, Value]) -> None:
        """Takes a new process to its first result."""
        began = time.perf_counter()
        with open(self.log, "ab") as log:  # -P keeps the files beside the worker from shadowing other modules
            self._process = subprocess.Popen(
                [sys.executable, "-P", WORKER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=self._environment,
            )
        if facts := self.ask("start", asdict(self.job), feeds):
            self.facts = facts | {"process_seconds": time.perf_counter() - began}
            self.facts |= self.ask("describe") or {}

    def check(self, expected: Mapping[str, Value], tolerance: Tolerance) -> None:
        """Warms the engine up and compares its outputs. It comes before any round."""
        if (outputs := self.ask("prepare")) is not None and expected:
            self.compare(outputs, expected, tolerance)

    def compare(self, outputs: Mapping[str, Value], expected: Mapping[str, Value], tolerance: Tolerance) -> None:
        """Keeps the largest errors so far, and the first mismatch."""
        for name, difference in compare_outputs(outputs, expected, tolerance).items():
            self.wrong = self.wrong or difference.problem and f"output {name!r}: {difference.problem}"
            for key, value in ("max_error", difference.error), ("l2_error", difference.l2):
                self.facts[key] = max(self.facts.get(key, 0), value)
        settle()  # numpy's BLAS keeps a core busy for a tenth of a second after a norm

    def ask(self, action: str, *args: object) -> Any:
        """Calls a method of the worker's `Bench`."""
        process = self._process
        if self.error or not (process and process.stdin and process.stdout):
            return None
        try:
            pickle.dump((action, args), process.stdin)
            process.stdin.flush()
            self.error_class, self.error, answer = pickle.load(process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            status, answer = process.wait(), None
            self.fail(f"its process ended: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}")
        if self.error:
            self.close()
        return answer

    def fail(self, error: str) -> None:
        self.error = error
        with open(self.log, "a", errors="backslashreplace") as log:
            print(error, file=log)

    def time_round(self, calls: int | None = None) -> None:
        """Times `calls` calls, or as many as fit a round. Returns once the engine's threads have stopped spinning."""
        if answer := self.ask("time_calls", calls, ROUND_SECONDS):
            self.rounds.append(answer[0])
            self.enqueues += answer[1]

    def summary(self) -> dict[str, Any]:
        status = "failed" if self.error else "unchecked" if self.wrong is None else "wrong" if self.wrong else "ok"
        return {
            "engine": self.job.engine,
            "status": status,
            "problem": self.error or self.wrong or None,
            **self.facts,
            **self._timing(),
            "log": str(self.log),
        }

    def _timing(self) -> dict[str, float]:
        if self.error or not self.rounds:
            return {}
        times = np.concatenate(self.rounds)
        low, middle, high = np.percentile(times, [10, 50, 90]).tolist()
        return {
            "calls": len(times),
            "median_seconds": middle,
            "p10_seconds": low,
            "p90_seconds": high,
            **({"enqueue_seconds": median(self.enqueues)} if self.enqueues else {}),
        }

    def ratio_to(self, other: Contestant) -> float | None:
        """The median of the ratios within rounds, which a machine's drift moves less than a ratio of medians."""
        if self.error or other.error:
            return None
        return median(median(ours) / median(theirs) for ours, theirs in zip(self.rounds, other.rounds))

    def close(self, kill: bool = False) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(OSError), process:  # the worker exits when its standard input is closed
                if kill:
                    process.kill()


def turns(contestants: Sequence[Contestant], rounds: int) -> Iterator[tuple[int, Contestant]]:
    """Each contestant once a round. The order rotates, so that none always comes first."""
    for index in range(rounds):
        for place in range(len(contestants)):
            yield index, contestants[(index + place) % len(contestants)]
