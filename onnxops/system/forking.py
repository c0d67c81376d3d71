"""Keeps a fork from copying work that is half done.

A child has only the thread that forked. A lock that another thread held, such as that of a module being imported or
of a `cached_property`, would stay locked there for ever.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE = 20  # the seconds that a fork waits at most, as the other thread may be waiting for the one that forks
_PACKAGES = ("onnxops", "tinygrad", "onnx")  # whose code a call runs, and imports as it goes
_gate = threading.RLock()
_busy: set[int] = set()
_alone = True  # whether the thread that last forked was Python's only one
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
    global _alone
    _gate.acquire()
    _alone = len(sys._current_frames()) == 1
    deadline = time.monotonic() + _PATIENCE
    while (_busy | _importing()) - {threading.get_ident()} and time.monotonic() < deadline:
        time.sleep(0.002)


def _importing() -> set[int]:
    """The threads that are importing a module of `_PACKAGES`."""
    locks = getattr(importlib._bootstrap, "_module_locks", {}).copy()
    ours = [reference() for name, reference in locks.items() if name.partition(".")[0] in _PACKAGES]
    return {owner for lock in ours if (owner := getattr(lock, "owner", None))}


def _in_child() -> None:
    _gate.release()
    _busy.clear()
    for lock in _locks:
        if not lock._lock._is_owned():  # type: ignore[attr-defined]
            lock._lock = threading.RLock()
    if sys.version_info < (3, 12) and not _alone:
        _free_cached_properties()


def _free_cached_properties() -> None:
    """Python 3.11 computes a cached property under a lock that all instances of the class share."""
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in _PACKAGES:
            classes = [value for value in getattr(module, "__dict__", {}).values() if issubclass(type(value), type)]
            for member in (member for kind in classes if kind.__module__ == name for member in vars(kind).values()):
                if type(member) is functools.cached_property:
                    member.lock = threading.RLock()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_gate.release, after_in_child=_in_child)
