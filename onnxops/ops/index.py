"""Ops that pick elements by their positions."""

from __future__ import annotations

import math

import numpy as np

from ..consts import Const
from ..parse import dtypes
from ..parse.graph import Node, Value
from ..registry import op
from ..shapes.equations import Equations, Known
from ..shapes.rules import same_shape
from .lib.common import axis_of
from .lib.elementwise import equal, where
from .lib.primitives import (
    as_int64,
    cast,
    check_allocation,
    check_range,
    dtype_of,
    filled,
    from_front,
    positions,
    take,
    take_along,
)
from .shape import slice_


def _gather_shape(e: Equations, node: Node, x: Known, indices: Known) -> Known:
    axis = node.attrs.get("axis", 0) % len(x.dims)
    items = tuple(x.items[index] for index in indices.ints) if x.items and indices.items else None
    return Known((*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), items)


@op("Gather", rereads=True, symbolic=False, shape=_gather_shape, halves="moved")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    return take(x, from_front(indices, x.shape[axis]), axis)


@op("InRange", domain="onnxops")
def in_range(indices: Value, size: Const[int], *, what: str) -> Value:
    check_range(as_int64(indices), 0, size - 1, what)
    return as_int64(indices)


def elements_axis(x: Value, indices: Value, axis: int) -> int:
    """`axis` from the front, once `indices` is seen to lie within `x` on all the others."""
    axis = axis_of(axis, x.ndim)
    if indices.ndim != x.ndim or any(a != axis and indices.shape[a] > x.shape[a] for a in range(x.ndim)):
        raise ValueError(f"the indices do not fit the data off axis {axis}")
    return axis


@op("GatherElements", since=11, rereads=True, symbolic=False, halves="moved")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = elements_axis(x, indices, axis)
    x = x[tuple(slice(None if a == axis else size) for a, size in enumerate(indices.shape))]
    return take_along(x, from_front(indices, x.shape[axis]), axis)


def addressed_rows(x: Value, indices: Value, batch_dims: int = 0) -> tuple[Value, Value]:
    """`x` with the axes that index tuples address merged into its first, and each tuple's row there."""
    if not 0 <= batch_dims < indices.ndim or batch_dims + indices.shape[-1] > x.ndim:
        raise ValueError(f"the index tuples do not fit rank {x.ndim} with {batch_dims} batch dims")
    if any(indices.shape[a] != x.shape[a] != 1 for a in range(batch_dims)):
        raise ValueError(f"the data and the indices differ in their first {batch_dims} dims")
    depth, rank = batch_dims + int(indices.shape[-1]), indices.ndim - 1
    rows = filled(as_int64(indices), indices.shape[:-1])
    for axis, size in enumerate(x.shape[:depth]):
        if axis < batch_dims:
            own = positions(x, size, axis, rank)
        else:
            column = slice_(indices, [axis - batch_dims], [axis - batch_dims + 1], [-1])
            own = from_front(column.reshape(indices.shape[:-1]), size)
        rows = rows * size + own
    return x.reshape((math.prod(x.shape[:depth]), *x.shape[depth:])), rows


@op("GatherND", since=11, halves="moved")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return take(*addressed_rows(x, indices, batch_dims))


def _whole(depth: float) -> int:
    """`depth` as an integer. A symbolic one is left alone, as `int` would tie the plan to its value."""
    return int(depth) if isinstance(depth, float) else depth


@op("OneHot", since=11, typed_like=(2,))
def one_hot(indices: Value, depth: Const[int], values: Value, *, axis: int = -1) -> Value:
    wide = cast(indices, np.int64)
    signed = dtype_of(indices).kind != "u"
    return one_hot_from_front(where(wide < 0, wide + _whole(depth), wide) if signed else wide, depth, values, axis=axis)


@op("OneHot", since=9, typed_like=(2,))
def one_hot_from_front(indices: Value, depth: Const[int], values: Value, *, axis: int = -1) -> Value:
    if depth < 0 or math.prod(values.shape) != 2:
        raise ValueError(f"it needs two values and a depth of 0 or more, got depth {depth}")
    axis, values = axis_of(axis, indices.ndim + 1), values.reshape((2,))
    check_allocation(values, max(math.prod(indices.shape), 8) * _whole(depth))
    indices = cast(indices, np.int64).reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    return where(equal(indices, positions(indices, _whole(depth), axis, indices.ndim)), values[1:2,], values[0:1,])


@op("EyeLike", since=9, structural=True, flat_from=0)
def eye_like(x: Value, *, dtype: int | None = None, k: int = 0) -> np.ndarray:
    if x.ndim != 2:
        raise ValueError("the input must have rank 2")
    return np.eye(x.shape[0], x.shape[1], k, dtype_of(x) if dtype is None else dtypes.from_code(dtype))


@op("Trilu", since=14, shape=same_shape)
def trilu(x: Value, k: Value = None, *, upper: int = 1) -> Value:
    if x.ndim < 2:
        raise ValueError("the input must have rank 2 or more")
    diagonal = positions(x, x.shape[-1], 1, 2) - positions(x, x.shape[-2], 0, 2)
    k = 0 if k is None else as_int64(k).reshape(())
    return where(diagonal >= k if upper else diagonal <= k, x, filled(x, ()))


@op("ReverseSequence", since=10)
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int = 1, time_axis: int = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2 or lengths.shape != (x.shape[batch_axis],):
        raise ValueError("it needs a batch axis and a time axis among the first two, and one length for each batch")
    check_range(lengths, 0, x.shape[time_axis], "length")
    lengths = as_int64(lengths).reshape(tuple(x.shape[a] if a == batch_axis else 1 for a in range(x.ndim)))
    time = positions(x, x.shape[time_axis], time_axis, x.ndim)
    return take_along(x, where(time < lengths, lengths - 1 - time, time), time_axis)
