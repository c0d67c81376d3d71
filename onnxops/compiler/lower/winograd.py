"""Winograd's convolution, which needs fewer products for more weights and a little more rounding: see winograd.c."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from ...ops.lib.window import Axis, Window
from ...parse.dtypes import FLOAT32
from ...registry import host_op
from ...runtime.units import Unit
from ...shapes.symbols import hint, product, smallest
from ...system.allocation import aligned
from ..trace.steps import Output
from ..trace.tracer import Tracer
from ..trace.views import View
from .windows import new_image, windows

ROOTS = {4: (1,), 6: (0.6875, 1.5), 8: (0.5, 1, 2)}  # for each number of points; these keep the error lowest
PATCHES = ((1, 6), (1, 8), (4, 4), (6, 6))  # points down and across; 8 by 8 would round too much
MAX_OUTPUTS = 5  # of a tile along one axis; the error grows with each
MIN_WORK = 1 << 22  # multiply-adds; a smaller layer would save too little time to be worth the rounding
MAX_KERNEL = 256  # taps; the matrix that transforms a filter grows with their square
MAX_PATCH = 1 << 16  # floats, so that a dozen fit in scratch
# Costs, in multiply-adds: of transforming one value, and of fetching one weight from memory.
TRANSFORM_COST, FETCH_COST = 16, 8


class Cut(NamedTuple):
    """How one axis is done: its kernel in `pieces`, each of which gives `outputs` outputs from `points` inputs."""

    points: int
    outputs: int
    pieces: int

    def tiles(self, axis: Axis) -> Any:
        """How many cover the axis. With a dilation, that many at a time interleave."""
        cell = self.outputs * axis.dilation
        return axis.output // cell * axis.dilation + smallest(axis.output % cell, axis.dilation)


def _cut(kernel: int, points: int) -> Cut:
    if points == 1:
        return Cut(1, 1, kernel)
    cuts = [Cut(points, points + 1 - taps, -(-kernel // taps)) for taps in range(2, points)]
    cuts = [cut for cut in cuts if cut.outputs <= MAX_OUTPUTS]
    return min(cuts, key=lambda cut: cut.pieces / cut.outputs)


def choose_cuts(window: Window, channels: int, filters: int) -> list[Cut] | None:
    """The quickest cuts for one image of the size being traced. None if direct convolution is about as quick."""
    places = math.prod(hint(axis.output) for axis in window)
    taps = math.prod(axis.kernel for axis in window)
    weights = taps * channels * filters
    if (
        min(channels, filters) < 16
        or taps > MAX_KERNEL
        or weights * places < MIN_WORK
        or any(axis.stride > 1 for axis in window)
    ):
        return None
    best, least = None, 0.85 * weights * (places + FETCH_COST)
    for patch in PATCHES:
        if len(window) == 1 and patch[0] > 1:
            continue
        cuts = [_cut(axis.kernel, points) for axis, points in zip(window, (1, *patch)[-len(window) :])]
        tiles = math.prod(cut.tiles(axis._replace(output=hint(axis.output))) for cut, axis in zip(cuts, window))
        points, depth = math.prod(patch), math.prod(cut.pieces for cut in cuts) * channels
        cost = points * (depth * filters * (tiles + FETCH_COST) + tiles * (depth + filters) * TRANSFORM_COST)
        if cost < least and points * depth <= MAX_PATCH:
            best, least = cuts, cost
    return best


def may_round(t: Tracer, w: View) -> bool:
    """Whether these weights suit the transforms. An update that changes the answer compiles again."""
    return bool(t.read(t.Moderate(w, domain="onnxops")) and not t.read(t.HasExactFilter(w, domain="onnxops")))


def _filter_transform(cut: Cut, kernel: int) -> np.ndarray:
    """[point, piece, tap of the kernel]: each piece's value at each point, over the point's Lagrange denominator."""
    taps = cut.points + 1 - cut.outputs
    places = [0.0, *(sign * root for root in ROOTS.get(cut.points, ()) for sign in (1, -1))]
    rows = [at ** np.arange(taps) / math.prod(at - other for other in places if other != at) for at in places]
    matrix = np.array([*rows, np.eye(taps)[-1]][: cut.points])
    pieces = np.eye(cut.pieces * taps, kernel).reshape(cut.pieces, taps, kernel)
    return np.einsum("pt,ctk->pck", matrix, pieces)


@host_op("PackWinograd", domain="onnxops")
def pack_winograd(w: np.ndarray, *, cuts: list[Cut], panel: int, span: int) -> np.ndarray:
    filters, channels, *kernel = w.shape
    transform = np.ones((1, 1, 1))
    for cut, size in zip(cuts, kernel):
        transform = np.kron(transform, _filter_transform(Cut(*cut), size))
    points, pieces, taps = transform.shape
    packed = aligned((-(-filters // span), points, span // panel, pieces, channels, panel), FLOAT32, zeroed=True)
    for start in range(0, filters, panel):
        # A small product for each channel: one large one would wake BLAS's threads, which then spin.
        part = w[start : start + panel].reshape(-1, channels, taps).transpose(1, 2, 0).astype(np.float64, order="C")
        values = (transform.reshape(-1, taps) @ part).swapaxes(0, 1).reshape(points, pieces, channels, -1)
        packed[start // span, :, start % span // panel, ..., : part.shape[-1]] = values
    return packed


def winograd(t: Tracer, x: View, w: View, window: Window, cuts: list[Cut]) -> View:
    """The weights stay in float32 whatever the precision: the transforms would magnify their rounding."""
    (filters, channels), span = w.shape[:2], max(t.target.panel, 32)
    packed = t.PackWinograd(w, domain="onnxops", cuts=[list(cut) for cut in cuts], panel=t.target.panel, span=span)
    tiles = tuple(
        axis._replace(kernel=cut.pieces, stride=cut.outputs, output=cut.tiles(axis)) for cut, axis in zip(cuts, window)
    )
    high, wide = [1, *(cut.points for cut in cuts)][-2:]
    height, width = [1, *(axis.output for axis in window)][-2:]
    out = new_image(t, x, window, filters)
    t.call(
        Unit.of("winograd", HIGH=high, WIDE=wide, ROOTS=", ".join(map(str, ROOTS[wide]))),
        dict(
            tiles=windows(x, tiles),
            height=height,
            width=width,
            channels=channels,
            filters=filters,
            span=span,
            x=x,
            zeros=t.ConstantOfShape([channels]),
            w=packed,
            windows=windows(x, window),
            weights=t.dense(w),
            out=Output(out, fused=True),
        ),
        flops=2 * out.size * product(w.shape[1:]),
    )
    return out
