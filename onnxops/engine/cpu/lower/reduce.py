"""Reductions and running totals."""
from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ....core.consts import Const
from ....core.dtypes import FLOAT32, HALVES, INT64, is_float
from ....core.registry import Context
from ....ops.lib.common import axis_of
from ...trace.symbols import Dim, product
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ..codegen import c_type
from ..native import Unit

COMBINE = {"sum": "((a) + (b))", "product": "((a) * (b))", "max": "((b) > (a) || (b) != (b) ? (b) : (a))",
            "min": "((b) < (a) || (b) != (b) ? (b) : (a))"}


def _unit(how: str, dtype: np.dtype) -> Unit:
    if is_float(dtype):
        lowest, highest = "-INF", "INF"
    else:
        lowest, highest = (f"(T){n % 2**64}ull" for n in ((0, 1) if dtype.kind == "b" else
                                                         (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))))
    return Unit.of("reduce", T=c_type(dtype), WIDE="double" if is_float(dtype) and how in ("sum", "product") else "T",
                   NEUTRAL={"sum": 0, "product": 1, "max": lowest, "min": highest}[how],
                   **{"COMBINE(a, b)": COMBINE[how]})


def in_three(t: Tracer, x: View, axes: Sequence[int]) -> tuple[View, list[int], dict[str, Dim]]:
    """`x` dense with `axes` together, the order that this puts its axes in, and its sizes as [outer][n][inner]."""
    order = x.memory_order()
    places = [order.index(axis) for axis in axes if axis in x.axes] or [0]
    between = any(axis in x.axes and axis not in axes for axis in order[min(places):max(places)])
    inner = [] if between else [axis for axis in order[max(places):] if axis not in axes]
    outer = [axis for axis in order if axis not in axes and axis not in inner]
    order = [*outer, *(axis for axis in order if axis in axes), *inner]
    sizes = {name: product(x.shape[axis] for axis in group)
             for name, group in dict(outer=outer, n=axes, inner=inner).items()}
    return t.dense(x, order), order, sizes


def reduce(t: Tracer, how: str, x: View, axes: Sequence[int]) -> View:
    """It keeps the reduced dims, with size 1."""
    x, order, sizes = in_three(t, x, axes)
    y = t.new([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, order)
    t.call(_unit(how, x.dtype), "reduce", dict(**sizes, x=x, y=y, exclusive=0, reverse=0), [y], flops=x.size)
    return y


def _mean(t: Tracer, x: View, axes: Sequence[int]) -> View:
    count = t.positions((), start=product(x.shape[axis] for axis in axes))
    return t.elementwise("{0} / {1}", x.dtype, reduce(t, "sum", x, axes), count)


def _log_sum_exp(t: Tracer, x: View, axes: Sequence[int]) -> View:
    peak = t.elementwise("{0} - {0} == 0 ? {0} : 0", x.dtype, reduce(t, "max", x, axes))
    return t.Add(t.Log(reduce(t, "sum", t.Exp(t.Sub(x, peak)), axes)), peak)  # type: ignore[no-any-return]


Reducer = Callable[[Tracer, View, Sequence[int]], View]
_EXACT: dict[str, Reducer] = {
    "ReduceSum": lambda t, x, axes: reduce(t, "sum", x, axes),
    "ReduceProd": lambda t, x, axes: reduce(t, "product", x, axes),
    "ReduceMax": lambda t, x, axes: reduce(t, "max", x, axes),
    "ReduceMin": lambda t, x, axes: reduce(t, "min", x, axes),
    "ReduceL1": lambda t, x, axes: reduce(t, "sum", t.Abs(x), axes),
    "ReduceSumSquare": lambda t, x, axes: reduce(t, "sum", t.Mul(x, x), axes)}
_FOR_FLOATS: dict[str, Reducer] = {
    "ReduceMean": _mean, "ReduceLogSumExp": _log_sum_exp,
    "ReduceL2": lambda t, x, axes: t.Sqrt(reduce(t, "sum", t.Mul(x, x), axes)),
    "ReduceLogSum": lambda t, x, axes: t.Log(reduce(t, "sum", x, axes))}


def _wide(t: Tracer, x: View) -> View:
    return t.elementwise("{0}", FLOAT32, x) if x.dtype in HALVES else x


def _without(y: View, axes: Sequence[int]) -> View:
    return y.reshape([size for axis, size in enumerate(y.shape) if axis not in axes])


@lowers(*_EXACT, *_FOR_FLOATS)
def reduction(t: Tracer, x: View, axes: Const[list[int] | None] = None, *, keepdims: int = 1,
              noop_with_empty_axes: int = 0, ctx: Context) -> Any:
    reducer = (_EXACT | _FOR_FLOATS if is_float(x.dtype) else _EXACT).get(ctx.node.op)
    if not reducer or x.dtype.kind == "b" and ctx.node.op not in ("ReduceMax", "ReduceMin"):
        return NotImplemented
    chosen = sorted({axis_of(axis, x.ndim) for axis in axes or (() if noop_with_empty_axes else range(x.ndim))})
    y = reducer(t, _wide(t, x), chosen)
    y = y if y.dtype == x.dtype else t.elementwise("{0}", x.dtype, y)
    return y if keepdims else _without(y, chosen)


@lowers("GlobalAveragePool", "GlobalMaxPool")
def global_pool(t: Tracer, x: View, *, ctx: Context) -> Any:
    function = t.ReduceMean if ctx.node.op == "GlobalAveragePool" else t.ReduceMax
    return function(x, list(range(2, x.ndim))) if x.ndim > 2 else NotImplemented


@lowers("ArgMax", "ArgMin")
def arg_extreme(t: Tracer, x: View, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0,
                ctx: Context) -> Any:
    axis = axis_of(axis, x.ndim)
    if not 0 < x.shape[axis] < 2**31:
        return NotImplemented
    extreme = reduce(t, "max" if ctx.node.op == "ArgMax" else "min", x, [axis])
    found = t.elementwise(f"{{0}} == {{1}} | {{0}} != {{0}} ? {{2}} : {0 if select_last_index else 2**31 - 1}",
                          np.dtype(np.int32), x, extreme, t.positions(x.shape, axis))
    y = t.elementwise("{0}", INT64, reduce(t, "max" if select_last_index else "min", found, [axis]))
    return y if keepdims else _without(y, [axis])


@lowers("CumSum", "CumProd")
def running(t: Tracer, x: View, axis: Const[int], *, exclusive: int = 0, reverse: int = 0, ctx: Context) -> View:
    x, order, sizes = in_three(t, x, [axis_of(axis, x.ndim)])
    y = t.new(x.shape, x.dtype, order)
    t.call(_unit("sum" if ctx.node.op == "CumSum" else "product", x.dtype), "running",
           dict(**sizes, x=x, y=y, exclusive=exclusive, reverse=reverse), [y], flops=x.size)
    return y
