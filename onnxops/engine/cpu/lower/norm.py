"""Softmax and the norms. A norm is `Normalize`, then a scale and a bias that become its epilogue."""
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ....core.dtypes import FLOAT32, is_float
from ....core.registry import Context
from ....ops.lib.common import axis_of
from ....ops.lib.composite import check_shape, like, widen
from ....ops.shape import flatten
from ...trace.steps import Output, row_stride
from ...trace.symbols import ceil_div, product
from ...trace.tracer import Tracer, lowers
from ...trace.views import View, inverse
from ..native import Unit
from .matmul import FLOATS, as_rows
from .reduce import in_three

_BLOCK_ROWS = 64  # as in norm.c


def _along_rows(t: Tracer, name: str, x: View, axes: Sequence[int], **options: Any) -> Any:
    """Calls a kernel of norm.c, on rows made of `axes`."""
    if x.dtype not in FLOATS or not axes:
        return NotImplemented
    order = sorted(x.memory_order(), key=lambda axis: axis in axes)
    laid, outer = x.permute(order), x.ndim - len(axes)
    rows = as_rows(t, laid.reshape((*laid.shape[:outer], product(laid.shape[outer:]))))
    out = t.new(rows.shape, x.dtype)
    t.call(Unit("norm"), name, dict(rows=product(rows.shape[:-1]), n=rows.shape[-1], x=rows, stride=row_stride(rows),
                                    **options, out=Output(out)), flops=4 * x.size)
    return out.reshape(laid.shape).permute(inverse(order))


@lowers("Softmax", "LogSoftmax", since=13)
def softmax(t: Tracer, x: View, *, axis: int = -1, ctx: Context) -> Any:
    if x.dtype == np.float64:
        shifted = t.Sub(x, t.ReduceMax(x, [axis]))
        if ctx.node.op == "Softmax":
            return t.Div(weights := t.Exp(shifted), t.ReduceSum(weights, [axis]))
        # The peaks' 1 is kept out of the sum, where it would swallow the small terms.
        others = t.ReduceSum(t.elementwise("{0} == 0 ? 0 : __builtin_exp({0})", x.dtype, shifted), [axis])
        peaks = t.ReduceSum(t.elementwise("{0} == 0", x.dtype, shifted), [axis])
        return t.Sub(shifted, t.elementwise("__builtin_log1p({0} + ({1} - 1))", x.dtype, others, peaks))
    return _along_rows(t, "softmax", x, [axis_of(axis, x.ndim)], log=ctx.node.op == "LogSoftmax")


@lowers("Softmax", "LogSoftmax")
def softmax_from_axis_on(t: Tracer, x: View, *, axis: int = 1, ctx: Context) -> Any:
    if axis in (-1, x.ndim - 1):
        return softmax(t, x, ctx=ctx)
    return softmax(t, flatten(x, axis=axis), ctx=ctx).reshape(x.shape) if is_float(x.dtype) else NotImplemented


def _deviation(t: Tracer, centered: View, axes: list[int], epsilon: float) -> Any:
    return t.Sqrt(t.Add(t.ReduceMean(t.Mul(centered, centered), axes), like(t, epsilon, centered)))


@lowers("Normalize", domain="onnxops")
def normalize(t: Tracer, x: View, *, axes: list[int], epsilon: float, center: int) -> Any:
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    if x.dtype == np.float64 and axes:
        x = t.Sub(x, t.ReduceMean(x, axes)) if center else x
        return t.Div(x, _deviation(t, x, axes, epsilon))
    if x.dtype not in FLOATS or not x.axes or any(x.unit(axis) for axis in axes if axis in x.axes):
        return _along_rows(t, "normalize", x, axes, center=center, epsilon=float(epsilon))
    x, order, sizes = in_three(t, x, axes)  # such as an instance norm after a convolution: leave the layout alone
    mean, scale = (t.new([1 if axis in axes else size for axis, size in enumerate(x.shape)], order=order) for _ in "ms")
    parts = t.new((2 * mean.size * ceil_div(sizes["n"], _BLOCK_ROWS),))
    t.call(Unit("norm"), "moments", dict(**sizes, x=x, center=center, epsilon=float(epsilon), parts=parts, mean=mean,
                                         scale=scale), [mean, scale, parts], flops=3 * x.size)
    return t.elementwise("({0} - {1}) * {2}", x.dtype, x, mean, scale)


def _affine(t: Tracer, y: Any, scale: View, bias: View | None) -> Any:
    if y is NotImplemented or scale.ndim > y.ndim or bias is not None and bias.ndim > y.ndim:
        return NotImplemented
    result = t.elementwise("{0} * {1}", scale.dtype, y, scale)
    result = result if bias is None else t.elementwise("{0} + {1}", scale.dtype, result, bias)
    check_shape("the input, once scaled and shifted,", result, y.shape)
    return result


def _from_axis(x: View, axis: int) -> list[int]:
    return list(range(axis_of(axis, x.ndim), x.ndim))


@lowers("LayerNormalization")
def layer_norm(t: Tracer, x: View, scale: View, bias: View | None = None, *, axis: int = -1, epsilon: float = 1e-5,
               stash_type: int = 1, ctx: Context) -> Any:
    if scale.dtype != x.dtype:
        return NotImplemented
    axes = _from_axis(x, axis)
    y = _affine(t, normalize(t, x, axes=axes, epsilon=epsilon, center=1), scale, bias)
    if y is NotImplemented or not any(ctx.node.outputs[1:]):
        return y
    mean = t.ReduceMean(wide := widen(t, x), axes)  # these cost nothing if they are named and never read
    inverse_deviation = t.Reciprocal(_deviation(t, t.Sub(wide, mean), axes, epsilon))
    return y, t.Cast(mean, to=stash_type), t.Cast(inverse_deviation, to=stash_type)


@lowers("RMSNormalization")
def rms_norm(t: Tracer, x: View, scale: View, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    x = x if x.dtype == scale.dtype else widen(t, x)
    return _affine(t, normalize(t, x, axes=_from_axis(x, axis), epsilon=epsilon, center=0), scale, None)


def _per_channel(t: Tracer, x: View, values: View) -> View:
    if values.ndim != 1 or values.shape[0] != x.shape[1]:
        raise ValueError(f"it needs one value for each of {x.shape[1]} channels, got {list(values.shape)}")
    return t.Reshape(values, [-1] + [1] * (x.ndim - 2))  # type: ignore[no-any-return]


@lowers("InstanceNormalization")
def instance_norm(t: Tracer, x: View, scale: View, bias: View, *, epsilon: float = 1e-5) -> Any:
    if x.ndim < 3 or scale.dtype != x.dtype:
        return NotImplemented
    y = normalize(t, x, axes=_from_axis(x, 2), epsilon=epsilon, center=1)
    return _affine(t, y, _per_channel(t, x, scale), _per_channel(t, x, bias))


@lowers("GroupNormalization", since=21)
def group_norm(t: Tracer, x: View, scale: View, bias: View, *, num_groups: int, epsilon: float = 1e-5,
               stash_type: int = 1) -> Any:
    if x.ndim < 2 or x.dtype not in FLOATS or num_groups < 1 or x.shape[1] % num_groups != 0:
        return NotImplemented
    groups = x.reshape((x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    y = normalize(t, groups, axes=_from_axis(groups, 2), epsilon=epsilon, center=1).reshape(x.shape)
    return _affine(t, y, _per_channel(t, x, scale), _per_channel(t, x, bias))


@lowers("LpNormalization")
def lp_norm(t: Tracer, x: View, *, axis: int = -1, p: int = 2) -> Any:
    if p not in (1, 2) or x.dtype != FLOAT32:
        return NotImplemented
    return t.elementwise("{1} == 0 ? 0 : {0} / {1}", x.dtype, x, (t.ReduceL1 if p == 1 else t.ReduceL2)(x, [axis]))


@lowers("BatchNormalization", since=7)
def batch_norm(t: Tracer, x: View, scale: View, bias: View, mean: View, var: View, *, epsilon: float = 1e-5,
               momentum: float = 0.9, training_mode: int = 0, spatial: int = 1, ctx: Context) -> Any:
    if training_mode or not spatial or any(ctx.node.outputs[1:]) or x.ndim < 2 or x.dtype not in FLOATS:
        return NotImplemented
    scale, bias, mean, var = (_per_channel(t, x, t.Cast(values, to=1)) for values in (scale, bias, mean, var))
    factor = t.Div(scale, t.Sqrt(t.Add(var, np.float32(epsilon))))
    return t.elementwise("({0} - {1}) * {2} + {3}", x.dtype, x, mean, factor, bias)
