"""Attention that skips what is masked, and the ops that write to a cache, which they do in place where they may."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from ...consts import Const
from ...errors import BadIndex
from ...ops import scatter
from ...ops.attention import AttendAttributes, attend_within
from ...ops.math import tanh
from ...ops.microsoft.grouped import CachedAttributes, cached_attention
from ...parse.dtypes import FLOAT32, HALVES, INT32, INT64
from ...parse.graph import Value
from ...runtime.units import Unit
from ...shapes.symbols import Dim, largest, product, same
from ..attend import BLIND_IS_ZERO, MAX_HEAD, Attend, rows, unit_for
from ..trace.expr import RESULT, load
from ..trace.steps import Field, Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

_NO_MEMORY = "there is no memory to keep the rows that it replaces"
_BAD_WRITE = BadIndex("write index {} is out of range: the update does not fit the cache from there")
_GROUPED_FAULTS = {
    1: "sequence length {} is out of range: it is over total_sequence_length, or too short for the new tokens",
    2: "position {} is out of range for cos_cache",
    3: BadIndex("index {} is out of range: the past has fewer rows"),
    4: _NO_MEMORY,
}


def _grouped(x: View, kv_heads: Dim) -> View:
    """[batch, heads, rows, columns] as [1, batch, key heads, the heads for each, rows, columns]."""
    batch, heads, *rest = x.shape
    each, strides = heads // kv_heads, x.strides
    return replace(x, shape=(1, batch, kv_heads, each, *rest), strides=(0, strides[0], strides[1] * each, *strides[1:]))


def _attend(
    t: Tracer, q: View, k: View, v: View, bias: View | None, sink: View | None, attrs: AttendAttributes
) -> tuple[Attend, View]:
    """The kernel's arguments, and its result, which is laid out so that merging its heads needs no copy."""
    (batch, heads, length, size), kv_heads = q.shape, k.shape[1]
    y, scores = t.new((batch, heads, length, v.shape[3]), order=[0, 2, 1, 3]), RESULT
    if attrs.softcap:
        scores = tanh(scores / attrs.softcap) * attrs.softcap
    if bias:
        scores = scores + load(_grouped(t.Expand(bias, [batch, heads, length, k.shape[2]]), kv_heads))
    sinks = sink and _grouped(t.floats(t.Expand(t.Reshape(sink, [-1, 1, 1]), [batch, heads, 1, 1])), kv_heads)
    q, k, v, out = (_grouped(x, kv_heads) for x in (q, k, v, y))
    scale = 1 / math.sqrt(max(int(size), 1)) if attrs.scale is None else attrs.scale
    call = Attend(q, k, v, Output(out, batched=True), scores, sinks=sinks, scale=scale)
    call.left, call.right, call.zeroed = attrs.left, attrs.right, BLIND_IS_ZERO * attrs.blind_is_zero
    return call, y


def _fits(q: View, v: View, *others: View | None) -> bool:
    return all(x.dtype == FLOAT32 for x in (q, v, *others) if x) and all(x.shape[3] <= MAX_HEAD for x in (q, v))


def _for_each_entry(values: View, batch: Dim) -> View:
    if values.size not in (1, batch):
        raise ValueError(f"there are {values.size} lengths for a batch of {batch}")
    return values.reshape((1, values.size, 1, 1, 1, 1)).expand((1, batch, 1, 1, 1, 1))


@lowers(attend_within)
def attend(
    t: Tracer,
    q: View,
    k: View,
    v: View,
    starts: View,
    ends: View | None,
    bias: View | None,
    sink: View | None,
    *,
    attrs: AttendAttributes,
) -> Value:
    if not _fits(q, v, k, bias, sink):
        return NotImplemented
    if not (k.buffer.dtype == v.buffer.dtype and k.adjacent(-1) and v.adjacent(-1)):
        k, v = t.floats(k, adjacent=-1), t.floats(v, adjacent=-1)
    call, y = _attend(t, t.floats(q, adjacent=-1), k, v, bias, sink, attrs)
    call.starts, call.ends = (x and _for_each_entry(t.dense(x), q.shape[0]) for x in (starts, ends))
    call.share_rows(t)
    args, workspace = call.arguments(t, t.target.panel)
    t.call(unit_for(t, "attention", k.buffer.dtype), args, [workspace], flops=4 * y.size * k.shape[2])
    return y


@lowers(cached_attention)
def grouped(
    t: Tracer,
    q: View,
    k: View,
    v: View,
    past_key: View | None,
    past_value: View | None,
    lasts: View,
    total: Const[int],
    cos: View | None,
    sin: View | None,
    positions: View | None,
    bias: View | None,
    sink: View | None,
    query_lengths: View | None,
    *,
    attrs: CachedAttributes,
) -> Value:
    (batch, kv_heads, length, size), dtype, slides = k.shape, k.dtype, attrs.slides
    q, k, v, bias, sink, cos, sin = (_in_float32(t, x) for x in (q, k, v, bias, sink, cos, sin))
    if attrs.qk_output or query_lengths or slides and bias:
        return NotImplemented
    if lasts.dtype != INT32 or length != q.shape[2] or length > total:
        return NotImplemented
    if not _fits(q, v, k, bias, sink, cos, sin) or any(x and x.dtype != dtype for x in (past_key, past_value)):
        return NotImplemented
    if cos and not (sin and cos.ndim == 2 and cos.shape == sin.shape and 2 * cos.shape[1] <= size):
        return NotImplemented
    if positions and (positions.dtype != INT64 or positions.shape not in ((batch, length), (1, length))):
        return NotImplemented

    past_rows = past_key.shape[2] if past_key else 0
    shape = (batch, kv_heads, past_rows if slides else largest(total, past_rows), size)
    alike = past_key and past_value and past_key.buffer.dtype == past_value.buffer.dtype
    stored = past_key.buffer.dtype if past_key and alike else dtype
    staged_shape = (batch, kv_heads, (past_rows + length) * bool(slides), size)
    caches: list[Field] = []
    presents, written, copies = list[View](), list[View](), False
    for new, past in (k, past_key), (v, past_value):
        if present := past and alike and t.overwrite(past, shape):
            past = present
            if t.program.caches[0].owned and not slides:
                t.caches.used[present.buffer] = total
        else:
            past, present, copies = past and _in_rows(t, past, stored), t.new(shape, dtype, stored=stored), True
        parts = t.floats(new, adjacent=-1), past, present, t.new(staged_shape, dtype, stored=stored)
        split = [x and _grouped(x, kv_heads) for x in parts]
        caches.append(dict(zip(("new", "past", "present", "staged"), map(rows, split))))
        presents.append(present)
        written += filter(None, split[2:])

    # A stand-in for the keys and the values, with adjacent columns. The kernel points at the caches itself.
    seen = replace(t.positions(staged_shape if slides else (batch, kv_heads, total, size), 3), dtype=FLOAT32)
    call, y = _attend(t, t.new(q.shape), seen, seen, bias, sink, attrs.attend)
    call.starts, call.ends = (_for_each_entry(t.new((batch,), INT64), batch) for _ in range(2))
    attend, workspace = call.arguments(t, t.target.panel)
    placed = positions and t.dense(positions).expand((batch, length)).reshape((1, batch, 1, 1, length, 1))
    args: dict[str, Field] = dict(
        attend=attend,
        q=rows(_grouped(t.floats(q, adjacent=-1), kv_heads)),
        positions=rows(placed),
        caches=caches,
        lasts=t.dense(lasts),
        cos=_table(t, cos),
        sin=_table(t, sin),
        angles=cos.shape[0] if cos else 0,
        pairs=cos.shape[1] if cos else 0,
        interleaved=attrs.interleaved,
        past_rows=past_rows,
        present_rows=shape[2],
        total=total,
        # The kernel zeroes the unused rows up to here: all of a copy's, and a stream's up to `total`, after which
        # `Caches` does it. The unused rows of the caller's own buffer are left alone.
        cleared=shape[2] if copies or slides else total if t.program.caches[0].owned else 0,
        window=attrs.window * bool(slides),
    )
    written += [workspace, call.q, call.starts, call.ends]
    t.call(unit_for(t, "grouped", stored), args, written, flops=4 * y.size * seen.shape[2], faults=_GROUPED_FAULTS)
    return y.cast(dtype), *presents


def _in_rows(t: Tracer, x: View, stored: np.dtype) -> View:
    """With each head's rows one after another."""
    is_ready = x.buffer.dtype == stored and same(x.strides[2], x.shape[3]) and x.adjacent(3)
    return x if is_ready else t.dense(x, stored=stored)


def _table(t: Tracer, angles: View | None) -> View | None:
    """In float32. A constant in half precision is widened once, by folding."""
    folds = angles and t.key(angles) and angles.buffer.dtype != FLOAT32
    return angles and t.dense(t.Mul(angles, np.float32(1)) if folds else angles)


@lowers(scatter.tensor_scatter)
def tensor_scatter(t: Tracer, cache: View, update: View, starts: View | None, *, axis: int, mode: str) -> Value:
    axis = scatter.scatter_axis(cache, update, starts, axis, mode)
    if update.dtype != cache.dtype or starts and starts.dtype != INT64:
        return NotImplemented
    result = cache.contiguous and t.overwrite(cache, cache.shape) or t.copy(cache)
    t.call(
        Unit.of("rows", "write_rows"),
        dict(
            batch=cache.shape[0],
            heads=product(cache.shape[1:axis]),
            rows=cache.shape[axis],
            length=update.shape[axis],
            row_bytes=product(cache.shape[axis + 1 :]) * result.buffer.dtype.itemsize,
            circular=mode == "circular",
            starts=starts and t.dense(starts),
            update=t.dense(update, stored=result.buffer.dtype),
            cache=result,
            journaled=result.buffer.lies_in is cache.buffer,
        ),
        [result],
        faults={1: _BAD_WRITE, 2: _NO_MEMORY},
    )
    return result


def _in_float32(t: Tracer, x: Value) -> Value:
    """By a Cast, so that a constant table is converted once and not in each call."""
    return t.cast(x, FLOAT32) if x and x.dtype in HALVES else x
