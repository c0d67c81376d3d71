"""GroupQueryAttention, whose batch entries differ in length, and whose cache may keep only a window."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ...consts import Const
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import Attributes, op
from ..attention import (
    AttendAttributes,
    angles_at,
    attend_masked,
    merge_heads,
    per_batch,
    query_positions,
    rotate,
    split_heads,
)
from ..attention_shapes import group_query_attention_shape
from ..cast import widen
from ..lib.common import check_shape, like
from ..lib.primitives import check_range, dtype_of
from .fused import DOMAIN

_GAPS = {
    "local_window_size": lambda node: node.attrs.get("local_window_size") == 0,
    "qk_output": lambda node: node.attrs.get("qk_output") and node.attrs.get("sliding_window_cache"),
}


class CachedAttributes(Attributes):
    causal: int
    window: int  # how many keys a causal query sees, with its own; negative for all
    slides: int  # the cache keeps only that window
    interleaved: int
    qk_output: int
    scale: float | None
    softcap: float

    @property
    def attend(self) -> AttendAttributes:
        left, right = (self.window - 1, 0) if self.causal else (-1, -1)
        return AttendAttributes(left=left, right=right, scale=self.scale, softcap=self.softcap)


def _write_cache(b: Builder, past: Value, new: Value, starts: Value, slots: Value) -> Value:
    """For each batch entry: the rows of `past` before its start, then `new`, then zeros. `slots` picks from these."""
    batch, heads, length, size = new.shape
    zeros = b.Expand(np.zeros((), dtype_of(new)), [batch, heads, 1, size])
    rows = b.Concat(zeros, new, *([] if past is None else [past]), axis=2)
    after = b.Sub(slots, b.Squeeze(starts, [3]))
    source = b.Where(b.Less(after, 0), b.Add(slots, length + 1), b.Where(b.Less(after, length), b.Add(after, 1), 0))
    # A row that `past` lacks must fail as out of range, and not be read from the next head.
    count = batch * heads * rows.shape[2]
    firsts = b.Reshape(b.Mul(b.Range(0, batch * heads, 1), rows.shape[2]), [batch, heads, 1], allowzero=1)
    indices = b.Where(b.Less(source, rows.shape[2]), b.Add(firsts, source), count)
    return b.Gather(b.Reshape(rows, [count, size], allowzero=1), indices)


def _evicted(b: Builder, count: Value, capacity: Any, window: int) -> Value:
    """How many of `count` tokens a windowed cache has evicted. When full, it evicts all rows outside the window."""
    group = capacity - window + 1
    return b.Mul(b.Div(b.Add(b.Max(b.Sub(count, capacity), 0), group - 1), group), group)


def _slide_caches(
    b: Builder, pasts: list[Value], news: list[Value], starts: Value, ends: Value, window: int
) -> tuple[Value, list[Value], list[Value]]:
    """For windowed caches: how many rows they have lost, the keys and values to attend to, and the next caches."""
    capacity = pasts[0].shape[2]
    before, after = (_evicted(b, count, capacity, window) for count in (starts, ends))
    staged = b.Range(0, capacity + news[0].shape[2], 1)  # a call may evict rows that its first tokens still see
    kept = b.Add(b.Range(0, capacity, 1), b.Squeeze(b.Sub(after, before), [3]))
    seen, present = (
        [_write_cache(b, past, new, b.Sub(starts, before), slots) for past, new in zip(pasts, news)]
        for slots in (staged, kept)
    )
    return before, seen, present


def _columns_at(b: Builder, bias: Value, keys: Value) -> Value:
    """Each batch entry's own columns. Keys past the last column are masked anyway."""
    rows = [keys.shape[0], *bias.shape[1:3]]
    columns = b.Expand(b.Min(keys, bias.shape[3] - 1), [*rows, keys.shape[3]])
    return b.GatherElements(b.Expand(bias, [*rows, bias.shape[3]]), columns, axis=3)


def _rms_norm(b: Builder, x: Value, weight: Value, epsilon: float) -> Value:
    return b.Mul(b.Normalize(x, domain="onnxops", axes=[-1], epsilon=epsilon, center=0), weight)


@op("GroupQueryAttention", domain=DOMAIN, shape=group_query_attention_shape, lacks=_GAPS)
def group_query_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past_key: Value,
    past_value: Value,
    last_indices: Value,
    total: Const[int],
    cos: Value = None,
    sin: Value = None,
    positions: Value = None,
    extra_bias: Value = None,
    head_sink: Value = None,
    k_scale: Value = None,
    v_scale: Value = None,
    q_norm_weight: Value = None,
    k_norm_weight: Value = None,
    query_lengths: Value = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: Literal[0, 1] = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    v_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: int = 0,
) -> tuple[Value, ...]:
    """Batch entries differ in length: `last_indices` tells each one's, so caches may have spare rows at the end."""
    if k is None:
        q, k, v = b.Split(
            split_heads(b, q, num_heads + 2 * kv_num_heads), [num_heads, kv_num_heads, kv_num_heads], axis=1, outputs=3
        )
    else:
        q, k, v = split_heads(b, q, num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    batch, _, length, size = q.shape
    check_shape("the keys", k, [batch, kv_num_heads, length, size], [batch, kv_num_heads, 0, size])
    check_shape("the values", v, k.shape)
    if (past_key is None) != (past_value is None) or past_key is not None and past_key.shape != past_value.shape:
        raise ValueError("past_key and past_value go together, and have one shape")
    check_shape("past_key", past_key, [batch, kv_num_heads, None, size])
    check_shape("seqlens_k", b.Reshape(last_indices, [-1]), [batch])
    check_shape("query_seqlens", query_lengths, [batch])
    check_shape("attention_bias", extra_bias, [None, None, length, total])
    check_shape("head_sink", head_sink, [num_heads])
    if q_norm_weight is not None:
        q = _rms_norm(b, q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
        k = _rms_norm(b, k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if not do_rotary:
        cos = sin = positions = None
    elif cos is None or sin is None:
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    elif positions is not None:
        if positions.ndim != 2 or positions.shape[0] != batch or positions.shape[1] < length:
            raise ValueError(f"position_ids must have shape {[batch, length]}, and has {list(positions.shape)}")
        if query_lengths is None and length == total:  # a first prompt counts up from the first id
            positions = b.Add(b.Slice(positions, [0, 0], [1, 1]), b.Range(0, length, 1))
    if sliding_window_cache:
        if not causal or k.shape[2] != length:
            raise ValueError("sliding_window_cache needs causal attention, and a key for each query")
        if past_key is None or local_window_size < 1 or past_key.shape[2] < local_window_size:
            raise ValueError(
                f"sliding_window_cache needs a past that has at least local_window_size rows, {local_window_size}"
            )
    if head_sink is None and smooth_softmax == 1:
        head_sink = like([0], q)
    attrs = CachedAttributes(
        causal=causal,
        window=local_window_size,
        slides=sliding_window_cache,
        interleaved=rotary_interleaved,
        qk_output=qk_output,
        scale=scale or None,
        softcap=softcap,
    )
    operands = q, k, v, past_key, past_value, last_indices, total, cos, sin, positions, extra_bias, head_sink
    y, *others = b.CachedAttention(
        *operands, query_lengths, domain="onnxops", outputs=4 if qk_output else 3, **vars(attrs)
    )
    return merge_heads(b, y), *others


@op("CachedAttention", domain="onnxops")
def cached_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past_key: Value,
    past_value: Value,
    lasts: Value,
    total: Const[int],
    cos: Value = None,
    sin: Value = None,
    positions: Value = None,
    bias: Value = None,
    sink: Value = None,
    query_lengths: Value = None,
    *,
    attrs: CachedAttributes,
) -> tuple[Value, ...]:
    """GroupQueryAttention on heads that are split and checked."""
    dtype, ends, length = dtype_of(q), b.Add(per_batch(b, lasts), 1), q.shape[2]
    padded = length == total or query_lengths is not None  # a first prompt may have fewer tokens than queries
    check_range(ends, min(length, 1) if padded else length, total, "sequence length")
    if query_lengths is not None:
        check_range(query_lengths, 0, length, "query length")
        check_range(b.Sub(ends, per_batch(b, query_lengths)), 0, total, "past length")

    def start_of(x: Value) -> Value:
        return b.Max(b.Sub(ends, x.shape[2] if query_lengths is None else per_batch(b, query_lengths)), 0)

    starts = start_of(q)
    if cos is not None:
        angles = angles_at(
            b, cos, sin, b.Squeeze(query_positions(b, q.shape[2], starts), [1, 3]) if positions is None else positions
        )
        q = rotate(b, q, *angles, attrs.interleaved)
        k = k if k.shape[2] == 0 else rotate(b, k, *angles, attrs.interleaved)
    if attrs.slides:
        lost, seen, present = _slide_caches(b, [past_key, past_value], [k, v], start_of(k), ends, attrs.window)
        bias = None if bias is None else _columns_at(b, bias, b.Add(b.Range(0, seen[0].shape[2], 1), lost))
        starts = b.Sub(starts, lost)
    else:
        slots = b.Range(0, total if past_key is None else max(total, past_key.shape[2]), 1)
        present = [_write_cache(b, past, new, start_of(new), slots) for past, new in ((past_key, k), (past_value, v))]
        seen = [b.Slice(cache, [0], [total], [2]) for cache in present]
    q, k, v, bias = (widen(x) for x in (q, *seen, bias))
    sink = b.cast(sink, dtype_of(q))
    result = attend_masked(b, q, k, v, starts, None if attrs.causal else ends, bias, sink, attrs=attrs.attend)
    y = b.cast(result.output, dtype)
    if not attrs.qk_output:
        return y, *present
    scores = b.Where(b.Equal(result.biased, like(-np.inf, q)), like(0, q), result.biased)
    return y, *present, b.cast(b.Slice(scores if attrs.qk_output == 1 else result.weights, [0], [total], [3]), dtype)
