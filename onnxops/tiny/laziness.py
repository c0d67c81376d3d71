"""Which lazy Tensors turn into buffers once tinygrad has computed something."""
from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad import tensor as tensor_module
from tinygrad.uop.ops import Ops

from .locking import IN_SESSION, guarded_read, in_session, overriding, session


@contextlib.contextmanager
def keeping_gradients() -> Iterator[None]:
    """A session in which reading a Tensor leaves it, and all that it is computed from, lazy.

    Otherwise tinygrad replaces each value that it stores on the way by its buffer, where gradients end as zeros.
    """
    with session(), overriding((Tensor, "_buffer", _read_copy)):
        yield


def _read_copy(tensor: Tensor) -> Any:
    if tensor.uop.has_buffer_identity() or not in_session():
        return guarded_read(tensor)
    with overriding((tensor_module, "_apply_map_to_tensors", _replace_assignments)):
        return guarded_read(Tensor(tensor.uop.clone()))


def _replace_assignments(buffers: dict[UOp, UOp], name: str) -> None:
    """An assignment must not run twice, so those are still replaced."""
    _replace({uop: buffer for uop, buffer in buffers.items() if uop.op in (Ops.AFTER, Ops.COPY)}, name)


def _replace(buffers: dict[UOp, UOp], name: str) -> None:
    """tinygrad searches every live Tensor each time, so a model's time would grow as its nodes times its weights."""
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
