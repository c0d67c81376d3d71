"""Ops that write updates into a copy of a tensor."""

from __future__ import annotations

import math

import numpy as np

from ..parse import dtypes
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..primitives.protocol import kind_of
from ..registry import op
from ..shapes.equations import Equations, Known
from ..shapes.rules import same_shape
from .index import addressed_rows, elements_axis
from .lib.common import axis_of, check_choice, check_shape
from .lib.elementwise import equal, where
from .lib.primitives import (
    as_int64,
    beside,
    cast,
    check_range,
    dtype_of,
    filled,
    from_front,
    offsets_along,
    positions,
    take,
    take_along,
)


@op("PutRows", domain="onnxops", symbolic=False)
def put(x: Value, rows: Value, updates: Value, *, reduction: str, lines: tuple[int, int] = (1, 1)) -> Value:
    """`Kind.put`, which here also takes the reduction "mean"."""
    dtype = dtype_of(x)
    if 0 in updates.shape or 0 in x.shape:
        return x
    if reduction == "mean":
        return _put_mean(x, rows, updates)
    if reduction in ("add", "mul") and dtype in dtypes.HALVES:
        return cast(put(cast(x, np.float32), rows, cast(updates, np.float32), reduction=reduction, lines=lines), dtype)
    return kind_of(x).put(x, rows, updates, reduction, lines)


def _put_mean(x: Value, rows: Value, updates: Value) -> Value:
    dtype = dtype_of(x)
    if not (dtypes.is_float(dtype) or dtype.kind in "iu"):
        raise TypeError(f"there is no mean of {dtype.name}")
    wide = np.float64 if dtypes.is_float(dtype) else np.uint64 if dtype.kind == "u" else np.int64
    x, updates, one = cast(x, wide), cast(updates, wide), beside(x, 1, wide)
    counts = put(filled(x, (x.shape[0], 1), one), rows, filled(x, (updates.shape[0], 1), one), reduction="add")
    if dtypes.is_float(dtype):
        return cast(put(x, rows, updates, reduction="add") / counts, dtype)
    shares = take(counts, rows)  # quotients and remainders are summed apart, so that no sum overflows
    shares = where(equal(shares, 0), one, shares)  # an unchecked index reads 0
    whole = put(x // counts, rows, updates // shares, reduction="add")
    return cast(whole + put(x % counts, rows, updates % shares, reduction="add") // counts, dtype)


def put_rows(b: Builder, table: Value, rows: Value, updates: Value, reduction: str, **hints: tuple[int, int]) -> Value:
    check_choice("reduction", reduction, ("none", "mean", "add", "mul", "max", "min"))
    if dtype_of(updates) != dtype_of(table):
        raise TypeError("the data and the updates differ in type")
    count, width = math.prod(rows.shape), math.prod(table.shape[1:])
    return b.PutRows(
        table.reshape((table.shape[0], width)),
        rows.reshape((count,)),
        updates.reshape((count, width)),
        domain="onnxops",
        reduction=reduction,
        **hints,
    )


@op("Scatter", since=9)
@op("ScatterElements", since=11, shape=same_shape)
def scatter_elements(
    b: Builder, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    axis = elements_axis(x, indices, axis)
    check_shape("the updates", updates, indices.shape)
    offsets = offsets_along(x.shape, from_front(indices, x.shape[axis]), axis, indices.shape)
    hints = {}
    if all(isinstance(size, int) for size in indices.shape):  # only updates in one line along the axis can meet
        hints["lines"] = math.prod(indices.shape[:axis]), math.prod(indices.shape[axis + 1 :])
    return put_rows(b, x.reshape((math.prod(x.shape),)), offsets, updates, reduction, **hints).reshape(x.shape)


@op("ScatterND", since=11, shape=same_shape)
def scatter_nd(b: Builder, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    table, rows = addressed_rows(x, indices)
    check_shape("the updates", updates, [*rows.shape, *table.shape[1:]])
    return put_rows(b, table, rows, updates, reduction).reshape(x.shape)


def scatter_axis(cache: Value, update: Value, starts: Value, axis: int, mode: str) -> int:
    """TensorScatter's axis from the front, once its inputs are seen to fit."""
    axis = axis_of(axis, cache.ndim)
    if axis == 0 or mode not in ("linear", "circular"):
        raise ValueError(f"cannot write along axis {axis} in mode '{mode}'")
    if update.ndim != cache.ndim or any(
        new > old or a != axis and new != old for a, (new, old) in enumerate(zip(update.shape, cache.shape))
    ):
        raise ValueError(f"the update must have the cache's shape, or be shorter along axis {axis}")
    if starts is not None and starts.shape != cache.shape[:1]:
        raise ValueError("it needs one write index for each batch")
    return axis


def _cache_shape(e: Equations, node: Node, past: Known, new: Known, *_: Known) -> Known:
    axis = node.attrs.get("axis", -2) % len(past.dims)
    e.fit(past, *(None if a == axis else size for a, size in enumerate(new.dims)))
    return Known(past.shape)


@op("TensorScatter", since=24, shape=_cache_shape)
def tensor_scatter(cache: Value, update: Value, starts: Value = None, *, axis: int = -2, mode: str = "linear") -> Value:
    axis = scatter_axis(cache, update, starts, axis, mode)
    if 0 in update.shape:
        return cache
    size, length = cache.shape[axis], update.shape[axis]
    source = positions(cache, size, axis, cache.ndim)
    if starts is not None:
        if mode == "linear":
            check_range(starts, 0, size - length, "write index")
        source = source - as_int64(starts).reshape(cache.shape[:1] + (1,) * (cache.ndim - 1))
    source = source % size if mode == "circular" else source
    written = (source >= 0) & (source < length)
    return where(written, take_along(update, where(written, source, 0), axis), cache)
