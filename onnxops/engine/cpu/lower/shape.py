"""Shapes, branches and joins. The ops that only rearrange elements need nothing here: they make views."""
from __future__ import annotations

from itertools import accumulate
from typing import Any

import numpy as np

from ....core.consts import Const
from ....core.dtypes import INT64
from ....core.graph import Graph, Value
from ....ops.shape import concat_axis, expand, range_count
from ...trace.steps import load
from ...trace.symbols import product, same, shortened
from ...trace.tracer import Tracer, lowers
from ...trace.views import View


@lowers("Identity", raw=True)
def identity(t: Tracer, x: Value) -> Value:
    return x


@lowers("Shape", raw=True)
def shape_of(t: Tracer, x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return t.literal(list(x.shape[start:end]))


@lowers("Size", raw=True)
def size_of(t: Tracer, x: Value) -> Value:
    return t.literal(product(x.shape))


@lowers("If", raw=True)
def branch(t: Tracer, condition: Const[bool], *, then_branch: Graph, else_branch: Graph) -> Graph:
    """The branch taken is traced in the node's place, under a guard."""
    taken = then_branch if condition else else_branch
    if taken.inputs or len(taken.outputs) < len(t.node.outputs):
        raise ValueError("its branch does not fit its outputs")
    return taken


@lowers("ConstantOfShape")
def constant_of_shape(t: Tracer, shape: Const[list[int]], *, value: np.ndarray | None = None) -> View:
    return expand(t.literal(np.zeros((), np.float32) if value is None else value.reshape(())), shape)  # type: ignore[no-any-return]


@lowers("Range", raw=True)
def range_(t: Tracer, start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Any:
    if start.dtype.kind != "i":
        return NotImplemented
    first, last, step = (t.read(value).item() for value in (start, limit, delta))
    counted = t.positions((range_count(first, last, step),), 0, first, step)
    return counted if start.dtype == INT64 else t.elementwise("{0}", start.dtype, counted)


@lowers("Concat")
def concat(t: Tracer, *xs: View, axis: int = 1) -> View:
    axis = concat_axis(xs, axis)
    parts = [x for x in xs if not same(x.shape[axis], 0)] or [xs[0]]
    if len(parts) == 1:
        return parts[0]
    ends = list(accumulate((x.shape[axis] for x in parts), lambda start, size: shortened(start + size)))
    shape = [ends[-1] if a == axis else size for a, size in enumerate(xs[0].shape)]
    orders = [x.memory_order() for x in parts]
    order = orders[0] if all(order == orders[0] for order in orders) or axis == orders[0][-1] else None
    out = t.new(shape, xs[0].dtype, order)
    for x, start in zip(parts, [0, *ends]):
        place = out.narrow(axis, start, x.shape[axis])
        t.map(load(x.expand(place.shape)), place)
    return out
