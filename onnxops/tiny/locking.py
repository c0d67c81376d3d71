"""The session: tinygrad's state is global, so one thread at a time uses it, with settings that it then gives back."""
from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tinygrad.engine import realize
from tinygrad.helpers import CAPTURING, DEV, Context, ContextVar

_SETTINGS = {
    "CACHELEVEL": 0,  # its SQLite connection belongs to one thread, and needs a writable home
    "PARALLEL": 0,  # compile workers lack our compiler, and hang a forked child
    "DEFAULT_FLOAT": "float32", "DEFAULT_INT": "int32"}


@dataclass
class _State:
    lock: threading.RLock = field(default_factory=threading.RLock)
    owner: int | None = None
    hosts_settings: dict[str, Any] = field(default_factory=dict)
    tracing: bool = False


_state = _State()


@contextlib.contextmanager
def session() -> Iterator[None]:
    """Holds tinygrad for this thread. Sessions may nest."""
    with _state.lock:
        if in_session():
            yield
            return
        # Left to pick a default device, tinygrad opens every driver, and writes its choice to os.environ.
        targets = DEV.value if DEV.device else [replace(DEV.value[0], device="CPU"), *DEV.value]
        _state.hosts_settings = {key: setting.value for key, setting in ContextVar._cache.items()}
        _state.owner = threading.get_ident()
        try:
            with Context(DEV=targets, **_SETTINGS):
                yield
        finally:
            _state.owner = None


def in_session() -> bool:
    return _state.owner == threading.get_ident()


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """A session in which Tensors hold no data yet."""
    with session():
        was, _state.tracing = _state.tracing, True
        try:
            yield
        finally:
            _state.tracing = was


def is_tracing() -> bool:
    return _state.tracing and in_session()


def capturing() -> bool:
    """Whether a TinyJit is recording."""
    return bool(realize.capturing and CAPTURING)


def can_read() -> bool:
    """Whether a Tensor's data may be read now."""
    return not (realize.capturing or is_tracing())


def _end_session_of_lost_thread() -> None:
    global _state
    if in_session():
        return
    if _state.owner is not None:
        realize.capturing.clear()
        for key, value in _state.hosts_settings.items():
            ContextVar._cache[key].value = value
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_session_of_lost_thread)
