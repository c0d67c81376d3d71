"""Spreads slow steps that let go of the interpreter, such as compiling and packing, over the cores."""

from __future__ import annotations

import functools
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

from . import limits, progress

_T = TypeVar("_T")
_R = TypeVar("_R")


class Backlog:
    """Jobs that the other cores start on at once. Whoever needs them done helps with the rest."""

    def __init__(self) -> None:
        self._jobs: deque[Callable[[], object]] = deque()
        self._workers: list[threading.Thread] = []
        self._cores = 0

    def add(self, job: Callable[[], object]) -> None:
        """`job` must deal with its own errors."""
        self._jobs.append(job)
        self._workers = [worker for worker in self._workers if worker.is_alive()]
        self._cores = self._cores or limits.cpu_count()
        if len(self._workers) < self._cores - 1:
            with suppress(RuntimeError):  # no thread starts once the main one has ended, though a server's go on
                (worker := threading.Thread(target=self._work, name="onnxops", daemon=True)).start()
                self._workers.append(worker)

    def finish(self) -> None:
        try:
            self._work(len(self._jobs))
            for worker in self._workers:
                worker.join()
        finally:
            self._jobs.clear()

    def _work(self, total: int = 0) -> None:
        while True:
            try:
                job = self._jobs.popleft()
            except IndexError:
                return
            job()
            progress.show(total - len(self._jobs), total)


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
