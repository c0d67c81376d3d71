"""Shapes and joins. The ops that only rearrange elements need nothing here: they make views."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate

import numpy as np

from ...consts import Const
from ...ops import generate
from ...ops import shape as ops
from ...ops.math import ceil
from ...ops.shape import concat_axis, expand
from ...parse.dtypes import FLOAT32, FLOAT64, INT64
from ...parse.graph import Value
from ...shapes.symbols import product, same, shortened
from ..trace.expr import load
from ..trace.integers import Ints
from ..trace.tracer import Tracer, lowers
from ..trace.views import View


@lowers(ops.identity, raw=True, sequences=True)
def identity(t: Tracer, x: Value) -> Value:
    return x


@lowers(ops.shape_of, raw=True)
def shape_of(t: Tracer, x: Value, *, start: int, end: int | None) -> Value:
    return t.literal(list(x.shape[start:end]))


@lowers(ops.size_of, raw=True)
def size_of(t: Tracer, x: Value) -> Value:
    return t.literal(product(x.shape))


@lowers(ops.reshape, ints=True)
def reshape(t: Tracer, x: Value, shape: Const[list[int]], *, allowzero: int) -> Value:
    """A reshape that undoes another needs no copy, even if that one did."""
    y = ops.reshape(x, shape, allowzero=allowzero)
    return isinstance(x, View) and (source := x.original) and source.reshaped(y.shape) or y


@lowers(generate.constant_of_shape)
def constant_of_shape(t: Tracer, shape: Const[list[int]], *, value: np.ndarray | None) -> View:
    return expand(t.literal(np.zeros((), np.float32) if value is None else value.reshape(())), shape)


@lowers(generate.range_, raw=True)
def range_(t: Tracer, start: Value, limit: Value, delta: Value, *, stash_type: int) -> Value:
    if start.dtype in (FLOAT32, FLOAT64):
        return _float_range(t, start, limit, delta)
    if start.dtype.kind != "i":
        return NotImplemented
    first, last, step = (t.read(value).item() for value in (start, limit, delta))
    counted = t.positions((generate.range_count(first, last, step),), 0, first, step)
    return counted.cast(start.dtype)


def _float_range(t: Tracer, *bounds: View) -> Value:
    """Only if its length follows from sizes. It rounds as the op's own function does."""
    if not all(same(bound.size, 1) and bound.dtype == bounds[0].dtype for bound in bounds):
        return NotImplemented
    first, last, step = (bound.reshape(()).cast(FLOAT64) for bound in bounds)
    if not (count := t.as_ints(ceil((last - first) / step).cast(INT64))):
        return NotImplemented
    counted = t.positions((max(count.array.item(), 0),), 0).cast(FLOAT64)
    return (first + counted * step).cast(bounds[0].dtype)


@lowers(ops.concat, ints=True)
def concat(t: Tracer, *xs: Value, axis: int) -> Value:
    axis = concat_axis(xs, axis)
    if isinstance(xs[0], Ints):
        return replace(xs[0], array=np.concatenate([x.array for x in xs], axis))
    parts = [x for x in xs if not same(x.shape[axis], 0)] or [xs[0]]
    if len(parts) == 1:
        return parts[0]
    ends = list(accumulate((x.shape[axis] for x in parts), lambda start, size: shortened(start + size)))
    shape = [ends[-1] if a == axis else size for a, size in enumerate(xs[0].shape)]
    orders = [x.memory_order() for x in parts]
    order = orders[0] if all(order == orders[0] for order in orders) or axis == orders[0][-1] else None
    if parts[0].buffer.extents:  # a variable that grows keeps its layout, so that it can grow in place
        order = orders[0]
    grown = t.caches.take(parts[0], shape, overwrites=False) if t.caches.grows_along(parts[0], axis) else None
    out = grown or t.new(shape, xs[0].dtype, order)
    for x, start in list(zip(parts, [0, *ends]))[bool(grown) :]:  # a cache is in its place already
        place = out.narrow(axis, start, x.shape[axis])
        t.map(load(x.expand(place.shape)), place)
    return out
