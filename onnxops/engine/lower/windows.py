"""What convolutions and pools share. They work on channels-last images, which to other ops is a matter of strides."""
from __future__ import annotations

from typing import Any

from ...ops.window import Window
from ..symbols import hint
from ..tracer import NeedsHost, Tracer
from ..views import View

SPATIAL_RANK = 3  # as in window.h
MAX_REACH = 1 << 31  # of a window's attributes, so that C's arithmetic on them cannot overflow


def has_image_rank(x: View) -> bool:
    return 3 <= x.ndim <= SPATIAL_RANK + 2


def dims(x: View) -> Any:
    """Its shape, for ops/window.py, whose arithmetic works on Syms as on ints."""
    return x.shape


def windows(x: View, window: Window) -> list[Any]:
    """C's `Windows`, over a channels-last `x`."""
    if any(abs(hint(value)) >= MAX_REACH for axis in window for value in (axis.span, axis.stride, axis.before)):
        raise NeedsHost
    axes = [[size, step, axis.kernel, axis.stride, axis.dilation, axis.before, axis.output]
            for size, step, axis in zip(x.shape[1:], x.strides[1:], window)]
    return [x.shape[0], x.strides[0], [[1, 0, 1, 1, 1, 0, 1]] * (SPATIAL_RANK - len(window)), axes]


def new_image(t: Tracer, x: View, window: Window, channels: Any) -> View:
    """A channels-last result with a pixel for each window."""
    return t.new((x.shape[0], *(axis.output for axis in window), channels), x.dtype)
