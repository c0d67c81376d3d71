"""Pooling, over a window or over all spatial axes."""
from __future__ import annotations

import functools
import math

import numpy as np
from tinygrad import Tensor, dtypes

from .. import tiny
from ..consts import Const
from ..registry import Context, host_op, op
from .common import in_float32
from .patches import patches, shape_of
from .window import Axis, Ints, Window, sliding_window, transposed_window


def _taps(window: Window) -> tuple[int, ...]:
    return tuple(range(-len(window), 0))


def _spatial(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


def _max(x: Tensor, axes: tuple[int, ...], keepdim: bool = False) -> Tensor:
    """NaN if any element is: tinygrad's own answer depends on where the NaN stands."""
    largest = x.max(axes, keepdim)
    return x.isnan().any(axes, keepdim).where(math.nan, largest) if x.is_floating_point() else largest


def lp_norm(x: Tensor, p: float, axes: tuple[int, ...], keepdim: bool = False) -> Tensor:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    return (x.abs() ** p).sum(axes, keepdim) ** (1 / p)


@op("MaxPool")
def max_pool(x: Tensor, *, ctx: Context, kernel_shape: Ints, strides: Ints = None, dilations: Ints = None,
             pads: Ints = None, auto_pad: str = "NOTSET", ceil_mode: int = 0,
             storage_order: int = 0) -> Tensor | tuple[Tensor, Tensor]:
    batch, channels, *sizes = shape_of(x)
    window = sliding_window(sizes, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad,
                            ceil_mode=ceil_mode)
    seen = patches(x, window, x.dtype.min)
    y = _max(seen, _taps(window))
    if not any(ctx.node.outputs[1:]):
        return y
    area, ones = math.prod(sizes), (1,) * len(sizes)
    places = patches(tiny.to_tensor(np.arange(area, dtype=np.int64).reshape(sizes), x.device), window, area)
    first = ((seen == y.reshape(y.shape + ones)) | seen.isnan()).where(places, area).min(_taps(window))
    if storage_order:
        first = functools.reduce(Tensor.add, (first // math.prod(sizes[i + 1:]) % size * math.prod(sizes[:i])
                                              for i, size in enumerate(sizes)))
    planes = np.arange(batch * channels, dtype=np.int64).reshape(batch, channels, *ones) * area
    return y, first + tiny.to_tensor(planes, x.device)


@op("AveragePool")
@in_float32
def average_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
                 auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0) -> Tensor:
    sizes = shape_of(x)[2:]
    window = sliding_window(sizes, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad,
                            ceil_mode=ceil_mode)
    counts = functools.reduce(np.multiply.outer, [_count(*pair, count_include_pad) for pair in zip(window, sizes)])
    divisor = tiny.to_tensor(np.maximum(counts, 1).astype(tiny.numpy_dtype(x.dtype)), x.device)
    return patches(x, window).sum(_taps(window)) / divisor


def _count(axis: Axis, size: int, include_pad: int) -> np.ndarray:
    """How many taps of each window count. Those that ceil_mode puts beyond the padding never do."""
    low, high = (-axis.before, size + axis.after) if include_pad else (0, size)
    places = np.arange(axis.output)[:, None] * axis.stride + np.arange(axis.kernel) * axis.dilation - axis.before
    return ((low <= places) & (places < high)).sum(axis=1)


@op("LpPool")
@in_float32
def lp_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
            auto_pad: str = "NOTSET", ceil_mode: int = 0, p: float = 2) -> Tensor:
    window = sliding_window(shape_of(x)[2:], kernel_shape, strides=strides, dilations=dilations, pads=pads,
                            auto_pad=auto_pad, ceil_mode=ceil_mode)
    return lp_norm(patches(x, window), p, _taps(window))


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return _max(x, _spatial(x), keepdim=True)


@op("GlobalAveragePool")
@in_float32
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial(x), keepdim=True)


@op("GlobalLpPool")
@in_float32
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return lp_norm(x, p, _spatial(x), keepdim=True)
