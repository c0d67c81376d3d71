"""Convolutions, of any spatial rank."""

from __future__ import annotations

import math
import operator

from ..consts import Const
from ..parse.dtypes import INT32
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..registry import op
from ..shapes.equations import OMITTED, Equations, Known, Size, computed, size_product, size_sum
from .lib.common import check_choice, check_shape, in_float32
from .lib.primitives import filled, stored
from .lib.window import Convolution, Ints, Sliding, TransposedConvolution, overlap_add, patches
from .quantize import centered, requantized


def add_bias(b: Builder, y: Value, bias: Value) -> Value:
    check_shape("the bias", bias, y.shape[1:2])
    return y if bias is None else b.Add(y, _along(b, bias, 1, y.ndim))


def _along(b: Builder, values: Value, axis: int, rank: int) -> Value:
    """One value, or one for each position on `axis`, ready to broadcast."""
    return b.Reshape(values, [math.prod(values.shape), *[1] * (rank - axis - 1)], allowzero=1)


def _has_term(size: Size, term: Size) -> bool:
    return bool(getattr(size, "terms", {}).keys() & getattr(term, "terms", {}).keys())


def _conv_shape(e: Equations, node: Node, x: Known, w: Known, *_: Known) -> Known:
    e.equate(x[1], size_product(w[1], node.attrs.get("group", 1)))
    rank, plain = len(w.dims) - 2, node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, sizes = node.attrs.get("pads", [0] * 2 * rank), list[Size]()
    for at in range(rank):
        lost = size_sum(size_product(size_sum(w[2 + at], -1), dilations[at]), -pads[at], -pads[rank + at])
        sizes.append(computed(operator.sub, x[2 + at], lost) if plain and strides[at] == 1 else None)
        if plain and isinstance(lost, int) and lost >= strides[at]:  # a state holds what the next call's windows reach
            e.convolved |= {rows: lost + 1 - strides[at] for rows in x.caches if _has_term(x[2 + at], rows)}
    return Known((x[0], w[0], *sizes))


@op("Conv", shape=_conv_shape)
@in_float32
def conv(b: Builder, x: Value, w: Value, bias: Value = None, *, attrs: Convolution) -> Value:
    window, group = attrs.window(x.shape, w.shape), attrs.group
    shape, rank = (x.shape[0], w.shape[0], *(axis.output for axis in window)), len(window)
    if 0 in shape or 0 in x.shape:
        return add_bias(b, filled(x, shape), bias)
    columns = b.Transpose(patches(b, x, window), perm=[0, 1, *range(-rank, 0), *range(2, 2 + rank)])
    filters = b.Reshape(w, [group, w.shape[0] // group, -1])
    return add_bias(b, b.MatMul(filters, b.Reshape(columns, [0, group, filters.shape[2], -1])).reshape(shape), bias)


@op("ConvTranspose")
@in_float32
def conv_transpose(b: Builder, x: Value, w: Value, bias: Value = None, *, attrs: TransposedConvolution) -> Value:
    window, group = attrs.window(x.shape, w.shape), attrs.group
    batch, channels, *sizes = x.shape
    # A matmul and an overlap-add: a convolution over an input spread out with zeros would cost `stride` times more.
    filters = b.Transpose(w.reshape((group, channels // group, math.prod(w.shape[1:]))), perm=[0, 2, 1])
    spread = stored(b.MatMul(filters, x.reshape((batch, group, channels // group, math.prod(sizes)))))
    return add_bias(b, overlap_add(b, spread.reshape((batch, group * w.shape[1], *w.shape[2:], *sizes)), window), bias)


@op("ConvInteger", since=10)
def conv_integer(
    b: Builder, x: Value, w: Value, x_zero: Value = None, w_zero: Value = None, *, attrs: Convolution
) -> Value:
    if w_zero is not None:
        check_shape("w_zero_point", b.Reshape(w_zero, [-1]), [1], w.shape[:1])
    x = centered(x, None if x_zero is None else b.Reshape(x_zero, []), INT32)
    w = centered(w, None if w_zero is None else _along(b, w_zero, 0, w.ndim), INT32)
    return b.Conv(stored(x), stored(w), **vars(attrs))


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
    attrs: Convolution,
) -> Value:
    check_shape("w_scale", b.Reshape(w_scale, [-1]), [1], w.shape[:1])
    sums = add_bias(b, b.ConvInteger(x, w, x_zero, w_zero, **vars(attrs)), bias)
    x_scale, y_scale, y_zero = (b.Reshape(single, []) for single in (x_scale, y_scale, y_zero))
    return requantized(b, sums, x_scale, _along(b, w_scale, 1, x.ndim), y_scale, y_zero)


def causal_conv_shape(
    e: Equations, node: Node, x: Known, w: Known, bias: Known = OMITTED, past: Known = OMITTED
) -> list[Known]:
    rows = size_product(size_sum(w[-1], -1), node.attrs.get("dilation", 1))
    state = (x[0], rows, *x.dims[2:]) if node.attrs.get("channels_last") else (x[0], e.equate(x[1], w[0]), rows)
    e.fit(past, *state)
    return [Known(x.shape), Known(state)]


@op("CausalConvWithState", since=27, shape=causal_conv_shape)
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
    check_choice("activation", activation, ("none", "silu", "swish"))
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
    window = Sliding(kernel_shape=block, strides=strides, dilations=dilations, pads=pads).over(image_shape)
    counts = [axis.output for axis in window]
    if x.ndim != 3 or x.shape[1] % math.prod(block) != 0 or x.shape[2] != math.prod(counts):
        raise ValueError(f"the input is not {math.prod(counts)} blocks of shape {block}")
    blocks = x.reshape((x.shape[0], x.shape[1] // math.prod(block), *block, *counts))
    return overlap_add(b, blocks, tuple(axis._replace(output=size) for axis, size in zip(window, image_shape)))
