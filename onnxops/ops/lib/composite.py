"""Helpers for composites: ops that are written once, in terms of other ops, through a `Builder`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ...parse import dtypes
from ...parse.graph import Value
from ...tensors.builder import Builder
from .primitives import dtype_of


def like(number: ArrayLike, value: Value) -> np.ndarray:
    """`number` as a constant of `value`'s dtype."""
    return np.array(number, dtype_of(value))


def cast(b: Builder, value: Value, dtype: np.dtype) -> Value:
    """`value` in `dtype`. An omitted input stays omitted."""
    if value is None or dtype_of(value) == dtype:
        return value
    return b.Cast(value, to=dtypes.code_of(dtype))


def widen(b: Builder, value: Value) -> Value:
    """`value` in float32, if it is in half precision."""
    return cast(b, value, dtypes.FLOAT32) if value is not None and dtype_of(value) in dtypes.HALVES else value


def in_range(b: Builder, indices: Value, size: Value, what: str) -> Value:
    """`indices`, checked to lie in [0, size), for an op in which none counts from the end."""
    return b.InRange(indices, size, domain="onnxops", what=what)


def check_shape(name: str, value: Value, *shapes: Sequence[object]) -> None:
    """Raises unless `value` is omitted or has one of `shapes`, in which None stands for any size.

    The standard ops in a composite broadcast, and would find an answer for inputs that do not belong together.
    """

    def fits(shape: Sequence[object]) -> bool:
        return value.ndim == len(shape) and all(want is None or size == want for size, want in zip(value.shape, shape))

    if value is not None and not any(map(fits, shapes)):
        wanted = (f"[{', '.join('?' if size is None else str(size) for size in shape)}]" for shape in shapes)
        raise ValueError(f"{name} must have shape {' or '.join(dict.fromkeys(wanted))}, and has {list(value.shape)}")
