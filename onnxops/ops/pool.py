"""Pooling, over a window or over all spatial axes."""
from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from tinygrad import Tensor

from ..core.builder import Builder
from ..core.consts import Const
from ..core.graph import Value
from ..core.registry import Context, composite, op
from .lib.common import dtype_of, in_float32
from .lib.composite import like
from .lib.either import beside, check_range, filled, positions
from .lib.patches import patches, shape_of
from .lib.special import absolute
from .lib.window import Axis, Ints, Window, sliding_window, transposed_window
from .reduce import largest
from .scatter import scatter_elements


def _taps(window: Window) -> tuple[int, ...]:
    """The kernel's axes in a Tensor of patches."""
    return tuple(range(2 + len(window), 2 + 2 * len(window)))


def _powers(x: Tensor, p: float) -> Tensor:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    return (absolute(x) ** p).contiguous()


@op("MaxPool")
def max_pool(x: Tensor, *, ctx: Context, kernel_shape: Ints, strides: Ints = None, dilations: Ints = None,
             pads: Ints = None, auto_pad: str = "NOTSET", ceil_mode: int = 0,
             storage_order: int = 0) -> Tensor | tuple[Tensor, Tensor]:
    batch, channels, *sizes = shape_of(x)
    window = sliding_window(sizes, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad,
                            ceil_mode=ceil_mode)
    seen = patches(x, window, x.dtype.min)
    peaks = largest(seen, _taps(window))
    y = peaks.flatten(1 + len(window))
    if not any(ctx.node.outputs[1:]):
        return y
    area = math.prod(sizes)
    places = patches(positions(x, area).reshape(sizes), window, area)
    first = ((seen == peaks) | seen.isnan()).where(places, area).min(_taps(window)).contiguous()
    if storage_order:
        first = functools.reduce(Tensor.add, (first // math.prod(sizes[i + 1:]) % size * math.prod(sizes[:i])
                                              for i, size in enumerate(sizes)))
    return y, first + positions(x, batch * channels).reshape(batch, channels, *[1] * len(sizes)) * area


@op("MaxUnpool", since=9)
def max_unpool(x: Tensor, indices: Tensor, output_shape: Const[list[int] | None] = None, *, kernel_shape: Ints,
               strides: Ints = None, pads: Ints = None) -> Tensor:
    if not output_shape:
        window = transposed_window(shape_of(x)[2:], kernel_shape, strides=strides, pads=pads)
        output_shape = [*shape_of(x)[:2], *(axis.output for axis in window)]
    if len(output_shape) != x.ndim or min(output_shape) < 0 or indices.shape != x.shape:
        raise ValueError(f"the indices or the output's shape, {output_shape}, do not fit the input")
    size = math.prod(output_shape)
    check_range(indices, 0, size - 1, "index")
    return scatter_elements(filled(x, [size]), indices.flatten(), x.flatten()).reshape(output_shape)


@op("AveragePool")
@in_float32
def average_pool(x: Tensor, *, kernel_shape: Ints, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
                 auto_pad: str = "NOTSET", ceil_mode: int = 0, count_include_pad: int = 0) -> Tensor:
    sizes = shape_of(x)[2:]
    window = sliding_window(sizes, kernel_shape, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad,
                            ceil_mode=ceil_mode)
    counts = functools.reduce(np.multiply.outer, [_count(*pair, count_include_pad) for pair in zip(window, sizes)])
    return patches(x, window).sum(_taps(window)) / beside(x, np.maximum(counts, 1), dtype_of(x))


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
    return patches(_powers(x, p), window).sum(_taps(window)) ** (1 / p)


def _over_image(reduction: Callable[..., Value], x: Value) -> Value:
    return reduction(x, list(range(2, x.ndim)), noop_with_empty_axes=1)


@composite("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return _over_image(b.ReduceMax, x)


@composite("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return _over_image(b.ReduceMean, x)


@composite("GlobalLpPool")
@in_float32
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    return b.Pow(_over_image(b.ReduceSum, b.Pow(b.Abs(x), like(b, p, x))), like(b, 1 / p, x))
