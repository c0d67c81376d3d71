"""Resize, one axis at a time: each is a weighted sum of gathers, which fuses like other element-wise work.

The common modes have their tables computed at run time, as ops/interpolation.py does, so that sizes stay symbolic.
"""
from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ....core.consts import Const
from ....core.dtypes import FLOAT32, INT64
from ....ops.lib.common import axes_of
from ....ops.lib.interpolation import OLD_RULES, resize_tables
from ...trace.steps import Expr, load
from ...trace.symbols import Dim, Sym, formula, hint
from ...trace.tracer import ONE, Tracer, lowers
from ...trace.views import POSITIONS, View
from .elementwise import number
from .matmul import FLOATS

FLOAT64 = np.dtype(np.float64)
MAX_LENGTH = 1 << 23  # beyond it, float32 has no fractions
MAX_TAPS = 32  # of an antialiasing filter, as each is a term of one expression
_HALF_PIXEL = "({x} + 0.5) / {scale} - 0.5"
_SOURCES = {"half_pixel": _HALF_PIXEL,
            "half_pixel_symmetric": "({size} - {length} / {scale}) / 2 + " + _HALF_PIXEL,
            "pytorch_half_pixel": "{length} > 1 ? " + _HALF_PIXEL + " : {x}",
            "tf_half_pixel_for_nn": "({x} + 0.5) / {scale}",
            "asymmetric": "{x} / {scale}",
            "align_corners": "(double){x} * ({size} - 1) / MAX({length} - 1, 1)"}
_ROUNDINGS = {"round_prefer_floor": "__builtin_ceil{f}({x} - 0.5{f})", "floor": "__builtin_floor{f}({x})",
              "round_prefer_ceil": "__builtin_floor{f}({x} + 0.5{f})", "ceil": "__builtin_ceil{f}({x})"}


class Taps(NamedTuple):
    """Vectors along one axis of the output: where each tap reads, its weight, and where to extrapolate instead."""
    places: list[View]
    weights: list[View]
    outside: View | None = None


@lowers("Resize", since=11)
def resize(t: Tracer, x: View, roi: Const[list[float] | None] = None, scales: View | None = None,
           sizes: Const[list[int] | None] = None, *, extrapolation_value: float = 0.0, **attrs: Any) -> Any:
    if x.dtype not in FLOATS and attrs.get("mode", "nearest") != "nearest" or x.size == 0:
        return NotImplemented
    # Before opset 11, exporters ask for a size by computing scales, which then change with each shape.
    factors: Any = scales and (t.as_fixed_point(scales) or t.read(scales, symbolic=False).ravel().tolist())
    tables = _computed_taps(t, x.shape, factors, sizes, **attrs)
    if tables is None:
        factors = scales and t.read(scales, symbolic=False).ravel().tolist()
        known = resize_tables(t.specialise(x.shape), roi, factors, sizes and list(map(int, sizes)), **attrs)
        if any(table.indices.shape[1] > MAX_TAPS or table.outside.any() and x.dtype not in FLOATS
               for table in known.values()):
            return NotImplemented
        tables = {axis: Taps([t.literal(tap, INT64) for tap in table.indices.T],
                             [t.literal(tap, FLOAT32) for tap in table.weights.T],
                             t.literal(table.outside) if table.outside.any() else None)
                  for axis, table in known.items()}
    y, order = t.copy(x) if x.buffer is POSITIONS else x, x.memory_order()
    if all(len(taps.places) == 1 and not taps.outside for taps in tables.values()):
        return _gather(t, y, tables, x.dtype, order) if tables else x
    # Gathers along an inner axis are the slow ones, so they go where the image is smallest.
    grows = {axis: hint(taps.places[0].size) > hint(x.shape[axis]) for axis, taps in tables.items()}
    for axis in sorted(tables, key=lambda axis: (grows[axis], order.index(axis) * (-1 if grows[axis] else 1))):
        y = _gather(t, y, {axis: tables[axis]}, FLOAT32, order, extrapolation_value)
    return y if x.dtype == FLOAT32 else t.elementwise("{0}", x.dtype, y)


@lowers("Resize", since=10)
@lowers("Upsample", since=7)
def resize_10(t: Tracer, x: View, scales: View | list[float], *, mode: str = "nearest") -> Any:
    scales = scales if isinstance(scales, View) else t.literal(np.array(scales, FLOAT32))
    return resize(t, x, None, scales, mode="linear" if mode == "bilinear" else mode, **OLD_RULES)


def _gather(t: Tracer, x: View, tables: dict[int, Taps], dtype: np.dtype, order: list[int], fill: float = 0) -> View:
    """Several axes may be given if each has one tap."""
    shape = tuple(tables[axis].places[0].size if axis in tables else size for axis, size in enumerate(x.shape))
    source = replace(x, shape=shape, strides=tuple(0 if a in tables else step for a, step in enumerate(x.strides)))

    def along(axis: int, vector: View) -> Expr:
        return load(replace(vector, shape=shape, strides=tuple(vector.strides[0] * (a == axis) for a in range(x.ndim))))

    def read(tap: int) -> Expr:
        shift = None
        for axis, taps in tables.items():
            parts = (along(axis, taps.places[tap]), load(t.positions(shape, start=x.strides[axis])))
            shift = Expr("{0} * {1} + {2}", INT64, (*parts, shift)) if shift else Expr("{0} * {1}", INT64, parts)
        return load(source, shift)

    axis, taps = next(iter(tables.items()))
    total = read(0)
    if len(taps.places) > 1:
        total = Expr("{0} * {1}", dtype, (total, along(axis, taps.weights[0])))
        for tap, weight in enumerate(taps.weights[1:], 1):
            total = Expr("{0} * {1} + {2}", dtype, (read(tap), along(axis, weight), total))
    if taps.outside:
        total = Expr(f"{{0}} ? {number(fill)} : {{1}}", dtype, (along(axis, taps.outside), total))
    return t.map(total, t.new(shape, dtype, order))


def _computed_taps(t: Tracer, shape: tuple[Dim, ...], scales: list[Any] | None, sizes: list[Any] | None, *,
                   mode: str = "nearest", nearest_mode: str = "round_prefer_floor", cubic_coeff_a: float = -0.75,
                   coordinate_transformation_mode: str = "half_pixel", exclude_outside: int = 0, antialias: int = 0,
                   axes: list[int] | None = None, keep_aspect_ratio_policy: str = "stretch") -> dict[int, Taps] | None:
    """None for rare modes, and for arguments that are wrong. `scales` are floats, or Syms in fixed point."""
    one = ONE if scales and isinstance(scales[0], Sym) else 1
    changed, source = axes_of(axes or range(len(shape)), len(shape)), _SOURCES.get(coordinate_transformation_mode)
    if (not source or exclude_outside or antialias or keep_aspect_ratio_policy != "stretch"
            or mode not in ("nearest", "linear", "cubic") or nearest_mode not in (*_ROUNDINGS, "by_scale")
            or bool(scales) == bool(sizes) or len(scales or sizes or ()) != len(changed)
            or not all(0 < value < MAX_LENGTH * one for value in scales or sizes or ())):
        return None
    tables = {}
    for at, axis in enumerate(changed):
        size = shape[axis]
        if scales[at] == one if scales else size == (sizes or [])[at]:
            continue
        length = _scaled(t, size, scales[at]) if scales else (sizes or [])[at]
        if length >= MAX_LENGTH:
            return None
        numbers = [t.positions((length,), 0), t.positions((), start=size), t.positions((), start=length)]
        if scales and one == ONE:
            numbers, scale = [*numbers, t.positions((), start=scales[at])], f"({{3}} / {ONE}.0)"
        else:
            scale = f"({float(scales[at]).hex()})" if scales else "((double){2} / {1})"
        place = t.elementwise(source.format(x="{0}", size="{1}", length="{2}", scale=scale), FLOAT64, *numbers)
        if mode == "nearest":
            by_scale = "ceil" if scales and nearest_mode == "by_scale" and scales[at] < one else "floor"
            rounded = _ROUNDINGS.get(nearest_mode, _ROUNDINGS[by_scale]).format(
                f="f" * bool(scales), x=f"({'float' if scales else 'double'})(__builtin_rint({{0}} * 1e9) / 1e9)")
            tables[axis] = Taps([_clamped(t, rounded, place, size)], [])
            continue
        offsets = range(2) if mode == "linear" else range(-1, 3)
        tables[axis] = Taps([_clamped(t, f"__builtin_floor({{0}}) + {offset}", place, size) for offset in offsets],
                            [t.elementwise(_weight(mode, offset, cubic_coeff_a), FLOAT32, place) for offset in offsets])
    return tables


def _scaled(t: Tracer, size: Dim, scale: float | Sym) -> Dim:
    """The whole part of their product in float32, where 10 * 0.7 is 7, for results below MAX_LENGTH."""
    top, bottom = (scale, ONE) if isinstance(scale, Sym) else float(scale).as_integer_ratio()
    if top < 1 << 8 and size * top < 1 << 24:  # then nothing is rounded
        return size * top // bottom
    exact = size * top
    half_step = (1 << hint(exact).bit_length()) >> 25
    if isinstance(exact, Sym):
        return (exact + t.symbols.atom(f"(1 << ({formula(exact)}).bit_length() >> 25)", half_step, False)) // bottom
    return (exact + half_step) // bottom


def _clamped(t: Tracer, code: str, place: View, size: Dim) -> View:
    return t.elementwise(f"MAX(MIN((i64)({code}), {{1}} - 1), 0)", INT64, place, t.positions((), start=size))


def _weight(mode: str, offset: int, a: float) -> str:
    """C for the weight of the tap that lies `offset` after the whole part of {0}."""
    d = f"__builtin_fabs(__builtin_floor({{0}}) + {offset} - {{0}})"
    if mode == "linear":
        return f"1 - {d}"
    if offset in (0, 1):
        return f"(({number(a)} + 2.) * {d} - ({number(a)} + 3.)) * {d} * {d} + 1"
    return f"((({d} - 5) * {d} + 8) * {d} - 4) * {number(a)}"
