"""Convolutions. They read and write channels-last, which to the ops around them is only a matter of strides."""
from __future__ import annotations

from typing import Any

from ...ops.window import conv_window
from ..steps import Output
from ..symbols import product
from ..tracer import Tracer, lowers
from ..views import View
from .matmul import FLOATS, pack

SPATIAL_RANK = 3  # as in conv.c


@lowers("Conv")
def conv(t: Tracer, x: View, w: View, bias: View | None = None, *, group: int = 1, **attrs: Any) -> Any:
    if x.dtype not in FLOATS or x.dtype != w.dtype or not t.key(w) or not 3 <= x.ndim <= SPATIAL_RANK + 2 or group != 1:
        return NotImplemented
    window = conv_window(x.shape, w.shape, group=group, **attrs)
    x = t.floats(x, unit=1).move(1, -1)
    filters, channels = w.shape[:2]
    packed, unit = pack(t, t.Reshape(t.Transpose(w, perm=[*range(2, w.ndim), 1, 0]), [-1, filters]), "conv")
    out = t.new((x.shape[0], *(axis.output for axis in window), filters), x.dtype)
    axes = [[1, 0, 1, 1, 1, 0, 1]] * (SPATIAL_RANK - len(window)) + [
        [size, step, axis.kernel, axis.stride, axis.dilation, axis.before, axis.output]
        for size, step, axis in zip(x.shape[1:], x.strides[1:], window)]
    t.call(unit, "conv", dict(batch=x.shape[0], channels=channels, filters=filters, axes=axes, x=x, batch_step=x.strides[0],
                              zeros=t.ConstantOfShape([channels]), w=packed, out=Output(out, fused=True)),
           flops=2 * out.size * product(w.shape[1:]))
    y = out.move(-1, 1)
    return y if bias is None else t.Add(y, t.Reshape(bias, [filters] + [1] * len(window)))
