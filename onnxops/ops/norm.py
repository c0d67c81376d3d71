"""Normalizations. Statistics are taken in float32 or wider, whatever `stash_type` allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..parse.dtypes import FLOAT32, FLOAT64, from_code, is_float
from ..parse.graph import Value
from ..registry import Context, op
from ..tensors.builder import Builder
from .fused import deviation
from .lib.common import axes_of, axis_of, in_float32
from .lib.composite import cast, like
from .lib.elementwise import equal, multiply_add, where
from .lib.primitives import dtype_of


def _wide_type(b: Builder, *values: Value) -> np.dtype:
    return FLOAT64 if any(dtype_of(value) == FLOAT64 for value in values) else FLOAT32


def _normalized(b: Builder, x: Value, first_axis: int, epsilon: float, center: int = 1) -> Value:
    axes = list(range(axis_of(first_axis, x.ndim), x.ndim))
    return b.Normalize(x, domain="onnxops", axes=axes, epsilon=epsilon, center=center)


def _affine(b: Builder, x: Value, scale: Value, bias: Value = None) -> Value:
    y = b.Mul(x, cast(b, scale, dtype_of(x)))
    y = y if bias is None else b.Add(y, cast(b, bias, dtype_of(x)))
    if y.shape != x.shape:
        raise ValueError(f"the scale and the bias must broadcast to the input's shape, {x.shape}")
    return y


def _per_channel(b: Builder, values: Value, x: Value) -> Value:
    """`values`, which line up with `x` from its second axis on, ready to broadcast."""
    if values.ndim == 0 or values.shape != (*x.shape[1:], 1)[: values.ndim]:
        raise ValueError(f"a parameter of shape {values.shape} does not match the channels of {x.shape}")
    return b.Reshape(cast(b, values, dtype_of(x)), [*values.shape, *(1,) * (x.ndim - 1 - values.ndim)], allowzero=1)


@op("BatchNormalization", since=14)
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    wide = cast(b, x, _wide_type(b, x))
    given = used = _per_channel(b, mean, wide), _per_channel(b, var, wide)
    if training_mode:
        axes = [0, *range(1 + mean.ndim, x.ndim)]
        centered = _centered(b, wide, axes)
        used = b.ReduceMean(wide, axes), b.ReduceMean(centered * centered, axes)
    factor = b.Div(_per_channel(b, scale, wide), b.Sqrt(b.Add(used[1], like(epsilon, wide))))
    y = cast(b, multiply_add(b.Sub(wide, used[0]), factor, _per_channel(b, bias, wide)), dtype_of(x))
    if not training_mode:
        return (y,)
    running = [old * momentum + new * (1 - momentum) for old, new in zip(given, used)]
    return y, *(cast(b, statistic.reshape(mean.shape), dtype_of(mean)) for statistic in (*running, *used))


@op("BatchNormalization")
def batch_norm_1(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    is_test: int | None = None,
    spatial: int = 1,
    ctx: Context,
) -> tuple[Value, ...]:
    """The outputs asked for tell the mode, unless `is_test` does. The parameters' shapes tell `spatial`."""
    training = any(ctx.node.outputs[1:]) if is_test is None else not is_test
    return batch_norm(b, x, scale, bias, mean, var, epsilon=epsilon, momentum=momentum, training_mode=training)


@op("InstanceNormalization")
def instance_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return group_norm(b, x, scale, bias, num_groups=max(x.shape[1], 1), epsilon=epsilon)


@op("GroupNormalization", since=21)
@in_float32
def group_norm(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise ValueError(f"num_groups {num_groups} does not divide {x.shape[1]} channels")
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = _normalized(b, groups, 2, epsilon).reshape(x.shape)
    return _affine(b, y, _per_channel(b, scale, x), _per_channel(b, bias, x))


@op("GroupNormalization", since=18)
def group_norm_18(b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """The scale and the bias are for each group."""
    scale, bias = (
        b.Reshape(b.Tile(b.Unsqueeze(values, [1]), [1, x.shape[1] // max(values.shape[0], 1)]), [-1])
        for values in (scale, bias)
    )
    return group_norm(b, x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@op("LayerNormalization")
def layer_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    ctx: Context,
) -> tuple[Value, ...]:
    """onnxruntime's optimizer also writes it into models before opset 17. There its result has the scale's type."""
    typed = x if ctx.node.version >= 17 else scale
    wide = cast(b, x, _wide_type(b, x, typed))
    y = cast(b, _affine(b, _normalized(b, wide, axis, epsilon), scale, bias), dtype_of(typed))
    if not any(ctx.node.outputs[1:]):
        return (y,)
    axes, stash = list(range(axis_of(axis, x.ndim), x.ndim)), from_code(stash_type)
    inverse = b.Reciprocal(deviation(b, _centered(b, wide, axes), axes, epsilon))
    return y, cast(b, b.ReduceMean(wide, axes), stash), cast(b, inverse, stash)


@op("RMSNormalization", since=23)
def rms_norm(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    wide = cast(b, x, _wide_type(b, x))
    return cast(b, _affine(b, _normalized(b, wide, axis, epsilon, center=0), scale), dtype_of(scale))


def _centered(b: Builder, x: Value, axes: list[int]) -> Value:
    wide = cast(b, x, _wide_type(b, x))
    return b.Sub(wide, b.ReduceMean(wide, axes))


@op("MeanVarianceNormalization", since=9)
def mean_variance_norm(b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    axes = axes_of(axes or range(x.ndim), x.ndim)
    centered = _centered(b, x, axes)
    deviation = b.Sqrt(b.ReduceMean(b.Mul(centered, centered), axes))
    return cast(b, b.Div(centered, b.Add(deviation, like(epsilon, centered))), dtype_of(x))


@op("MeanVarianceNormalization")
def mean_variance_norm_1(b: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    """The experimental form. As in onnxruntime, its statistics span the batch."""
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    return mean_variance_norm(b, x, axes=axes) if normalize_variance else cast(b, _centered(b, x, axes), dtype_of(x))


def p_norm(b: Builder, total: Callable[[Value], Value], x: Value, p: float) -> Value:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    if p == 1:
        return total(b.Abs(x))
    if p == 2 and is_float(dtype_of(x)):  # tinygrad's code for a general power is a hundred times as long
        return b.Sqrt(total(b.Mul(x, x)))
    return b.Pow(total(b.Pow(b.Abs(x), like(p, x))), like(1 / p, x))


@op("LpNormalization")
@in_float32
def lp_normalization(b: Builder, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    norm = p_norm(b, lambda powers: b.ReduceSum(powers, [axis]), x, p)
    return b.Div(x, where(equal(norm, 0), 1, norm))


@op("LRN")
@in_float32
def lrn(b: Builder, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Value:
    squares = (x * x).reshape((x.shape[0], 1, x.shape[1], math.prod(x.shape[2:])))
    power = b.AveragePool(squares, kernel_shape=[size, 1], auto_pad="SAME_UPPER", count_include_pad=1)
    return b.Div(x, b.Pow(multiply_add(power.reshape(x.shape), alpha, bias), like(beta, x)))
