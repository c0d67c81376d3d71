"""RoiAlign."""

from __future__ import annotations

from ...ops import roi
from ...ops.lib.common import in_float32
from ...parse.dtypes import FLOAT32, INT64
from ...parse.graph import Value
from ...runtime.units import Unit
from ..trace.tracer import Tracer, lowers
from ..trace.views import View


@lowers(roi.roi_align)
@in_float32
def roi_align(
    t: Tracer,
    x: View,
    rois: View,
    images: View,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str,
) -> Value:
    if (
        x.dtype != FLOAT32
        or rois.dtype != x.dtype
        or images.dtype != INT64
        or (x.ndim, rois.ndim, images.ndim) != (4, 2, 1)
        or rois.shape != (images.shape[0], 4)
        or x.size == 0
        or mode not in ("avg", "max")
        or min(output_height, output_width) < 1
        or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel")
    ):
        return NotImplemented
    x = t.floats(x, adjacent=1)
    out = t.new((rois.shape[0], output_height, output_width, x.shape[1]), x.dtype)
    axes = [
        dict(size=x.shape[at], step=x.strides[at], bins=bins) for at, bins in ((3, output_width), (2, output_height))
    ]
    t.call(
        Unit.of("roi", "roi_align"),
        dict(
            batch=x.shape[0],
            batch_step=x.strides[0],
            channels=x.shape[1],
            regions=rois.shape[0],
            samples=sampling_ratio,
            peaks=mode == "max",
            half_pixel=coordinate_transformation_mode == "half_pixel",
            scale=float(spatial_scale),
            axes=axes,
            x=x,
            corners=t.dense(rois),
            images=t.dense(images),
            y=out,
        ),
        [out],
        faults={1: "a batch index is out of range", 2: "a region is too large or not finite"},
    )
    return out.move(-1, 1)
