"""Forms of ops on padded Tensors, which keep the padding out of the results. Other ops run their own function."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..compiler.trace.integers import Ints
from ..consts import Const
from ..ops import conv, generate, index, linalg, pad, recurrent, reduce, resize, scatter, select, shape
from ..ops.interpolation import Resizing
from ..ops.lib.common import axes_of, axis_of
from ..ops.lib.elementwise import at_least, at_most, where
from ..ops.lib.primitives import check_range, filled, from_front, limits_of, take, take_along
from ..ops.lib.window import Convolution
from ..ops.math import absolute
from ..parse.dtypes import INT32, is_float
from ..parse.graph import Value
from ..registry import Context
from ..shapes.symbols import Dim, Sym, product, same
from . import products
from .lengths import CannotPad
from .padded import Padded, broadcast, changed
from .padder import Padder, pads

pads(shape.identity, ints=True)(shape.identity)


@pads(shape.shape_of)
def shape_of(p: Padder, x: Padded, *, start: int, end: int | None) -> Value:
    return p.literal(list(x.shape[start:end]))


@pads(shape.size_of)
def size_of(p: Padder, x: Padded) -> Value:
    return p.literal(product(x.shape))


@pads(generate.constant_of_shape)
def constant_of_shape(p: Padder, sizes: Const[list[int]], *, value: np.ndarray | None) -> Padded:
    return shape.expand(p.view(np.zeros((), np.float32) if value is None else value.reshape(())), sizes)


@pads(generate.range_, ints=True)
def range_(p: Padder, start: Value, limit: Value, delta: Value, *, stash_type: int) -> Value:
    if not isinstance(start, Ints):
        return NotImplemented
    first, last, step = (value.array.item() for value in (start, limit, delta))
    return (p.positions([generate.range_count(first, last, step)], 0) * step + first).cast(start.dtype)


def _alike(x: Padded, other: Padded, but: int) -> Padded:
    for axis in range(x.ndim):
        x = x if axis == but else x.like(axis, other, axis)
    return x


@pads(shape.concat, ints=True)
def concat(p: Padder, *xs: Value, axis: int) -> Value:
    axis = shape.concat_axis(xs, axis)
    if isinstance(xs[0], Ints):
        return replace(xs[0], array=np.concatenate([x.array for x in xs], axis))
    parts = [_alike(x, xs[0], axis) for x in xs if not same(x.shape[axis], 0)] or [xs[0]]
    *starts, total = itertools.accumulate((x.shape[axis] for x in parts), initial=0)
    if not isinstance(total, Sym):
        tensors = [x.narrow(axis, 0, int(x.shape[axis])).tensor for x in parts]
        return parts[0].holding(p.plain.Concat(*tensors, axis=axis), changed(parts[0].shape, axis, total))
    placed = [x if same(x.shape[axis], 1) else x.narrow(axis, -start, total) for x, start in zip(parts, starts)]
    result, places = placed[0], p.positions(changed([1] * parts[0].ndim, axis, total), axis)
    for count, (x, start) in enumerate(zip(placed[1:], starts[1:]), 2):
        result = where(places < start, result, x)
        if count % 8 == 0 or count == len(parts):  # as the op does, since a kernel takes only so many buffers
            result = result.holding(result.tensor.contiguous())
    return result


@pads(pad.pad)
def pad_(
    p: Padder, x: Padded, borders: Const[list[int]], value: Value, axes: Const[list[int] | None], *, mode: str
) -> Value:
    if value is not None and value.dtype != x.dtype:
        return NotImplemented
    for axis, before, after in pad.pads_by_axis(x, borders, axes, mode):
        if same(before, 0) and same(after, 0):
            continue
        size = x.shape[axis]
        total = size + before + after
        if total < 0 or mode != "constant" and (min(before, after) < 0 or max(before, after) >= size):
            return NotImplemented
        source = p.positions([total], 0) - before
        if mode == "constant":
            inside = ((source >= 0) & (source < size)).reshape(changed([1] * x.ndim, axis, total))
            x = where(inside, x.narrow(axis, -before, total), filled(x, (), value))
        else:
            x = take(x, _MIRRORS[mode](source, size - 1), axis)
    return x


_MIRRORS: dict[str, Callable[[Value, Dim], Value]] = {
    "edge": lambda source, last: at_most(at_least(source, 0), last),
    "reflect": lambda source, last: -absolute(absolute(source) - last) + last,
    "wrap": lambda source, last: source % (last + 1),
}


@pads(index.gather, ints=True)
def gather(p: Padder, x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    if isinstance(x, Ints) and (taken := x.take(indices, axis)):
        return taken
    x, indices = p.view(x), p.view(from_front(indices, x.shape[axis]))
    return x.holding(take(x.tensor, indices.tensor, axis), (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@pads(index.gather_elements)
def gather_elements(p: Padder, x: Padded, indices: Padded, *, axis: int) -> Padded:
    axis = index.elements_axis(x, indices, axis)
    indices = from_front(indices, x.shape[axis])
    x = _alike(x[changed([slice(size) for size in indices.shape], axis, slice(None))], indices, axis)
    return indices.holding(take_along(x.tensor, indices.tensor, axis))


@pads(scatter.put)
def put(p: Padder, x: Padded, rows: Padded, updates: Padded, **attrs: object) -> Padded:
    updates = updates.like(0, rows, 0).like(1, x, 1)
    nowhere = rows.masked([0], -1)
    return x.holding(p.plain.PutRows(x.tensor, nowhere.tensor, updates.tensor, domain="onnxops", **attrs))


@pads(select.top_k)
def top_k(p: Padder, x: Padded, k: Const[int], *, axis: int, largest: int, sorted: int) -> Value:
    """The padding gets the worst value, and loses every tie."""
    axis, (lowest, highest) = select.top_k_axis(x, k, axis), limits_of(x.dtype)
    x = x.masked([axis], lowest if largest else np.nan if is_float(x.dtype) else highest)
    results = p.plain.TopK(x.tensor, [int(k)], axis=axis, largest=largest, outputs=2)
    return tuple(x.holding(tensor, changed(x.shape, axis, k)) for tensor in results)


def _neutral(op: str, dtype: np.dtype) -> Value:
    lowest, highest = limits_of(dtype)
    return {"ReduceMax": lowest, "ReduceMin": highest, "ReduceProd": 1, "CumProd": 1}.get(op, 0)


@pads(reduce.reduce_sum, reduce.reduce_product, reduce.reduce_max, reduce.reduce_min)
def reduction(
    p: Padder, x: Padded, axes: Const[list[int] | None], *, keepdims: int, noop_with_empty_axes: int, ctx: Context
) -> Padded:
    axes = reduce.reduced_axes(x, axes, noop_with_empty_axes)
    masked = x.masked(axes, _neutral(ctx.node.op, x.dtype))
    result = getattr(p.plain, ctx.node.op)(masked.tensor, axes, keepdims=keepdims, noop_with_empty_axes=1)
    return x.holding(result, reduce.reduced_shape(x, axes, keepdims))


@pads(reduce.cum_sum, reduce.cum_prod)
def running(p: Padder, x: Padded, axis: Const[int], *, ctx: Context, **attrs: object) -> Padded:
    masked = x.masked([axis := axis_of(axis, x.ndim)], _neutral(ctx.node.op, x.dtype))
    return x.holding(getattr(p.plain, ctx.node.op)(masked.tensor, axis, **attrs))


@pads(linalg.matmul)
def matmul(p: Padder, a: Padded, b: Padded) -> Padded:
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.ndim > 1 else ()
    a, b = a if rows else a.reshape((1, *a.shape)), b if columns else b.reshape((*b.shape, 1))
    a, b = (a.like(-1, b, -2), b) if a.buckets[-1] > b.buckets[-2] else (a, b.like(-2, a, -1))
    batch, factors = broadcast([a.masked([a.ndim - 1], 0), b.masked([b.ndim - 2], 0)], kept=2)
    return a.holding(p.plain.MatMul(*factors), (*batch, a.shape[-2], b.shape[-1])).reshape((*batch, *rows, *columns))


def _tensors(*values: Padded | None) -> list[Value]:
    """Of weights, which must have no padding."""
    if any(x and x.open_axes for x in values):
        raise CannotPad
    return [x and x.tensor for x in values]


@pads(products.half_matmul)
def half_matmul(p: Padder, x: Padded, w: Padded, bias: Padded | None, *, dtype: str) -> Padded:
    y = products.half_matmul(x.like(-1, w, 0).tensor, *_tensors(w, bias), dtype=dtype)
    return x.holding(y, changed(x.shape, -1, y.shape[-1]))


@pads(conv.conv, products.half_conv)
def convolve(
    p: Padder, x: Padded, w: Padded, bias: Padded | None, *, attrs: Convolution, ctx: Context, **packing: Value
) -> Padded:
    filters, spatial = packing.get("shape", w.shape), list(range(2, x.ndim))
    window = attrs.window(x.shape, filters)
    borders = [*(axis.before for axis in window), *(axis.after for axis in window)]
    if any(isinstance(size, Sym) for size in borders):
        x, borders = p.Pad(x, borders, None, spatial), [0] * len(borders)
    x = x.masked([axis for axis, after in zip(spatial, borders[len(window) :]) if after], 0)
    explicit = vars(attrs) | {"pads": borders, "auto_pad": "NOTSET"}
    y = getattr(p.plain, ctx.node.op)(x.tensor, *_tensors(w, bias), domain=ctx.node.domain, **explicit, **packing)
    return x.holding(y, (x.shape[0], filters[0], *(axis.output for axis in window)))


@pads(resize.resize)
def resize_(
    p: Padder, x: Padded, roi: Value, scales: Value, sizes: Const[list[int] | None], *, attrs: Resizing
) -> Padded:
    """Only along the axes that are fixed."""
    axes = axes_of(attrs.axes or range(x.ndim), x.ndim)
    shifts = attrs.coordinate_transformation_mode.startswith("tf_") or attrs.keep_aspect_ratio_policy != "stretch"
    for at, axis in enumerate(axes):
        if axis in x.open_axes and (shifts or (sizes[at] != x.shape[axis] if sizes else p.read(scales)[at] != 1)):
            return NotImplemented
    buckets = sizes and [
        x.buckets[axis] if axis in x.open_axes else int(size) for axis, size in zip(axes, sizes, strict=True)
    ]
    y = p.plain.Resize(x.tensor, *(value and p.read(value) for value in (roi, scales)), buckets, **vars(attrs))
    return x.holding(y, [x.shape[axis] if axis in x.open_axes else size for axis, size in enumerate(y.shape)])


@pads(recurrent.rnn, recurrent.gru, recurrent.lstm)
def recur(p: Padder, x: Padded, *others: Value, ctx: Context, **attrs: Value) -> tuple[Padded, ...]:
    """The true length is passed as each sequence's length, so the op skips the time steps in the padding."""
    w, r, bias, lengths, *states = others
    peepholes, states, (time, batch) = states[2:], states[:2], (1, 0) if attrs["layout"] else (0, 1)
    if 2 in x.open_axes or any(set(state.open_axes) - {batch} for state in states if state):
        raise CannotPad  # the op would check their buckets against the weights
    if lengths is None and time in x.open_axes:
        lengths = p.view(p.literal(x.shape[time], INT32)).expand([x.shape[batch]])
    if lengths is not None:
        check_range(lengths, 0, x.shape[time], "sequence length")
        lengths = lengths.like(0, x, batch).masked([0], 0).tensor
    states = [state and state.like(batch, x, batch).tensor for state in states]
    inputs = x.tensor, *_tensors(w, r, bias), lengths, *states, *_tensors(*peepholes)
    y, *last = getattr(p.plain, ctx.node.op)(*inputs, outputs=1 + len(states), **attrs)
    sizes = changed(changed(y.shape, time, x.shape[time]), 2 * batch, x.shape[batch])
    return x.holding(y, sizes), *(x.holding(state, changed(state.shape, batch, x.shape[batch])) for state in last)
