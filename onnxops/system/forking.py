"""Keeps a fork from copying work that is half done.

A child has only the thread that forked. A lock that another thread held, such as that of a module being imported or
of a `cached_property`, would stay locked there for ever.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 20  # the seconds that a fork waits at most, as the other thread may be waiting for the one that forks
_gate = threading.RLock()
_busy: set[int] = set()
_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class Lock:
    """A reentrant lock that is free in a forked child."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


@contextmanager
def postponed() -> Iterator[None]:
    """A fork by another thread waits for the end of this block."""
    thread = threading.get_ident()
    if thread in _busy:
        yield
        return
    try:
        with _gate:
            _busy.add(thread)
        yield
    finally:
        _busy.discard(thread)


def _before() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENCE
    while _busy - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.002)


def _in_child() -> None:
    _gate.release()
    _busy.clear()
    for lock in _locks:
        if not lock._lock._is_owned():  # type: ignore[attr-defined]
            lock._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
