"""Convolutions, of any spatial rank."""

from __future__ import annotations

import math

from ..consts import Const
from ..parse.dtypes import INT32
from ..parse.graph import Value
from ..registry import op
from ..tensors.builder import Builder
from .lib.common import in_float32
from .lib.composite import check_shape
from .lib.patches import overlap_add, patches
from .lib.primitives import filled, stored
from .lib.window import Ints, conv_transpose_window, conv_window, sliding_window
from .quantize import centered, requantized


def add_bias(b: Builder, y: Value, bias: Value) -> Value:
    check_shape("the bias", bias, y.shape[1:2])
    return y if bias is None else b.Add(y, _along(b, bias, 1, y.ndim))


def _along(b: Builder, values: Value, axis: int, rank: int) -> Value:
    """One value, or one for each position on `axis`, ready to broadcast."""
    return b.Reshape(values, [math.prod(values.shape), *[1] * (rank - axis - 1)], allowzero=1)


@op("Conv")
@in_float32
def conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Value:
    window = conv_window(
        x.shape,
        w.shape,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    shape, rank = (x.shape[0], w.shape[0], *(axis.output for axis in window)), len(window)
    if 0 in shape or 0 in x.shape:
        return add_bias(b, filled(x, shape), bias)
    columns = b.Transpose(patches(b, x, window), perm=[0, 1, *range(-rank, 0), *range(2, 2 + rank)])
    filters = b.Reshape(w, [group, w.shape[0] // group, -1])
    return add_bias(b, b.MatMul(filters, b.Reshape(columns, [0, group, filters.shape[2], -1])).reshape(shape), bias)


@op("ConvTranspose")
@in_float32
def conv_transpose(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Value:
    window = conv_transpose_window(
        x.shape,
        w.shape,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        output_padding=output_padding,
        output_shape=output_shape,
    )
    batch, channels, *sizes = x.shape
    # A matmul and an overlap-add: a convolution over an input spread out with zeros would cost `stride` times more.
    filters = b.Transpose(w.reshape((group, channels // group, math.prod(w.shape[1:]))), perm=[0, 2, 1])
    spread = stored(b.MatMul(filters, x.reshape((batch, group, channels // group, math.prod(sizes)))))
    return add_bias(b, overlap_add(b, spread.reshape((batch, group * w.shape[1], *w.shape[2:], *sizes)), window), bias)


@op("ConvInteger", since=10)
def conv_integer(
    b: Builder,
    x: Value,
    w: Value,
    x_zero: Value = None,
    w_zero: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Value:
    if w_zero is not None:
        check_shape("w_zero_point", b.Reshape(w_zero, [-1]), [1], w.shape[:1])
    x = centered(x, None if x_zero is None else b.Reshape(x_zero, []), INT32)
    w = centered(w, None if w_zero is None else _along(b, w_zero, 0, w.ndim), INT32)
    return b.Conv(
        stored(x),
        stored(w),
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )


@op("QLinearConv", since=10)
def qlinear_conv(
    b: Builder,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    y_scale: Value,
    y_zero: Value,
    bias: Value = None,
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Value:
    check_shape("w_scale", b.Reshape(w_scale, [-1]), [1], w.shape[:1])
    sums = b.ConvInteger(
        x,
        w,
        x_zero,
        w_zero,
        group=group,
        kernel_shape=kernel_shape,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
    )
    return requantized(
        b,
        add_bias(b, sums, bias),
        b.Reshape(x_scale, []),
        _along(b, w_scale, 1, x.ndim),
        b.Reshape(y_scale, []),
        b.Reshape(y_zero, []),
    )


@op("CausalConvWithState", since=27)
@in_float32
def causal_conv_with_state(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    past: Value = None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> tuple[Value, Value]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"activation {activation!r} is unknown")
    batch, channels, length = x.shape
    history = (w.shape[-1] - 1) * dilation
    check_shape("past_state", past, [batch, channels, history])
    signal = b.Pad(x, [history, 0], None, [2]) if past is None else b.Concat(past, x, axis=2)
    y = b.Conv(signal, w, bias, group=int(channels), dilations=[dilation])
    return y if activation == "none" else b.Swish(y), b.Slice(signal, [length], [length + history], [2])


@op("Col2Im", since=18)
@in_float32
def col2im(
    b: Builder,
    x: Value,
    image_shape: Const[list[int]],
    block_shape: Const[list[int]],
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
) -> Value:
    block = list(map(int, block_shape))
    window = sliding_window(image_shape, block, strides=strides, dilations=dilations, pads=pads, may_overhang=False)
    counts = [axis.output for axis in window]
    if x.ndim != 3 or x.shape[1] % math.prod(block) != 0 or x.shape[2] != math.prod(counts):
        raise ValueError(f"the input is not {math.prod(counts)} blocks of shape {block}")
    blocks = x.reshape((x.shape[0], x.shape[1] // math.prod(block), *block, *counts))
    return overlap_add(b, blocks, tuple(axis._replace(output=size) for axis, size in zip(window, image_shape)))
