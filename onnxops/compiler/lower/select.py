"""Scatter and TopK, and the ops whose results are as long as their inputs' values make them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...consts import Const
from ...ops import scatter, select
from ...ops.index import elements_axis
from ...ops.lib.common import axis_of
from ...ops.lib.primitives import from_front, offsets_along
from ...parse.dtypes import BOOL, FLOAT32, HALVES, INT64, UINT64, is_float
from ...parse.graph import Value
from ...runtime.units import Unit
from ...shapes.symbols import Dim, hint, minimum, product, same
from ..codegen import c_type
from ..trace.expr import Expr, load, size
from ..trace.tracer import Tracer, lowers
from ..trace.views import View, row_major
from .reduce import COMBINE
from .windows import dims

_REDUCTIONS = {
    "none": "(b)",
    "add": COMBINE["sum"],
    "mul": COMBINE["product"],
    "max": COMBINE["max"],
    "min": COMBINE["min"],
}
MIN_SORTED, SORTED_SHARE = 48, 12  # TopK sorts whole rows if it keeps so many of each, and one in so many
MAX_BOXES = 1 << 17  # each takes 28 bytes of scratch
MAX_MASK = 1 << 28  # elements; the arena has 8 bytes for each, in case all are true


@lowers(scatter.put)
def put(t: Tracer, x: View, rows: View, updates: View, *, reduction: str, lines: object) -> Value:
    if reduction not in _REDUCTIONS or x.dtype.kind == "b" and reduction != "none":
        return NotImplemented
    y = t.copy(x)
    t.call(
        Unit.of("select", "scatter", T=c_type(y.dtype), **{"COMBINE(a, b)": _REDUCTIONS[reduction]}),
        dict(
            size=y.size,
            count=rows.size,
            width=x.shape[1],
            offsets=t.dense(rows * x.shape[1]),
            updates=t.dense(updates),
            y=y,
        ),
        [y],
        updates.size,
    )
    return y.cast(FLOAT32).cast(y.dtype) if y.dtype in HALVES and reduction in ("add", "mul") else y


@lowers(scatter.scatter_elements)
def scatter_elements(t: Tracer, x: View, indices: View, updates: View, *, axis: int, reduction: str) -> Value:
    """Indices that are repeated along the later axes, as graph nets have them, move whole rows."""
    axis = elements_axis(x, indices, axis)
    later = [other for other in indices.axes if other > axis]
    if not later or not all(same(indices.strides[other], 0) for other in later):
        return NotImplemented
    if indices.shape[axis + 1 :] != x.shape[axis + 1 :] or updates.shape != indices.shape or indices.size == 0:
        return NotImplemented
    outer, firsts = dims(x)[: axis + 1], indices.laid(indices.shape[: axis + 1], indices.strides[: axis + 1])
    rows = offsets_along(outer, from_front(firsts, outer[-1]), axis, dims(firsts))
    table = x.reshape((product(outer), *x.shape[axis + 1 :]))
    return scatter.put_rows(t, table, rows, updates, reduction).reshape(x.shape)


@lowers(select.top_k)
def top_k(t: Tracer, x: View, k: Const[int], *, axis: int, largest: int, sorted: int) -> Value:
    axis = select.top_k_axis(x, k, axis)
    rows = x.move(axis, -1)
    key = Expr("Rank", INT64, (load(rows),)) if is_float(x.dtype) else load(rows).cast(INT64)
    key = key ^ -(2**63) if x.dtype == UINT64 else key
    keys = t.map(key if largest else ~key, t.new(rows.shape, INT64))
    indices = t.new((*rows.shape[:-1], k), INT64)
    sorts = hint(k) >= max(MIN_SORTED, hint(rows.shape[-1]) // SORTED_SHARE)
    orders = t.new((2, rows.size), INT64) if sorts else None
    t.call(
        Unit.of("select", "top_k"),
        dict(rows=product(rows.shape[:-1]), n=rows.shape[-1], k=k, keys=keys, indices=indices, orders=orders),
        [indices, *filter(None, [orders])],
        flops=x.size,
    )
    indices = indices.move(-1, axis)
    return t.GatherElements(x, indices, axis=axis), indices


def _listed(t: Tracer, positions: View, count: View) -> View:
    """The first `count` of the `positions` that a kernel has written."""
    length = t.measure(count, least=0, usual=max(hint(positions.size) // 4, 7))
    t.symbols.assume(positions.size - length)
    return positions.narrow(0, 0, length)


def _true_positions(t: Tracer, mask: View) -> View:
    positions, count = t.new((mask.size,), INT64), t.new((), INT64)
    args = dict(size=mask.size, mask=t.dense(mask.cast(BOOL)), positions=positions, count=count)
    t.call(Unit.of("nonzero"), args, [positions, count], mask.size)  # type: ignore[arg-type]
    return _listed(t, positions, count)


def _unravel(t: Tracer, positions: View, shape: Sequence[Dim], out: View) -> View:
    """Fills each row of `out` with the `positions`' indices along one axis of `shape`."""
    for axis, stride in enumerate(row_major(shape)):
        index = load(positions)
        index = index.apply("Quotient", index, size(stride)) if axis < len(shape) - 1 else index
        index = index.apply("Remainder", index, size(shape[axis])) if axis else index
        t.map(index, out.narrow(0, axis, 1).reshape(positions.shape))
    return out


@lowers(select.non_zero)
def non_zero(t: Tracer, x: View) -> Value:
    if not x.ndim or not t.symbols.assume(MAX_MASK - x.size):
        return NotImplemented
    positions = _true_positions(t, x)
    return _unravel(t, positions, x.shape, t.new((x.ndim, positions.size), INT64))


@lowers(select.compress)
def compress(t: Tracer, x: View, condition: View, *, axis: int | None) -> Value:
    if condition.ndim != 1 or not t.symbols.assume(MAX_MASK - condition.size):
        return NotImplemented
    x, axis = (x.reshape((x.size,)), 0) if axis is None else (x, axis_of(axis, x.ndim))
    return t.Gather(x, _true_positions(t, condition.narrow(0, 0, minimum(condition.size, x.shape[axis]))), axis=axis)


@lowers(select.non_max_suppression)
def non_max_suppression(t: Tracer, boxes: View, scores: View, *thresholds: View | None, center_point_box: int) -> Value:
    select.check_boxes(boxes, scores, center_point_box)
    limit, overlap, floor = thresholds
    typed = zip((boxes, scores, *thresholds), (FLOAT32, FLOAT32, INT64, FLOAT32, FLOAT32))
    if any(x and x.dtype != dtype for x, dtype in typed) or any(x and x.size != 1 for x in thresholds):
        return NotImplemented
    if not t.symbols.assume(MAX_BOXES - scores.shape[2]):
        return NotImplemented
    picks, picked, total = (t.new(shape, INT64) for shape in ((scores.size,), scores.shape[:2], ()))
    t.call(
        Unit.of("suppress"),
        dict(
            **dict(zip(("images", "classes", "count"), scores.shape)),
            centered=center_point_box,
            boxes=t.dense(boxes),
            scores=t.dense(scores),
            overlap=t.dense(overlap or t.literal(np.float32(0))),
            floor=floor and t.dense(floor),
            most=t.dense(limit or t.literal(0)),
            picks=picks,
            picked=picked,
            total=total,
        ),
        [picks, picked, total],
        scores.size,
        {1: "iou_threshold must lie in [0, 1]"},
    )
    picks = _listed(t, picks, total)
    return _unravel(t, picks, scores.shape, t.new((3, picks.size), INT64, (1, 0))).move(0, 1)
