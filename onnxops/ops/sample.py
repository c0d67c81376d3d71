"""Ops that read an image at places given as data."""

from __future__ import annotations

import functools
import itertools
import math
import operator

from ..consts import Const
from ..parse.dtypes import INT32, INT64
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import op
from .interpolation import weights_around
from .lib.common import check_shape, in_float32
from .lib.elementwise import at_least, at_most, is_nan, minimum, multiply_add, where
from .lib.primitives import cast, dtype_of, filled, positions, stored, take, take_along
from .lib.window import Convolution, Ints
from .math import floor, round_to_even
from .resize import blend_type, rounded_to
from .shape import slice_, transpose

_FAR = 2**30  # beyond any image, and within int32
_MANY_CHANNELS = 8  # from here on, it is quicker to put each pixel's channels together first


def _taps(position: Value, size: int, mode: str, padding: str, align_corners: int) -> list[tuple[Value, Value]]:
    """Along one axis, each tap's index, which is -1 where it reads a zero, and its weight."""
    position = stored(at_most(at_least(position, -_FAR), _FAR))
    if mode == "nearest":  # no weight passes a NaN on, and each kind of tensor would cast it to another index
        position = round_to_even(where(is_nan(position), -_FAR, position))
    whole, taps = floor(position), []
    for offset, weight in weights_around(position - whole, mode, -0.75):
        index = cast(whole, INT32) + offset
        if padding == "reflection":
            period = max(2 * size - 2, 1) if align_corners else 2 * size
            index = minimum(index % period, period - int(not align_corners) - index % period)
        inside = (index >= 0) & (index < size)
        taps.append((where(inside, index, -1) if padding == "zeros" else at_least(at_most(index, size - 1), 0), weight))
    return taps


def _interpolate(
    x: Value, places: list[Value], mode: str = "linear", padding: str = "zeros", align_corners: int = 0
) -> Value:
    """Reads [N, C, *sizes] at one [N, 1, P] of positions for each axis, giving [N, C, P]."""
    batch, channels, *sizes = x.shape
    count, area = places[0].shape[2], math.prod(sizes)
    if 0 in x.shape or count == 0:
        return filled(x, (batch, channels, count))
    pixels, by_pixel = x.reshape((batch, channels, area)), channels >= _MANY_CHANNELS
    if by_pixel:
        pixels = stored(transpose(pixels, perm=[0, 2, 1])).reshape((batch * area, channels))
        places = [place.reshape((batch, count, 1)) for place in places]
    terms, wide = [], blend_type(x)
    for taps in itertools.product(*(_taps(*pair, mode, padding, align_corners) for pair in zip(places, sizes))):
        indices, weights = zip(*taps)
        at = sum(cast(at_least(index, 0), INT64) * math.prod(sizes[axis + 1 :]) for axis, index in enumerate(indices))
        values = (
            take(pixels, (at + positions(x, batch, 0, 3) * area).reshape((batch, count)))
            if by_pixel
            else take_along(pixels, at, 2)
        )
        values = where(functools.reduce(operator.or_, indices) < 0, filled(x, ()), values)
        terms.append(
            values if mode == "nearest" else cast(values, wide) * cast(functools.reduce(operator.mul, weights), wide)
        )
    y = rounded_to(functools.reduce(operator.add, terms), dtype_of(x))
    return transpose(y, perm=[0, 2, 1]) if by_pixel else y


@op("GridSample", since=16)
@in_float32
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2  # opset 16 says bilinear and bicubic
    if mode not in ("nearest", "linear", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"mode {mode!r} or padding_mode {padding_mode!r} is unknown")
    if grid.ndim != x.ndim or rank < 1 or (grid.shape[0], grid.shape[-1]) != (x.shape[0], rank):
        raise ValueError(f"the grid must have the input's rank and batch, and {rank} coordinates for each place")
    flat = (x.shape[0], 1, math.prod(grid.shape[1:-1]))
    halves = [(slice_(grid, [at], [at + 1], [-1]).reshape(flat) + 1) * 0.5 for at in reversed(range(rank))]
    places = [half * (size - 1) if align_corners else half * size - 0.5 for half, size in zip(halves, x.shape[2:])]
    return _interpolate(x, places, mode, padding_mode, align_corners).reshape((*x.shape[:2], *grid.shape[1:-1]))


@op("AffineGrid", since=20)
@in_float32
def affine_grid(theta: Value, size: Const[list[int]], *, align_corners: int = 0) -> Value:
    rank = len(size) - 2
    if rank < 1 or theta.shape != (size[0], rank, rank + 1) or min(size) < 0:
        raise ValueError(f"theta has shape {theta.shape}, which does not fit the size {size}")
    *slopes, grid = (theta[:, :, at : at + 1].reshape((size[0], *(1,) * rank, rank)) for at in range(rank + 1))
    for at, (slope, count) in enumerate(zip(slopes, size[:1:-1])):
        steps = cast(positions(theta, count, 0, at + 2), dtype_of(theta)) * 2
        grid = multiply_add(slope, (steps / max(count - 1, 1) if align_corners else (steps + 1) / count) - 1, grid)
    return grid


@op("DeformConv", since=19)
@in_float32
def deform_conv(
    b: Builder,
    x: Value,
    w: Value,
    offset: Value,
    bias: Value = None,
    mask: Value = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Value:
    attrs = Convolution(group=group, kernel_shape=kernel_shape, strides=strides, dilations=dilations, pads=pads)
    window = attrs.window(x.shape, w.shape)
    (batch, channels, *sizes), outputs = x.shape, [axis.output for axis in window]
    rank, taps, images = len(window), math.prod(w.shape[2:]), batch * offset_group
    if offset_group < 1 or channels % offset_group != 0:
        raise ValueError(f"offset_group {offset_group} does not divide {channels} channels")
    check_shape("offset", offset, [batch, offset_group * taps * rank, *outputs])
    check_shape("mask", mask, [batch, offset_group * taps, *outputs])
    offset = offset.reshape((images, *w.shape[2:], rank, *outputs))
    flat, places = (images, 1, taps * math.prod(outputs)), []
    for at, axis in enumerate(window):
        usual = (
            positions(x, axis.kernel, at, 2 * rank + 1) * axis.dilation
            + positions(x, axis.output, at, rank) * axis.stride
            - axis.before
        )
        places.append((slice_(offset, [at], [at + 1], [1 + rank]) + cast(usual, dtype_of(x))).reshape(flat))
    seen = _interpolate(x.reshape((images, channels // offset_group, *sizes)), places)
    seen = stored(seen if mask is None else seen * mask.reshape(flat)).reshape((batch, channels * taps, *outputs))
    return b.Conv(seen, b.Reshape(w, [w.shape[0], w.shape[1] * taps, *[1] * rank], allowzero=1), bias, group=group)
