"""Which elements Resize reads and how it weighs them, as a table for each axis. No Tensors here."""
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...system import limits
from .common import axes_of

_ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5), "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor, "ceil": np.ceil}
_RADII = {"linear": 1, "cubic": 2}
# What Upsample, and Resize before opset 11, do in today's terms. They round up when they shrink, else down.
OLD_RULES: dict[str, Any] = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "by_scale"}


class Table(NamedTuple):
    """Output `i` is the sum of `weights[i] * x[indices[i]]`, or the extrapolation value where `outside[i]`."""
    indices: np.ndarray  # [output, taps], int32, all in range
    weights: np.ndarray  # [output, taps], float64
    outside: np.ndarray  # [output], bool


def resize_tables(shape: Sequence[int], roi: Sequence[float] | None, scales: Sequence[float] | None,
                  sizes: Sequence[int] | None, *, mode: str = "nearest", nearest_mode: str = "round_prefer_floor",
                  coordinate_transformation_mode: str = "half_pixel", cubic_coeff_a: float = -0.75,
                  exclude_outside: int = 0, antialias: int = 0, axes: Sequence[int] | None = None,
                  keep_aspect_ratio_policy: str = "stretch") -> dict[int, Table]:
    """A table for each axis that changes. They may be applied in any order."""
    if mode != "nearest" and mode not in _RADII:
        raise ValueError(f"mode {mode!r} is unknown")
    if nearest_mode not in (*_ROUNDINGS, "by_scale"):
        raise ValueError(f"nearest_mode {nearest_mode!r} is unknown")
    axes = axes_of(axes or range(len(shape)), len(shape))
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    if not (crops and roi):
        roi = [0.0] * len(axes) + [1.0] * len(axes)
    if len(roi) != 2 * len(axes):
        raise ValueError(f"roi has {len(roi)} values for {len(axes)} axes")
    targets = _targets([shape[axis] for axis in axes], scales, sizes, keep_aspect_ratio_policy)
    limits.check_allocation(64 * max((length for length, _ in targets), default=0))
    tables = {}
    for axis, (length, scale), start, end in zip(axes, targets, roi, roi[len(axes):]):
        size = shape[axis]
        if (length, scale, start, end) == (size, 1, 0, 1):
            continue
        if length and not size:
            raise ValueError(f"axis {axis} is empty, and cannot be resized to {length}")
        source = _source(coordinate_transformation_mode, size, length, scale, start, end)
        if mode == "nearest":
            snapped = source.round(9).astype(np.float32 if scales else np.float64)  # undo the scale's own rounding
            rounding = nearest_mode if nearest_mode != "by_scale" else "ceil" if scale < 1 else "floor"
            places, weights = _ROUNDINGS[rounding](snapped).astype(np.float64)[:, None], np.ones((length, 1))
        else:
            places, weights = _filter(source, mode, cubic_coeff_a, min(scale, 1) if antialias and length else 1)
            if exclude_outside:
                weights = weights * ((places >= 0) & (places < size))
            totals = weights.sum(axis=1, keepdims=True)
            weights = weights / np.where(totals == 0, 1, totals)
            if antialias:  # its rows are padded to one length, with taps that must not spread a NaN
                places = np.where(weights == 0, source.round()[:, None], places)
        outside = ((source < 0) | (source > size - 1)) & crops
        tables[axis] = Table(places.clip(0, size - 1).astype(np.int32), weights, outside)
    return tables


def cubic(distance: Any, a: float) -> tuple[Any, Any]:
    """Keys' cubic filter, on arrays or Tensors: its value for a distance up to 1, and for one from 1 to 2."""
    return (((a + 2) * distance - (a + 3)) * distance * distance + 1,
            (((distance - 5) * distance + 8) * distance - 4) * a)


def _targets(shape: Sequence[int], scales: Sequence[float] | None, sizes: Sequence[int] | None,
             policy: str) -> list[tuple[int, float]]:
    """Each axis's new length and its scale."""
    if bool(scales) == bool(sizes):
        raise ValueError("exactly one of scales and sizes must be given")
    if len(scales or sizes or ()) != len(shape):
        raise ValueError(f"{list(scales or sizes or ())} is not one value for each of {len(shape)} axes")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales must be positive, got {list(scales)}")
        # In float32, as the scale is: 10 * 0.7 must be 7.
        return [(size if scale == 1 else int(np.float32(size) * np.float32(scale)), scale)
                for size, scale in zip(shape, scales)]
    assert sizes
    if min(sizes) < 0:
        raise ValueError(f"sizes must not be negative, got {list(sizes)}")
    ratios = [length / size if size else 1.0 for length, size in zip(sizes, shape)]
    if policy == "stretch":
        return list(zip(sizes, ratios))
    if policy not in ("not_larger", "not_smaller"):
        raise ValueError(f"keep_aspect_ratio_policy {policy!r} is unknown")
    scale = min(ratios) if policy == "not_larger" else max(ratios)
    return [(int(scale * size + 0.5), scale) for size in shape]


def _source(transform: str, size: int, length: int, scale: float, start: float, end: float) -> np.ndarray:
    """Where each of `length` outputs lies among `size` inputs."""
    x = np.arange(length, dtype=np.float64)
    if length == 0:
        return x
    match transform:
        case "half_pixel":
            return (x + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return (size - length / scale) / 2 + (x + 0.5) / scale - 0.5
        case "pytorch_half_pixel":
            return (x + 0.5) / scale - 0.5 if length > 1 else x
        case "tf_half_pixel_for_nn":
            return (x + 0.5) / scale
        case "asymmetric":
            return x / scale
        case "align_corners":
            return x * (size - 1) / max(length - 1, 1)
        case "tf_crop_and_resize":
            return ((start + (end - start) * (x / (length - 1) if length > 1 else x + 0.5)) * (size - 1)).round(9)
    raise ValueError(f"coordinate_transformation_mode {transform!r} is unknown")


def _filter(source: np.ndarray, mode: str, a: float, squeeze: float) -> tuple[np.ndarray, np.ndarray]:
    """The places around each source and their weights. A `squeeze` below 1 widens the filter."""
    reach = math.ceil(_RADII[mode] / squeeze)
    places = np.floor(source)[:, None] + np.arange(1 - reach, 1 + reach)
    distance = np.abs(places - source[:, None]) * squeeze
    if mode == "linear":
        return places, np.maximum(1 - distance, 0)
    return places, np.select([distance <= 1, distance < 2], cubic(distance, a))
