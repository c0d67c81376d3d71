"""The session. tinygrad's state is global, so one thread at a time uses it, and then puts back what it changed."""
from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad import Tensor, UOp, helpers
from tinygrad.engine import realize

Override = tuple[Any, str, Any]  # an object, one of its attributes, and a value for it
Cache = str | os.PathLike[str] | bool | None


class Unreadable(RuntimeError):
    """A Tensor's data was asked for while its computation was only being recorded."""


@dataclass
class _State:
    lock: threading.RLock = field(default_factory=threading.RLock)
    owner: int | None = None
    cache: Cache = None
    tracing: bool = False
    compiled: int = 0
    checks: list[Tensor] | None = None
    computed: MutableMapping[UOp, UOp] = field(default_factory=dict)  # lazy values that were read, and their copies
    undo: list[Override] = field(default_factory=list)


state = _State()


@contextlib.contextmanager
def session(cache: Cache = None) -> Iterator[None]:
    """Holds tinygrad for this thread. Sessions may nest. The outermost one's `cache`, as in `load`, keeps kernels."""
    with state.lock:
        if in_session():
            yield
            return
        # Left to pick a default device, tinygrad opens every driver, and writes its choice to os.environ.
        targets = helpers.DEV.value
        targets = targets if targets[0].device else [replace(targets[0], device="CPU"), *targets]
        state.owner, state.cache = threading.get_ident(), cache
        try:
            with overriding((helpers.DEV, "value", targets), *IN_SESSION):
                yield
        finally:
            state.owner = None


@contextlib.contextmanager
def overriding(*overrides: Override) -> Iterator[None]:
    """Sets attributes for a while, inside a session."""
    depth = len(state.undo)
    try:
        for target, name, value in overrides:
            state.undo.append((target, name, getattr(target, name)))
            setattr(target, name, value)
        yield
    finally:
        _undo(depth)


def _undo(depth: int) -> None:
    while len(state.undo) > depth:
        setattr(*state.undo[-1])
        state.undo.pop()


def in_session() -> bool:
    return state.owner == threading.get_ident()


def is_tracing() -> bool:
    return state.tracing and in_session()


def capturing() -> bool:
    """Whether the caller's TinyJit is recording. One in another thread's session is not the caller's."""
    return bool(realize.capturing) and state.owner in (None, threading.get_ident())


def can_read() -> bool:
    """Whether a Tensor's data may be read now."""
    return not (capturing() or is_tracing())


def defer_check(wrong: Tensor) -> None:
    """For an op that cannot read its values now: the compiled path fails any call in which `wrong` holds a True."""
    if state.checks is not None and in_session() and wrong.numel():
        state.checks.append(wrong.any())


@contextlib.contextmanager
def deferring_checks() -> Iterator[list[Tensor]]:
    """Collects a flag for each `defer_check`."""
    checks: list[Tensor] = []
    with overriding((state, "checks", checks)):
        yield checks


def guarded_read(tensor: Tensor) -> Any:
    if not can_read():
        raise Unreadable("it needs a Tensor's values, and under TinyJit they cannot be read")
    # Another thread's read waits for the session, unless it has nothing to compute and nothing would record it.
    with contextlib.nullcontext() if tensor.uop.has_buffer_identity() and not realize.capturing else session():
        return _read(tensor)


def _end_session_of_lost_thread() -> None:
    """A fork copies only the thread that calls it."""
    if in_session():
        return
    if state.owner is not None:
        realize.capturing.clear()
        _undo(0)
    state.lock, state.owner = threading.RLock(), None


_read = Tensor._buffer
IN_SESSION: list[Override] = [
    (helpers.CACHELEVEL, "value", 0),  # its SQLite connection belongs to one thread, and needs a writable home
    (helpers.ALLOW_DEVICE_USAGE, "value", 1),  # listed so that a fork in mid-compile gets it back
    (helpers.DEFAULT_FLOAT, "value", "float32"),
    (helpers.DEFAULT_INT, "value", "int32"),
    (helpers.NUM_CPU_THREADS, "value", 1),  # it would split each kernel, and run the parts one after another
    (Tensor, "_buffer", guarded_read)]

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_session_of_lost_thread)
