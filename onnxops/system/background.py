"""Runs the calls of `Model.submit`, on a few threads that all models share."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any, TypeVar

from . import limits
from .parallel import Backlog

_T = TypeVar("_T")
_pending: dict[Future[Any], object] = {}  # and who submitted each


@functools.cache
def _thread_count() -> int:
    return min(max(4, limits.cpu_count()), 32)


@functools.cache
def _pool() -> Executor:
    from concurrent.futures import ThreadPoolExecutor  # this import fails once the main thread has ended

    return ThreadPoolExecutor(_thread_count(), "onnxops")


@functools.cache
def _late_pool() -> Backlog:
    """Stands in for the executor once the main thread has ended, as a server's threads may go on."""
    return Backlog(_thread_count(), daemon=None)


def _run_into(future: Future[_T], job: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)


def submit(owner: object, prepare: Callable[[], Callable[[], _T]], in_order: bool) -> Future[_T]:
    """Calls `prepare` now, and what it returns later. With `in_order`, that waits for the owner's earlier calls."""
    try:
        job = prepare()
    except Exception as error:
        return _failed(error)
    earlier = _submitted(owner) if in_order else []

    def run() -> _T:
        wait(earlier)  # the pool starts jobs in order, so these cannot be waiting for this one's thread
        return job()

    try:
        future = _pool().submit(run)
    except RuntimeError:
        _late_pool().add(functools.partial(_run_into, future := Future(), run))
    _pending[future] = owner
    future.add_done_callback(_pending.pop)
    return future


def _failed(error: Exception) -> Future[Any]:
    """The error holds `submit`'s frame. A future in that frame would make a cycle, and keep the call's arrays alive."""
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def finish(owner: object) -> None:
    wait(_submitted(owner))


def _submitted(owner: object) -> list[Future[Any]]:
    return [future for future, other in _pending.copy().items() if other is owner]


def _after_fork() -> None:
    for cached in _thread_count, _pool, _late_pool:
        cached.cache_clear()
    _pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
