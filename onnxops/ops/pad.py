"""Ops that add or remove borders."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..consts import Const
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..primitives.protocol import kind_of
from ..registry import op
from .lib.common import axes_of, check_choice
from .lib.primitives import beside, cast, check_allocation, dtype_of, filled, take


def pads_by_axis(x: Value, pads: list[int], axes: list[int] | None, mode: str) -> list[tuple[int, Any, Any]]:
    """Checks Pad's arguments. Returns each axis, with how much to add before and after it."""
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    check_choice("mode", mode, ("constant", "edge", "reflect", "wrap"))
    if len(pads) != 2 * len(axes):
        raise ValueError(f"pads {pads} do not fit {len(axes)} axes")
    return list(zip(axes, pads, pads[len(axes) :]))


@op("Pad", since=11, symbolic=False, halves="moved")
def pad(
    x: Value,
    pads: Const[list[int]],
    value: Value = None,
    axes: Const[list[int] | None] = None,
    *,
    mode: str = "constant",
) -> Value:
    shape, kept, borders = list(x.shape), [slice(None)] * x.ndim, [(0, 0)] * x.ndim
    for axis, before, after in pads_by_axis(x, pads, axes, mode):
        size = x.shape[axis]
        shape[axis] = size + before + after
        if shape[axis] < 0:
            raise ValueError(f"pads {pads} remove more than all of axis {axis}")
        start = min(max(-before, 0), size)
        end, before = max(size + min(after, 0), start), min(max(before, 0), shape[axis])
        kept[axis], borders[axis] = slice(start, end), (before, shape[axis] - before - (end - start))
    check_allocation(x, math.prod(shape))
    x = x[tuple(kept)] if x.ndim else x
    if x.shape == tuple(shape):
        return x
    if 0 in shape:
        return filled(x, shape)
    if mode == "constant":
        value = None if value is None or 0 in value.shape else cast(value, dtype_of(x)).reshape(())
        return filled(x, shape, value) if 0 in x.shape else kind_of(x).pad(x, borders, value)
    if 0 in x.shape:
        raise ValueError(f"mode '{mode}' has no elements to repeat")
    for axis, border in enumerate(borders):
        if any(border):
            places = np.pad(np.arange(int(x.shape[axis])), list(map(int, border)), mode)  # type: ignore[call-overload]
            x = take(x, beside(x, places), axis)
    return x


@op("Pad", since=2, halves="moved")
def pad_by_attributes(b: Builder, x: Value, *, pads: list[int], mode: str = "constant", value: float = 0.0) -> Value:
    return b.Pad(x, pads, np.array(value).astype(dtype_of(x)) if value else None, mode=mode)


@op("Pad", halves="moved")
def pad_by_paddings(b: Builder, x: Value, *, paddings: list[int], mode: str = "constant", value: float = 0.0) -> Value:
    return pad_by_attributes(b, x, pads=paddings, mode=mode, value=value)


@op("CenterCropPad", since=18)
def center_crop_pad(b: Builder, x: Value, shape: Const[list[int]], *, axes: list[int] | None = None) -> Value:
    axes = axes_of(range(x.ndim) if axes is None else axes, x.ndim)
    if len(shape) != len(axes):
        raise ValueError(f"shape {shape} does not fit {len(axes)} axes")
    changes = [size - x.shape[axis] for axis, size in zip(axes, shape)]
    before = [change // 2 if change > 0 else -(-change // 2) for change in changes]
    return b.Pad(x, before + [change - first for change, first in zip(changes, before)], None, axes)
