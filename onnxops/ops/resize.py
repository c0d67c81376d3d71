"""Resize and Upsample, one axis at a time."""

from __future__ import annotations

import math

import numpy as np

from ..consts import Const
from ..parse.dtypes import FLOAT32, FLOAT64
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import op
from .interpolation import Resizing, Table, resize_tables
from .lib.elementwise import at_least, at_most, where
from .lib.primitives import beside, cast, dtype_of, reduce, take
from .math import round_to_even


@op("Resize", since=11, symbolic=False)
def resize(
    x: Value,
    roi: Const[list[float] | None] = None,
    scales: Const[list[float] | None] = None,
    sizes: Const[list[int] | None] = None,
    *,
    attrs: Resizing,
) -> Value:
    y = x
    for axis, table in resize_tables(x.shape, roi, scales, sizes, attrs).items():
        y = _apply(y, axis, table, attrs.extrapolation_value)
    return rounded_to(y, dtype_of(x))


@op("Resize", since=10, passes_consts=True)
@op("Upsample", since=7, passes_consts=True)
def resize_10(b: Builder, x: Value, scales: Value, *, mode: str = "nearest") -> Value:
    """Nearest rounds up when it shrinks, and else down. `scales` is an attribute before opset 9."""
    scales = np.array(scales, np.float32) if isinstance(scales, list) else scales
    mode = "linear" if mode == "bilinear" else mode
    return b.Resize(x, None, scales, mode=mode, nearest_mode="by_scale", coordinate_transformation_mode="asymmetric")


@op("Upsample")
def upsample_1(b: Builder, x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Value:
    return resize_10(b, x, [1, 1, height_scale, width_scale], mode=mode)


def blend_type(x: Value) -> np.dtype:
    """The type in which to interpolate `x`: a float or complex one that holds its values."""
    dtype = dtype_of(x)
    return dtype if dtype.kind == "c" else FLOAT32 if dtype.itemsize < 4 or dtype == FLOAT32 else FLOAT64


def rounded_to(y: Value, dtype: np.dtype) -> Value:
    """Interpolated values, back in the type of the data."""
    if dtype.kind in "iu" and dtype_of(y) != dtype:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        y = at_most(at_least(round_to_even(y), float(low)), math.nextafter(high, 0) if dtype.itemsize == 8 else high)
    return cast(y, dtype)


def _apply(x: Value, axis: int, table: Table, fill: float) -> Value:
    trailing = (1,) * (x.ndim - axis - 1)
    if table.indices.shape[1] == 1:
        y = take(x, beside(x, table.indices[:, 0]), axis)
    else:
        taps = cast(take(x, beside(x, table.indices), axis), blend_type(x))
        weights = beside(x, table.weights.reshape(table.weights.shape + trailing), dtype_of(taps))
        y = reduce("sum", taps * weights, axis + 1)
    if table.outside.any():
        y = where(beside(x, table.outside.reshape(-1, *trailing)), beside(x, fill, dtype_of(y)), y)
    return y
