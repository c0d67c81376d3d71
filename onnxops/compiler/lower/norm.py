"""Softmax and the norms. A norm's scale and bias become the epilogue of `Normalize`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from ...ops import activation, norm
from ...ops.lib.common import axis_of, in_float32
from ...parse.dtypes import FLOAT32
from ...parse.graph import Value
from ...registry import Context
from ...runtime.units import Unit
from ...shapes.symbols import ceil_div, hint, product, same
from ..trace.steps import Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View, inverse
from .matmul import as_rows
from .reduce import in_three

_BLOCK_ROWS = 64  # as in norm.c
_LONG_ROW, _FEW_ROWS = 1 << 16, 8


def _along_rows(t: Tracer, name: str, x: View, axes: Sequence[int], **options: float) -> Value:
    """Calls a kernel of norm.c, on rows made of `axes`."""
    if x.dtype != FLOAT32 or not axes:
        return NotImplemented
    order = sorted(x.memory_order(), key=lambda axis: axis in axes)
    laid, outer = x.permute(order), x.ndim - len(axes)
    rows = as_rows(t, laid.reshape((*laid.shape[:outer], product(laid.shape[outer:]))))
    out = t.new(rows.shape)
    t.call(
        Unit.of("norm", name),
        dict(
            rows=product(rows.shape[:-1]), n=rows.shape[-1], x=rows, stride=rows.row_stride, **options, out=Output(out)
        ),
        flops=4 * x.size,
    )
    return out.reshape(laid.shape).permute(inverse(order))


@lowers(activation.softmax)
@lowers(activation.log_softmax)
@in_float32
def softmax(t: Tracer, x: View, *, axis: int, ctx: Context) -> Value:
    return _along_rows(t, "softmax", x, [axis_of(axis, x.ndim)], log=ctx.node.op == "LogSoftmax")


@lowers(norm.normalize)
@in_float32
def normalize(t: Tracer, x: View, *, axes: list[int], epsilon: float, center: int) -> Value:
    axes = sorted({axis_of(axis, x.ndim) for axis in axes})
    order = [axis for axis in x.memory_order() if axis in x.axes]
    runs = [list(run) for _, run in groupby(order, axes.__contains__)]
    inner = runs.pop() if runs and runs[-1][0] in axes else []  # the normalised axes that are innermost in memory
    if not any(run[0] in axes for run in runs) and _is_few_long_rows(x, inner):
        inner = inner[-1:]
    down = [axis for axis in axes if axis in x.axes and axis not in inner]
    if x.dtype != FLOAT32 or not down or sum(run[0] in axes for run in runs) > 1:
        return _along_rows(t, "normalize", x, axes, center=center, epsilon=float(epsilon))
    x, order, sizes = in_three(t, x, down)  # such as a group norm after a convolution: leave the layout alone
    mean, scale = (t.new([1 if axis in down else size for axis, size in enumerate(x.shape)], order=order) for _ in "ms")
    parts = t.new((2 * mean.size * ceil_div(sizes["n"], _BLOCK_ROWS),))
    group = product(x.shape[axis] for axis in inner)
    t.call(
        Unit.of("norm", "moments"),
        dict(**sizes, group=group, x=x, center=center, epsilon=float(epsilon), parts=parts, mean=mean, scale=scale),
        [mean, scale, parts],
        flops=3 * x.size,
    )
    return (x - mean) * scale


def _is_few_long_rows(x: View, axes: Sequence[int]) -> bool:
    """Whether rows made of `axes` would overflow the cache and leave threads idle, and their last axis is long."""
    length = hint(product(x.shape[axis] for axis in axes))
    return len(axes) > 1 and _LONG_ROW < length and hint(x.size) < _FEW_ROWS * length and hint(x.shape[axes[-1]]) >= 16


@lowers(norm.instance_norm)
def instance_norm(t: Tracer, x: View, scale: View, bias: View, *, epsilon: float) -> Value:
    """Before opset 21, a group norm is exported as this op between two reshapes. If the first had to copy its input,
    the norm is taken of that input, and the second finds the result in its layout."""
    source = x.original
    if not source or x.ndim != 3 or source.ndim < 3 or x.dtype != FLOAT32 or not same(source.shape[0], x.shape[0]):
        return NotImplemented
    (batch, channels, *sizes), groups = source.shape, x.shape[1]
    if groups == 0 or channels % groups != 0 or not same(scale.size, groups) or not same(bias.size, groups):
        return NotImplemented
    y = norm.instance_norm(t, source.reshape((batch, groups, channels // groups, *sizes)), scale, bias, epsilon=epsilon)
    return y.reshape(x.shape)
