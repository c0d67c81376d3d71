"""Reductions and running totals."""
from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from ..core.consts import Const
from ..core.graph import Value
from ..core.registry import op
from .cast import convert, widen
from .lib import special
from .lib.common import axis_of, in_float32
from .lib.either import beside, both, dtype_of, positions

Axes = tuple[int, ...]
Reducer = Callable[[Any, Axes], Any]  # it keeps the reduced dims, with size 1
_SUM_BLOCK, _SCAN_BLOCK = 256, 16


def _in_blocks(x: Tensor, block: int, filler: float) -> Tensor:
    """Cuts the last axis in two, the second of size `block`."""
    size = int(x.shape[-1])
    x = x.pad((0, -size % block), value=filler) if size % block else x
    return x.reshape((*x.shape[:-1], -(-size // block), block))


def total(x: Tensor, axes: Axes, longest: int = 4096) -> Tensor:
    """A sum that keeps its dims. Beyond `longest` terms it is taken in stages, as one running float would drift."""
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


def mean(x: Tensor, axes: Axes) -> Tensor:
    count = int(math.prod(x.shape[axis] for axis in axes))
    if x.is_floating_point():
        return special.divide(total(x, axes), count)
    return total(x if x.dtype.itemsize == 8 else x.cast(dtypes.int64), axes).div(count, rounding_mode="trunc")


def _as_float(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    x = _as_float(x)
    peak = x.max(axes, keepdim=True).detach()
    peak = peak.isfinite().where(peak, 0)
    return total((x - peak).exp(), axes).log() + peak


def _total_array(x: np.ndarray, axes: Axes) -> np.ndarray:
    return x.sum(axes, np.float64 if x.dtype.kind == "f" else None, keepdims=True)


def _limits(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _mean_array(x: np.ndarray, axes: Axes) -> np.ndarray:
    sums, count = _total_array(x, axes), math.prod(x.shape[axis] for axis in axes)
    return sums / count if x.dtype.kind == "f" else (sums - np.fmod(sums, count)) // count


def _reduction(name: str, tensor: Reducer, host: Reducer) -> None:
    def form(x: Value, axes: Const[list[int] | None] = None, *, keepdims: int = 1,
             noop_with_empty_axes: int = 0) -> Value:
        every: Sequence[int] = () if noop_with_empty_axes else range(x.ndim)
        chosen, dtype = tuple(sorted({axis_of(axis, x.ndim) for axis in axes or every})), dtype_of(x)
        if not isinstance(x, Tensor):
            result = host(widen(x), chosen)
        elif x.numel():
            result = tensor(widen(x), chosen)
        else:  # the result follows from the shape alone
            with np.errstate(all="ignore"):
                result = beside(x, host(widen(np.empty(x.shape, dtype)), chosen).astype(dtype))
        shape = [1 if axis in chosen else size for axis, size in enumerate(x.shape) if keepdims or axis not in chosen]
        return convert(result.reshape(tuple(shape)), dtype)
    both(name)(form)


_reduction("ReduceSum", total, _total_array)
_reduction("ReduceMean", mean, _mean_array)
_reduction("ReduceProd", _product, lambda x, axes: x.prod(axes))
_reduction("ReduceMax", largest, lambda x, axes: x.max(axes, initial=_limits(x.dtype)[0]))
_reduction("ReduceMin", smallest, lambda x, axes: x.min(axes, initial=_limits(x.dtype)[1]))
_reduction("ReduceL1", lambda x, axes: total(special.absolute(x), axes), lambda x, axes: _total_array(abs(x), axes))
_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes), lambda x, axes: _total_array(x * x, axes))
_reduction("ReduceL2", lambda x, axes: total(_as_float(x).square(), axes).sqrt(),
           lambda x, axes: np.sqrt(_total_array(np.square(x, dtype=np.float64), axes)))
_reduction("ReduceLogSum", lambda x, axes: total(_as_float(x), axes).log(),
           lambda x, axes: np.log(_total_array(x, axes)))
_reduction("ReduceLogSumExp", _log_sum_exp, lambda x, axes: np.logaddexp.reduce(x.astype(np.float64), axes))


def indices_along(x: Tensor, axis: int) -> Tensor:
    """Each element's index along `axis`, in a shape that broadcasts to that of `x`."""
    return positions(x, int(x.shape[axis]), axis, x.ndim)


def position_of(extreme: Reducer, x: Tensor, axis: int, last: bool = False) -> Tensor:
    """Where along `axis` the `largest` or `smallest` element is. NaN beats any number."""
    found = x.eq(extreme(x, (axis,))) | x.isnan()
    if last:
        return found.where(indices_along(x, axis), 0).max(axis, keepdim=True)
    return found.where(indices_along(x, axis), x.shape[axis] - 1).min(axis, keepdim=True)


def _arg_reduction(name: str, extreme: Reducer, host: Callable[..., np.ndarray]) -> None:
    def form(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        axis, x = axis_of(axis, x.ndim), widen(x)
        if not x.shape[axis]:
            raise ValueError(f"axis {axis} has no elements")
        result: Value
        if isinstance(x, Tensor):
            result = position_of(extreme, x, axis, bool(select_last_index))
        elif select_last_index:
            result = x.shape[axis] - 1 - host(np.flip(x, axis), axis, keepdims=True).astype(np.int64)
        else:
            result = host(x, axis, keepdims=True).astype(np.int64)
        return result if keepdims else result.squeeze(axis)
    both(name)(form)


_arg_reduction("ArgMax", largest, np.argmax)
_arg_reduction("ArgMin", smallest, np.argmin)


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
