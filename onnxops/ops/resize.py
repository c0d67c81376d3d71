"""Resize and Upsample, one axis at a time."""
from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..core.consts import Const
from ..core.graph import Value
from ..core.registry import both
from .lib.common import cast, dtype_of
from .lib.either import beside, take
from .lib.interpolation import OLD_RULES, Table, resize_tables
from .lib.primitives import where


@both("Resize", since=11)
def resize(x: Value, roi: Const[list[float] | None] = None, scales: Const[list[float] | None] = None,
           sizes: Const[list[int] | None] = None, *, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
           coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75, exclude_outside: int = 0,
           extrapolation_value: float = 0.0, antialias: int = 0, axes: Sequence[int] | None = None,
           keep_aspect_ratio_policy: str = "stretch") -> Value:
    tables = resize_tables(x.shape, roi, scales, sizes, mode=mode, nearest_mode=nearest_mode, antialias=antialias,
                           coordinate_transformation_mode=coordinate_transformation_mode, cubic_coeff_a=cubic_coeff_a,
                           exclude_outside=exclude_outside, axes=axes,
                           keep_aspect_ratio_policy=keep_aspect_ratio_policy)
    y = x
    for axis, table in tables.items():
        y = _apply(y, axis, table, extrapolation_value)
    return rounded_to(y, dtype_of(x))


@both("Resize", since=10)
@both("Upsample", since=7)
def resize_10(x: Value, scales: Const[list[float]], *, mode: str = "nearest") -> Value:
    return resize(x, None, scales, mode="linear" if mode == "bilinear" else mode, **OLD_RULES)


@both("Upsample")
def upsample_1(x: Value, *, height_scale: float, width_scale: float, mode: str = "nearest") -> Value:
    return resize_10(x, [1, 1, height_scale, width_scale], mode=mode)


def blendable(x: Value) -> Value:
    """`x` in a float type that holds its values."""
    dtype = dtype_of(x)
    return x if dtype.kind == "c" else cast(x, np.float32 if dtype.itemsize < 4 or dtype == np.float32 else np.float64)


def rounded_to(y: Value, dtype: np.dtype) -> Value:
    """Interpolated values, back in the type of the data."""
    if dtype_of(y) == dtype:
        return y
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        y = y.round().clip(limits.min, np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else limits.max)
    return cast(y, dtype)


def _apply(x: Value, axis: int, table: Table, fill: float) -> Value:
    trailing = (1,) * (x.ndim - axis - 1)
    if table.indices.shape[1] == 1:
        y = take(x, beside(x, table.indices[:, 0]), axis)
    else:
        taps = blendable(take(x, beside(x, table.indices), axis))
        y = (taps * beside(x, table.weights.reshape(table.weights.shape + trailing), dtype_of(taps))).sum(axis + 1)
    if table.outside.any():
        y = where(beside(x, table.outside.reshape(-1, *trailing)), beside(x, fill, dtype_of(y)), y)
    return y
