"""Softmax and the norms. A norm's scale and bias become the epilogue of `Normalize`."""

from __future__ import annotations

from collections.abc import Sequence

from ...ops import activation, norm
from ...ops.lib.common import axis_of, in_float32
from ...parse.dtypes import FLOAT32
from ...parse.graph import Value
from ...registry import Context
from ...runtime.units import Unit
from ...shapes.symbols import ceil_div, product
from ..trace.steps import Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View, inverse
from .matmul import as_rows
from .reduce import in_three

_BLOCK_ROWS = 64  # as in norm.c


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
    if x.dtype != FLOAT32 or not x.axes or any(x.adjacent(axis) for axis in axes if axis in x.axes):
        return _along_rows(t, "normalize", x, axes, center=center, epsilon=float(epsilon))
    x, order, sizes = in_three(t, x, axes)  # such as an instance norm after a convolution: leave the layout alone
    mean, scale = (t.new([1 if axis in axes else size for axis, size in enumerate(x.shape)], order=order) for _ in "ms")
    parts = t.new((2 * mean.size * ceil_div(sizes["n"], _BLOCK_ROWS),))
    t.call(
        Unit.of("norm", "moments"),
        dict(**sizes, x=x, center=center, epsilon=float(epsilon), parts=parts, mean=mean, scale=scale),
        [mean, scale, parts],
        flops=3 * x.size,
    )
    return (x - mean) * scale
