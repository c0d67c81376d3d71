"""Products and convolutions of 8-bit values. The kernel gives int32 sums, and all scaling becomes its epilogue."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ops import conv, quantize
from ...ops.lib.window import Axis, Convolution, Window
from ...ops.quantize import by_row, check_per_line
from ...parse.dtypes import FLOAT32, INT8, INT32, UINT8
from ...parse.graph import Value
from ...runtime.target import X86
from ...runtime.units import Unit
from ...shapes.symbols import Dim, product, same
from ..trace.expr import RESULT, Expr
from ..trace.steps import Field, Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .windows import dims, has_image_rank, windows

BYTES = (INT8, UINT8)
MAX_DEPTH = 1 << 19  # a tile of windows must fit the scratch
MAX_DEPTHWISE_TAPS = 256  # as in integer_depthwise.c
EXACT_DEPTH = 2**24 // 255**2  # float32 adds this many products of bytes without rounding


def dot_defines(t: Tracer) -> dict[str, int]:
    """For dot.h."""
    signed = t.target.name == "neon-dot"
    return {"DOT": int(signed or t.target.name in ("avx512-vnni", "avx-vnni")), "SIGNED_DOT": int(signed)}


def _fits(t: Tracer, x: View, w: View, x_zero: View, w_zero: View, filters: Dim) -> bool:
    """Whether the kernel takes these operands."""
    if x.dtype not in BYTES or w.dtype not in BYTES or (x_zero.dtype, w_zero.dtype) != (x.dtype, w.dtype):
        return False
    return bool(
        t.key(w)
        and t.key(w_zero)
        and same(x_zero.size, 1)
        and w_zero.size in (1, filters)
        and 0 < w.size <= MAX_DEPTH * filters
    )


def _image(t: Tracer, x: View, window: Window, zero: View) -> dict[str, Field]:
    """C's `Image`, for an `x` whose channels are last."""
    x = x if x.adjacent(-1) else t.copy(x)
    return dict(windows=windows(x, window), x=x, is_signed=x.dtype == INT8, zero=zero)


def _places(x: View, window: Window) -> tuple[Dim, ...]:
    return (x.shape[0], *(axis.output for axis in window))


def _sums(t: Tracer, shape: Sequence[Dim]) -> Output:
    return Output(t.new(shape, INT32), staged=True, epilogue=Expr("Bits", INT32, (RESULT,)))


def _product(t: Tracer, x: View, x_zero: View, w: View, w_zero: View, window: Window = ()) -> View:
    """`x` has its channels last, and `w` is [group, filter, depth]. With no `window`, `x` is a stack of rows."""
    groups, filters, depth = w.shape
    if window:
        image, places = _image(t, x, window, x_zero), _places(x, window)
    else:
        x, rows = x if x.row_stride is not None else t.copy(x), product(x.shape[:-1])
        matrix = replace(x, shape=(1, rows, x.shape[-1]), strides=(0, x.row_stride or 0, 1))
        image, places = _image(t, matrix, (Axis(1, 1, 1, 0, 0, dims(matrix)[1]),), x_zero), x.shape[:-1]
    out, dot = _sums(t, (*places, groups * filters)), dot_defines(t)
    weights, totals, index, extras = t.PackIntegers(
        w, w_zero, domain="onnxops", outputs=4, panel=t.target.panel, lanes=t.target.lanes, dot=dot["DOT"]
    )
    t.call(
        Unit.of("integer", "integer_product", **dot),
        dict(
            image=image,
            is_matrix=not window,
            groups=groups,
            channels=x.shape[-1] // groups,
            filters=filters,
            weights=weights,
            totals=totals,
            index=index,
            extras=extras,
            out=out,
        ),
        flops=2 * out.view.size * depth,
    )
    return out.view


def _depthwise(t: Tracer, x: View, x_zero: View, w: View, w_zero: View, window: Window) -> View:
    out, dot = _sums(t, (*_places(x, window), w.shape[0])), dot_defines(t)
    terms = 4 if dot["DOT"] else 2 if t.target in X86 else 1
    weights, parts = t.PackDepthwiseIntegers(
        w, w_zero, domain="onnxops", outputs=2, across=int(window[-1].kernel), terms=terms, lanes=t.target.lanes
    )
    t.call(
        Unit.of("integer_depthwise", "integer_depthwise", **dot, TERMS=terms),
        dict(image=_image(t, x, window, x_zero), channels=w.shape[0], weights=weights, parts=parts, out=out),
        flops=2 * out.view.size * w.shape[2],
    )
    return out.view


def _centered(t: Tracer, a: View, b: View, a_zero: View, b_zero: View) -> list[View]:
    """Two run-time operands are multiplied in floats, as packing one on each call would cost more than it saves."""
    return [t.Sub(t.Cast(x, to=1), t.Cast(zero, to=1)) for x, zero in ((a, by_row(a_zero)), (b, b_zero))]


def _has_weights(t: Tracer, a: View, b: View, a_zero: View, b_zero: View) -> bool:
    return (
        a.ndim > 0
        and b.ndim == 2
        and b_zero.ndim < 2
        and a_zero.ndim < 2
        and a.shape[-1] == b.shape[0]
        and _fits(t, a, b, a_zero, b_zero, b.shape[1])
    )


@lowers(quantize.matmul_integer)
def matmul_integer(t: Tracer, a: View, b: View, a_zero: View | None, b_zero: View | None) -> Value:
    check_per_line("a_zero_point", a_zero, a, -2)
    check_per_line("b_zero_point", b_zero, b, -1)
    a_zero, b_zero = a_zero or t.literal(0, a.dtype), b_zero or t.literal(0, b.dtype)
    if _has_weights(t, a, b, a_zero, b_zero):
        return _product(t, a, a_zero, t.Unsqueeze(t.Transpose(b), [0]), b_zero)
    if a.dtype not in BYTES or b.dtype not in BYTES or not a.ndim or a.shape[-1] > 15 * EXACT_DEPTH:
        return NotImplemented
    a, b = _centered(t, a, b, a_zero, b_zero)
    if a.shape[-1] <= EXACT_DEPTH:
        return t.MatMul(a, b).cast(INT32)
    high = t.Floor(t.Mul(b, np.float32(1 / 16)))  # halves of a byte keep longer sums exact
    low = t.Sub(b, t.Mul(high, np.float32(16)))
    return 16 * t.MatMul(a, high).cast(INT32) + t.MatMul(a, low).cast(INT32)


@lowers(conv.conv_integer)
def conv_integer(t: Tracer, x: View, w: View, x_zero: View | None, w_zero: View | None, *, attrs: Convolution) -> Value:
    x_zero, w_zero = x_zero or t.literal(0, x.dtype), w_zero or t.literal(0, w.dtype)
    window, group = attrs.window(x.shape, w.shape), attrs.group
    if not has_image_rank(x) or not _fits(t, x, w, x_zero, w_zero, w.shape[0]):
        return NotImplemented
    x, taps = x.move(1, -1), product(w.shape[2:])
    w = t.Reshape(t.Transpose(w, perm=[0, *range(2, w.ndim), 1]), [group, -1, taps * w.shape[1]])
    if w.shape[1:] == (1, taps) and group > 1 and taps <= MAX_DEPTHWISE_TAPS:
        return _depthwise(t, x, x_zero, w, w_zero, window).move(-1, 1)
    pointwise = all(axis.kernel == axis.stride == 1 and same(axis.before, 0) and same(axis.after, 0) for axis in window)
    return _product(t, x, x_zero, w, w_zero, () if pointwise else window).move(-1, 1)


@lowers(quantize.dynamic_quantize)
def dynamic_quantize(t: Tracer, x: View) -> Value:
    if x.dtype != FLOAT32:
        return NotImplemented
    x, scale, zero = t.dense(x, x.memory_order()), t.new(()), t.new((), UINT8)
    t.call(Unit.of("quantize", "choose_scale"), dict(size=x.size, x=x, scale=scale, zero=zero), [scale, zero], x.size)
    return t.QuantizeLinear(x, scale, zero), scale, zero
