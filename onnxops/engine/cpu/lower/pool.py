"""Pooling. A kernel finds each window's largest element or its sum, and the rest is element-wise."""
from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....core.consts import Const
from ....core.dtypes import FLOAT32, INT64
from ....core.registry import Context
from ....ops.lib.composite import cast, widen
from ....ops.lib.window import Window, sliding_window, transposed_window
from ...trace.steps import Expr, Output, load
from ...trace.symbols import Dim, product, same
from ...trace.tracer import Tracer, lowers
from ...trace.views import View, row_major
from ..codegen import c_type
from ..native import Unit
from .elementwise import number
from .index import never_from_end
from .matmul import FLOATS
from .windows import MAX_SHIFTS, dims, has_image_rank, is_narrow, new_image, shifts, windows


def _pool(t: Tracer, x: View, window: Window, sums: bool) -> View:
    if x.dtype in FLOATS and is_narrow(t, x.shape[1], window):
        return _pool_by_axis(t, x, window, sums)
    x, floats = x.move(1, -1), x.dtype in FLOATS
    x = t.floats(x, unit=-1) if floats else x if x.unit(-1) else t.copy(x)
    start = 0 if sums else "-INF" if floats else np.iinfo(x.dtype).min
    channels = x.shape[-1]
    out = new_image(t, x, window, channels)
    t.call(Unit.of("pool", ELEMENT=c_type(x.dtype), FLOATS=int(floats), SUMS=int(sums), START=start), "pool",
           dict(windows=windows(x, window), channels=channels, x=x, out=Output(out) if floats else [out, channels]),
           [] if floats else [out], flops=out.size * product(axis.kernel for axis in window))
    return out.move(-1, 1)


def _pool_by_axis(t: Tracer, x: View, window: Window, sums: bool) -> View:
    code, dtype = ("{0} + {1}", FLOAT32) if sums else ("{1} > {0} | {1} != {1} ? {1} : {0}", x.dtype)
    for at, axis in enumerate(window, 2):
        taps = shifts(t, x, {at: axis}, 0 if sums else -np.inf)
        result = functools.reduce(lambda a, b: Expr(code, dtype, (a, b)), map(load, taps))
        x = t.map(result, t.new(taps[0].shape, dtype))
    return x


@lowers("MaxPool")
def max_pool(t: Tracer, x: View, *, ctx: Context, storage_order: int = 0, kernel_shape: Any = None,
             **attrs: Any) -> Any:
    if not has_image_rank(x) or x.dtype not in (*FLOATS, np.int8, np.uint8):
        return NotImplemented
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    if not any(ctx.node.outputs[1:]):
        return _pool(t, x, window, sums=False)
    if product(axis.kernel for axis in window) > MAX_SHIFTS:
        return NotImplemented
    peaks = _pool(t, x, window, sums=False)
    order = [0, 1, *range(x.ndim - 1, 1, -1)] if storage_order else list(range(x.ndim))
    places = _counted(t, x.permute(order).shape).permute(order)
    axes, first = dict(enumerate(window, 2)), load(t.positions(peaks.shape, start=-1))
    for value, place in reversed(list(zip(shifts(t, x, axes, 0), shifts(t, places, axes, -1)))):
        first = Expr("({0} == {1} | {0} != {0}) & {2} >= 0 ? {2} : {3}", INT64,
                     (load(value), load(peaks), load(place), first))
    return peaks, t.map(first, t.new(peaks.shape, INT64))


def _counted(t: Tracer, shape: Sequence[Dim]) -> View:
    return replace(t.positions(shape), strides=row_major(shape))


def _scattered(t: Tracer, x: View, places: View, shape: Sequence[Dim], reduction: str) -> Any:
    """Zeros, with `x` at these flat `places`."""
    zeros = t.literal(np.zeros((), x.dtype)).expand([product(shape)])
    return t.ScatterElements(zeros, places.reshape([x.size]), x.reshape([x.size]), reduction=reduction).reshape(shape)


@lowers("MaxUnpool", since=9)
def max_unpool(t: Tracer, x: View, indices: View, output_shape: Const[list[int] | None] = None, *, kernel_shape: Any,
               **attrs: Any) -> Any:
    shape: Sequence[Dim] = output_shape or [
        *x.shape[:2], *(axis.output for axis in transposed_window(dims(x)[2:], kernel_shape, **attrs))]
    if len(shape) != x.ndim or any(size < 0 for size in shape) or indices.shape != x.shape or indices.dtype != INT64:
        return NotImplemented
    return _scattered(t, x, never_from_end(t, indices, product(shape)), shape, "none")


@lowers("Col2Im", since=18)
def col2im(t: Tracer, x: View, image_shape: Const[list[int]], block_shape: Const[list[int]], **attrs: Any) -> Any:
    block = list(map(int, block_shape))
    window = sliding_window(image_shape, block, may_overhang=False, **attrs)
    if x.dtype not in FLOATS or x.ndim != 3 or x.shape[1] % product(block) != 0 or any(n < 0 for n in image_shape) \
            or x.shape[2] != product(axis.output for axis in window):
        return NotImplemented
    outer = x.shape[0], x.shape[1] // product(block)
    shape = (*outer, *(axis.before + size + axis.after for size, axis in zip(image_shape, window)))
    strides = row_major(shape)
    places = replace(t.positions((*outer, *block, *(axis.output for axis in window))), strides=(
        *strides[:2], *(axis.dilation * step for axis, step in zip(window, strides[2:])),
        *(axis.stride * step for axis, step in zip(window, strides[2:]))))
    image = _scattered(t, widen(t, x), places, shape, "add")
    for at, (size, axis) in enumerate(zip(image_shape, window), 2):
        image = image.narrow(at, axis.before, size)
    return cast(t, image, x.dtype)


@lowers("AveragePool")
def average_pool(t: Tracer, x: View, *, count_include_pad: int = 0, kernel_shape: Any = None, **attrs: Any) -> Any:
    if not has_image_rank(x) or x.dtype not in FLOATS:
        return NotImplemented
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    sums = _pool(t, x, window, sums=True)
    count = t.positions((), start=1)
    for at, (size, axis) in enumerate(zip(x.shape[2:], window), 2):
        before, after = (0, 0) if count_include_pad else (axis.before, axis.after)  # the padding that does not count
        taps = t.positions((), start=axis.kernel)
        if attrs.get("ceil_mode") or not (same(before, 0) and same(after, 0)):
            early = t.positions(sums.shape, at, before, -axis.stride)
            late = t.positions(sums.shape, at, axis.span + after - (axis.before + size + axis.after), axis.stride)
            lost = " - ".join(f"CEIL_DIV(MAX({{{side}}}, 0), {axis.dilation})" for side in range(2))
            taps = t.elementwise(f"MAX({axis.kernel} - {lost}, 1)", INT64, early, late)
        count = t.elementwise("{0} * {1}", INT64, count, taps)
    return t.elementwise("{0} / (float){1}", x.dtype, sums, count)


@lowers("LpPool")
def lp_pool(t: Tracer, x: View, *, p: float = 2, kernel_shape: Any = None, **attrs: Any) -> Any:
    if not has_image_rank(x) or x.dtype not in FLOATS or p <= 0:
        return NotImplemented
    power, root = ("{0} * {0}", "__builtin_sqrtf({0})") if p == 2 else (
        f"__builtin_powf(magnitude({{0}}), {number(p)})", f"__builtin_powf({{0}}, {number(1 / p)})")
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    return t.elementwise(root, x.dtype, _pool(t, t.elementwise(power, FLOAT32, x), window, sums=True))
