"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..core.builder import Builder
from ..core.consts import Const
from ..core.dtypes import FLOAT64, INT32, INT64, is_float
from ..core.graph import Value
from ..core.registry import Context, OpFunction, both, composite, host_op, op
from .cast import convert, widen
from .lib import special
from .lib.common import axis_of, cast, dtype_of, in_float32
from .lib.either import beside, positions
from .lib.primitives import equal, is_nan, where
from .math import absolute, exp, log, quotient, sqrt, whole_quotient

Axes = tuple[int, ...]
Reducer = Callable[[Any, Axes], Any]  # it keeps the reduced dims, with size 1
_SUM_BLOCK, _SCAN_BLOCK = 256, 16


def _in_blocks(x: Tensor, block: int, filler: float) -> Tensor:
    """Cuts the last axis in two, the second of size `block`."""
    size = int(x.shape[-1])
    x = x.pad((0, -size % block), value=filler) if size % block else x
    return x.reshape((*x.shape[:-1], -(-size // block), block))


def total(x: Tensor, axes: Axes, longest: int = 4096) -> Tensor:
    """A sum that keeps its dims. Beyond `longest` terms it is taken in blocks, as one running float would drift."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count <= longest or not x.is_floating_point() or not x.numel():
        return x.sum(axes, keepdim=True, dtype=x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute((*kept, *axes)).reshape((*(x.shape[axis] for axis in kept), count))
    sums = total(_in_blocks(rows, _SUM_BLOCK, 0).sum(-1).contiguous(), (len(kept),))
    return sums.reshape(tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape)))


def _with_nan(x: Tensor, axes: Axes, result: Tensor) -> Tensor:
    if not x.is_floating_point():
        return result
    return x.isnan().any(axes, keepdim=True).where(special.nan_for(result), result)


def largest(x: Tensor, axes: Axes) -> Tensor:
    return _with_nan(x, axes, x.max(axes, keepdim=True))


def smallest(x: Tensor, axes: Axes) -> Tensor:
    return _with_nan(x, axes, x.min(axes, keepdim=True))


def _product(x: Tensor, axes: Axes) -> Tensor:
    return x.prod(axes, keepdim=True)


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = x.max(axes, keepdim=True).detach()
    peak = peak.isfinite().where(peak, 0)
    return total((x - peak).exp(), axes).log() + peak


def _total_array(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


def limits_of(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def reduced_axes(x: Value, axes: Sequence[int] | None, noop_with_empty_axes: int) -> list[int]:
    return sorted({axis_of(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})


def reduced_shape(x: Value, axes: Sequence[int], keepdims: int) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)


def _reduction(name: str, tensor: Reducer, host: Reducer) -> OpFunction:
    @both(name)
    @in_float32
    def form(
        x: Value, axes: Const[list[int] | None] = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen, dtype = tuple(reduced_axes(x, axes, noop_with_empty_axes)), dtype_of(x)
        if not isinstance(x, Tensor):
            result = host(widen(x), chosen)
        elif x.numel():
            result = tensor(x, chosen)
        else:  # the result follows from the shape alone
            result = beside(x, host(np.empty(x.shape, dtype), chosen).astype(dtype))
        return convert(result.reshape(reduced_shape(x, chosen, keepdims)), dtype)

    return form


reduce_sum = _reduction("ReduceSum", total, _total_array)
reduce_product = _reduction("ReduceProd", _product, lambda x, axes: x.prod(axes))
reduce_max = _reduction("ReduceMax", largest, lambda x, axes: x.max(axes, initial=limits_of(x.dtype)[0]))
reduce_min = _reduction("ReduceMin", smallest, lambda x, axes: x.min(axes, initial=limits_of(x.dtype)[1]))


def _derived(name: str, function: Callable[[Callable[..., Value], Value], Value], on_floats: bool = False) -> None:
    """`function(reduce, x)` is given a way to apply a reduction above over the node's axes: by default, their sum."""

    @composite(name)
    @in_float32
    def form(
        b: Builder, x: Value, axes: Const[list[int] | None] = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = reduced_axes(x, axes, noop_with_empty_axes)
        result = function(
            lambda y, op="ReduceSum": getattr(b, op)(y, chosen, noop_with_empty_axes=1),
            convert(x, FLOAT64) if on_floats and not is_float(dtype_of(x)) else x,
        )
        return convert(result.reshape(reduced_shape(x, chosen, keepdims)), dtype_of(x))


def _mean(reduce: Callable[..., Value], x: Value) -> Value:
    sums = reduce(x if is_float(dtype_of(x)) or x.dtype.itemsize == 8 else convert(x, INT64))
    count = math.prod(size for size, left in zip(x.shape, sums.shape) if isinstance(left, int) and left == 1)
    return quotient(sums, count) if is_float(dtype_of(x)) else whole_quotient(sums, max(count, 1))


def _log_of_sum_of_exp(reduce: Callable[..., Value], x: Value) -> Value:
    peak = reduce(x.detach() if isinstance(x, Tensor) else x, "ReduceMax")
    peak = where(absolute(peak) < math.inf, peak, 0)
    return log(reduce(exp(x - peak))) + peak


_derived("ReduceMean", _mean)
_derived("ReduceL1", lambda reduce, x: reduce(absolute(x)))
_derived("ReduceSumSquare", lambda reduce, x: reduce(x * x))
_derived("ReduceL2", lambda reduce, x: sqrt(reduce(x * x)), on_floats=True)
_derived("ReduceLogSum", lambda reduce, x: log(reduce(x)), on_floats=True)
_derived("ReduceLogSumExp", _log_of_sum_of_exp, on_floats=True)


@composite("ArgMax", "ArgMin")
@in_float32
def arg_extreme(
    b: Builder, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, ctx: Context
) -> Value:
    """NaN beats any number."""
    axis, x = axis_of(axis, x.ndim), widen(x)
    if (size := x.shape[axis]) == 0:
        raise ValueError(f"axis {axis} has no elements")
    found = equal(x, (b.ReduceMax if ctx.node.op == "ArgMax" else b.ReduceMin)(x, [axis])) | is_nan(x)
    places = cast(positions(x, size, axis, x.ndim), INT32 if size < 2**31 else INT64)
    pick, otherwise = (b.ReduceMax, 0) if select_last_index else (b.ReduceMin, size - 1)
    return cast(pick(where(found, places, otherwise), [axis], keepdims=keepdims), INT64)


def _shifted(x: Tensor, neutral: float) -> Tensor:
    return x.pad((1, 0), value=neutral)[..., :-1]


def _scan(x: Tensor, reducer: Reducer, neutral: float) -> Tensor:
    """Reduces every prefix of the last axis in linear time: within short blocks, and then over the blocks."""
    size = int(x.shape[-1])
    if size <= _SCAN_BLOCK:
        earlier = beside(x, np.tri(size), bool)
        return reducer(earlier.where(x.unsqueeze(-2), neutral), (x.ndim,)).squeeze(-1).contiguous()
    within = _scan(_in_blocks(x, _SCAN_BLOCK, neutral), reducer, neutral)
    before = _shifted(_scan(within[..., -1], reducer, neutral), neutral).unsqueeze(-1).expand(within.shape)
    return reducer(Tensor.stack(before, within), (0,))[0].flatten(-2)[..., :size]


@in_float32
def _running(x: Tensor, axis: int, reducer: Reducer, neutral: float, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = axis_of(axis, x.ndim)
    if not x.numel():
        return x
    rows = (x.flip(axis) if reverse else x).transpose(axis, -1)
    result = _scan(_shifted(rows, neutral) if exclusive else rows, reducer, neutral).transpose(axis, -1)
    return result.flip(axis) if reverse else result


@op("CumSum")
def cum_sum(x: Tensor, axis: Const[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(x, axis, total, 0, exclusive, reverse)


@op("CumProd")
def cum_prod(x: Tensor, axis: Const[int], *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(x, axis, _product, 1, exclusive, reverse)


@op("LogCumSumExp")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return _running(x, axis, _log_sum_exp, -math.inf)


@host_op("LogCumSumExp")
@in_float32
def log_cum_sum_exp_array(x: np.ndarray, *, axis: int = 0) -> np.ndarray:
    return np.logaddexp.accumulate(x, axis_of(axis, x.ndim))
