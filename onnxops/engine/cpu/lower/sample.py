"""Ops that read an image at places given as data."""
from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from ....core.dtypes import FLOAT32, INT64
from ...trace.steps import Expr, load
from ...trace.symbols import Dim, hint
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ..native import Unit
from .matmul import FLOATS

INT32 = np.dtype(np.int32)
MAX_SIZE = 1 << 29  # so that a reflection's period, and a place far outside, fit in int32


@lowers("GridSample", since=16)
def grid_sample(t: Tracer, x: View, grid: View, *, mode: str = "linear", padding_mode: str = "zeros",
                align_corners: int = 0) -> Any:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    if (x.dtype not in FLOATS or grid.dtype not in FLOATS or not 1 <= rank <= 3 or grid.ndim != x.ndim
            or mode not in ("nearest", "linear") or padding_mode not in ("zeros", "border", "reflection")
            or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank or not 0 < x.size < MAX_SIZE):
        return NotImplemented
    shape = (*grid.shape[:-1], x.shape[1])
    many_channels = hint(x.shape[1]) >= t.target.lanes  # then a vector is the channels of one pixel
    x = t.floats(x, unit=1 if many_channels else None)
    image = replace(x, shape=shape, strides=(x.strides[0], *(0,) * rank, x.strides[1]))
    axes = [_taps(t, grid.narrow(-1, rank - 1 - at, 1), size, mode, padding_mode, align_corners)
            for at, size in enumerate(x.shape[2:])]
    steps = [load(t.positions(shape, start=step)) for step in x.strides[2:]]
    terms = []
    for taps in itertools.product(*([[load(view.expand(shape)) for view in tap] for tap in axis] for axis in axes)):
        places, weights = zip(*taps)
        shift = _joined(" + ", INT64, [Expr("MAX({0}, 0) * {1}", INT64, pair) for pair in zip(places, steps)])
        pixel = Expr("{0} < 0 ? 0 : {1}", FLOAT32, (_joined(" | ", INT32, places), load(image, shift)))
        terms.append(Expr("{0} * {1}", FLOAT32, (pixel, _joined(" * ", FLOAT32, weights))))
    out = t.new(shape, x.dtype, None if many_channels else [0, rank + 1, *range(1, rank + 1)])
    return t.map(_joined(" + ", x.dtype, terms), out).move(-1, 1)


def _joined(operator: str, dtype: np.dtype, parts: Any) -> Expr:
    return Expr(operator.join(f"{{{at}}}" for at in range(len(parts))), dtype, tuple(parts))


def _taps(t: Tracer, unit: View, size: Dim, mode: str, padding: str, align_corners: int) -> list[tuple[View, View]]:
    """Along one axis, each tap's index, which is -1 where it reads a zero, and its weight."""
    count = t.positions((), start=size)
    place = "({0} + 1) * (({1} - 1) * 0.5f)" if align_corners else "({0} + 1) * ({1} * 0.5f) - 0.5f"
    position = t.elementwise(f"at_most(at_least({place}, -0x1p30f), 0x1p30f)", FLOAT32, unit, count)
    taps = []
    for offset in range(1 if mode == "nearest" else 2):
        whole = "__builtin_rintf({0})" if mode == "nearest" else "__builtin_floorf({0})"
        index = t.elementwise(f"to_i32({whole}) + {offset}", INT32, position)
        if padding == "reflection":
            period = t.elementwise("MAX(2 * {0} - 2, 1)" if align_corners else "2 * {0}", INT32, count)
            index = t.elementwise("{0} % {1} + ({0} % {1} < 0) * {1}", INT32, index, period)
            index = t.elementwise(f"MIN({{0}}, {{1}} - {int(not align_corners)} - {{0}})", INT32, index, period)
        inside = "(u32){0} < (u32){1} ? {0} : -1" if padding == "zeros" else "MAX(MIN({0}, (i32){1} - 1), 0)"
        weight = "1" if mode == "nearest" else f"{{0}} - {whole}" if offset else f"1 - ({{0}} - {whole})"
        taps.append((t.elementwise(inside, INT32, index, count), t.elementwise(weight, FLOAT32, position)))
    return taps


@lowers("RoiAlign", since=16)
def roi_align(t: Tracer, x: View, rois: View, images: View, *, mode: str = "avg", output_height: int = 1,
              output_width: int = 1, sampling_ratio: int = 0, spatial_scale: float = 1.0,
              coordinate_transformation_mode: str = "half_pixel") -> Any:
    if (x.dtype not in FLOATS or rois.dtype != x.dtype or images.dtype != INT64
            or (x.ndim, rois.ndim, images.ndim) != (4, 2, 1) or rois.shape != (images.shape[0], 4) or x.size == 0
            or mode not in ("avg", "max") or min(output_height, output_width) < 1
            or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel")):
        return NotImplemented
    x = t.floats(x, unit=1)
    out = t.new((rois.shape[0], output_height, output_width, x.shape[1]), x.dtype)
    t.call(Unit("roi"), "roi_align",
           dict(batch=x.shape[0], batch_step=x.strides[0], channels=x.shape[1], regions=rois.shape[0],
                samples=sampling_ratio, peaks=mode == "max", half_pixel=coordinate_transformation_mode == "half_pixel",
                scale=float(spatial_scale), across=[x.shape[3], x.strides[3], output_width],
                down=[x.shape[2], x.strides[2], output_height], x=x, corners=t.dense(rois), images=t.dense(images),
                y=out),
           [out], faults={1: "a batch index is out of range", 2: "a region is too large or not finite"})
    return out.move(-1, 1)


@lowers("RoiAlign", since=10)
def roi_align_10(t: Tracer, x: View, rois: View, images: View, **attrs: Any) -> Any:
    return roi_align(t, x, rois, images, coordinate_transformation_mode="output_half_pixel", **attrs)
