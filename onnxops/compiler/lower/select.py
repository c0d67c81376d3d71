"""Scatter, TopK and NonMaxSuppression."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...consts import Const
from ...ops import scatter, select
from ...ops.index import elements_axis
from ...ops.lib.primitives import from_front, offsets_along
from ...parse.dtypes import FLOAT32, HALVES, INT64, UINT64, is_float
from ...parse.graph import Graph, Value, ValueInfo
from ...runtime.units import Unit
from ...shapes.symbols import product, same
from ..codegen import c_type
from ..trace.expr import Expr, load
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .reduce import COMBINE

_REDUCTIONS = {
    "none": "(b)",
    "add": COMBINE["sum"],
    "mul": COMBINE["product"],
    "max": COMBINE["max"],
    "min": COMBINE["min"],
}
MAX_BOXES = 1 << 17  # each takes 28 bytes of scratch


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
    outer, firsts = (
        x.shape[: axis + 1],
        replace(indices, shape=indices.shape[: axis + 1], strides=indices.strides[: axis + 1]),
    )
    rows = offsets_along(outer, from_front(firsts, x.shape[axis]), axis, firsts.shape)
    return scatter.put_rows(t, x.reshape((product(outer), *x.shape[axis + 1 :])), rows, updates, reduction).reshape(
        x.shape
    )


@lowers(select.top_k)
def top_k(t: Tracer, x: View, k: Const[int], *, axis: int, largest: int, sorted: int) -> Value:
    axis = select.top_k_axis(x, k, axis)
    rows = x.move(axis, -1)
    key = Expr("Rank", INT64, (load(rows),)) if is_float(x.dtype) else load(rows).cast(INT64)
    key = key ^ -(2**63) if x.dtype == UINT64 else key
    keys = t.map(key if largest else ~key, t.new(rows.shape, INT64))
    indices = t.new((*rows.shape[:-1], k), INT64)
    t.call(
        Unit.of("select", "top_k"),
        dict(rows=product(rows.shape[:-1]), n=rows.shape[-1], k=k, keys=keys, indices=indices),
        [indices],
        flops=x.size,
    )
    indices = indices.move(-1, axis)
    return t.GatherElements(x, indices, axis=axis), indices


@lowers(select.non_max_suppression)
def non_max_suppression(t: Tracer, *inputs: View | None, center_point_box: int) -> Graph:
    """A kernel picks the boxes, and the host lists them, since their number is a shape."""
    *picks, rows = (f"{t.node.outputs[0]}\0{step}" for step in range(3))
    step = replace(t.node, domain="onnxops", name=t.node.label)
    return Graph(
        (
            replace(step, op="PickBoxes", outputs=tuple(picks)),
            replace(step, op="ListPicks", inputs=tuple(picks), outputs=(rows,), attrs={}),
        ),
        (),
        (ValueInfo(rows),),
    )


@lowers(select.pick_boxes)
def pick_boxes(t: Tracer, boxes: View, scores: View, *thresholds: View | None, center_point_box: int) -> Value:
    select.check_boxes(boxes, scores, center_point_box)
    limit, overlap, floor = thresholds
    typed = zip((boxes, scores, *thresholds), (FLOAT32, FLOAT32, INT64, FLOAT32, FLOAT32))
    if any(x and x.dtype != dtype for x, dtype in typed) or any(x and x.size != 1 for x in thresholds):
        return NotImplemented
    if scores.shape[2] > MAX_BOXES:
        return NotImplemented
    picks, picked = t.new(scores.shape, np.dtype(np.int32)), t.new(scores.shape[:2], INT64)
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
        ),
        [picks, picked],
        scores.size,
        {1: "iou_threshold must lie in [0, 1]"},
    )
    return picks, picked
