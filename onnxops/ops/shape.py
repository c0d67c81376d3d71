"""Ops that read a tensor's shape, or rearrange its elements.

They compare dims as little as they can, since each comparison of a symbolic one adds a guard to a compiled plan.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..consts import Const
from ..parse.graph import Node, Value
from ..primitives.protocol import kind_of
from ..registry import Context, op
from ..shapes.equations import (
    OMITTED,
    Equations,
    Known,
    Size,
    computed,
    exactly_divided,
    is_just,
    listed,
    size_product,
    size_sum,
    vector,
)
from ..shapes.rules import broadcast_known, ints_of, unchanged
from .lib.common import axes_of, axis_of
from .lib.primitives import broadcast_to, dtype_of, permute, sliced, together

_TO_THE_END = 2**31 - 1  # a slice that ends here or later has no end


@op("Identity", structural=True, on_arrays=True, shape=unchanged, halves="moved")
def identity(x: Value) -> Value:
    return x


def _shape_as_items(e: Equations, node: Node, x: Known) -> Known:
    return vector(x.dims[node.attrs.get("start") : node.attrs.get("end")])


@op("Shape", structural=True, shape=_shape_as_items, typed_like=(None,), halves="any", flat_from=0)
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> np.ndarray:
    return np.array(x.shape[start:end], np.int64)


@op("Size", structural=True, typed_like=(None,), halves="any", flat_from=0)
def size_of(x: Value) -> np.ndarray:
    return np.array(math.prod(x.shape), np.int64)


def _reshape_shape(e: Equations, node: Node, x: Known, shape: Known) -> Known:
    copies = not node.attrs.get("allowzero")
    sizes = [x[axis] if copies and is_just(size, 0) else size for axis, size in enumerate(listed(shape))]
    count = None if x.shape is None else size_product(*x.shape)
    rest = size_product(*(size for size in sizes if not is_just(size, -1)))
    if any(is_just(size, -1) for size in sizes):
        sizes = [e.quotient(count, rest) if is_just(size, -1) else size for size in sizes]
    else:
        e.equate(count, rest)
    return Known(tuple(sizes), x.items if len(sizes) < 2 else None)


@op("Reshape", view=True, shape=_reshape_shape)
def reshape(x: Value, shape: Const[list[int]], *, allowzero: int = 0) -> Value:
    sizes = list(shape)
    for axis, size in enumerate(sizes):
        if not allowzero and axis < x.ndim and size is not x.shape[axis] and size == 0:
            sizes[axis] = x.shape[axis]
    count, free = math.prod(x.shape), [axis for axis, size in enumerate(sizes) if size < 0]
    if free:
        known = math.prod(size for axis, size in enumerate(sizes) if axis != free[0])
        if len(free) > 1 or sizes[free[0]] != -1 or known == 0 and allowzero:
            raise ValueError(f"{shape} is not a valid shape")
        if known == 0:  # an empty batch: infer the size from the dims that are not 0
            sizes[free[0]] = math.prod(s for s in x.shape if s != 0) // math.prod(s for s in sizes if s > 0)
        else:
            sizes[free[0]] = count // known
    if math.prod(sizes) != count:
        raise ValueError(f"cannot reshape {list(x.shape)} to {shape}")
    return x.reshape(tuple(sizes))


def _flatten_shape(e: Equations, node: Node, x: Known) -> Known:
    axis = node.attrs.get("axis", 1)
    return Known((size_product(*x.dims[:axis]), size_product(*x.dims[axis:])))


@op("Flatten", view=True, shape=_flatten_shape)
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.ndim else axis_of(axis, x.ndim)
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def _squeeze_shape(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    ones = [axis for axis, size in enumerate(x.dims) if is_just(size, 1)]
    chosen = {axis % len(x.dims) for axis in ints_of(node, "axes", axes) or ones}
    return replace(x, shape=tuple(size for axis, size in enumerate(x.dims) if axis not in chosen))


@op("Squeeze", view=True, shape=_squeeze_shape)
def squeeze(x: Value, axes: Const[list[int] | None] = None) -> Value:
    dropped = [a for a in range(x.ndim) if x.shape[a] == 1] if axes is None else {axis_of(a, x.ndim) for a in axes}
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ValueError(f"axes {axes} are not all of size 1")
    return x.reshape(tuple(size for axis, size in enumerate(x.shape) if axis not in dropped))


def _unsqueeze_shape(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    sizes, added = x.dims, ints_of(node, "axes", axes)
    for axis in sorted(axis % (len(sizes) + len(added)) for axis in added):
        sizes.insert(axis, 1)
    return Known(tuple(sizes), x.items if len(sizes) < 2 else None, caches=x.caches)


@op("Unsqueeze", view=True, shape=_unsqueeze_shape)
def unsqueeze(x: Value, axes: Const[list[int]]) -> Value:
    sizes = list(x.shape)
    for axis in sorted(axes_of(axes, x.ndim + len(axes))):
        sizes.insert(axis, 1)
    return x.reshape(tuple(sizes))


def _transpose_shape(e: Equations, node: Node, x: Known) -> Known:
    return Known(tuple(x[axis] for axis in node.attrs.get("perm") or range(len(x.dims))[::-1]), caches=x.caches)


@op("Transpose", view=True, shape=_transpose_shape)
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    order = list(reversed(range(x.ndim))) if perm is None else axes_of(perm, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"perm {perm} does not fit rank {x.ndim}")
    return permute(x, order)


def broadcast_shapes(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    result: list[Any] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if is_just(size, 1):
                continue
            if is_just(result[axis], 1):
                result[axis] = size
            elif size == result[axis]:
                result[axis] = size if isinstance(size, int) else result[axis]
            elif result[axis] == 1:
                result[axis] = size
            elif size != 1:
                raise ValueError(f"shapes {' and '.join(str(list(s)) for s in shapes)} do not broadcast")
    return tuple(result)


def _expand_shape(e: Equations, node: Node, x: Known, shape: Known) -> Known:
    return broadcast_known(e, x, Known(tuple(listed(shape))))


@op("Expand", since=8, view=True, shape=_expand_shape)
def expand(x: Value, shape: Const[list[int]]) -> Value:
    if any(size < 0 for size in shape):
        raise ValueError(f"{shape} is not a valid shape")
    return broadcast_to(x, broadcast_shapes(x.shape, shape))


@op("Tile", since=6, view=True)
def tile(x: Value, repeats: Const[list[int]]) -> Value:
    if len(repeats) != x.ndim or any(count < 0 for count in repeats):
        raise ValueError(f"repeats {repeats} do not fit rank {x.ndim}")
    spread = x.reshape(tuple(n for size in x.shape for n in (1, size)))
    spread = broadcast_to(spread, [n for pair in zip(repeats, x.shape) for n in pair])
    return spread.reshape(tuple(count * size for count, size in zip(repeats, x.shape)))


@op("Tile", view=True)
def tile_one_axis(x: Value, tiles: Const[int], axis: Const[int]) -> Value:
    return tile(x, [int(tiles) if a == axis_of(int(axis), x.ndim) else 1 for a in range(x.ndim)])


def _slice_shape(
    e: Equations,
    node: Node,
    x: Known,
    starts: Known = OMITTED,
    ends: Known = OMITTED,
    axes: Known = OMITTED,
    steps: Known = OMITTED,
) -> Known:
    firsts, lasts = (node.attrs.get(name) or listed(given) for name, given in [("starts", starts), ("ends", ends)])
    sizes, items, count = x.dims, None, len(firsts)
    chosen, strides = ints_of(node, "axes", axes) or range(count), ints_of(node, "steps", steps) or [1] * count
    for axis, start, end, step in zip(chosen, firsts, lasts, strides):
        size, sizes[axis] = sizes[axis], None
        if not (isinstance(start, int) and isinstance(end, int)):
            continue
        if isinstance(size, int):
            sizes[axis], items = len(range(size)[start:end:step]), x.items and x.items[start:end:step]
        elif step == 1 and start >= 0 and (end < 0 or end >= _TO_THE_END):
            sizes[axis] = size_sum(size, min(end, 0), -start)
    return Known(tuple(sizes), items, caches=x.caches)


@op("Slice", view=True, shape=_slice_shape)
def slice_(
    x: Value,
    starts: Const[list[int]],
    ends: Const[list[int]],
    axes: Const[list[int] | None] = None,
    steps: Const[list[int] | None] = None,
) -> Value:
    axes = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        size = x.shape[axis]
        if step == 0:
            raise ValueError("a step is 0")
        if abs(step) > 2**31 and size < 2**31:  # it takes one element, and times a stride it could overflow
            step = size + 1 if step > 0 else -size - 1
        start, end = (bound + size if bound < 0 else bound for bound in (start, end))
        if step > 0:
            start = min(max(start, 0), size)
            x = sliced(x, axis, slice(start, max(min(end, size), start), step))
        else:  # unlike numpy, a start before the first element is clamped to it
            start, end = min(max(start, 0), size - 1), min(max(end, -1), size - 1)
            x = sliced(x, axis, slice(start, end if end >= 0 else None, step) if start > end else slice(0, 0))
    return x


def _split_shape(e: Equations, node: Node, x: Known, split: Known = OMITTED) -> list[Known]:
    axis, count = node.attrs.get("axis", 0) % len(x.dims), len(node.outputs)
    sizes: Sequence[Size] = ints_of(node, "split", split)
    e.equate(x[axis], size_sum(*sizes) if sizes else None)
    sizes = sizes or [computed(exactly_divided, x[axis], count)] * count
    return [Known((*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes]


@op("Split", view=True, shape=_split_shape)
def split(
    x: Value, split: Const[list[int] | None] = None, *, axis: int = 0, num_outputs: int | None = None, ctx: Context
) -> tuple[Value, ...]:
    axis, count = axis_of(axis, x.ndim), len(ctx.node.outputs)
    size = x.shape[axis]
    if not split:
        if num_outputs not in (None, count) or num_outputs is None and size % count != 0:
            raise ValueError(f"cannot split {size} into {num_outputs or count} parts for {count} outputs")
        chunk = (size + count - 1) // count
        split = [chunk] * (count - 1) + [size - chunk * (count - 1)]
    sizes = [int(part) if isinstance(part, float) else part for part in split]
    if len(sizes) != count or sum(sizes) != size or any(part < 0 for part in sizes):
        raise ValueError(f"cannot split {size} into {sizes} for {count} outputs")
    starts = itertools.accumulate(sizes, initial=0)
    return tuple(sliced(x, axis, slice(start, start + part)) for start, part in zip(starts, sizes))


@op("DepthToSpace", view=True)
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = x.shape
    depth = c // blocksize**2
    if depth * blocksize**2 != c or mode not in ("DCR", "CRD"):
        raise ValueError(f"cannot spread {c} channels over blocks of {blocksize} in mode {mode}")
    if mode == "DCR":
        x = permute(x.reshape((n, blocksize, blocksize, depth, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = permute(x.reshape((n, depth, blocksize, blocksize, h, w)), (0, 1, 4, 2, 5, 3))
    return x.reshape((n, depth, h * blocksize, w * blocksize))


@op("SpaceToDepth", view=True)
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = x.shape
    if h % blocksize != 0 or w % blocksize != 0 or mode not in ("DCR", "CRD"):
        raise ValueError(f"cannot cut {h} x {w} into blocks of {blocksize} in mode {mode}")
    x = x.reshape((n, c, h // blocksize, blocksize, w // blocksize, blocksize))
    x = permute(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return x.reshape((n, c * blocksize**2, h // blocksize, w // blocksize))


def concat_axis(xs: Sequence[Value], axis: int) -> int:
    """`axis` from the front, once the shapes are seen to agree on all the others."""
    axis = axis_of(axis, xs[0].ndim)
    for x in xs[1:]:
        if x.ndim != xs[0].ndim or any(a != axis and x.shape[a] != xs[0].shape[a] for a in range(x.ndim)):
            raise ValueError(f"the shapes differ off axis {axis}")
        if dtype_of(x) != dtype_of(xs[0]):
            raise TypeError("the inputs differ in type")
    return axis


def _concat_shape(e: Equations, node: Node, *xs: Known) -> Known:
    rank = next((len(x.shape) for x in xs if x.shape), 0)
    axis = node.attrs.get("axis", 1) % rank
    is_short = rank == 1 and all(isinstance(x[0], int) for x in xs)
    if all(x.items is not None for x in xs) or is_short and any(x.items for x in xs):
        return vector(item for x in xs for item in listed(x))
    columns = [[x[a] if a < rank - 1 else x[-1] for x in xs] for a in range(rank)]
    shape = [size_sum(*sizes) if a == axis else functools.reduce(e.equate, sizes) for a, sizes in enumerate(columns)]
    return Known(tuple(shape), caches=e.appended(xs[0][axis]).union(*(x.caches for x in xs)))


@op("Concat", symbolic=False, shape=_concat_shape, halves="moved")
def concat(*xs: Value, axis: int = 1) -> Value:
    return kind_of(*xs).concat(together(*xs), concat_axis(xs, axis))
