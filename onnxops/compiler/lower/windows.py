"""What convolutions and pools share. They work on channels-last images, which to other ops is a matter of strides."""

from __future__ import annotations

from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np

from ...ops.lib.window import Axis, Window
from ...shapes.symbols import Dim, hint, largest, same
from ..trace.steps import Field
from ..trace.tracer import NeedsHost, Tracer
from ..trace.views import View
from .pad import framed

SPATIAL_RANK = 3  # as in window.h
MAX_SHIFTS = 49  # terms of one expression
MAX_REACH = 1 << 31  # of a window's attributes, so that C's arithmetic on them cannot overflow


def has_image_rank(x: View) -> bool:
    return 3 <= x.ndim <= SPATIAL_RANK + 2


def dims(x: View) -> tuple[Any, ...]:
    """Its shape, for ops/lib/window.py, whose arithmetic works on Syms as on ints."""
    return x.shape


def windows(x: View, window: Window) -> dict[str, Field]:
    """window.h's `Windows`, over a channels-last `x`."""
    if any(abs(hint(value)) >= MAX_REACH for axis in window for value in (axis.span, axis.stride, axis.before)):
        raise NeedsHost("its window is too large")
    given = [(1, 0, Axis(1, 1, 1, 0, 0, 1))] * (SPATIAL_RANK - len(window)) + [*zip(x.shape[1:], x.strides[1:], window)]
    axes = [
        dict(
            size=size,
            step=step,
            kernel=axis.kernel,
            stride=axis.stride,
            dilation=axis.dilation,
            before=axis.before,
            output=axis.output,
        )
        for size, step, axis in given
    ]
    return dict(batch=x.shape[0], batch_step=x.strides[0], **dict(zip("dhw", axes)))


def padded(t: Tracer, x: View, pads: dict[int, tuple[Dim, Dim]], fill: float) -> View:
    """A row-major float32 copy, with so many elements before and after each of the axes in `pads`."""
    return framed(t, x, pads, t.literal(np.float32(fill)), order=range(x.ndim))


def absorb_padding(t: Tracer, x: View, window: Window) -> tuple[View, Window]:
    """If the channels-last `x` is an image with zeros around it: that image, and the window with this padding too."""
    frame = x.buffer.frame
    if not frame or x.ndim != frame.padded.ndim:
        return x, window
    order = next((o for o in permutations(range(x.ndim)) if frame.padded.permute(o).same_as(x)), None)
    if not order or order[0] in frame.borders or order[-1] in frame.borders:
        return x, window
    if (fill := t.peek(frame.fill)) is None or fill.any():
        return x, window
    t.fusions["pad + conv"] += 1
    borders: list[tuple[Any, Any]] = [frame.borders.get(axis, (0, 0)) for axis in order[1:-1]]
    return replace(frame.inner.permute(order), dtype=x.dtype), tuple(
        axis._replace(before=axis.before + before, after=axis.after + after)
        for axis, (before, after) in zip(window, borders)
    )


def is_narrow(t: Tracer, channels: Dim, window: Window) -> bool:
    """Whether the channels fill so little of a vector that `shifts` is the better way."""
    return hint(channels) <= t.target.lanes // 2 and all(
        0 <= hint(axis.before) <= axis.span <= MAX_SHIFTS and 0 <= hint(axis.after) <= axis.span for axis in window
    )


def shifts(t: Tracer, x: View, axes: dict[int, Axis], fill: float) -> list[View]:
    """What each tap reads, in row-major order. Element-wise work on these has its vectors along the last axis."""
    pads = {at: (largest(axis.before, 0), largest(axis.past_end(x.shape[at]), 0)) for at, axis in axes.items()}
    views = [x if x.adjacent(-1) and all(same(sum(pair), 0) for pair in pads.values()) else padded(t, x, pads, fill)]
    for at, axis in axes.items():
        views = [
            view.narrow(at, pads[at][0] - axis.before + tap * axis.dilation, axis.output, axis.stride)
            for view in views
            for tap in range(axis.kernel)
        ]
    return views


def new_image(t: Tracer, x: View, window: Window, channels: Dim) -> View:
    """A channels-last result with a pixel for each window."""
    return t.new((x.shape[0], *(axis.output for axis in window), channels), x.dtype)
