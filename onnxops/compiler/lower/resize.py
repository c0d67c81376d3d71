"""Resize, one axis at a time: each is a weighted sum of gathers, which fuses like other element-wise work.

The common modes have their tables computed at run time, as ops/interpolation.py does, so that sizes stay symbolic.
"""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any, NamedTuple

from ...consts import Const
from ...ops import resize as ops
from ...ops.interpolation import SOURCES, Resizing, nearest, resize_tables, weights_around
from ...ops.lib.common import axes_of, in_float32
from ...ops.lib.elementwise import at_least, at_most, multiply_add, where
from ...ops.math import floor
from ...parse.dtypes import FLOAT32, FLOAT64, INT64
from ...parse.graph import Value
from ...runtime.plan import FIXED_POINT
from ...shapes.symbols import Dim, half_ulp, hint
from ..trace.expr import Expr, as_expr, load, size
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

MAX_LENGTH = 1 << 23  # beyond it, float32 has no fractions
MAX_TAPS = 32  # of an antialiasing filter, as each is a term of one expression


class Taps(NamedTuple):
    """Vectors along one axis of the output: where each tap reads, its weight, and where to extrapolate instead."""

    places: list[View]
    weights: list[View]
    outside: View | None = None


@lowers(ops.resize)
@in_float32
def resize(
    t: Tracer,
    x: View,
    roi: Const[list[float] | None],
    scales: View | None,
    sizes: Const[list[int] | None],
    *,
    attrs: Resizing,
) -> Value:
    if x.dtype != FLOAT32 and attrs.mode != "nearest" or x.size == 0:
        return NotImplemented
    # Before opset 11, exporters ask for a size by computing scales, which then change with each shape.
    factors: Any = scales and (
        t.as_fixed_point(scales) or t.read(scales, symbolic=False).astype(float).ravel().tolist()
    )
    tables = _computed_taps(t, x.shape, factors, sizes, attrs)
    if tables is None:
        factors = scales and t.read(scales, symbolic=False).ravel().tolist()
        known = resize_tables(t.specialise(x.shape), roi, factors, sizes and list(map(int, sizes)), attrs)
        if any(
            table.indices.shape[1] > MAX_TAPS or table.outside.any() and x.dtype != FLOAT32 for table in known.values()
        ):
            return NotImplemented
        tables = {
            axis: Taps(
                [t.literal(tap, INT64) for tap in table.indices.T],
                [t.literal(tap, FLOAT32) for tap in table.weights.T],
                t.literal(table.outside) if table.outside.any() else None,
            )
            for axis, table in known.items()
        }
    y, order = x, x.memory_order()
    if all(len(taps.places) == 1 and not taps.outside for taps in tables.values()):
        return _gather(t, y, tables, order) if tables else x
    # Gathers along an inner axis are the slow ones, so they go where the image is smallest.
    grows = {axis: hint(taps.places[0].size) > hint(x.shape[axis]) for axis, taps in tables.items()}
    for axis in sorted(tables, key=lambda axis: (grows[axis], order.index(axis) * (-1 if grows[axis] else 1))):
        if grows[axis] and axis == 2 < x.ndim - 1 and order[-1] == 1 and _ends_a_network(t, x):
            y = t.dense(y, order := list(range(x.ndim)))  # it is transposed before it has its full size
        y = _gather(t, y, {axis: tables[axis]}, order, attrs.extrapolation_value)
    return y


def _ends_a_network(t: Tracer, x: View) -> bool:
    """Whether the result is an output, or has channels that fill no vectors, as the scores of classes do."""
    return t.node.outputs[0] in t.stage.outputs or hint(x.shape[1]) % 8 != 0


def _gather(t: Tracer, x: View, tables: dict[int, Taps], order: list[int], fill: float = 0) -> View:
    """Several axes may be given if each has one tap."""
    shape = tuple(tables[axis].places[0].size if axis in tables else count for axis, count in enumerate(x.shape))
    source = replace(x, shape=shape, strides=tuple(0 if a in tables else step for a, step in enumerate(x.strides)))

    def along(axis: int, vector: View) -> Expr:
        return load(replace(vector, shape=shape, strides=tuple(vector.strides[0] * (a == axis) for a in range(x.ndim))))

    def read(tap: int) -> Expr:
        shifts = (along(axis, taps.places[tap]) * size(x.strides[axis]) for axis, taps in tables.items())
        return load(source, functools.reduce(operator.add, shifts))

    axis, taps = next(iter(tables.items()))
    total = read(0)
    if len(taps.places) > 1:
        total = total * along(axis, taps.weights[0])
        for tap, weight in enumerate(taps.weights[1:], 1):
            total = multiply_add(read(tap), along(axis, weight), total)
    if taps.outside:
        total = where(along(axis, taps.outside), fill, total)
    return t.map(total, t.new(shape, x.dtype, order))


def _computed_taps(
    t: Tracer, shape: tuple[Dim, ...], scales: list[Any] | None, sizes: list[Any] | None, attrs: Resizing
) -> dict[int, Taps] | None:
    """None for rare modes, and for arguments that are wrong. `scales` are floats, or Dims in fixed point."""
    one = FIXED_POINT if scales and not isinstance(scales[0], float) else 1
    changed, source = (
        axes_of(attrs.axes or range(len(shape)), len(shape)),
        SOURCES.get(attrs.coordinate_transformation_mode),
    )
    if (
        not source
        or attrs.exclude_outside
        or attrs.antialias
        or attrs.keep_aspect_ratio_policy != "stretch"
        or bool(scales) == bool(sizes)
        or len(scales or sizes or ()) != len(changed)
        or not all(
            one > 1 or (2**-16 <= value if scales else value > 0) and value < MAX_LENGTH
            for value in scales or sizes or ()
        )
    ):
        return None
    tables = {}
    for at, axis in enumerate(changed):
        count = shape[axis]
        if scales[at] == one if scales else count == (sizes or [])[at]:
            continue
        if scales and hint(count) * (hint(scales[at]) / one if one > 1 else scales[at]) >= MAX_LENGTH:
            return None
        length = _scaled(count, scales[at]) if scales else (sizes or [])[at]
        if length >= MAX_LENGTH:
            return None
        old, new = size(count).cast(FLOAT64), size(length).cast(FLOAT64)
        scale = as_expr(scales[at], FLOAT64) / one if scales else new / old
        place = load(t.map(source(load(t.positions((length,), 0)).cast(FLOAT64), old, new, scale)))
        if attrs.mode == "nearest":
            shrinks = bool(scales and attrs.nearest_mode == "by_scale" and scales[at] < one)
            tables[axis] = Taps([_clamped(t, nearest(place, attrs.nearest_mode, bool(scales), shrinks), count)], [])
        else:
            offsets, weights = zip(*weights_around(place - floor(place), attrs.mode, attrs.cubic_coeff_a))
            tables[axis] = Taps(
                [_clamped(t, floor(place) + offset, count) for offset in offsets],
                [t.map(weight.cast(FLOAT32)) for weight in weights],
            )
    return tables


def _scaled(count: Dim, scale: float | Dim) -> Dim:
    """The whole part of their product in float32, where 10 * 0.7 is 7, for results below MAX_LENGTH."""
    top, bottom = scale.as_integer_ratio() if isinstance(scale, float) else (scale, FIXED_POINT)
    if top < 1 << 8 and count * top < 1 << 24:  # then nothing is rounded
        return count * top // bottom
    return (count * top + half_ulp(count * top)) // bottom


def _clamped(t: Tracer, place: Expr, count: Dim) -> View:
    return t.map(at_least(at_most(place.cast(INT64), size(count - 1)), 0))
