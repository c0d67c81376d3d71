"""The gradients of the ops that run on our own kernels in a tinygrad graph. They are composites, so they compile too.

A rule takes a builder, an input's position, the result's gradient `g`, and the op's inputs and attributes. It returns
that input's gradient.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from ..ops.activation import sigmoid
from ..ops.lib.primitives import swapped
from ..ops.lib.window import Convolution, TransposedConvolution, Window
from ..ops.math import exp
from ..ops.norm import deviation
from ..parse.graph import Value
from ..primitives.builder import Builder

Rule = Callable[..., Value]
RULES: dict[tuple[str, str], Rule] = {}  # by domain and op, as the newest opset defines it


def _rule(op: str, domain: str = "") -> Callable[[Rule], Rule]:
    return functools.partial(RULES.setdefault, (domain, op))


def _summed_to(b: Builder, g: Value, shape: Sequence[int]) -> Value:
    """Undoes a broadcast."""
    padded = (1,) * (g.ndim - len(shape)) + tuple(shape)
    axes = [axis for axis, size in enumerate(padded) if size != g.shape[axis]]
    return (b.ReduceSum(g, axes) if axes else g).reshape(tuple(shape))


@_rule("MatMul")
def _matmul(b: Builder, at: int, g: Value, left: Value, right: Value) -> Value:
    shape = (left, right)[at].shape
    if right.ndim == 1:
        right, g = b.Unsqueeze(right, [1]), b.Unsqueeze(g, [-1])
    if left.ndim == 1:
        left, g = b.Unsqueeze(left, [0]), b.Unsqueeze(g, [-2])
    if right.ndim == 2:  # the product then sums over the batch too
        left, g = b.Flatten(left, axis=-1), b.Flatten(g, axis=-1)
    product = b.MatMul(swapped(left, -1, -2), g) if at else b.MatMul(g, swapped(right, -1, -2))
    return _summed_to(b, product, (left, right)[at].shape).reshape(shape)


@_rule("Gemm")
def _gemm(b: Builder, at: int, g: Value, left: Value, right: Value, c: Value = None, **attrs: Any) -> Value:
    if at == 2:
        return _summed_to(b, g, c.shape) * attrs["beta"]
    flags = attrs["transA"], attrs["transB"]
    result = _matmul(b, at, g, *(swapped(x, -1, -2) if flag else x for x, flag in zip((left, right), flags)))
    result = swapped(result, -1, -2) if flags[at] else result
    return result if attrs["alpha"] == 1 else result * attrs["alpha"]


def _sliding(window: Window) -> dict[str, list[int]]:
    return {
        "strides": [axis.stride for axis in window],
        "dilations": [axis.dilation for axis in window],
        "pads": [*(axis.before for axis in window), *(max(axis.after, 0) for axis in window)],
    }


def _first(b: Builder, x: Value, sizes: Sequence[int]) -> Value:
    """The start of each spatial axis."""
    return b.Slice(x, [0] * len(sizes), list(sizes), list(range(2, x.ndim)))


def _for_filters(b: Builder, image: Value, outputs: Value, window: Window, group: int) -> Value:
    """A convolution of the image by its outputs' gradient, in which the batch and the channels swap roles."""
    batch, channels, *sizes = image.shape
    image = swapped(image.reshape((batch, group, channels // group, *sizes)), 0, 2)
    swap = tuple(axis._replace(stride=axis.dilation, dilation=axis.stride) for axis in window)
    sums = b.Conv(
        image.reshape((channels // group, group * batch, *sizes)), swapped(outputs, 0, 1), group=group, **_sliding(swap)
    )
    return swapped(_first(b, sums, [axis.kernel for axis in window]), 0, 1)


@_rule("Conv")
def _conv(b: Builder, at: int, g: Value, x: Value, w: Value, bias: Value = None, **attrs: Any) -> Value:
    window, group = Convolution(**attrs).window(x.shape, w.shape), attrs["group"]
    if at == 0:
        unread = [(size + a.before + a.after - a.span) % a.stride for size, a in zip(x.shape[2:], window)]
        return b.ConvTranspose(g, w, group=group, output_padding=unread, **_sliding(window))
    return _for_filters(b, x, g, window, group) if at == 1 else b.ReduceSum(g, [0, *range(2, g.ndim)], keepdims=0)


@_rule("ConvTranspose")
def _conv_transpose(b: Builder, at: int, g: Value, x: Value, w: Value, bias: Value = None, **attrs: Any) -> Value:
    window, group = TransposedConvolution(**attrs).window(x.shape, w.shape), attrs["group"]
    if at == 0:
        return _first(b, b.Conv(g, w, group=group, **_sliding(window)), x.shape[2:])
    return _for_filters(b, g, x, window, group) if at == 1 else b.ReduceSum(g, [0, *range(2, g.ndim)], keepdims=0)


@_rule("Softmax")
def _softmax(b: Builder, at: int, g: Value, x: Value, *, axis: int) -> Value:
    y = b.Softmax(x, axis=axis)
    return y * (g - b.ReduceSum(g * y, [axis]))


@_rule("LogSoftmax")
def _log_softmax(b: Builder, at: int, g: Value, x: Value, *, axis: int) -> Value:
    return g - b.Softmax(x, axis=axis) * b.ReduceSum(g, [axis])


@_rule("Normalize", "onnxops")
def _normalize(b: Builder, at: int, g: Value, x: Value, *, axes: list[int], epsilon: float, center: int) -> Value:
    if center:
        x, g = x - b.ReduceMean(x, axes), g - b.ReduceMean(g, axes)
    scale = b.Reciprocal(deviation(b, x, axes, epsilon))
    y = x * scale
    return (g - y * b.ReduceMean(g * y, axes)) * scale


def _logistic_slope(x: Value) -> Value:
    """Unlike y (1 - y), it keeps its digits where y is close to 1."""
    return sigmoid(x) * sigmoid(-x)


@_rule("Sigmoid")
def _sigmoid(b: Builder, at: int, g: Value, x: Value) -> Value:
    return g * _logistic_slope(x)


@_rule("Tanh")
def _tanh(b: Builder, at: int, g: Value, x: Value) -> Value:
    return g * _logistic_slope(x * 2) * 4


@_rule("Erf")
def _erf(b: Builder, at: int, g: Value, x: Value) -> Value:
    return g * exp(-x * x) * (2 / math.sqrt(math.pi))


@_rule("Gelu")
def _gelu(b: Builder, at: int, g: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "none":
        return g * ((b.Erf(x * math.sqrt(0.5)) + 1) * 0.5 + x * exp(x * x * -0.5) * math.sqrt(0.5 / math.pi))
    slope, cubic = 2 * math.sqrt(2 / math.pi), x * x * 0.044715
    inner = x * (cubic + 1) * slope
    return g * (sigmoid(inner) + _logistic_slope(inner) * x * (cubic * 3 + 1) * slope)
