"""Pooling. A kernel finds each window's largest element or its sum, and the rest is element-wise."""
from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ....core.consts import Const
from ....core.dtypes import FLOAT32, INT64
from ....core.graph import Value
from ....core.registry import Context
from ....ops import conv
from ....ops import pool as ops
from ....ops.lib.common import in_float32
from ....ops.lib.composite import in_range
from ....ops.lib.primitives import at_least, equal, is_nan, maximum, where
from ....ops.lib.window import Ints, Window, sliding_window, transposed_window
from ....ops.math import whole_quotient
from ...trace.expr import as_expr, load, size
from ...trace.steps import Output
from ...trace.symbols import Dim, product, same
from ...trace.tracer import Tracer, lowers
from ...trace.views import View, row_major
from ...units import Unit
from ..codegen import c_type
from .windows import MAX_SHIFTS, dims, has_image_rank, is_narrow, new_image, shifts, windows


def _pool(t: Tracer, x: View, window: Window, sums: bool) -> View:
    if x.dtype == FLOAT32 and is_narrow(t, x.shape[1], window):
        return _pool_by_axis(t, x, window, sums)
    x, floats = x.move(1, -1), x.dtype == FLOAT32
    x = t.floats(x, adjacent=-1) if floats else x if x.adjacent(-1) else t.copy(x)
    start = 0 if sums else "-INF" if floats else np.iinfo(x.dtype).min
    channels = x.shape[-1]
    out = new_image(t, x, window, channels)
    t.call(Unit.of("pool", ELEMENT=c_type(x.dtype), FLOATS=int(floats), SUMS=int(sums), START=start),
           dict(windows=windows(x, window), channels=channels, x=x, out=Output(out) if floats else dict(data=out, stride=channels)),
           [] if floats else [out], flops=out.size * product(axis.kernel for axis in window))
    return out.move(-1, 1)


def _pool_by_axis(t: Tracer, x: View, window: Window, sums: bool) -> View:
    for at, axis in enumerate(window, 2):
        taps = shifts(t, x, {at: axis}, 0 if sums else -np.inf)
        x = t.map(functools.reduce(operator.add if sums else maximum, map(load, taps)), t.new(taps[0].shape))
    return x


@lowers(ops.max_pool)
@in_float32
def max_pool(t: Tracer, x: View, *, kernel_shape: Ints, storage_order: int, ctx: Context, **attrs: Any) -> Value:
    if not has_image_rank(x) or x.dtype not in (FLOAT32, np.int8, np.uint8):
        return NotImplemented
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    if not any(ctx.node.outputs[1:]):
        return _pool(t, x, window, sums=False)
    if product(axis.kernel for axis in window) > MAX_SHIFTS:
        return NotImplemented
    peaks = _pool(t, x, window, sums=False)
    order = [0, 1, *range(x.ndim - 1, 1, -1)] if storage_order else list(range(x.ndim))
    places = _counted(t, x.permute(order).shape).permute(order)
    axes, first = dict(enumerate(window, 2)), as_expr(-1, INT64)
    for value, place in reversed(list(zip(shifts(t, x, axes, 0), shifts(t, places, axes, -1)))):
        seen, index = load(value), load(place)
        first = where((equal(seen, load(peaks)) | is_nan(seen)) & (index >= 0), index, first)
    return peaks, t.map(first, t.new(peaks.shape, INT64))


def _counted(t: Tracer, shape: Sequence[Dim]) -> View:
    return replace(t.positions(shape), strides=row_major(shape))


def _scattered(t: Tracer, x: View, places: View, shape: Sequence[Dim], reduction: str) -> Value:
    """Zeros, with `x` at these flat `places`."""
    zeros = t.literal(np.zeros((), x.dtype)).expand([product(shape)])
    return t.ScatterElements(zeros, places.reshape([x.size]), x.reshape([x.size]), reduction=reduction).reshape(shape)


@lowers(ops.max_unpool)
def max_unpool(t: Tracer, x: View, indices: View, output_shape: Const[list[int] | None], *, kernel_shape: Ints,
               **attrs: Any) -> Value:
    shape: Sequence[Dim] = output_shape or [
        *x.shape[:2], *(axis.output for axis in transposed_window(dims(x)[2:], kernel_shape, **attrs))]
    if len(shape) != x.ndim or any(size < 0 for size in shape) or indices.shape != x.shape or indices.dtype != INT64:
        return NotImplemented
    return _scattered(t, x, in_range(t, indices, product(shape), "index"), shape, "none")


@lowers(conv.col2im)
@in_float32
def col2im(t: Tracer, x: View, image_shape: Const[list[int]], block_shape: Const[list[int]], **attrs: Any) -> Value:
    block = list(map(int, block_shape))
    window = sliding_window(image_shape, block, may_overhang=False, **attrs)
    if x.dtype != FLOAT32 or x.ndim != 3 or x.shape[1] % product(block) != 0 or any(n < 0 for n in image_shape) \
            or x.shape[2] != product(axis.output for axis in window):
        return NotImplemented
    outer = x.shape[0], x.shape[1] // product(block)
    shape = (*outer, *(axis.before + size + axis.after for size, axis in zip(image_shape, window)))
    strides = row_major(shape)
    places = replace(t.positions((*outer, *block, *(axis.output for axis in window))), strides=(
        *strides[:2], *(axis.dilation * step for axis, step in zip(window, strides[2:])),
        *(axis.stride * step for axis, step in zip(window, strides[2:]))))
    image = _scattered(t, x, places, shape, "add")
    for at, (length, axis) in enumerate(zip(image_shape, window), 2):
        image = image.narrow(at, axis.before, length)
    return image


@lowers(ops.average_pool)
@in_float32
def average_pool(t: Tracer, x: View, *, kernel_shape: Ints, count_include_pad: int, **attrs: Any) -> Value:
    if not has_image_rank(x) or x.dtype != FLOAT32:
        return NotImplemented
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    sums, count = _pool(t, x, window, sums=True), as_expr(1, INT64)
    for at, (length, axis) in enumerate(zip(x.shape[2:], window), 2):
        before, after = (0, 0) if count_include_pad else (axis.before, axis.after)  # the padding that does not count
        taps = size(axis.kernel)
        if attrs["ceil_mode"] or not (same(before, 0) and same(after, 0)):
            early = t.positions(sums.shape, at, before, -axis.stride)
            late = t.positions(sums.shape, at, axis.span + after - (axis.before + length + axis.after), axis.stride)
            for overhang in (early, late):
                taps = taps - whole_quotient(at_least(load(overhang), 0) + (axis.dilation - 1), axis.dilation)
        count = count * at_least(taps, 1)
    return t.map(load(sums) / count.cast(FLOAT32))


@lowers(ops.lp_pool)
@in_float32
def lp_pool(t: Tracer, x: View, *, kernel_shape: Ints, p: float, **attrs: Any) -> Value:
    if not has_image_rank(x) or x.dtype != FLOAT32 or p <= 0:
        return NotImplemented
    window = sliding_window(dims(x)[2:], kernel_shape, **attrs)
    return t.Pow(_pool(t, t.Pow(t.Abs(x), np.float32(p)), window, sums=True), np.float32(1 / p))
