"""Pad, as copies into the parts of its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...consts import Const
from ...ops import pad as ops
from ...parse.graph import Value
from ...shapes.symbols import Dim, same
from ..trace.expr import load
from ..trace.tracer import Tracer, lowers
from ..trace.views import Frame, View


@lowers(ops.pad)
def pad(
    t: Tracer, x: View, pads: Const[list[int]], value: View | None, axes: Const[list[int] | None], *, mode: str
) -> Value:
    if value is not None and (value.size != 1 or value.dtype != x.dtype):
        return NotImplemented
    borders: dict[int, tuple[Any, Any]] = {}
    for axis, before, after in ops.pads_by_axis(x, pads, axes, mode):
        start, cut = -before if before < 0 else 0, -after if after < 0 else 0
        if start + cut > x.shape[axis]:
            return NotImplemented
        x = x.narrow(axis, start, x.shape[axis] - start - cut)
        if not (same(before + start, 0) and same(after + cut, 0)):
            borders[axis] = before + start, after + cut
    if mode == "constant":
        fill = t.literal(np.zeros((), x.dtype)) if value is None else value
        out = framed(t, x, borders, fill.reshape(()))
        if borders:
            out.buffer.frame = Frame(out, x, borders, fill)
        return out
    for axis in borders:
        (before, after), size = borders[axis], x.shape[axis]
        if mode == "edge" and size > 0:
            sides = x.narrow(axis, 0, before, 0), x.narrow(axis, size - 1, after, 0)
        elif mode == "reflect" and before < size and after < size:
            sides = x.narrow(axis, before, before, -1), x.narrow(axis, size - 2, after, -1)
        elif mode == "wrap" and before <= size and after <= size:
            sides = x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
        else:
            return NotImplemented
        x = framed(t, x, {axis: (before, after)}, *sides)
    return x


def framed(
    t: Tracer,
    x: View,
    borders: dict[int, tuple[Dim, Dim]],
    first: View,
    last: View | None = None,
    order: Sequence[int] | None = None,
) -> View:
    """`x` with `first` before it and `last`, or else `first` again, after it."""
    if not (borders or order):
        return x
    shape = [size + sum(borders.get(axis, ())) for axis, size in enumerate(x.shape)]
    out = inner = t.new(shape, x.dtype, order or x.memory_order())
    for axis, (before, after) in borders.items():
        for start, size, side in ((0, before, first), (before + x.shape[axis], after, last or first)):
            if not same(size, 0):
                place = inner.narrow(axis, start, size)
                t.map(load(side.expand(place.shape)), place)
        inner = inner.narrow(axis, before, x.shape[axis])
    t.map(load(x), inner)
    return out
