"""Activation functions."""
from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tinygrad import Tensor

from ..core.registry import op
from .lib import special
from .lib.common import axis_of, in_float32
from .lib.elementwise import aligned, check_operands, unary
from .reduce import indices_along, largest, position_of, total
from .shape import flatten


def relu(x: Tensor) -> Tensor:
    return ((x > 0) | x.isnan()).where(x, 0)


unary("Relu", relu)
unary("Sigmoid", special.sigmoid)
unary("Softplus", special.softplus)
unary("Softsign", lambda x: x / (1 + special.absolute(x)))
unary("Mish", lambda x: x * special.tanh(special.softplus(x)))


@op("HardSigmoid")
@in_float32
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5, consumed_inputs: Any = None) -> Tensor:
    ramp = relu(x * alpha + beta)
    return (ramp > 1).where(1, ramp)


unary("HardSwish", lambda x: x * hard_sigmoid(x, alpha=1 / 6))


@op("LeakyRelu")
@in_float32
def leaky_relu(x: Tensor, *, alpha: float = 0.01, consumed_inputs: Any = None) -> Tensor:
    return (x < 0).where(x * alpha, x)


@op("PRelu", since=7)
@in_float32
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    check_operands(x, slope)
    return (x < 0).where(x * slope, x)


@op("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor, *, consumed_inputs: Any = None) -> Tensor:
    """Before opset 7 there is no broadcasting, and a vector holds one slope for each channel."""
    by_channel = slope.ndim == 1 and x.ndim > 1 and slope.shape[0] == x.shape[1]
    return prelu(x, aligned(x, slope, by_channel, 1))


@op("ThresholdedRelu")
@in_float32
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return (x > alpha).where(x, 0)


@op("Shrink")
@in_float32
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = x if x.is_floating_point() else x.double()
    return (wide < -lambd).where(wide + bias, (wide > lambd).where(wide - bias, 0)).cast(x.dtype)


def _exponential_below_zero(x: Tensor, height: float, rate: float = 1.0) -> Tensor:
    return (x < 0).where(special.expm1((x < 0).where(x, 0) * rate) * height, x)


@op("Elu")
@in_float32
def elu(x: Tensor, *, alpha: float = 1.0, consumed_inputs: Any = None) -> Tensor:
    return _exponential_below_zero(x, alpha)


@op("Celu")
@in_float32
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _exponential_below_zero(x, alpha, 1 / alpha)


@op("Selu", since=6)
@in_float32
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return _exponential_below_zero(x, alpha) * gamma


@op("Selu")
def selu_with_short_defaults(x: Tensor, *, alpha: float = 1.6732, gamma: float = 1.0507,
                             consumed_inputs: Any = None) -> Tensor:
    return selu(x, alpha=alpha, gamma=gamma)


@op("Gelu")
@in_float32
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "tanh":  # (1 + tanh(z)) / 2 is sigmoid(2z), which does not cancel
        return x * special.sigmoid(math.sqrt(8 / math.pi) * x * (1 + 0.044715 * x * x))
    if approximate != "none":
        raise ValueError(f"approximate is '{approximate}', not none or tanh")
    tail = special.erfc(special.fold(x) * math.sqrt(0.5)) * 0.5
    return x * (x < 0).where(tail, 1 - tail)


@op("Swish")
@in_float32
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * special.sigmoid(x * alpha)


def _gated(gate: Tensor, x: Tensor) -> Tensor:
    if gate.shape != x.shape:
        raise ValueError("the inputs differ in shape")
    return gate * x


@op("GeGLU")
@in_float32
def geglu(gate: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    return _gated(gelu(gate, approximate=approximate), x)


@op("SwiGLU")
@in_float32
def swiglu(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return _gated(swish(gate, alpha=alpha), x)


def softmax(x: Tensor, axis: int) -> Tensor:
    peak = x.max(axis, keepdim=True).detach()
    weights = (x - peak).exp()
    shares = weights / total(weights, (axis % x.ndim,))
    return peak.isfinite().where(shares, special.nan_for(x))  # tinygrad makes w / w into 1


def log_softmax(x: Tensor, axis: int) -> Tensor:
    shifted = x - special.opaque(x.max(axis, keepdim=True).detach())
    peaks, axes = shifted.eq(0).cast(x.dtype), (axis % x.ndim,)
    # The peak's 1 is kept out of the sum, where it would swallow the small terms that its own result is made of.
    others = total(special.opaque(shifted.exp() - peaks), axes) + special.opaque(total(peaks, axes) - 1)
    return shifted - special.log1p(others)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return indices_along(x, axis).eq(position_of(largest, x, axis)).cast(x.dtype)


def _normaliser(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @op(name, since=13)
    @in_float32
    def along_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        axis = axis_of(axis, x.ndim)
        return function(x, axis) if x.numel() else x

    @op(name)
    def from_axis_on(x: Tensor, *, axis: int = 1) -> Tensor:
        return along_axis(flatten(x, axis=axis)).reshape(x.shape)


_normaliser("Softmax", softmax)
_normaliser("LogSoftmax", log_softmax)
_normaliser("Hardmax", _hardmax)
