"""Lazy Tensors: where they are computed, and which of them turn into buffers then."""
from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad import tensor as tensor_module
from tinygrad.uop.ops import Ops

from .locking import IN_SESSION, Cache, can_read, guarded_read, in_session, overriding, session, state
from .tensors import tensors_in

_results: weakref.WeakKeyDictionary[UOp, Cache] = weakref.WeakKeyDictionary()


def hand_out(values: Iterable[Any]) -> None:
    """Marks lazy results, so that reading one later takes a session: it is exact, and safe on any thread."""
    _results.update((tensor.uop, state.cache) for tensor in tensors_in(values) if not tensor.uop.has_buffer_identity())


@functools.wraps(_hosts_realize := Tensor.realize)
def _realize(*tensors: Tensor, **options: Any) -> Tensor:
    ours = [_origin(tensor.uop) for tensor in tensors]
    with session(_results[ours[0]]) if all(uop in _results for uop in ours) else contextlib.nullcontext():
        return _hosts_realize(*tensors, **options)


def _origin(uop: UOp) -> UOp:
    """Looks through what `Tensor.numpy` adds."""
    while uop not in _results and uop.op in (Ops.CONTIGUOUS, Ops.CAST):
        uop = uop.src[0]
    return uop


@contextlib.contextmanager
def keeping_gradients() -> Iterator[None]:
    """A session in which reading a Tensor leaves it, and all that it is computed from, lazy.

    Otherwise tinygrad replaces each value that it stores on the way by its buffer, where gradients end as zeros.
    """
    with session(), overriding((Tensor, "_buffer", _read_copy), (state, "computed", weakref.WeakKeyDictionary())):
        yield


def must_stay_lazy() -> bool:
    """Whether gradients or a TinyJit may depend on values not being computed yet."""
    return Tensor._buffer is _read_copy or not can_read()


def _read_copy(tensor: Tensor) -> Any:
    if tensor.uop.has_buffer_identity() or not in_session() or not can_read():
        return guarded_read(tensor)
    # A pending assignment will run again when the caller realises, so here it writes to a copy of its buffer.
    written = {_target(uop) for uop in tensor.uop.toposort() if uop.op is Ops.AFTER and not uop.is_bound_var}
    copies = {uop: uop.clone() for uop in written if uop.realized is not None}
    copy = Tensor(tensor.uop.substitute({**state.computed, **copies}, walk=True).clone())

    def replace_copy(buffers: dict[UOp, UOp], name: str) -> None:
        copy.uop = buffers[copy.uop]

    with overriding((tensor_module, "_apply_map_to_tensors", replace_copy)):
        copy.realize()
    if not copies:
        state.computed[tensor.uop] = copy.uop
    return guarded_read(copy)


def _target(uop: UOp) -> UOp:
    while uop.op in (Ops.AFTER, Ops.BITCAST):
        uop = uop.src[0].base
    return uop


def _replace(buffers: dict[UOp, UOp], name: str) -> None:
    """tinygrad searches every live Tensor each time, so a model's time would grow as its nodes times its weights."""
    state.computed.clear()  # an assignment may change what they were computed from
    if any(uop.has_buffer_identity() for uop in buffers):
        return _hosts_replace(buffers, name)
    live = (reference() for reference in list(tensor_module.all_tensors))
    lazy = [(tensor, uop) for tensor in live if tensor is not None and (uop := tensor.uop).op is not _BUFFER
            and (uop.op is not _RESHAPE or uop.src[0].op is not _BUFFER)]
    replaced = UOp.sink(*(uop for _, uop in lazy)).substitute(buffers, name=name, walk=True)
    for (tensor, old), new in zip(lazy, replaced.src):
        if new is not old:
            tensor.uop = new


_BUFFER, _RESHAPE, _hosts_replace = Ops.BUFFER, Ops.RESHAPE, tensor_module._apply_map_to_tensors
IN_SESSION.append((tensor_module, "_apply_map_to_tensors", _replace))
Tensor.realize = _realize  # type: ignore[method-assign, assignment]
