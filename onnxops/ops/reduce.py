"""Reductions and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from ..consts import Const
from ..parse.dtypes import FLOAT64, INT32, INT64, is_float
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..primitives.protocol import Accumulation, Reduction, kind_of
from ..registry import Context, OpFunction, op
from ..shapes.equations import OMITTED, Equations, Known
from ..shapes.rules import ints_of, same_shape
from ..shapes.symbols import largest
from .cast import convert, widen
from .lib.common import axis_of, in_float32
from .lib.elementwise import equal, is_nan, where
from .lib.primitives import beside, cast, dtype_of, positions, sliced, swapped, without_gradient
from .math import absolute, exp, log, norm_root, quotient, sqrt, whole_quotient

NEUTRAL: dict[Accumulation, float] = {"sum": 0, "product": 1, "log_sum_exp": -math.inf}


def reduced_axes(x: Value, axes: Sequence[int] | None, noop_with_empty_axes: int) -> list[int]:
    return sorted({axis_of(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})


def reduced_shape(x: Value, axes: Sequence[int], keepdims: int) -> tuple[int, ...]:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes)


def _reduce_shape(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    rank, keeps = len(x.dims), node.attrs.get("keepdims", 1)
    every = () if node.attrs.get("noop_with_empty_axes") else range(rank)
    chosen = {axis % rank for axis in ints_of(node, "axes", axes) or every}
    return Known(tuple(1 if a in chosen else size for a, size in enumerate(x.dims) if keeps or a not in chosen))


def _reduction(name: str, reduction: Reduction) -> OpFunction:
    @op(name, symbolic=False, shape=_reduce_shape)
    @in_float32
    def form(
        x: Value, axes: Const[list[int] | None] = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        chosen = tuple(reduced_axes(x, axes, noop_with_empty_axes))
        return kind_of(x).reduce(reduction, x, chosen).reshape(reduced_shape(x, chosen, keepdims))

    return form


reduce_sum = _reduction("ReduceSum", "sum")
reduce_product = _reduction("ReduceProd", "product")
reduce_max = _reduction("ReduceMax", "max")
reduce_min = _reduction("ReduceMin", "min")


def _derived(name: str, function: Callable[[Callable[..., Value], Value], Value], on_floats: bool = False) -> None:
    """`function(reduce, x)` is given a way to apply a reduction above over the node's axes: by default, their sum."""

    @op(name, shape=_reduce_shape)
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
    """The mean of nothing is 0, as in onnxruntime. torch's exporter relies on that for an EmbeddingBag's empty bags."""
    sums = reduce(x if is_float(dtype_of(x)) or dtype_of(x).itemsize == 8 else convert(x, INT64))
    count = math.prod(size for size, left in zip(x.shape, sums.shape) if isinstance(left, int) and left == 1)
    return (quotient if is_float(dtype_of(x)) else whole_quotient)(sums, largest(count, 1))


def _log_of_sum_of_exp(reduce: Callable[..., Value], x: Value) -> Value:
    peak = reduce(without_gradient(x), "ReduceMax")
    peak = where(absolute(peak) < math.inf, peak, 0)
    return log(reduce(exp(x - peak))) + peak


_derived("ReduceMean", _mean)
_derived("ReduceL1", lambda reduce, x: reduce(absolute(x)))
_derived("ReduceSumSquare", lambda reduce, x: reduce(x * x))
_derived("ReduceL2", lambda reduce, x: norm_root(sqrt, reduce(x * x)), on_floats=True)
_derived("ReduceLogSum", lambda reduce, x: log(reduce(x)), on_floats=True)
_derived("ReduceLogSumExp", _log_of_sum_of_exp, on_floats=True)


@op("ArgMax", "ArgMin", typed_like=(None,), flat_from=0)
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


@in_float32
def running(x: Value, axis: int, name: Accumulation, exclusive: int = 0, reverse: int = 0) -> Value:
    axis = axis_of(axis, x.ndim)
    if 0 in x.shape:
        return x
    kind, order = kind_of(x), slice(None, None, -1 if reverse else 1)
    rows = swapped(sliced(x, axis, order), axis, -1)
    if exclusive:
        rows = kind.pad(rows, [(0, 0)] * (x.ndim - 1) + [(1, 0)], beside(x, NEUTRAL[name], dtype_of(x)))[..., :-1]
    return sliced(swapped(kind.accumulate(name, rows), axis, -1), axis, order)


@op("CumSum", symbolic=False, shape=same_shape)
def cum_sum(x: Value, axis: Const[int], *, exclusive: int = 0, reverse: int = 0) -> Value:
    return running(x, axis, "sum", exclusive, reverse)


@op("CumProd", symbolic=False, shape=same_shape)
def cum_prod(x: Value, axis: Const[int], *, exclusive: int = 0, reverse: int = 0) -> Value:
    return running(x, axis, "product", exclusive, reverse)


@op("LogCumSumExp", symbolic=False)
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return running(x, axis, "log_sum_exp")
