"""Runs submitted calls, on a few threads that all models share."""
from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from . import limits

_pending: dict[Future[Any], object] = {}  # and who submitted each


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(max(4, limits.cpu_count()), 32), "onnxops")


def submit(owner: object, prepare: Callable[[], Callable[[], Any]], in_order: bool) -> Future[Any]:
    """Calls `prepare` now, and what it returns later. With `in_order`, that waits for the owner's earlier calls."""
    try:
        job = prepare()
    except Exception as error:
        failed: Future[Any] = Future()
        failed.set_exception(error)
        return failed
    earlier = _submitted(owner) if in_order else []

    def run() -> Any:
        wait(earlier)  # the pool starts jobs in order, so these cannot be waiting for this one's thread
        return job()

    future = _pool().submit(run)
    _pending[future] = owner
    future.add_done_callback(_pending.pop)
    return future


def finish(owner: object) -> None:
    wait(_submitted(owner))


def _submitted(owner: object) -> list[Future[Any]]:
    return [future for future, other in _pending.copy().items() if other is owner]


def _after_fork() -> None:
    _pool.cache_clear()
    _pending.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
