"""Pooling, over a window or over all spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable

from ..consts import Const
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import Context, op
from .lib.common import in_float32, in_range, like
from .lib.elementwise import at_least, equal, is_nan, where
from .lib.primitives import cast, dtype_of, filled, limits_of, positions, stored
from .lib.window import Axis, Ints, Pooling, Sliding, Window, patches
from .math import whole_quotient
from .norm import p_norm


def _taps(window: Window) -> list[int]:
    """The kernel's axes among those of the patches."""
    return list(range(-len(window), 0))


@op("Pool", domain="onnxops")
def pool(b: Builder, x: Value, *, window: Window, sums: bool) -> Value:
    """The sum of each window, or its largest element."""
    seen = patches(b, x, tuple(map(Axis._make, window)), 0 if sums else limits_of(dtype_of(x))[0])
    return (b.ReduceSum if sums else b.ReduceMax)(seen, _taps(window), keepdims=0)


@op("MaxPool", typed_like=(0, None))
def max_pool(b: Builder, x: Value, *, attrs: Pooling, storage_order: int = 0, ctx: Context) -> Value:
    batch, channels, *sizes = x.shape
    window = attrs.window(x.shape)
    y = b.Pool(x, domain="onnxops", window=window, sums=False)
    if not any(ctx.node.outputs[1:]):
        return y
    area, seen = math.prod(sizes), patches(b, x, window)
    places = patches(b, positions(x, area).reshape(tuple(sizes)), window, -1)
    found = (equal(seen, b.Unsqueeze(y, _taps(window))) | is_nan(seen)) & (places >= 0)
    first = stored(b.ReduceMin(where(found, places, area), _taps(window), keepdims=0))
    if storage_order:
        digits = [b.Mod(b.Div(first, math.prod(sizes[at + 1 :])), size) for at, size in enumerate(sizes)]
        first = b.Sum(*(b.Mul(digit, math.prod(sizes[:at])) for at, digit in enumerate(digits)))
    return y, first + positions(x, batch * channels).reshape((batch, channels, *[1] * len(sizes))) * area


@op("MaxUnpool", since=9)
def max_unpool(
    b: Builder,
    x: Value,
    indices: Value,
    output_shape: Const[list[int] | None] = None,
    *,
    kernel_shape: Ints,
    strides: Ints = None,
    pads: Ints = None,
) -> Value:
    if not output_shape:
        window = Sliding(kernel_shape=kernel_shape, strides=strides, pads=pads).transposed(x.shape[2:])
        output_shape = [*x.shape[:2], *(axis.output for axis in window)]
    if len(output_shape) != x.ndim or min(output_shape) < 0 or indices.shape != x.shape:
        raise ValueError(f"the indices or the output's shape, {output_shape}, do not fit the input")
    size, flat = math.prod(output_shape), (math.prod(x.shape),)
    places = in_range(b, indices, size, "index").reshape(flat)
    return b.ScatterElements(filled(x, [size]), places, x.reshape(flat)).reshape(tuple(output_shape))


@op("AveragePool")
@in_float32
def average_pool(b: Builder, x: Value, *, attrs: Pooling, count_include_pad: int = 0) -> Value:
    window = attrs.window(x.shape)
    count = 1
    for at, (size, axis) in enumerate(zip(x.shape[2:], window)):
        taps, (low, high) = axis.kernel, (-axis.before, size + axis.after) if count_include_pad else (0, size)
        # Taps outside [low, high) do not count.
        if attrs.ceil_mode or not count_include_pad and (axis.before or axis.after):
            start = positions(x, axis.output, at, len(window)) * axis.stride - axis.before
            for overhang in (low - start, start + axis.span - high):
                taps = at_least(taps - whole_quotient(at_least(overhang, 0) + (axis.dilation - 1), axis.dilation), 1)
        count = count * taps
    sums = b.Pool(x, domain="onnxops", window=window, sums=True)
    return b.Div(sums, like(count, x) if isinstance(count, int) else cast(count, dtype_of(x)))


@op("LpPool")
@in_float32
def lp_pool(b: Builder, x: Value, *, attrs: Pooling, p: float = 2) -> Value:
    window = attrs.window(x.shape)
    return p_norm(b, lambda powers: b.Pool(powers, domain="onnxops", window=window, sums=True), x, p)


def _over_image(reduction: Callable[..., Value], x: Value) -> Value:
    return reduction(x, list(range(2, x.ndim)), noop_with_empty_axes=1)


@op("GlobalMaxPool")
def global_max_pool(b: Builder, x: Value) -> Value:
    return _over_image(b.ReduceMax, x)


@op("GlobalAveragePool")
def global_average_pool(b: Builder, x: Value) -> Value:
    return _over_image(b.ReduceMean, x)


@op("GlobalLpPool")
@in_float32
def global_lp_pool(b: Builder, x: Value, *, p: float = 2) -> Value:
    return p_norm(b, lambda powers: _over_image(b.ReduceSum, powers), x, p)
