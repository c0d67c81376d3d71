"""Activation functions."""

from __future__ import annotations

import math

from ..parse.dtypes import FLOAT64, is_float
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import Context, op
from ..shapes.rules import same_shape
from .cast import convert
from .lib.common import axis_of, in_float32
from .lib.elementwise import at_most, equal, multiply_add, primitive, where
from .lib.families import aligned, check_operands, on_floats, unary
from .lib.primitives import dtype_of, positions, without_gradient
from .math import absolute, exp, expm1, log1p, tanh
from .shape import flatten

relu = unary("Relu", primitive("Relu"))
sigmoid = on_floats("Sigmoid")
softplus = on_floats("Softplus")
softsign = unary("Softsign", lambda x: x / (1 + absolute(x)))
unary("Mish", lambda x: x * tanh(softplus(x)))


@op("HardSigmoid", shape=same_shape)
@in_float32
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return at_most(relu(multiply_add(x, alpha, beta)), 1)


unary("HardSwish", lambda x: x * hard_sigmoid(x, alpha=1 / 6))


@op("LeakyRelu", shape=same_shape)
@in_float32
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return where(x < 0, x * alpha, x)


@op("PRelu", since=7, shape=same_shape)
@in_float32
def prelu(x: Value, slope: Value) -> Value:
    check_operands(x, slope)
    return where(x < 0, x * slope, x)


@op("PRelu", shape=same_shape)
def prelu_by_channel(x: Value, slope: Value) -> Value:
    """Before opset 7 there is no broadcasting, and a vector holds one slope for each channel."""
    by_channel = slope.ndim == 1 and x.ndim > 1 and slope.shape[0] == x.shape[1]
    return prelu(x, aligned(x, slope, by_channel, 1))


@op("ThresholdedRelu", shape=same_shape)
@in_float32
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@op("Shrink", shape=same_shape)
@in_float32
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    wide = x if is_float(dtype_of(x)) else convert(x, FLOAT64)
    return convert(where(wide < -lambd, wide + bias, where(wide > lambd, wide - bias, 0)), dtype_of(x))


def _exponential_below_zero(x: Value, height: float, rate: float = 1.0) -> Value:
    return where(x < 0, expm1(where(x < 0, x, 0) * rate) * height, x)


@op("Elu", shape=same_shape)
@in_float32
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_below_zero(x, alpha)


@op("Celu", shape=same_shape)
@in_float32
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    return _exponential_below_zero(x, alpha, 1 / alpha)


@op("Selu", since=6, shape=same_shape)
@in_float32
def selu(x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return _exponential_below_zero(x, alpha) * gamma


@op("Selu", shape=same_shape)
def selu_with_short_defaults(x: Value, *, alpha: float = 1.6732, gamma: float = 1.0507) -> Value:
    return selu(x, alpha=alpha, gamma=gamma)


def _gelu_tanh(x: Value) -> Value:
    """(1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel."""
    return x * sigmoid(x * multiply_add(x * x, 0.044715 * math.sqrt(8 / math.pi), math.sqrt(8 / math.pi)))


_GELUS = {"none": primitive("Gelu"), "tanh": _gelu_tanh}


@op("Gelu", shape=same_shape)
@in_float32
def gelu(x: Value, *, approximate: str = "none") -> Value:
    if approximate not in _GELUS or not is_float(dtype_of(x)):
        raise ValueError(f"it needs floats, and approximate is '{approximate}', not none or tanh")
    return _GELUS[approximate](x)


@op("Swish", shape=same_shape)
@in_float32
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(x * alpha)


def _gated(gate: Value, x: Value) -> Value:
    if gate.shape != x.shape:
        raise ValueError("the inputs differ in shape")
    return gate * x


@op("GeGLU")
@in_float32
def geglu(gate: Value, x: Value, *, approximate: str = "none") -> Value:
    return _gated(gelu(gate, approximate=approximate), x)


@op("SwiGLU")
@in_float32
def swiglu(gate: Value, x: Value, *, alpha: float = 1.0) -> Value:
    return _gated(swish(gate, alpha=alpha), x)


def _less_peak(b: Builder, x: Value, axis: int) -> Value:
    """`x` less its maximum along `axis`. That cancels in a softmax, so no gradient needs to pass through it."""
    return b.Sub(x, b.ReduceMax(without_gradient(x), [axis]))


@op("Softmax", since=13, rereads=True, shape=same_shape)
@in_float32
def softmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    weights = exp(_less_peak(b, x, axis))
    return b.Div(weights, b.ReduceSum(weights, [axis]))


@op("LogSoftmax", since=13, shape=same_shape, rereads=True)
@in_float32
def log_softmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    shifted = _less_peak(b, x, axis)
    peaks = convert(equal(shifted, 0), dtype_of(x))
    # The peak's 1 is kept out of the sum, where it would swallow the small terms that its own result is made of.
    others = b.Add(b.ReduceSum(b.Sub(b.Exp(shifted), peaks), [axis]), b.ReduceSum(peaks, [axis]) - 1)
    return b.Sub(shifted, log1p(others))


@op("Hardmax", since=13, flat_from=0)
def hardmax(b: Builder, x: Value, *, axis: int = -1) -> Value:
    axis = axis_of(axis, x.ndim)
    if x.shape[axis] == 0:
        return x
    return convert(b.Equal(positions(x, x.shape[axis], axis, x.ndim), b.ArgMax(x, axis=axis)), dtype_of(x))


@op("Softmax", "LogSoftmax", shape=same_shape)
@op("Hardmax", flat_from=0)
def from_axis_on(b: Builder, x: Value, *, axis: int = 1, ctx: Context) -> Value:
    """Before opset 13, these take all the axes from `axis` on as one."""
    function = getattr(b, ctx.node.op)
    return function(x) if axis in (-1, x.ndim - 1) else function(flatten(x, axis=axis)).reshape(x.shape)
