"""Gathers, as element-wise reads at a checked offset. They cost the elements read, and fuse like any other map."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...errors import BadIndex
from ...ops import index as ops
from ...ops.index import elements_axis
from ...ops.lib.common import axis_of
from ...ops.lib.elementwise import where
from ...parse.dtypes import INT64, UINT64
from ...parse.graph import Value
from ...shapes.symbols import Dim, level, never_negative, same
from ..trace.expr import Check, Expr, load, size
from ..trace.integers import Ints
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

_OUTSIDE = "index {} is out of range [{}, {}]"


def spread(view: View, shape: Sequence[Dim], start: int) -> View:
    """`view` with its axes placed from `start` on in `shape`, and repeated along the others."""
    return replace(
        view,
        shape=(*view.shape, *(1,) * (len(shape) - start - view.ndim)),
        strides=(*view.strides, *(0,) * (len(shape) - start - view.ndim)),
    ).expand(shape)


def offset_along(t: Tracer, x: View, axis: int, indices: View, message: str = _OUTSIDE) -> Expr:
    """How far `indices`, which may count from the end, move a read of `x` along `axis`."""
    count, index = x.shape[axis], load(indices).cast(INT64)
    if level(count) or level(indices.size):
        empty = not (never_negative(count - 1) or t.symbols.assume((count - 1) * indices.size))
    else:
        empty = count == 0 and indices.size != 0
    if empty:
        raise IndexError("an index into an empty axis is out of range")
    place = where(index < 0, index + size(count), index)
    outside = place.cast(UINT64) >= size(count).cast(UINT64)
    check = Check(t.node, BadIndex(message), (-count, count - 1, count))
    return where(outside, 0, place * size(x.strides[axis])).checked_for(index, outside, check)


@lowers(ops.gather, ints=True)
def gather(t: Tracer, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    if indices.dtype.kind != "i":
        return NotImplemented
    if isinstance(x, Ints) and (taken := x.take(indices, axis)):
        return taken
    x, indices = t.view(x), t.view(indices)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if t.is_literal(indices) and same(indices.size, 1):
        index = t.read(indices).item()
        if not t.symbols.assume(x.shape[axis] - max(index + 1, -index)):
            raise IndexError(f"index {index} is out of range [{-x.shape[axis]}, {x.shape[axis] - 1}]")
        return x.narrow(axis, index + x.shape[axis] if index < 0 else index, 1).reshape(shape)
    strides = (*x.strides[:axis], *(0,) * indices.ndim, *x.strides[axis + 1 :])
    return t.shifted(x.laid(shape, strides), offset_along(t, x, axis, spread(indices, shape, axis)))


@lowers(ops.gather_elements)
def gather_elements(t: Tracer, x: View, indices: View, *, axis: int) -> Value:
    if indices.dtype.kind != "i":
        return NotImplemented
    axis = elements_axis(x, indices, axis)
    strides = [0 if a == axis else stride for a, stride in enumerate(x.strides)]
    return t.shifted(x.laid(indices.shape, strides), offset_along(t, x, axis, indices))
