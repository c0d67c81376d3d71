"""Steps that work alike on Tensors and on numpy arrays, so that one body can be both forms of an op."""
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from tinygrad import Tensor

from ... import tiny
from ...core.graph import Value
from ...core.registry import host_op, op
from ...system import limits
from ...tiny.rows import take_rows

_F = TypeVar("_F", bound=Callable[..., Any])


def both(*names: str, since: int = 1, domain: str = "") -> Callable[[_F], _F]:
    """Registers one function as an op's Tensor form and its host form."""
    def register(function: _F) -> _F:
        return op(*names, since=since, domain=domain)(host_op(*names, since=since, domain=domain)(function))
    return register


def dtype_of(x: Value) -> np.dtype:
    return tiny.numpy_dtype(x.dtype) if isinstance(x, Tensor) else x.dtype


def cast(x: Value, dtype: Any) -> Value:
    return x.cast(tiny.tiny_dtype(dtype)) if isinstance(x, Tensor) else x.astype(dtype, copy=False)


def beside(x: Value, values: Any, dtype: Any = None) -> Value:
    """`values` as an array or, if `x` is a Tensor, as one on its device."""
    array = np.asarray(values, dtype)
    return tiny.to_tensor(array, x.device) if isinstance(x, Tensor) else array


def where(condition: Value, x: Value, y: Value) -> Value:
    return condition.where(x, y) if isinstance(condition, Tensor) else np.where(condition, x, y)


def filled(x: Value, shape: Sequence[int], value: Value = None) -> Value:
    """A tensor of `x`'s kind and type that holds one value: by default 0, False or the empty string."""
    limits.check_allocation(math.prod(shape) * x.dtype.itemsize)
    if value is None:
        value = beside(x, "" if dtype_of(x).hasobject else 0, dtype_of(x))
    if isinstance(value, Tensor):
        return value.reshape((1,) * len(shape)).expand(tuple(shape))
    return np.broadcast_to(value.reshape(()), shape)


def positions(x: Value, size: int, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... along `axis`, ready to broadcast."""
    steps = Tensor.arange(size, dtype="int64") if isinstance(x, Tensor) and size else beside(x, np.arange(size))
    return steps.reshape(tuple(size if a == axis else 1 for a in range(rank)))


def as_int64(indices: Value) -> Value:
    if dtype_of(indices).kind not in "iu":
        raise TypeError(f"indices must be integers, not {dtype_of(indices).name}")
    return cast(indices, np.int64)


def check_range(indices: Value, low: int, high: int, what: str) -> None:
    """Raises unless `low <= indices <= high`. If they cannot be read now, the check is left to the compiled code."""
    if 0 in indices.shape:
        return
    if isinstance(indices, Tensor) and not tiny.can_read():
        tiny.defer_check((as_int64(indices) < low) | (as_int64(indices) > high))
        return
    values = tiny.to_numpy(indices)
    for extreme in (int(values.min()), int(values.max())):
        if not low <= extreme <= high:
            raise IndexError(f"{what} {extreme} is out of range [{low}, {high}]")


def from_front(indices: Value, size: int) -> Value:
    """Checked indices into an axis of `size`, with none negative."""
    wide = as_int64(indices)
    check_range(indices, -size, size - 1, "index")
    return where(wide < 0, wide + size, wide)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """`numpy.take`, for indices that count from the front."""
    before, rows, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1:]
    shape = (*before, *indices.shape, *after)
    limits.check_allocation(math.prod(shape) * x.dtype.itemsize)
    if 0 in shape or not rows:
        return filled(x, shape)
    if not isinstance(x, Tensor):  # a flat index, so that an element of an object array stays in an array
        return x[(slice(None),) * axis + (np.reshape(indices, -1),)].reshape(shape)
    return take_rows(x.reshape(math.prod(before), rows, math.prod(after)), indices.reshape(-1)).reshape(shape)


def offsets_along(shape: Sequence[int], indices: Value, axis: int, extents: Sequence[int]) -> Value:
    """Flat offsets into `shape`: by `indices` along `axis`, and counting up to `extents` along the others."""
    offsets = indices * math.prod(shape[axis + 1:])
    for other, extent in enumerate(extents):
        if other != axis:
            offsets = offsets + positions(indices, extent, other, len(shape)) * math.prod(shape[other + 1:])
    return offsets


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, for indices that count from the front."""
    if not isinstance(x, Tensor):
        return np.take_along_axis(x, indices, axis)
    return take(x.reshape(math.prod(x.shape)), offsets_along(x.shape, indices, axis, x.shape))  # type: ignore[arg-type]
