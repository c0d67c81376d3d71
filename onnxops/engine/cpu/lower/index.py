"""Gathers, as element-wise reads at a checked offset. They cost the elements read, and fuse like any other map."""
from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ....core.consts import Const
from ....core.dtypes import INT64
from ....ops.index import elements_axis
from ....ops.lib.common import axis_of
from ...trace.steps import Check, Expr, load
from ...trace.symbols import Dim, same
from ...trace.tracer import Tracer, lowers
from ...trace.views import POSITIONS, View


def spread(view: View, shape: Sequence[Dim], start: int) -> View:
    """`view` with its axes placed from `start` on in `shape`, and repeated along the others."""
    return replace(view, shape=(*view.shape, *(1,) * (len(shape) - start - view.ndim)),
                   strides=(*view.strides, *(0,) * (len(shape) - start - view.ndim))).expand(shape)


def offset_along(t: Tracer, x: View, axis: int, indices: View) -> Expr:
    """How far `indices`, which may count from the end, move a read of `x` along `axis`."""
    size, stride = (load(t.positions(indices.shape, start=value)) for value in (x.shape[axis], x.strides[axis]))
    if x.shape[axis] == 0 and indices.size != 0:
        raise IndexError("an index into an empty axis is out of range")
    index = Expr("{0} < 0 ? {0} + {1} : {0}", INT64, (load(indices), size))
    return Expr("(u64){0} < (u64){1} ? {0} * {2} : 0", INT64, (index, size, stride),
                check=Check("(u64){0} >= (u64){1}", "an index is out of range", t.node))


def never_from_end(t: Tracer, indices: View, size: Dim) -> View:
    """For ops that take no negative index: it becomes `size`, which `offset_along` finds out of range."""
    return t.elementwise("{0} < 0 ? {1} : {0}", INT64, indices, t.positions((), start=size))


def tuple_offset(t: Tracer, x: View, first: int, indices: View, shape: Sequence[Dim]) -> Expr:
    """The same for the tuples along the last axis of `indices`, which address the axes of `x` from `first` on."""
    columns = [indices.narrow(-1, at, 1).reshape(indices.shape[:-1]) for at in range(int(indices.shape[-1]))]
    offsets = tuple(offset_along(t, x, first + at, spread(column, shape, 0)) for at, column in enumerate(columns))
    return Expr(" + ".join(f"{{{at}}}" for at in range(len(offsets))), INT64, offsets)


def _read(t: Tracer, x: View, shape: Sequence[Dim], strides: Sequence[Dim], offset: Expr) -> View:
    return t.map(load(replace(x, shape=tuple(shape), strides=tuple(strides)), offset), t.new(shape, x.dtype))


def _stored(t: Tracer, x: View) -> View:
    return t.copy(x) if x.buffer is POSITIONS else x


@lowers("Gather")
def gather(t: Tracer, x: View, indices: View, *, axis: int = 0) -> Any:
    axis = axis_of(axis, x.ndim)
    if indices.dtype.kind != "i":
        return NotImplemented
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1:])
    if (key := t.key(indices)) and same(indices.size, 1) and not t.constants.sources([key]):
        index = t.read(indices).item()
        if not -x.shape[axis] <= index < x.shape[axis]:
            raise IndexError(f"index {index} is out of range for size {x.shape[axis]}")
        return x.narrow(axis, index + x.shape[axis] if index < 0 else index, 1).reshape(shape)
    x = _stored(t, x)
    strides = (*x.strides[:axis], *(0,) * indices.ndim, *x.strides[axis + 1:])
    return _read(t, x, shape, strides, offset_along(t, x, axis, spread(indices, shape, axis)))


@lowers("GatherElements")
def gather_elements(t: Tracer, x: View, indices: View, *, axis: int = 0) -> Any:
    if indices.dtype.kind != "i":
        return NotImplemented
    x, axis = _stored(t, x), elements_axis(x, indices, axis)
    strides = [0 if a == axis else stride for a, stride in enumerate(x.strides)]
    return _read(t, x, indices.shape, strides, offset_along(t, x, axis, indices))


@lowers("GatherND")
def gather_nd(t: Tracer, x: View, indices: View, *, batch_dims: int = 0) -> Any:
    depth = int(indices.shape[-1]) if indices.ndim else 0
    if indices.dtype.kind != "i" or not 0 <= batch_dims < indices.ndim or not 0 < depth <= x.ndim - batch_dims \
            or any(x.shape[axis] != indices.shape[axis] for axis in range(batch_dims)):
        return NotImplemented
    x = _stored(t, x)
    shape = (*indices.shape[:-1], *x.shape[batch_dims + depth:])
    strides = (*x.strides[:batch_dims], *(0,) * (indices.ndim - 1 - batch_dims), *x.strides[batch_dims + depth:])
    return _read(t, x, shape, strides, tuple_offset(t, x, batch_dims, indices, shape))


@lowers("Trilu")
def trilu(t: Tracer, x: View, k: View | None = None, *, upper: int = 1) -> Any:
    if x.ndim < 2 or k is not None and k.size != 1:
        return NotImplemented
    diagonal = replace(t.positions(x.shape[-2:]), strides=(-1, 1))
    k = t.literal(0) if k is None else k.reshape(())
    return t.elementwise(f"{{1}} {'>=' if upper else '<='} {{2}} ? {{0}} : 0", x.dtype, x, diagonal, k)


@lowers("InRange", domain="onnxops")
def in_range(t: Tracer, indices: View, size: Const[int], *, what: str) -> Any:
    if indices.dtype.kind != "i":
        return NotImplemented
    checked = Expr("{0}", INT64, (load(indices), load(t.positions(indices.shape, start=size))),
                   check=Check("(u64){0} >= (u64){1}", f"a {what} is out of range", t.node))
    return t.map(checked, t.new(indices.shape, INT64))
