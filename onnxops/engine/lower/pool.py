"""Pooling. A kernel finds each window's largest element or its sum, and the rest is element-wise."""
from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ...dtypes import FLOAT32, INT64
from ...ops.window import Window, sliding_window
from ...registry import Context
from ..codegen import c_type
from ..native import Unit
from ..steps import Expr, Output, load
from ..symbols import product, same
from ..tracer import Tracer, lowers
from ..views import View
from .elementwise import number
from .matmul import FLOATS
from .windows import dims, has_image_rank, is_narrow, new_image, shifts, windows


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
    if any(ctx.node.outputs[1:]) or not has_image_rank(x) or x.dtype not in (*FLOATS, np.int8, np.uint8):
        return NotImplemented
    return _pool(t, x, sliding_window(dims(x)[2:], kernel_shape, **attrs), sums=False)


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
