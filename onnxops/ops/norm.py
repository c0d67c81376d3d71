"""Normalizations. Statistics are taken in float32 or wider, whatever `stash_type` allows."""
from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core.dtypes import FLOAT32, from_code
from ..core.graph import Value
from ..core.registry import Context, op
from . import reduce
from .cast import widen
from .lib.common import axes_of, axis_of, in_float32
from .lib.composite import Builder, cast, composite, like
from .lib.patches import patches, shape_of
from .lib.window import sliding_window
from .pool import lp_norm


def _like(y: Tensor, x: Tensor) -> Tensor:
    return y if y.dtype == x.dtype else y.cast(x.dtype).contiguous()  # tinygrad skips a cast that is undone


def _wide_type(b: Builder, *values: Value) -> np.dtype:
    return np.dtype(np.float64) if any(b.dtype(value) == np.float64 for value in values) else FLOAT32


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The mean and the variance. Two passes, as E[x^2] - E[x]^2 cancels when the mean is large."""
    mean = reduce.mean(x, tuple(axes))
    return mean, reduce.mean((x - mean).square(), tuple(axes))


def _affine(x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    y = x * scale.cast(x.dtype) if bias is None else x * scale.cast(x.dtype) + bias.cast(x.dtype)
    if y.shape != x.shape:
        raise ValueError(f"the scale and the bias must broadcast to the input's shape, {x.shape}")
    return y


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    """`values`, which line up with `x` from its second axis on, ready to broadcast."""
    if values.ndim == 0 or values.shape != (*x.shape[1:], 1)[:values.ndim]:
        raise ValueError(f"a parameter of shape {values.shape} does not match the channels of {x.shape}")
    return values.cast(x.dtype).reshape(values.shape + (1,) * (x.ndim - 1 - values.ndim))


def _trailing(axis: int, x: Tensor) -> tuple[int, ...]:
    return tuple(range(axis_of(axis, x.ndim), x.ndim))


@op("BatchNormalization", since=14)
def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, epsilon: float = 1e-5,
               momentum: float = 0.9, training_mode: int = 0) -> tuple[Tensor, ...]:
    wide = widen(x)
    given = used = _per_channel(mean, wide), _per_channel(var, wide)
    if training_mode:
        used = _moments(wide, [0, *range(1 + mean.ndim, x.ndim)])
    y = _like(_affine((wide - used[0]) / (used[1] + epsilon).sqrt(), _per_channel(scale, wide),
                      _per_channel(bias, wide)), x)
    if not training_mode:
        return (y,)
    running = [old * momentum + new * (1 - momentum) for old, new in zip(given, used)]
    return y, *(_like(statistic.reshape(mean.shape), mean) for statistic in (*running, *used))


@op("BatchNormalization")
def batch_norm_1(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, ctx: Context,
                 epsilon: float = 1e-5, momentum: float = 0.9, is_test: int | None = None, spatial: int = 1,
                 consumed_inputs: Sequence[int] = ()) -> tuple[Tensor, ...]:
    """The outputs asked for tell the mode, unless `is_test` does. The parameters' shapes tell `spatial`."""
    training = any(ctx.node.outputs[1:]) if is_test is None else not is_test
    return batch_norm(x, scale, bias, mean, var, epsilon=epsilon, momentum=momentum, training_mode=training)


@op("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5,
                  consumed_inputs: Sequence[int] = ()) -> Tensor:
    return group_norm(x, scale, bias, num_groups=max(shape_of(x)[1], 1), epsilon=epsilon)


@op("GroupNormalization", since=21)
@in_float32
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5,
               stash_type: int = 1) -> Tensor:
    if num_groups < 1 or x.shape[1] % num_groups:
        raise ValueError(f"num_groups {num_groups} does not divide {x.shape[1]} channels")
    groups = x.reshape(x.shape[0], num_groups, math.prod(x.shape[1:]) // num_groups)
    mean, var = _moments(groups, [2])
    return _affine(((groups - mean) / (var + epsilon).sqrt()).reshape(x.shape), _per_channel(scale, x),
                   _per_channel(bias, x))


@op("GroupNormalization", since=18)
def group_norm_18(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    """The scale and the bias are for each group."""
    scale, bias = (values.repeat_interleave(shape_of(x)[1] // max(shape_of(values)[0], 1)) for values in (scale, bias))
    return group_norm(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@op("LayerNormalization", since=17)
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5,
               stash_type: int = 1) -> tuple[Tensor, Tensor, Tensor]:
    mean, var = _moments(widen(x), _trailing(axis, x))
    inverse = (var + epsilon).rsqrt()
    stash = tiny.tiny_dtype(from_code(stash_type))
    return _like(_affine((widen(x) - mean) * inverse, scale, bias), x), mean.cast(stash), inverse.cast(stash)


@composite("LayerNormalization")
def layer_norm_1(b: Builder, x: Value, scale: Value, bias: Value = None, *, axis: int = -1, epsilon: float = 1e-5,
                 stash_type: int = 1) -> tuple[Value, ...]:
    """What onnxruntime's optimizer writes into models of older opsets. Its result has the scale's type."""
    wide = _wide_type(b, x, scale)
    y, *statistics = b.LayerNormalization(*(cast(b, value, wide) for value in (x, scale, bias)), outputs=3, axis=axis,
                                          epsilon=epsilon, stash_type=stash_type)
    return cast(b, y, b.dtype(scale)), *statistics


@op("RMSNormalization", since=23)
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Tensor:
    power = reduce.mean(widen(x).square(), _trailing(axis, x))
    return _like(_affine(widen(x) / (power + epsilon).sqrt(), scale), scale)


def _centered(b: Builder, x: Value, axes: list[int]) -> Value:
    wide = cast(b, x, _wide_type(b, x))
    return b.Sub(wide, b.ReduceMean(wide, axes))


@composite("MeanVarianceNormalization", since=9)
def mean_variance_norm(b: Builder, x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    axes = axes_of(axes or range(x.ndim), x.ndim)
    centered = _centered(b, x, axes)
    deviation = b.Sqrt(b.ReduceMean(b.Mul(centered, centered), axes))
    return cast(b, b.Div(centered, b.Add(deviation, like(b, epsilon, centered))), b.dtype(x))


@composite("MeanVarianceNormalization")
def mean_variance_norm_1(b: Builder, x: Value, *, across_channels: int = 0, normalize_variance: int = 1) -> Value:
    """The experimental form. As in onnxruntime, its statistics span the batch."""
    axes = [axis for axis in range(x.ndim) if across_channels or axis != 1]
    return mean_variance_norm(b, x, axes=axes) if normalize_variance else cast(b, _centered(b, x, axes), b.dtype(x))


@op("LpNormalization")
@in_float32
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norm = lp_norm(x, p, (axis_of(axis, x.ndim),))
    return x / (norm == 0).where(1, norm)


@op("LRN")
@in_float32
def lrn(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    window = sliding_window(shape_of(x)[1:2], [size], auto_pad="SAME_UPPER")
    power = patches(x.square().transpose(1, -1), window).sum(-1).transpose(1, -1)
    return x / (bias + alpha / size * power) ** beta
