"""Reads a Tensor without cutting the gradients that flow through what it was computed from."""
from __future__ import annotations

from typing import Any

from tinygrad import Tensor, dtypes
from tinygrad.tensor import all_tensors
from tinygrad.uop.ops import Ops

from .tensors import to_numpy


def peek(value: Any) -> Any:
    """As `to_numpy`. That leaves each buffer on the way realised, and a gradient through one is silently 0."""
    if not isinstance(value, Tensor):
        return to_numpy(value)
    steps = value.uop.toposort()
    buffered = any(step.op in (Ops.CONTIGUOUS, Ops.AFTER) and dtypes.is_float(step.dtype) for step in steps)
    if not buffered or any(step.op is Ops.STORE and step.src[0].base in step.src[1].toposort() for step in steps):
        return to_numpy(value)  # a pending update in place must run only once
    lazy = [(tensor, tensor.uop) for ref in list(all_tensors) if (tensor := ref()) is not None]
    try:
        return to_numpy(value)
    finally:
        for tensor, uop in lazy:
            tensor.uop = uop
