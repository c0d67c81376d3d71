"""Pooling over regions of interest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ..core.builder import Builder
from ..core.graph import Value
from ..core.registry import composite, host_op, op
from ..system import limits
from .lib.common import dtype_of, in_float32
from .lib.either import beside, check_range, take


def _check(x: Any, rois: Any, columns: int, images: Any) -> None:
    if x.ndim != 4 or rois.shape[1:] != (columns,) or images.shape != rois.shape[:1]:
        raise ValueError(f"it takes images of rank 4, and a row of {columns} numbers and an index for each region")
    check_range(images, 0, x.shape[0] - 1, "batch index")


def _boxes(rois: Any, scale: float, transform: str, mode: str, bins: Sequence[int]) -> tuple[Any, Any]:
    """Each region's corner and extent, in pixels and as (x, y)."""
    if mode not in ("avg", "max") or transform not in ("half_pixel", "output_half_pixel"):
        raise ValueError(f"mode {mode!r} or coordinate_transformation_mode {transform!r} is unknown")
    if min(bins) < 1:
        raise ValueError(f"the output's height and width must be positive, got {list(bins)}")
    corners = rois * scale - (0.5 if transform == "half_pixel" else 0)
    extents = corners[:, 2:] - corners[:, :2]
    return corners[:, :2], extents if transform == "half_pixel" else extents.clip(1, None)


def _steps(bins: int, samples: int) -> np.ndarray:
    """For each bin and tap: its sample's place as a fraction of the region, and which of two taps it is."""
    place, sample, tap = np.indices((bins, samples, 2))
    return np.stack([(place + (sample + 0.5) / max(samples, 1)) / bins, tap]).reshape(2, bins, samples * 2)


def _taps(start: Any, extent: Any, steps: Any, size: int) -> tuple[Any, Any]:
    """Linear interpolation along one axis, on arrays or Tensors. A sample over a pixel outside the image is zero."""
    position = start + extent * steps[0]
    inside = position.clip(0, size - 1)
    places = inside // 1 + steps[1]
    distance = places - inside
    return places.clip(0, size - 1), (1 - distance * (2 * steps[1] - 1)) * ((position >= -1) & (position <= size))


@op("RoiAlign", since=16)
@in_float32
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> Tensor:
    if sampling_ratio <= 0 or 0 in x.shape + rois.shape:
        return NotImplemented  # with no ratio, the count of samples depends on each region's size
    _check(x, rois, 4, images)
    _, channels, height, width = map(int, x.shape)
    corners, extents = _boxes(rois, spatial_scale, coordinate_transformation_mode, mode, (output_height, output_width))

    def taps(axis: int, bins: int, size: int) -> tuple[Tensor, Tensor]:
        steps = beside(x, _steps(bins, sampling_ratio), dtype_of(x))
        places, weights = _taps(corners[:, axis, None, None], extents[:, axis, None, None], steps, size)
        spread = (-1, bins, 1, 2 * sampling_ratio, 1) if axis else (-1, 1, bins, 1, 2 * sampling_ratio)
        return places.cast(dtypes.int32).reshape(spread), weights.reshape(spread)

    (rows, row_weights), (columns, column_weights) = taps(1, output_height, height), taps(0, output_width, width)
    index = (images.cast(dtypes.int32).reshape(-1, 1, 1, 1, 1) * height + rows) * width + columns
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels)
    terms = take(pixels, index) * (row_weights * column_weights).contiguous().unsqueeze(-1)
    return (terms.max((3, 4)) if mode == "max" else terms.sum((3, 4)) / sampling_ratio**2).permute(0, 3, 1, 2)


@host_op("RoiAlign", since=16)
def roi_align_on_host(
    x: np.ndarray,
    rois: np.ndarray,
    images: np.ndarray,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str = "half_pixel",
) -> np.ndarray:
    _check(x, rois, 4, images)
    bins, wide = (output_height, output_width), np.result_type(x.dtype, np.float32)
    corners, extents = _boxes(rois.astype(wide), spatial_scale, coordinate_transformation_mode, mode, bins)
    if not np.isfinite(extents).all():
        raise ValueError("a region's corners are not finite")
    y = np.zeros((len(rois), x.shape[1], *bins), x.dtype)
    for out, image, corner, extent in zip(y, images, corners[:, ::-1], extents[:, ::-1]):
        counts = [max(sampling_ratio, 0) or int(np.ceil(length / count)) for length, count in zip(extent, bins)]
        if min(counts) <= 0 or not x.size:
            continue
        limits.check_allocation(4 * counts[0] * counts[1] * out.size * wide.itemsize)
        (rows, row_weights), (columns, column_weights) = (
            _taps(corner[i], extent[i], _steps(bins[i], counts[i]).astype(wide), x.shape[2 + i]) for i in range(2)
        )
        pixels = x[image][:, rows.astype(int)[:, None, :, None], columns.astype(int)[:, None, :]]
        terms = pixels * (row_weights[:, None, :, None] * column_weights[:, None, :])
        out[...] = terms.max((3, 4)) if mode == "max" else terms.sum((3, 4)) / np.prod(counts)
    return y


@composite("RoiAlign", since=10)
def roi_align_10(
    b: Builder,
    x: Value,
    rois: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    return b.RoiAlign(
        x,
        rois,
        images,
        mode=mode,
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=sampling_ratio,
        spatial_scale=spatial_scale,
        coordinate_transformation_mode="output_half_pixel",
    )


@host_op("MaxRoiPool")
def max_roi_pool(
    x: np.ndarray, rois: np.ndarray, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> np.ndarray:
    """On the host, as the size of each window depends on the data."""
    _check(x, rois, 5, rois[..., 0])
    if len(pooled_shape) != 2 or min(pooled_shape) < 1:
        raise ValueError(f"pooled_shape must be two positive sizes, got {list(pooled_shape)}")
    scaled = rois[:, 1:].astype(np.float32) * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled))
    y = np.zeros((len(rois), x.shape[1], *pooled_shape), x.dtype)
    for out, image, (left, top, right, bottom) in zip(y, rois[:, 0], corners):
        rows, columns = _bins(top, bottom, pooled_shape[0]), _bins(left, right, pooled_shape[1])
        for i, j in np.ndindex(*pooled_shape):
            if (seen := x[int(image), :, rows[i], columns[j]]).size:
                out[:, i, j] = seen.max((1, 2))
    return y


def _bins(first: float, last: float, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    return [
        slice(max(int(first + np.floor(low)), 0), max(int(first + np.ceil(high)), 0))
        for low, high in zip(edges, edges[1:])
    ]
