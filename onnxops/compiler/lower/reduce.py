"""Reductions and running totals."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import numpy as np

from ...consts import Const
from ...ops import reduce as ops
from ...ops.lib.common import axis_of, in_float32
from ...ops.lib.primitives import limits_of
from ...parse.dtypes import INT64, is_float
from ...parse.graph import Value
from ...registry import Context
from ...runtime.units import Unit
from ...shapes.symbols import Dim, largest, product, smallest
from ..codegen import SPELLINGS, c_number, c_type
from ..trace.integers import Ints
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

COMBINE = {
    how: f"({SPELLINGS[primitive].format('(a)', '(b)')})"
    for how, primitive in dict(sum="Add", product="Mul", max="Max", min="Min").items()
}
_ON_INTS = {"sum": operator.add, "product": operator.mul, "max": largest, "min": smallest}


def _unit(kernel: str, how: str, dtype: np.dtype) -> Unit:
    lowest, highest = limits_of(dtype)
    neutral = c_number({"sum": 0, "product": 1, "max": lowest, "min": highest}[how], dtype)
    wide = "double" if is_float(dtype) and how in ("sum", "product") else "T"
    return Unit.of("reduce", kernel, T=c_type(dtype), WIDE=wide, NEUTRAL=neutral, **{"COMBINE(a, b)": COMBINE[how]})


def in_three(t: Tracer, x: View, axes: Sequence[int]) -> tuple[View, list[int], dict[str, Dim]]:
    """`x` dense with `axes` together, the order that this puts its axes in, and its sizes as [outer][n][inner]."""
    order = x.memory_order()
    places = [order.index(axis) for axis in axes if axis in x.axes] or [0]
    between = any(axis in x.axes and axis not in axes for axis in order[min(places) : max(places)])
    inner = [] if between else [axis for axis in order[max(places) :] if axis not in axes]
    outer = [axis for axis in order if axis not in axes and axis not in inner]
    order = [*outer, *(axis for axis in order if axis in axes), *inner]
    sizes = {
        name: product(x.shape[axis] for axis in group) for name, group in dict(outer=outer, n=axes, inner=inner).items()
    }
    return t.dense(x, order), order, sizes


def reduce(t: Tracer, how: str, x: View, axes: Sequence[int]) -> View:
    """It keeps the reduced dims, with size 1."""
    x, order, sizes = in_three(t, x, axes)
    y = t.new([1 if axis in axes else size for axis, size in enumerate(x.shape)], x.dtype, order)
    t.call(_unit("reduce", how, x.dtype), dict(**sizes, x=x, y=y, exclusive=0, reverse=0), [y], flops=x.size)
    return y


@in_float32
def _reduction(
    t: Tracer, x: Value, axes: Const[list[int] | None], *, keepdims: int, noop_with_empty_axes: int, ctx: Context
) -> Value:
    how = {"ReduceSum": "sum", "ReduceProd": "product", "ReduceMax": "max", "ReduceMin": "min"}[ctx.node.op]
    chosen = ops.reduced_axes(x, axes, noop_with_empty_axes)
    shape = ops.reduced_shape(x, chosen, keepdims)
    if x.dtype.kind == "b" and how in ("sum", "product"):
        return NotImplemented
    if isinstance(x, Ints) and x.array.size and len(chosen) == x.ndim:
        total = functools.reduce(_ON_INTS[how], x.array.flat)
        if known := x.holding(np.full(shape, total, object), x.dtype):
            return known
    return reduce(t, how, t.view(x), chosen).reshape(shape)


for _function in (ops.reduce_sum, ops.reduce_product, ops.reduce_max, ops.reduce_min):
    lowers(_function, ints=True)(_reduction)


@lowers(ops.arg_extreme)
@in_float32
def arg_extreme(t: Tracer, x: View, *, axis: int, keepdims: int, select_last_index: int, ctx: Context) -> View:
    if x.shape[axis := axis_of(axis, x.ndim)] == 0:
        return NotImplemented
    x, order, sizes = in_three(t, x, [axis])
    y = t.new(ops.reduced_shape(x, [axis], 1), INT64, order)
    unit = _unit("arg_extreme", "max" if ctx.node.op == "ArgMax" else "min", x.dtype)
    t.call(unit, dict(**sizes, x=x, y=y, exclusive=0, reverse=select_last_index), [y], flops=x.size)
    return y.reshape(ops.reduced_shape(x, [axis], keepdims))


@lowers(ops.cum_sum)
@lowers(ops.cum_prod)
@in_float32
def running(t: Tracer, x: View, axis: Const[int], *, exclusive: int, reverse: int, ctx: Context) -> View:
    x, order, sizes = in_three(t, x, [axis_of(axis, x.ndim)])
    y = t.new(x.shape, x.dtype, order)
    t.call(
        _unit("running", "sum" if ctx.node.op == "CumSum" else "product", x.dtype),
        dict(**sizes, x=x, y=y, exclusive=exclusive, reverse=reverse),
        [y],
        flops=x.size,
    )
    return y
