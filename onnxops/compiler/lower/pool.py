"""Pooling, over sliding windows and over regions of interest."""

from __future__ import annotations

import functools
import operator

import numpy as np

from ...errors import BadIndex
from ...ops import pool as ops
from ...ops import roi
from ...ops.lib.common import in_float32
from ...ops.lib.elementwise import maximum
from ...ops.lib.window import Window
from ...parse.dtypes import FLOAT32, INT8, INT64, UINT8
from ...parse.graph import Value
from ...runtime.units import Unit
from ...shapes.symbols import product
from ..codegen import c_type
from ..trace.expr import load
from ..trace.steps import Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .windows import has_image_rank, is_narrow, new_image, shifts, windows


@lowers(ops.pool)
@in_float32
def pool(t: Tracer, x: View, *, window: Window, sums: bool) -> Value:
    if not has_image_rank(x) or x.dtype not in ((FLOAT32,) if sums else (FLOAT32, INT8, UINT8)):
        return NotImplemented
    floats, channels = x.dtype == FLOAT32, x.shape[1]
    if floats and is_narrow(t, channels, window):
        for at, axis in enumerate(window, 2):
            taps = shifts(t, x, {at: axis}, 0 if sums else -np.inf)
            x = t.map(functools.reduce(operator.add if sums else maximum, map(load, taps)), t.new(taps[0].shape))
        return x
    x = x.move(1, -1)
    x = t.floats(x, adjacent=-1) if floats else x if x.adjacent(-1) else t.copy(x)
    start, out = 0 if sums else "-INF" if floats else np.iinfo(x.dtype).min, new_image(t, x, window, channels)
    t.call(
        Unit.of("pool", ELEMENT=c_type(x.dtype), FLOATS=int(floats), SUMS=int(sums), START=start),
        dict(
            windows=windows(x, window),
            channels=channels,
            x=x,
            out=Output(out) if floats else dict(data=out, stride=channels),
        ),
        [] if floats else [out],
        flops=out.size * product(axis.kernel for axis in window),
    )
    return out.move(-1, 1)


@lowers(roi.roi_align)
@in_float32
def roi_align(
    t: Tracer, x: View, rois: View, images: View, *, attrs: roi.Regions, coordinate_transformation_mode: str
) -> Value:
    roi.check_regions(x, rois, 4, images)
    if x.dtype != FLOAT32 or rois.dtype != x.dtype or images.dtype != INT64 or x.size == 0:
        return NotImplemented
    x = t.floats(x, adjacent=1)
    out = t.new((rois.shape[0], *attrs.bins, x.shape[1]), x.dtype)
    axes = [dict(size=x.shape[at], step=x.strides[at], bins=attrs.bins[at - 2]) for at in (3, 2)]
    t.call(
        Unit.of("roi", "roi_align"),
        dict(
            batch=x.shape[0],
            batch_step=x.strides[0],
            channels=x.shape[1],
            regions=rois.shape[0],
            samples=attrs.sampling_ratio,
            peaks=attrs.mode == "max",
            half_pixel=roi.is_half_pixel(coordinate_transformation_mode),
            scale=float(attrs.spatial_scale),
            axes=axes,
            x=x,
            corners=t.dense(rois),
            images=t.dense(images),
            y=out,
        ),
        [out],
        faults={1: BadIndex("a batch index is out of range"), 2: "a region is too large or not finite"},
    )
    return out.move(-1, 1)
