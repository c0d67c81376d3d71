"""Which elements Resize reads and how it weighs them, as a table for each axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..parse.dtypes import FLOAT32, FLOAT64
from ..parse.graph import Value
from ..registry import Attributes
from ..system import limits
from .lib.common import axes_of, check_choice
from .lib.elementwise import at_least, where
from .lib.primitives import cast
from .math import ceil, floor, round_to_even

# Where output x of `length` lies among `size` inputs. These, and the two functions after them, work on arrays and on
# traced values.
SOURCES: dict[str, Callable[[Value, Value, Value, Value], Value]] = {
    "half_pixel": lambda x, size, length, scale: (x + 0.5) / scale - 0.5,
    "half_pixel_symmetric": lambda x, size, length, scale: (size - length / scale) / 2 + (x + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda x, size, length, scale: where(length > 1, (x + 0.5) / scale - 0.5, x),
    "tf_half_pixel_for_nn": lambda x, size, length, scale: (x + 0.5) / scale,
    "asymmetric": lambda x, size, length, scale: x / scale,
    "align_corners": lambda x, size, length, scale: x * (size - 1) / at_least(length - 1, 1),
}
ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
    "by_scale": floor,
}
Floats = Sequence[float] | None
_CROP = "tf_crop_and_resize"
RADII = {"nearest": 0, "linear": 1, "cubic": 2}


def nearest(source: Value, mode: str, by_scales: bool, shrinks: bool) -> Value:
    snapped = cast(round_to_even(source * 1e9) / 1e9, FLOAT32 if by_scales else FLOAT64)  # undo the scale's rounding
    return ROUNDINGS["ceil" if mode == "by_scale" and shrinks else mode](snapped)


def weights_around(fraction: Value, mode: str, a: float) -> list[tuple[int, Value]]:
    """Each tap's offset from the pixel that lies `fraction` before a position, and its weight."""
    if mode != "cubic":
        return [(0, 1 - fraction), (1, fraction)] if mode == "linear" else [(0, 1)]
    return [
        (-1, _far(1 + fraction, a)),
        (0, _near(fraction, a)),
        (1, _near(1 - fraction, a)),
        (2, _far(2 - fraction, a)),
    ]


def _near(distance: Value, a: float) -> Value:
    """Keys' cubic filter up to a distance of 1. `_far` is for one from 1 to 2."""
    return ((a + 2) * distance - (a + 3)) * distance * distance + 1


def _far(distance: Value, a: float) -> Value:
    return (((distance - 5) * distance + 8) * distance - 4) * a


class Table(NamedTuple):
    """Output `i` is the sum of `weights[i] * x[indices[i]]`, or the extrapolation value where `outside[i]`."""

    indices: np.ndarray  # [output, taps], int32, all in range
    weights: np.ndarray  # [output, taps], float64
    outside: np.ndarray  # [output], bool


class Resizing(Attributes):
    mode: str = "nearest"
    nearest_mode: str = "round_prefer_floor"
    coordinate_transformation_mode: str = "half_pixel"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    extrapolation_value: float = 0.0
    antialias: int = 0
    axes: Sequence[int] | None = None
    keep_aspect_ratio_policy: str = "stretch"

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, RADII)
        check_choice("nearest_mode", self.nearest_mode, ROUNDINGS)
        check_choice("coordinate_transformation_mode", self.coordinate_transformation_mode, [*SOURCES, _CROP])


def resize_tables(
    shape: Sequence[int], roi: Floats, scales: Floats, sizes: Sequence[int] | None, attrs: Resizing
) -> dict[int, Table]:
    """A table for each axis that changes. They may be applied in any order."""
    crops, axes = attrs.coordinate_transformation_mode == _CROP, axes_of(attrs.axes or range(len(shape)), len(shape))
    if not (crops and roi):
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    if len(roi) != 2 * len(axes):
        raise ValueError(f"roi has {len(roi)} values for {len(axes)} axes")
    targets = _targets([shape[axis] for axis in axes], scales, sizes, attrs.keep_aspect_ratio_policy)
    limits.check_allocation(64 * max((length for length, _ in targets), default=0))
    tables = {}
    for axis, (length, scale), start, end in zip(axes, targets, roi, roi[len(axes) :]):
        size = shape[axis]
        if (length, scale, start, end) == (size, 1, 0, 1):
            continue
        size, length, scale = int(size), int(length), float(scale)  # torch's sizes may be symbols
        if length and not size:
            raise ValueError(f"axis {axis} is empty, and cannot be resized to {length}")
        source = np.arange(length, dtype=np.float64)
        if crops:
            source = (
                (start + (end - start) * (source / (length - 1) if length > 1 else source + 0.5)) * (size - 1)
            ).round(9)
        elif length:
            source = SOURCES[attrs.coordinate_transformation_mode](source, size, length, scale)
        if attrs.mode == "nearest":
            places = nearest(source, attrs.nearest_mode, bool(scales), scale < 1).astype(float)[:, None]
            weights = np.ones((length, 1))
        else:
            squeeze = min(scale, 1) if attrs.antialias and length else 1
            places, weights = _filter(source, attrs.mode, attrs.cubic_coeff_a, squeeze)
            if attrs.exclude_outside:
                weights = weights * ((places >= 0) & (places < size))
            totals = weights.sum(axis=1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
            if attrs.antialias:  # its rows are padded to one length, with taps that must not spread a NaN
                places = np.where(weights == 0, source.round()[:, None], places)
        outside = ((source < 0) | (source > size - 1)) & crops
        tables[axis] = Table(places.clip(0, size - 1).astype(np.int32), weights, outside)
    return tables


def _targets(shape: Sequence[int], scales: Floats, sizes: Sequence[int] | None, policy: str) -> list[tuple[int, float]]:
    """Each axis's new length and its scale."""
    if bool(scales) == bool(sizes):
        raise ValueError("exactly one of scales and sizes must be given")
    if len(scales or sizes or ()) != len(shape):
        raise ValueError(f"{list(scales or sizes or ())} is not one value for each of {len(shape)} axes")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales must be positive, got {list(scales)}")
        # In float32, as the scale is: 10 * 0.7 must be 7.
        return [
            (size if scale == 1 else int(np.float32(size) * np.float32(scale)), scale)
            for size, scale in zip(shape, scales)
        ]
    assert sizes
    if min(sizes) < 0:
        raise ValueError(f"sizes must not be negative, got {list(sizes)}")
    ratios = [length / size if size else 1.0 for length, size in zip(sizes, shape)]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    check_choice("keep_aspect_ratio_policy", policy, ("not_larger", "not_smaller"))
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * size + 0.5), scale) for size in shape]


def _filter(source: np.ndarray, mode: str, a: float, squeeze: float) -> tuple[np.ndarray, np.ndarray]:
    """The places around each source and their weights. A `squeeze` below 1 widens the filter."""
    reach = math.ceil(RADII[mode] / squeeze)
    places = np.floor(source)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(places - source[:, None]) * squeeze
    if mode == "linear":
        return places, np.maximum(1 - distance, 0)
    return places, np.select([distance <= 1, distance < 2], [_near(distance, a), _far(distance, a)])
