"""Reads Tensors without cutting the graph that gradients flow through."""
from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tinygrad import Tensor, UOp
from tinygrad import tensor as tensor_module
from tinygrad.uop.ops import Ops

from .locking import guarded_read, in_session, overriding, session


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


_replace = tensor_module._apply_map_to_tensors
