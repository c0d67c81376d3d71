"""Convolutions, of any spatial rank."""
from __future__ import annotations

import math

import numpy as np
from tinygrad import Tensor

from ..core.consts import Const
from ..core.registry import op
from .lib.common import dtype_of, in_float32
from .lib.composite import check_shape
from .lib.either import filled
from .lib.patches import overlap_add, shape_of
from .lib.window import Ints, conv_transpose_window, conv_window, sliding_window
from .quantize import centered, saturated


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return y
    if bias.shape != (y.shape[1],):
        raise ValueError(f"the bias has shape {bias.shape}, and there are {y.shape[1]} output channels")
    return y + _along(bias, 1, y.ndim)


def _along(values: Tensor, axis: int, rank: int) -> Tensor:
    """One value, or one for each position on `axis`, ready to broadcast."""
    return values.reshape(values.numel(), *[1] * (rank - axis - 1))


@op("Conv")
@in_float32
def conv(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = None,
         strides: Ints = None, dilations: Ints = None, pads: Ints = None, auto_pad: str = "NOTSET") -> Tensor:
    window = conv_window(shape_of(x), shape_of(w), group=group, kernel_shape=kernel_shape, strides=strides,
                         dilations=dilations, pads=pads, auto_pad=auto_pad)
    shape = (shape_of(x)[0], shape_of(w)[0], *(axis.output for axis in window))
    if 0 in shape or 0 in x.shape:
        return add_bias(filled(x, shape), bias)
    y = x.conv2d(w, groups=group, stride=[axis.stride for axis in window], dilation=[axis.dilation for axis in window],
                 padding=[pad for axis in reversed(window) for pad in (axis.before, axis.after)])
    return add_bias(y, bias)


@op("ConvTranspose")
@in_float32
def conv_transpose(x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int = 1, kernel_shape: Ints = None,
                   strides: Ints = None, dilations: Ints = None, pads: Ints = None, auto_pad: str = "NOTSET",
                   output_padding: Ints = None, output_shape: Ints = None) -> Tensor:
    window = conv_transpose_window(shape_of(x), shape_of(w), group=group, kernel_shape=kernel_shape, strides=strides,
                                   dilations=dilations, pads=pads, auto_pad=auto_pad, output_padding=output_padding,
                                   output_shape=output_shape)
    batch, channels, *sizes = shape_of(x)
    # A matmul and an overlap-add: a convolution over an input spread out with zeros would cost `stride` times more.
    filters = w.reshape(group, channels // group, math.prod(w.shape[1:])).transpose(1, 2)
    spread = filters @ x.reshape(batch, group, channels // group, math.prod(sizes))
    spread = spread.contiguous().reshape(batch, group * w.shape[1], *w.shape[2:], *sizes)
    return add_bias(overlap_add(spread, window), bias)


@op("ConvInteger", since=10)
def conv_integer(x: Tensor, w: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, *, group: int = 1,
                 kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
                 auto_pad: str = "NOTSET") -> Tensor:
    if w_zero is not None:
        check_shape("w_zero_point", w_zero.flatten(), [1], w.shape[:1])
    x = centered(x, None if x_zero is None else x_zero.reshape(1), np.dtype(np.int32))
    w = centered(w, None if w_zero is None else _along(w_zero, 0, w.ndim), np.dtype(np.int32))
    return conv(x.contiguous(), w.contiguous(), group=group, kernel_shape=kernel_shape, strides=strides,
                dilations=dilations, pads=pads, auto_pad=auto_pad).contiguous()


@op("QLinearConv", since=10)
def qlinear_conv(x: Tensor, x_scale: Tensor, x_zero: Tensor, w: Tensor, w_scale: Tensor, w_zero: Tensor,
                 y_scale: Tensor, y_zero: Tensor, bias: Tensor | None = None, *, group: int = 1,
                 kernel_shape: Ints = None, strides: Ints = None, dilations: Ints = None, pads: Ints = None,
                 auto_pad: str = "NOTSET") -> Tensor:
    check_shape("w_scale", w_scale.flatten(), [1], w.shape[:1])
    sums = conv_integer(x, w, x_zero, w_zero, group=group, kernel_shape=kernel_shape, strides=strides,
                        dilations=dilations, pads=pads, auto_pad=auto_pad)
    factor = (x_scale.reshape(1) * _along(w_scale, 1, x.ndim) / y_scale.reshape(1)).contiguous()
    return saturated(add_bias(sums, bias).float() * factor, y_zero.reshape(1), dtype_of(y_zero))


@op("CausalConvWithState", since=27)
@in_float32
def causal_conv_with_state(x: Tensor, w: Tensor, bias: Tensor | None = None, past: Tensor | None = None, *,
                           activation: str = "none", dilation: int = 1) -> tuple[Tensor, Tensor]:
    if activation not in ("none", "silu", "swish"):
        raise ValueError(f"activation {activation!r} is unknown")
    batch, channels, length = shape_of(x)
    history = (w.shape[-1] - 1) * dilation
    if past is not None and past.shape != (batch, channels, history):
        raise ValueError(f"past_state has shape {past.shape}, not {(batch, channels, history)}")
    signal = x.pad((history, 0)) if past is None else past.cat(x, dim=2)
    y = conv(signal, w, bias, group=channels, dilations=[dilation])
    return y if activation == "none" else y.silu(), signal[:, :, length:]


@op("Col2Im", since=18)
@in_float32
def col2im(x: Tensor, image_shape: Const[list[int]], block_shape: Const[list[int]], *, strides: Ints = None,
           dilations: Ints = None, pads: Ints = None) -> Tensor:
    window = sliding_window(image_shape, block_shape, strides=strides, dilations=dilations, pads=pads,
                            may_overhang=False)
    positions = [axis.output for axis in window]
    if x.ndim != 3 or x.shape[1] % math.prod(block_shape) or x.shape[2] != math.prod(positions):
        raise ValueError(f"the input is not {math.prod(positions)} blocks of shape {block_shape}")
    blocks = x.reshape(x.shape[0], x.shape[1] // math.prod(block_shape), *block_shape, *positions)
    return overlap_add(blocks, tuple(axis._replace(output=size) for axis, size in zip(window, image_shape)))
