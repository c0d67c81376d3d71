"""Pooling over regions of interest."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..parse.dtypes import INT32
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import Attributes, op
from .cast import widen
from .lib.common import check_choice, in_float32
from .lib.elementwise import at_least, at_most, is_nan, where
from .lib.primitives import (
    beside,
    cast,
    check,
    check_allocation,
    check_range,
    dtype_of,
    filled,
    permute,
    read,
    reduce,
    stored,
    take,
)
from .math import absolute, floor
from .shape import concat


class Regions(Attributes):
    """RoiAlign's attributes in all opsets."""

    mode: str = "avg"
    output_height: int = 1
    output_width: int = 1
    sampling_ratio: int = 0
    spatial_scale: float = 1.0

    def __post_init__(self) -> None:
        check_choice("mode", self.mode, ("avg", "max"))
        if min(self.bins) < 1:
            raise ValueError(f"the output's height and width must be positive, got {list(self.bins)}")

    @property
    def bins(self) -> tuple[int, int]:
        return self.output_height, self.output_width


def check_regions(x: Value, rois: Value, columns: int, images: Value) -> None:
    if x.ndim != 4 or rois.shape[1:] != (columns,) or images.shape != rois.shape[:1]:
        raise ValueError(f"it takes images of rank 4, and a row of {columns} numbers and an index for each region")


def is_half_pixel(transform: str) -> bool:
    check_choice("coordinate_transformation_mode", transform, ("half_pixel", "output_half_pixel"))
    return transform == "half_pixel"


def _steps(bins: int, samples: int) -> np.ndarray:
    """For each bin and tap: its sample's place as a fraction of the region, and which of two taps it is."""
    place, sample, tap = np.indices((bins, samples, 2))
    return np.stack([(place + (sample + 0.5) / max(samples, 1)) / bins, tap]).reshape(2, bins, samples * 2)


def _taps(start: Value, extent: Value, steps: Value, size: int) -> tuple[Value, Value]:
    """Linear interpolation along one axis. A sample over a pixel outside the image is zero."""
    position = start + extent * steps[0]
    inside = at_most(at_least(position, 0), size - 1)
    places = floor(inside) + steps[1]
    weights = (1 - (places - inside) * (2 * steps[1] - 1)) * cast(
        (position >= -1) & (position <= size), dtype_of(steps)
    )
    return cast(at_most(where(is_nan(places), 0, places), size - 1), INT32), weights


def _pool(x: Value, corners: Value, extents: Value, images: Value, samples: Sequence[int], attrs: Regions) -> Value:
    """Regions that all take the same number of samples down and across each bin. `x` has its channels last."""
    count, (_, height, width, channels), bins = images.shape[0], x.shape, attrs.bins
    if min(samples) <= 0 or 0 in (count, *x.shape):
        return filled(x, (count, channels, *bins))
    check_allocation(x, 4 * count * channels * math.prod((*bins, *samples)))

    def taps(axis: int, size: int, spread: tuple[int, ...]) -> list[Value]:
        steps, column = beside(x, _steps(bins[axis], samples[axis]), dtype_of(x)), 1 - axis
        found = _taps(corners[:, column, None, None], extents[:, column, None, None], steps, size)
        return [part.reshape((count, *spread)) for part in found]

    rows, row_weights = taps(0, height, (bins[0], 1, -1, 1))
    columns, column_weights = taps(1, width, (1, bins[1], 1, -1))
    index = (cast(images, INT32).reshape((count, 1, 1, 1, 1)) * height + rows) * width + columns
    terms = take(x.reshape((-1, channels)), index) * stored(row_weights * column_weights)[..., None]
    y = reduce("max", terms, 3, 4) if attrs.mode == "max" else reduce("sum", terms, 3, 4) / math.prod(samples)
    return permute(y, (0, 3, 1, 2))


@op("RoiAlign", since=16, symbolic=False)
@in_float32
def roi_align(
    x: Value, rois: Value, images: Value, *, attrs: Regions, coordinate_transformation_mode: str = "half_pixel"
) -> Value:
    check_regions(x, rois, 4, images)
    check_range(images, 0, x.shape[0] - 1, "batch index")
    x, half_pixel = stored(permute(x, (0, 2, 3, 1))), is_half_pixel(coordinate_transformation_mode)
    boxes = cast(rois, dtype_of(x)) * attrs.spatial_scale - (0.5 if half_pixel else 0)
    corners, extents = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]  # in pixels, as (x, y)
    extents = extents if half_pixel else at_least(extents, 1)
    check(extents, lambda extents: ~(absolute(extents) < math.inf), "a region's corners are not finite")
    if attrs.sampling_ratio > 0 or not rois.shape[0]:
        return _pool(x, corners, extents, images, [attrs.sampling_ratio] * 2, attrs)
    samples = np.ceil(read(extents)[:, ::-1] / np.array(attrs.bins, dtype_of(x)))  # they depend on each region's size
    regions = [
        _pool(x, corners[at : at + 1], extents[at : at + 1], images[at : at + 1], list(map(int, counts)), attrs)
        for at, counts in enumerate(samples)
    ]
    return concat(*regions, axis=0)


@op("RoiAlign", since=10)
def roi_align_10(b: Builder, x: Value, rois: Value, images: Value, *, attrs: Regions) -> Value:
    return b.RoiAlign(x, rois, images, **vars(attrs), coordinate_transformation_mode="output_half_pixel")


@op("MaxRoiPool", reads_values=True)
def max_roi_pool(x: Value, rois: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    """It finds where each maximum is in Python, as the size of each window depends on the data."""
    rois, values = read(rois), widen(read(x))
    check_regions(x, rois, 5, images := rois[..., 0].astype(np.int64))
    check_range(images, 0, x.shape[0] - 1, "batch index")
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"pooled_shape must be two positive sizes, got {list(pooled_shape)}")
    scaled = rois[:, 1:].astype(np.float32) * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    offsets, channels = np.arange(values.size).reshape(x.shape), np.arange(x.shape[1])
    best = np.full((len(rois), x.shape[1], *pooled_shape), -1)
    for out, image, (left, top, right, bottom) in zip(best, rois[:, 0], corners):
        rows, columns = _bins(top, bottom, pooled_shape[0]), _bins(left, right, pooled_shape[1])
        for i, j in np.ndindex(*pooled_shape):
            if (seen := values[window := (int(image), slice(None), rows[i], columns[j])]).size:
                out[:, i, j] = offsets[window].reshape(len(seen), -1)[channels, seen.reshape(len(seen), -1).argmax(1)]
    return where(beside(x, best < 0), filled(x, ()), take(x.reshape((values.size,)), beside(x, np.maximum(best, 0))))


def _bins(first: float, last: float, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    return [
        slice(max(int(first + np.floor(low)), 0), max(int(first + np.ceil(high)), 0))
        for low, high in zip(edges, edges[1:])
    ]
