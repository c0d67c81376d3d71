"""Normalizations. Statistics are taken in float32 or wider, whatever `stash_type` allows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..parse.dtypes import FLOAT32, FLOAT64, from_code, is_float
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..registry import Attributes, Context, op
from ..shapes.equations import Equations, Known
from ..shapes.rules import broadcast_known, same_shape
from .lib.common import axes_of, axis_of, in_float32, like
from .lib.elementwise import equal, multiply_add, where
from .lib.primitives import dtype_of
from .math import norm_root


@op("Normalize", domain="onnxops")
@in_float32
def normalize(b: Builder, x: Value, *, axes: list[int], epsilon: float, center: int) -> Value:
    """x, less its mean if `center`, over the root of its mean square plus `epsilon`."""
    x = b.Sub(x, b.ReduceMean(x, axes)) if center else x
    return b.Div(x, deviation(b, x, axes, epsilon))


def deviation(b: Builder, centered: Value, axes: list[int], epsilon: float) -> Value:
    """The root of the mean square plus `epsilon`. Centre first: E[x^2] - E[x]^2 cancels when the mean is large."""
    return b.Sqrt(b.Add(b.ReduceMean(b.Mul(centered, centered), axes), like(epsilon, centered)))


def _wide_type(*values: Value) -> np.dtype:
    return FLOAT64 if any(dtype_of(value) == FLOAT64 for value in values) else FLOAT32


def _axes_from(first: int, x: Value) -> list[int]:
    return list(range(axis_of(first, x.ndim), x.ndim))


def _normalized(b: Builder, x: Value, first_axis: int, epsilon: float, center: int = 1) -> Value:
    return b.Normalize(x, domain="onnxops", axes=_axes_from(first_axis, x), epsilon=epsilon, center=center)


def _affine(b: Builder, x: Value, scale: Value, bias: Value = None) -> Value:
    y = b.Mul(x, b.cast(scale, dtype_of(x)))
    y = y if bias is None else b.Add(y, b.cast(bias, dtype_of(x)))
    if y.shape != x.shape:
        raise ValueError(f"the scale and the bias must broadcast to the input's shape, {x.shape}")
    return y


def _per_channel(b: Builder, values: Value, x: Value) -> Value:
    """`values`, which line up with `x` from its second axis on, ready to broadcast."""
    if values.ndim == 0 or values.shape != (*x.shape[1:], 1)[: values.ndim]:
        raise ValueError(f"a parameter of shape {values.shape} does not match the channels of {x.shape}")
    return b.Reshape(b.cast(values, dtype_of(x)), [*values.shape, *(1,) * (x.ndim - 1 - values.ndim)], allowzero=1)


class BatchStatistics(Attributes):
    epsilon: float = 1e-5
    momentum: float = 0.9


@op("BatchNormalization", since=14, shape=same_shape, typed_like=(0, 3))
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    var: Value,
    *,
    attrs: BatchStatistics,
    training_mode: int = 0,
) -> tuple[Value, ...]:
    wide = b.cast(x, _wide_type(x))
    given = used = _per_channel(b, mean, wide), _per_channel(b, var, wide)
    if training_mode:
        axes = [0, *range(1 + mean.ndim, x.ndim)]
        centered = _centered(b, wide, axes)
        used = b.ReduceMean(wide, axes), b.ReduceMean(centered * centered, axes)
    factor = b.Div(_per_channel(b, scale, wide), b.Sqrt(b.Add(used[1], like(attrs.epsilon, wide))))
    y = b.cast(multiply_add(b.Sub(wide, used[0]), factor, _per_channel(b, bias, wide)), dtype_of(x))
    if not training_mode:
        return (y,)
    running = [old * attrs.momentum + new * (1 - attrs.momentum) for old, new in zip(given, used)]
    return y, *(b.cast(statistic.reshape(mean.shape), dtype_of(mean)) for statistic in (*running, *used))


@op("BatchNormalization", shape=same_shape, typed_like=(0, 3))
def batch_norm_1(
    b: Builder, *inputs: Value, attrs: BatchStatistics, is_test: int | None = None, spatial: int = 1, ctx: Context
) -> tuple[Value, ...]:
    """The outputs asked for tell the mode, unless `is_test` does. The parameters' shapes tell `spatial`."""
    training = any(ctx.node.outputs[1:]) if is_test is None else not is_test
    return batch_norm(b, *inputs, attrs=attrs, training_mode=training)


@op("InstanceNormalization", shape=same_shape)
def instance_norm(b: Builder, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    return group_norm(b, x, scale, bias, num_groups=max(x.shape[1], 1), epsilon=epsilon)


@op("GroupNormalization", since=21, shape=same_shape)
@in_float32
def group_norm(
    b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    if num_groups < 1 or x.shape[1] % num_groups != 0:
        raise ValueError(f"num_groups {num_groups} does not divide {x.shape[1]} channels")
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = _normalized(b, groups, 2, epsilon).reshape(x.shape)
    return _affine(b, y, _per_channel(b, scale, x), _per_channel(b, bias, x))


@op("GroupNormalization", since=18, shape=same_shape)
def group_norm_18(b: Builder, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5) -> Value:
    """The scale and the bias are for each group."""
    scale, bias = (
        b.Reshape(b.Tile(b.Unsqueeze(values, [1]), [1, x.shape[1] // max(values.shape[0], 1)]), [-1])
        for values in (scale, bias)
    )
    return group_norm(b, x, scale, bias, num_groups=num_groups, epsilon=epsilon)


class LastAxes(Attributes):
    """The attributes of a norm over the axes from `axis` on."""

    axis: int = -1
    epsilon: float = 1e-5
    stash_type: int = 1


def _scaled_shape(e: Equations, node: Node, x: Known, scale: Known, *_: Known) -> Known:
    return broadcast_known(e, x, scale)


@op("LayerNormalization", shape=_scaled_shape, typed_like=(0, None))
def layer_norm(
    b: Builder, x: Value, scale: Value, bias: Value = None, *, attrs: LastAxes, ctx: Context
) -> tuple[Value, ...]:
    """onnxruntime's optimizer also writes it into models before opset 17. There its result has the scale's type."""
    typed = x if ctx.node.version >= 17 else scale
    wide = b.cast(x, _wide_type(x, typed))
    y = b.cast(_affine(b, _normalized(b, wide, attrs.axis, attrs.epsilon), scale, bias), dtype_of(typed))
    if not any(ctx.node.outputs[1:]):
        return (y,)
    axes, stash = _axes_from(attrs.axis, x), from_code(attrs.stash_type)
    inverse = b.Reciprocal(deviation(b, _centered(b, wide, axes), axes, attrs.epsilon))
    return y, b.cast(b.ReduceMean(wide, axes), stash), b.cast(inverse, stash)


@op("RMSNormalization", since=23, shape=_scaled_shape, typed_like=(1,))
@op("SimplifiedLayerNormalization", shape=_scaled_shape, typed_like=(1, None))  # onnxruntime's, with a second output
def rms_norm(b: Builder, x: Value, scale: Value, *, attrs: LastAxes, ctx: Context) -> tuple[Value, ...]:
    wide = b.cast(x, _wide_type(x))
    y = b.cast(_affine(b, _normalized(b, wide, attrs.axis, attrs.epsilon, center=0), scale), dtype_of(scale))
    if not any(ctx.node.outputs[1:]):
        return (y,)
    inverse = b.Reciprocal(deviation(b, wide, _axes_from(attrs.axis, x), attrs.epsilon))
    return y, b.cast(inverse, from_code(attrs.stash_type))


def _centered(b: Builder, x: Value, axes: list[int]) -> Value:
    wide = b.cast(x, _wide_type(x))
    return b.Sub(wide, b.ReduceMean(wide, axes))


@op("MeanVarianceNormalization", since=9)
def mean_variance_norm(b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    axes = axes_of(axes or range(x.ndim), x.ndim)
    centered = _centered(b, x, axes)
    deviation = norm_root(b.Sqrt, b.ReduceMean(b.Mul(centered, centered), axes))
    return b.cast(b.Div(centered, b.Add(deviation, like(epsilon, centered))), dtype_of(x))


@op("MeanVarianceNormalization")
def mean_variance_norm_1(b: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    """The experimental form. As in onnxruntime, its statistics span the batch."""
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    return mean_variance_norm(b, x, axes=axes) if normalize_variance else b.cast(_centered(b, x, axes), dtype_of(x))


def p_norm(b: Builder, total: Callable[[Value], Value], x: Value, p: float) -> Value:
    if p <= 0:
        raise ValueError(f"p must be positive, got {p}")
    if p == 1:
        return total(b.Abs(x))
    if p == 2 and is_float(dtype_of(x)):  # tinygrad's code for a general power is a hundred times as long
        return norm_root(b.Sqrt, total(b.Mul(x, x)))
    return norm_root(lambda sums: b.Pow(sums, like(1 / p, x)), total(b.Pow(b.Abs(x), like(p, x))))


@op("LpNormalization", shape=same_shape)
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
