"""Helpers that work alike on Tensors, numpy arrays and traced values, so that one body can serve every path."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from tinygrad import Tensor

from ... import tiny
from ...core.graph import Value
from ...system import limits
from ...tiny.rows import take_rows
from .common import cast, dtype_of
from .primitives import Traced, where


def beside(x: Value, values: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """`values` as a value of the same kind as `x`: an array, a Tensor on its device, or a traced constant."""
    array = np.asarray(values, dtype)
    if isinstance(x, Traced):
        return x.emitter.literal(array)
    return tiny.to_tensor(array, x.device) if isinstance(x, Tensor) else array


def check_room(x: Value, count: int) -> None:
    """Refuses `count` elements of `x`'s type if they could never fit in memory. A plan checks its own all at once."""
    if not isinstance(x, Traced):
        limits.check_allocation(count * x.dtype.itemsize)


def filled(x: Value, shape: Sequence[int], value: Value = None) -> Value:
    """A tensor of `x`'s kind and type that holds one value: by default 0, False or the empty string."""
    check_room(x, math.prod(shape))
    if value is None:
        value = beside(x, "" if dtype_of(x).hasobject else 0, dtype_of(x))
    if isinstance(value, Tensor | Traced):
        return value.reshape((1,) * len(shape)).expand(tuple(shape))
    return np.broadcast_to(value.reshape(()), shape)


def positions(x: Value, size: int, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... along `axis`, ready to broadcast."""
    shape = tuple(size if a == axis else 1 for a in range(rank))
    if isinstance(x, Traced):
        return x.emitter.positions(shape, axis)
    steps = Tensor.arange(size, dtype="int64") if isinstance(x, Tensor) and size else beside(x, np.arange(size))
    return steps.reshape(shape)


def as_int64(indices: Value) -> Value:
    if dtype_of(indices).kind not in "iu":
        raise TypeError(f"indices must be integers, not {dtype_of(indices).name}")
    return cast(indices, np.int64)


def _checked(indices: Value, low: int, high: int, what: str) -> Value:
    wide, message = as_int64(indices), what.replace("{", "{{").replace("}", "}}") + " {} is out of range [{}, {}]"
    return wide.checked((wide < low) | (wide > high), message, low, high)


def check_range(indices: Value, low: int, high: int, what: str) -> None:
    """Raises unless `low <= indices <= high`. If they cannot be read now, the check is left to the compiled code."""
    if isinstance(indices, Traced):
        indices.emitter.required.append(indices.emitter.view(_checked(indices, low, high, what)))
        return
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
    if isinstance(wide := as_int64(indices), Traced):
        wide = _checked(wide, -size, size - 1, "index")
    else:
        check_range(indices, -size, size - 1, "index")
    return where(wide < 0, wide + size, wide)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """`numpy.take`, for indices that count from the front."""
    if isinstance(x, Traced):
        return x.emitter.Gather(x, indices, axis=axis)
    before, rows, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    shape = (*before, *indices.shape, *after)
    limits.check_allocation(math.prod(shape) * x.dtype.itemsize)
    if 0 in shape or not rows:
        return filled(x, shape)
    if not isinstance(x, Tensor):  # a flat index, so that an element of an object array stays in an array
        return x[(slice(None),) * axis + (np.reshape(indices, -1),)].reshape(shape)
    return take_rows(x.reshape(math.prod(before), rows, math.prod(after)), indices.reshape(-1)).reshape(shape)


def offsets_along(shape: Sequence[int], indices: Value, axis: int, extents: Sequence[int]) -> Value:
    """Flat offsets into `shape`: by `indices` along `axis`, and counting up to `extents` along the others."""
    offsets = indices * math.prod(shape[axis + 1 :])
    for other, extent in enumerate(extents):
        if other != axis:
            offsets = offsets + positions(indices, extent, other, len(shape)) * math.prod(shape[other + 1 :])
    return offsets


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, for indices that count from the front."""
    if isinstance(x, Traced):
        shape = [indices.shape[axis] if a == axis else size for a, size in enumerate(x.shape)]
        return x.emitter.GatherElements(x, indices.expand(shape), axis=axis)
    if not isinstance(x, Tensor):
        return np.take_along_axis(x, indices, axis)
    return take(x.reshape(math.prod(x.shape)), offsets_along(x.shape, indices, axis, x.shape))  # type: ignore[arg-type]
