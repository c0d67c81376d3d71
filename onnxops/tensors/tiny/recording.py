"""A caller's TinyJit that has a model inside: it records again when what it recorded is out of date, and a replay
raises when one of the model's checks fails."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import numpy as np
from tinygrad import Tensor
from tinygrad.device import Buffer
from tinygrad.engine import jit, realize
from tinygrad.uop.ops import Ops

from ...errors import NodeError, OnnxError
from ...parse.graph import Node, Value
from ...walk import Observer
from . import observers, patches
from .hardware import is_null
from .native import without_python
from .state import capturing, changed_state, running_jits, state
from .tensors import adopt, storage_of, tensors_in, to_tensor


class Assumptions:
    """What a recording relies on."""

    lock: AbstractContextManager[None] = contextlib.nullcontext()  # held during a replay

    def hold(self) -> bool:
        """Called before each call of the TinyJit."""
        raise NotImplementedError


_A = TypeVar("_A", bound=Assumptions)


class _GuardedJit(jit._TinyJit):
    assumptions: dict[int, Any]
    arguments: object = None  # what `_unchecked` said of the call that it recorded

    def __call__(self, *args: object, **kwargs: object) -> object:
        arguments = _unchecked([args, dict(sorted(kwargs.items()))])
        with contextlib.ExitStack() as locks:
            for _, one in sorted(self.assumptions.items()):
                locks.enter_context(one.lock)
            if self._is_current() and self.captured and self.arguments in (arguments, None):
                return super().__call__(*args, **kwargs)
        if self.captured:
            self.reset()
        self.assumptions, self.arguments = {}, arguments
        return super().__call__(*args, **kwargs)

    def _is_current(self) -> bool:
        return all([one.hold() for one in self.assumptions.values()])

    def __reduce__(self) -> tuple[Any, ...]:
        if not self._is_current():
            raise OnnxError("the model's weights have changed: call the TinyJit twice, so that it records them again")
        function, captured = super().__reduce__()[1]
        return jit._TinyJit, (function, dataclasses.replace(captured, _linear=without_python(captured._linear)))


def _unchecked(argument: object) -> object:
    """What TinyJit takes to be the same in each call: the elements of an array, and the length of a vector."""
    if isinstance(argument, list | tuple | dict):
        return [_unchecked(item) for item in (argument.values() if isinstance(argument, dict) else argument)]
    if isinstance(argument, np.ndarray | np.generic):
        return argument.dtype, argument.shape, argument.tolist() if argument.dtype.hasobject else argument.tobytes()
    if isinstance(argument, Tensor) and argument.ndim == 1 and isinstance(argument.shape[0], int):
        return argument.shape
    return None


def guard_running_jits() -> list[_GuardedJit]:
    """Those that this thread is inside."""
    for caller in (callers := running_jits()):
        if not isinstance(caller, _GuardedJit):
            caller.__class__, caller.assumptions = _GuardedJit, {}
    return callers


def assumptions(owner: object, make: Callable[[], _A]) -> list[_A]:
    """Those about `owner`, for each TinyJit that this thread is inside. They must keep `owner` alive."""
    for caller in (callers := guard_running_jits()):
        if id(owner) not in caller.assumptions:
            caller.assumptions[id(owner)] = make()
    return [caller.assumptions[id(owner)] for caller in callers]


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """A session whose kernels run at once, even while a TinyJit records."""
    with patches.session(), changed_state(jits=[]):
        yield


def is_assigned_in_recording(tensor: Tensor) -> bool:
    """Whether the TinyJit that is recording has changed `tensor` so far. No kernel has run yet, if so."""
    if not capturing():
        return False
    storage = storage_of(tensor)
    if storage is not tensor.uop.base:
        return True
    for call in (call for linear in realize.capturing[0]._linears for call in linear.src if storage in call.src):
        stores = [uop.src[0].buf_uop for uop in call.src[0].toposort() if uop.op is Ops.STORE]
        slots = [store.arg.slot for store in stores if store.op is Ops.PARAM] or [0]  # a copy has no store
        if any(call.src[1 + slot] is storage for slot in slots):
            return True
    return False


class Checks(Observer):
    """Collects the checks of indices, lengths and divisors in a lazy walk, for when no value can be read."""

    def __init__(self) -> None:
        self._failed: list[Tensor] = []
        self._messages: list[str] = []

    def collecting(self) -> AbstractContextManager[None]:
        if state.checks is not None:  # one of our own recordings, which collects them itself
            return contextlib.nullcontext()
        guard_running_jits()
        return changed_state(checks=self._failed)

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        """The checks that are new are this node's."""
        for _ in self._failed[len(self._messages) :]:
            self._messages.append(f"{node} failed: an index or a length is out of range, or an integer divisor is 0")
        return results

    def applied(self, results: list[Value], device: str) -> list[Value]:
        """The same results, but computing one first computes the checks, and raises for the first that fails.

        Float results are NaN in that case, which is all that a pickled TinyJit needs. With other types, its pickle
        brings the check along.
        """

        def checked(value: Value) -> Value:
            if isinstance(value, list):
                return list(map(checked, value))
            if not isinstance(value, Tensor):
                return value
            return wrong.to(value.device).where(value.const_like(math.nan if value.is_floating_point() else 0), value)

        if not self._failed:
            return results
        results, flags = to_tensor(results, device), adopt(np.zeros(len(self._failed), np.bool_), device)
        pickled = not all(tensor.is_floating_point() for tensor in tensors_in(results))
        _raise_when_set(flags.uop.buffer, self._messages, pickled)
        wrong = flags.assign(Tensor.stack(*(check.to(device) for check in self._failed))).any()
        return list(map(checked, results))


def _raise_when_set(flags: Buffer, messages: Sequence[str], pickled: bool) -> Buffer:
    """A kernel that sets one of `flags` then raises its message. If `pickled`, so does one in an unpickled copy."""

    def check(flags: Buffer) -> None:
        flags.allocator._copyout(memoryview(failed := bytearray(flags.nbytes)), flags._buf)
        for message, wrong in zip(messages, failed):
            if wrong:
                raise NodeError(message)

    if not is_null(flags.device):
        patches.observe_launches()
        observers.on_write([flags], None, check)
    if pickled:
        vars(flags)["__reduce_ex__"] = functools.partial(_reduce, weakref.ref(flags), messages)
    return flags


def _reduce(flags: Callable[[], Any], messages: Sequence[str], protocol: int) -> tuple[Any, ...]:
    return _unpickle, (Buffer.__reduce_ex__(flags(), protocol)[1], messages)


def _unpickle(arguments: tuple[Any, ...], messages: Sequence[str]) -> Buffer:
    """Pickles name this function, so it cannot move."""
    return _raise_when_set(Buffer(*arguments), messages, pickled=True)
