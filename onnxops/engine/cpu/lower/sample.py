"""Ops that read an image at places given as data."""
from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import replace

from ....core.dtypes import FLOAT32, INT32, INT64
from ....core.graph import Value
from ....ops import roi, sample
from ....ops.lib.common import in_float32
from ....ops.lib.primitives import at_least, at_most, minimum, where
from ....ops.math import floor, round_to_even
from ...trace.expr import as_expr, load, size
from ...trace.symbols import Dim, hint
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ...units import Unit

MAX_SIZE = 1 << 29  # so that a reflection's period, and a place far outside, fit in int32


@lowers(sample.grid_sample)
@in_float32
def grid_sample(t: Tracer, x: View, grid: View, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    mode, rank = mode.removeprefix("bi"), x.ndim - 2
    if (x.dtype != FLOAT32 or grid.dtype != FLOAT32 or not 1 <= rank <= 3 or grid.ndim != x.ndim
            or mode not in ("nearest", "linear") or padding_mode not in ("zeros", "border", "reflection")
            or grid.shape[0] != x.shape[0] or grid.shape[-1] != rank or not 0 < x.size < MAX_SIZE):
        return NotImplemented
    shape = (*grid.shape[:-1], x.shape[1])
    many_channels = hint(x.shape[1]) >= t.target.lanes  # then a vector is the channels of one pixel
    x = t.floats(x, adjacent=1 if many_channels else None)
    image = replace(x, shape=shape, strides=(x.strides[0], *(0,) * rank, x.strides[1]))
    axes = [_taps(t, grid.narrow(-1, rank - 1 - at, 1), length, mode, padding_mode, align_corners)
            for at, length in enumerate(x.shape[2:])]
    terms = []
    for taps in itertools.product(*([[load(view.expand(shape)) for view in tap] for tap in axis] for axis in axes)):
        places, weights = zip(*taps)
        shifts = [at_least(place, 0).cast(INT64) * size(step) for place, step in zip(places, x.strides[2:])]
        pixel = where(functools.reduce(operator.or_, places) < 0, 0, load(image, functools.reduce(operator.add, shifts)))
        terms.append(pixel * functools.reduce(operator.mul, weights))
    out = t.new(shape, order=None if many_channels else [0, rank + 1, *range(1, rank + 1)])
    return t.map(functools.reduce(operator.add, terms), out).move(-1, 1)


def _taps(t: Tracer, place: View, length: Dim, mode: str, padding: str, align_corners: int) -> list[tuple[View, View]]:
    """Along one axis, each tap's index, which is -1 where it reads a zero, and its weight. `place` is in [-1, 1]."""
    count, shifted = size(length).cast(INT32), load(place) + 1
    exact = shifted * ((count - 1).cast(FLOAT32) * 0.5) if align_corners else shifted * (count.cast(FLOAT32) * 0.5) - 0.5
    position = load(t.map(at_most(at_least(exact, -2.0**30), 2.0**30)))
    whole = round_to_even(position) if mode == "nearest" else floor(position)
    weights = [as_expr(1, FLOAT32)] if mode == "nearest" else [1 - (position - whole), position - whole]
    taps = []
    for offset, weight in enumerate(weights):
        index = whole.cast(INT32) + offset
        if padding == "reflection":
            period = at_least(2 * count - 2, 1) if align_corners else 2 * count
            index = minimum(index % period, period - int(not align_corners) - index % period)
        inside = where((index >= 0) & (index < count), index, -1)
        index = inside if padding == "zeros" else at_least(at_most(index, count - 1), 0)
        taps.append((t.map(index), t.map(weight, t.new(place.shape))))
    return taps


@lowers(roi.roi_align)
@in_float32
def roi_align(t: Tracer, x: View, rois: View, images: View, *, mode: str, output_height: int, output_width: int,
              sampling_ratio: int, spatial_scale: float, coordinate_transformation_mode: str) -> Value:
    if (x.dtype != FLOAT32 or rois.dtype != x.dtype or images.dtype != INT64
            or (x.ndim, rois.ndim, images.ndim) != (4, 2, 1) or rois.shape != (images.shape[0], 4) or x.size == 0
            or mode not in ("avg", "max") or min(output_height, output_width) < 1
            or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel")):
        return NotImplemented
    x = t.floats(x, adjacent=1)
    out = t.new((rois.shape[0], output_height, output_width, x.shape[1]), x.dtype)
    axes = [dict(size=x.shape[at], step=x.strides[at], bins=bins) for at, bins in ((3, output_width), (2, output_height))]
    t.call(Unit.of("roi", "roi_align"),
           dict(batch=x.shape[0], batch_step=x.strides[0], channels=x.shape[1], regions=rois.shape[0],
                samples=sampling_ratio, peaks=mode == "max", half_pixel=coordinate_transformation_mode == "half_pixel",
                scale=float(spatial_scale), axes=axes, x=x, corners=t.dense(rois), images=t.dense(images),
                y=out),
           [out], faults={1: "a batch index is out of range", 2: "a region is too large or not finite"})
    return out.move(-1, 1)
