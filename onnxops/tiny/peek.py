"""Reads a Tensor without cutting the gradients that flow through what it was computed from."""
from __future__ import annotations

from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops

from .laziness import _read_copy
from .locking import can_read
from .tensors import to_numpy


def must_stay_lazy() -> bool:
    """Whether gradients or a TinyJit may depend on values not being computed yet."""
    return Tensor._buffer is _read_copy or not can_read()


def peek(value: Any) -> Any:
    """As `to_numpy`. That leaves the results of custom kernels realised, where gradients end as zeros."""
    if not isinstance(value, Tensor) or not must_stay_lazy():
        return to_numpy(value)
    steps = value.uop.toposort()
    buffered = any(step.op is Ops.AFTER and dtypes.is_float(step.dtype) for step in steps)
    if not buffered or any(step.op is Ops.STORE and step.src[0].base in step.src[1].toposort() for step in steps):
        return to_numpy(value)  # a pending update in place must run only once
    lazy = [(tensor, tensor.uop) for ref in list(all_tensors) if (tensor := ref()) is not None]
    try:
        return to_numpy(value)
    finally:
        for tensor, uop in lazy:
            tensor.uop = uop
