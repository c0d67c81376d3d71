"""The primitives of primitives/protocol.py as functions, with the checks and the empty cases that all kinds share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...errors import BadIndex
from ...parse.graph import Value
from ...primitives.protocol import Declined, Reduction, kind_of
from ...system import limits
from .elementwise import where


def dtype_of(x: Value) -> np.dtype:
    return kind_of(x).dtype(x)


def cast(x: Value, dtype: DTypeLike) -> Value:
    kind = kind_of(x)
    if kind.differentiable and kind.dtype(x) == np.bool_:
        x = kind.detached(x)  # tinygrad would try to differentiate the logic that made a mask, and fail
    return kind.cast(x, np.dtype(dtype))


def read(x: Value) -> np.ndarray:
    return kind_of(x).read(x)


def to_host(value: Value, read: Callable[[Value], np.ndarray] = read) -> Value:
    """A tensor as an array, and a sequence as a list of them. Any other value stays as it is."""
    if isinstance(value, list):
        return [to_host(item, read) for item in value]
    return read(value) if kind_of(value).priority else value


def host_array(x: Value) -> np.ndarray:
    """For work that only numpy can do. Any other kind of `x` sends the node to the host."""
    if kind_of(x).priority:
        raise Declined
    return np.asarray(x)


def stored(x: Value) -> Value:
    return kind_of(x).stored(x)


def without_gradient(x: Value) -> Value:
    return kind_of(x).detached(x)


def for_slicing(x: Value) -> Value:
    return kind_of(x).for_slicing(x)


def beside(x: Value, values: ArrayLike, dtype: DTypeLike | None = None) -> Value:
    """`values` as a tensor of the same kind as `x`, on its device."""
    return kind_of(x).constant(np.asarray(values, dtype), x)


def together(*xs: Value) -> list[Value]:
    """All in one kind: arrays are moved beside any other tensor among them."""
    kind = kind_of(*xs)
    leader = next(x for x in xs if kind_of(x) is kind)
    return [x if kind_of(x) is kind else beside(leader, x) for x in xs]


def check_allocation(x: Value, count: int) -> None:
    """Refuses `count` elements of `x`'s type if they could never fit in memory. A plan checks its symbolic sizes."""
    if isinstance(count, int):
        limits.check_allocation(count * dtype_of(x).itemsize)


def sliced(x: Value, axis: int, piece: slice) -> Value:
    return kind_of(x).sliced(x, int(axis), piece)  # an axis given at run time may be symbolic


def permute(x: Value, order: Sequence[int]) -> Value:
    return kind_of(x).permute(x, tuple(order))


def swapped(x: Value, a: int, b: int) -> Value:
    order = list(range(x.ndim))
    order[a], order[b] = order[b], order[a]
    return permute(x, order)


def broadcast_to(x: Value, shape: Sequence[int]) -> Value:
    check_allocation(x, math.prod(shape))
    x = x.reshape((1,) * (len(shape) - x.ndim) + tuple(x.shape))
    return kind_of(x).expand(x, tuple(shape))


def filled(x: Value, shape: Sequence[int], value: Value = None) -> Value:
    """A tensor of `x`'s kind and type that holds one value: by default 0, False or the empty string."""
    if value is None:
        value = beside(x, "" if dtype_of(x).hasobject else 0, dtype_of(x))
    return broadcast_to(value.reshape(()), shape)


def positions(x: Value, size: int, axis: int = 0, rank: int = 1) -> Value:
    """0, 1, ... along `axis`, ready to broadcast."""
    return kind_of(x).positions(tuple(size if a == axis else 1 for a in range(rank)), axis, x)


def reduce(name: Reduction, x: Value, *axes: int) -> Value:
    """The reduced axes are dropped."""
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return kind_of(x).reduce(name, x, axes).reshape(shape)


def product(a: Value, b: Value) -> Value:
    return kind_of(a, b).matmul(a, b)


def limits_of(dtype: np.dtype) -> tuple[Value, Value]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def checked(x: Value, is_wrong: Callable[[Value], Value], message: str, *sizes: int) -> Value:
    return kind_of(x).checked(x, is_wrong, message, *sizes)


def check(x: Value, is_wrong: Callable[[Value], Value], message: str, *sizes: int) -> None:
    """As `checked`, where nothing reads the result."""
    x = checked(x, is_wrong, message, *sizes)
    kind_of(x).keep(x)


def as_int64(indices: Value) -> Value:
    if dtype_of(indices).kind not in "iu":
        raise TypeError(f"indices must be integers, not {dtype_of(indices).name}")
    return cast(indices, np.int64)


def _within(indices: Value, low: int, high: int, what: str) -> Value:
    kind = BadIndex if what.endswith("index") else str  # a bad length is a plain failure, as in onnxruntime
    message = kind(what.replace("{", "{{").replace("}", "}}") + " {} is out of range [{}, {}]")
    return checked(indices, lambda x: ((wide := as_int64(x)) < low) | (wide > high), message, low, high)


def check_range(indices: Value, low: int, high: int, what: str) -> None:
    """The call fails unless `low <= indices <= high`."""
    indices = _within(indices, low, high, what)
    kind_of(indices).keep(indices)


def from_front(indices: Value, size: int) -> Value:
    """Checked indices into an axis of `size`, with none negative."""
    wide = as_int64(_within(indices, -size, size - 1, "index"))
    return where(wide < 0, wide + size, wide)


def take(x: Value, indices: Value, axis: int = 0) -> Value:
    """`numpy.take`, for indices that count from the front."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    check_allocation(x, math.prod(shape))
    if any(isinstance(size, int) and size == 0 for size in (*shape, x.shape[axis])):
        kind_of(indices).keep(indices)  # no index fits an empty axis, and their check must say so
        return filled(x, shape)
    return kind_of(x).take(x, indices, axis)


def take_along(x: Value, indices: Value, axis: int) -> Value:
    """`numpy.take_along_axis`, for indices that count from the front."""
    return kind_of(x).take_along(x, indices, axis)


def offsets_along(shape: Sequence[int], indices: Value, axis: int, extents: Sequence[int]) -> Value:
    """Flat offsets into `shape`: by `indices` along `axis`, and counting up to `extents` along the others."""
    offsets = indices * math.prod(shape[axis + 1 :])
    for other, extent in enumerate(extents):
        if other != axis:
            offsets = offsets + positions(indices, extent, other, len(shape)) * math.prod(shape[other + 1 :])
    return offsets
