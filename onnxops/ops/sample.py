"""Ops that read an image at places given as data."""
from __future__ import annotations

import math
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ..core.consts import Const
from ..core.graph import Value
from ..core.registry import algebra, op
from .conv import conv
from .lib.common import cast, dtype_of, in_float32
from .lib.either import beside, filled, positions, take
from .lib.interpolation import cubic
from .lib.patches import shape_of
from .lib.primitives import multiply_add
from .lib.window import Ints, conv_window
from .resize import blendable, rounded_to

_FAR = 2 ** 30  # beyond any image, and within int32


def _table(values: Any, like: Tensor) -> Tensor:
    return beside(like, values, dtype_of(like))


def _taps(position: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """The indices around each position and their weights, along a new last axis."""
    position = position.clip(-_FAR, _FAR).unsqueeze(-1)
    if mode == "nearest":
        return position.round().cast(dtypes.int32), position.const_like(1)
    places = position.floor() + _table([0, 1] if mode == "linear" else [-1, 0, 1, 2], position)
    distance = (position.floor() - places + (position - position.floor())).abs()
    weights = 1 - distance if mode == "linear" else (distance < 1).where(*cubic(distance, -0.75))
    return places.cast(dtypes.int32), weights


def _into_image(index: Tensor, size: int, padding: str, align_corners: int) -> Tensor:
    """Brings indices into the image, unless `padding` is zeros."""
    if padding == "reflection":
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        return (index % period).minimum(period - (not align_corners) - index % period)
    return index.clip(0, size - 1) if padding == "border" else index


def _interpolate(x: Tensor, positions: list[Tensor], mode: str = "linear", padding: str = "zeros",
                 align_corners: int = 0) -> Tensor:
    """Reads [N, C, *sizes] at one [N, P] of positions for each axis, giving [N, C, P]."""
    batch, channels, *sizes = shape_of(x)
    if x.numel() == 0 or positions[0].numel() == 0:
        return filled(x, (batch, channels, shape_of(positions[0])[1]))
    row = beside(x, np.arange(batch).reshape(batch, 1, 1), np.int32)
    weight, inside = row.const_like(1).cast(positions[0].dtype), row.const_like(1).bool()
    for position, size in zip(positions, sizes):  # every tap so far, with every tap of this axis
        index, share = (t.unsqueeze(-2) for t in _taps(position, mode))
        index = _into_image(index, size, padding, align_corners)
        row = (row.unsqueeze(-1) * size + index.clip(0, size - 1)).flatten(-2)
        inside = (inside.unsqueeze(-1) & (index >= 0) & (index < size)).flatten(-2)
        weight = (weight.unsqueeze(-1) * share).flatten(-2)
    pixels = x.flatten(2).transpose(1, 2).reshape(-1, channels)
    values = take(pixels, inside.where(row, batch * math.prod(sizes)))  # a row out of range reads as zeros
    if mode == "nearest":
        return values.squeeze(2).transpose(1, 2)
    values = blendable(values)
    blend = (values * weight.cast(values.dtype).contiguous().unsqueeze(-1)).sum(2)
    return rounded_to(blend, dtype_of(x)).transpose(1, 2)


@op("GridSample", since=16)
@in_float32
def grid_sample(x: Tensor, grid: Tensor, *, mode: str = "linear", padding_mode: str = "zeros",
                align_corners: int = 0) -> Tensor:
    mode = mode.removeprefix("bi")  # opset 16's names
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"mode {mode!r} or padding_mode {padding_mode!r} is unknown")
    if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
        raise ValueError(f"the grid must have the input's rank and batch, and {x.ndim - 2} coordinates for each place")
    unit = (grid + 1).flatten(1, -2)
    positions = [unit[..., -1 - i] * ((size - 1) / 2) if align_corners else unit[..., -1 - i] * (size / 2) - 0.5
                 for i, size in enumerate(shape_of(x)[2:])]
    y = _interpolate(x, [p.contiguous() for p in positions], mode, padding_mode, align_corners)
    return y.reshape(x.shape[:2] + grid.shape[1:-1])


@algebra("AffineGrid", since=20)
@in_float32
def affine_grid(theta: Value, size: Const[list[int]], *, align_corners: int = 0) -> Value:
    rank = len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1) or min(size) < 0:
        raise ValueError(f"theta has shape {theta.shape}, which does not fit the size {size}")
    *slopes, grid = (theta[:, :, at:at + 1].reshape((size[0], *(1,) * rank, rank)) for at in range(rank + 1))
    for at, (slope, count) in enumerate(zip(slopes, size[:1:-1])):
        steps = cast(positions(theta, count, 0, at + 2), dtype_of(theta)) * 2
        grid = multiply_add(slope, (steps / max(count - 1, 1) if align_corners else (steps + 1) / count) - 1, grid)
    return grid


@op("DeformConv", since=19)
@in_float32
def deform_conv(x: Tensor, w: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None, *,
                group: int = 1, offset_group: int = 1, kernel_shape: Ints = None, strides: Ints = None,
                dilations: Ints = None, pads: Ints = None) -> Tensor:
    window = conv_window(shape_of(x), shape_of(w), group=group, kernel_shape=kernel_shape, strides=strides,
                         dilations=dilations, pads=pads)
    batch, channels, *sizes = shape_of(x)
    outputs = [axis.output for axis in window]
    rank, taps, area, images = len(window), math.prod(w.shape[2:]), math.prod(outputs), batch * offset_group
    if offset_group < 1 or channels % offset_group:
        raise ValueError(f"offset_group {offset_group} does not divide {channels} channels")
    for name, given, each in (("offset", offset, rank), ("mask", mask, 1)):
        if given is not None and given.shape != (shape := (batch, offset_group * taps * each, *outputs)):
            raise ValueError(f"{name} has shape {given.shape}, not {shape}")
    grid = np.indices([*shape_of(w)[2:], *outputs]).reshape(2, rank, taps * area)
    offset = offset.reshape(images, taps, rank, area)
    positions = [offset[:, :, i].flatten(1) + _table(tap * axis.dilation + place * axis.stride - axis.before, x)
                 for i, (axis, tap, place) in enumerate(zip(window, *grid))]
    seen = _interpolate(x.reshape(images, channels // offset_group, *sizes), positions)
    seen = seen if mask is None else seen * mask.reshape(images, 1, taps * area)
    return conv(seen.contiguous().reshape(batch, channels * taps, *outputs),
                w.reshape(w.shape[0], w.shape[1] * taps, *[1] * rank), bias, group=group)
