"""Runs jobs that release the GIL, such as compiling, packing and file I/O, on other threads.

`concurrent.futures` is not used here: importing it slows a warm start, and it refuses work once the main thread has
ended, though a server's threads may go on.
"""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from . import forking, limits, progress

_T = TypeVar("_T")
_R = TypeVar("_R")


class Backlog:
    """A queue of jobs. Its threads start as jobs are added, and end when the queue is empty.

    By default it has a thread for each core but the caller's, who helps in `finish`. With `daemon=False`, the
    interpreter waits for the jobs before it exits; with None, it does so if it waits for the thread that adds them.
    """

    def __init__(self, max_threads: int | None = None, daemon: bool | None = True) -> None:
        self._max_threads, self._daemon = max_threads, daemon
        self._lock = forking.Lock()
        self._jobs: deque[Callable[[], object]] = deque()
        self._workers: list[threading.Thread] = []

    def add(self, job: Callable[[], object]) -> None:
        """`job` must deal with its own errors."""
        if self._max_threads is None:
            self._max_threads = limits.cpu_count() - 1
        try:
            with self._lock:
                self._jobs.append(job)
                self._workers = self._running()
                if len(self._workers) < self._max_threads:
                    (worker := threading.Thread(target=self._work, name="onnxops", daemon=self._daemon)).start()
                    self._workers.append(worker)
        except RuntimeError:  # some versions of Python start no thread once the main one has ended
            self._work()

    @property
    def busy(self) -> bool:
        return bool(self._running())

    def wait(self) -> None:
        """Waits for the threads that are running now."""
        for worker in self._running():
            worker.join()

    def finish(self) -> None:
        """Runs jobs on this thread too, until all are done. An interrupt drops those that have not started."""
        try:
            self._work(len(self._jobs))
            self.wait()
        finally:
            with self._lock:
                self._jobs.clear()

    def _running(self) -> list[threading.Thread]:
        with self._lock:
            return [worker for worker in self._workers if worker.is_alive()]  # none is, in a forked child

    def _work(self, total: int = 0) -> None:
        while job := self._next_job():
            job()
            progress.show(total - len(self._jobs), total)

    def _next_job(self) -> Callable[[], object] | None:
        """A worker that finds no job is removed under the lock, so that `add` never relies on one that is exiting."""
        with self._lock:
            if self._jobs:
                return self._jobs.popleft()
            self._workers = [worker for worker in self._workers if worker is not threading.current_thread()]
            return None


def map_all(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    if len(items) == 1:
        return [function(items[0])]
    results, errors, backlog = dict[int, _R](), list[Exception](), Backlog()

    def apply(at: int) -> None:
        try:
            if not errors:
                results[at] = function(items[at])
        except Exception as error:
            errors.append(error)

    for at in range(len(items)):
        backlog.add(functools.partial(apply, at))
    backlog.finish()
    if errors:
        raise errors[0]
    return [results[at] for at in range(len(items))]
