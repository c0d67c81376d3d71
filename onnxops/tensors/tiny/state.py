"""What this thread is doing with tinygrad. `patches.session` starts and ends it."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator, MutableMapping
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad.engine import jit, realize

Cache = str | os.PathLike[str] | bool | None  # as `load` takes it, but None is no cache
_JIT_CALL = inspect.unwrap(jit._TinyJit.__call__).__code__


class Unreadable(RuntimeError):
    """A Tensor's data was asked for while its computation was only being recorded."""


class _State(threading.local):
    in_session = False
    cache: Cache = None
    jits: list[object]  # the TinyJit that is recording on this thread, if any
    settings: dict[str, object]  # its own values for some of tinygrad's ContextVars
    rendering = False  # kernels become source text, and none runs
    viewless = False  # a slice of a buffer is indexed or copied, and is never a kernel's argument
    outputs: list[UOp] | None = None  # buffers that a recording takes as arguments, after its inputs
    attempt: tuple[str, frozenset[UOp]] | None = None  # a device with no float64, and the inputs of a node tried on it
    checks: list[Tensor] | None = None  # where `defer_check` collects its conditions
    may_compile = False  # a model was called or differentiated, so the next `realize` shows its progress
    backward_from: Tensor | None = None  # while its `backward`, which has been checked, runs
    copies: MutableMapping[UOp, UOp] | None = None  # while gradients are kept: each lazy value read so far, computed


state = _State()


@contextlib.contextmanager
def changed_state(**fields: object) -> Iterator[None]:
    before = {name: getattr(state, name, None) for name in fields}
    try:
        vars(state).update(fields)
        yield
    finally:
        vars(state).update(before)


def capturing() -> bool:
    """Whether a TinyJit is recording on this thread. tinygrad knows only that one is recording on some thread."""
    return bool(realize.capturing) and bool(running_jits())


def running_jits() -> list[Any]:
    """The TinyJits whose functions this thread is inside, whether they record or not."""
    return [frame.f_locals["self"] for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code is _JIT_CALL]


def can_read() -> bool:
    """Whether a Tensor's data may be read now."""
    return not (state.rendering or capturing())


def keeps_gradients() -> bool:
    """Whether the caller may take gradients of what is being computed."""
    return state.copies is not None


def must_stay_lazy() -> bool:
    """Whether gradients or a TinyJit may depend on values not being computed yet."""
    return keeps_gradients() or not can_read()


def defer_check(wrong: Tensor) -> None:
    """For an op that cannot read its values now: any run or replay in which `wrong` holds a True fails."""
    if state.checks is not None and wrong.numel():
        state.checks.append(wrong.any())
