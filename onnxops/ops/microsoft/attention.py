"""onnxruntime's attention ops. They compute in float32 or wider."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...core import dtypes
from ...core.builder import Builder
from ...core.consts import Const
from ...core.graph import Value
from ...core.registry import composite, lacks
from ..attention import (
    Attended,
    angles_at,
    attend,
    band,
    merge_heads,
    per_batch,
    query_positions,
    restrict,
    rotary_embedding,
    rotate,
    split_heads,
)
from ..lib.common import dtype_of
from ..lib.composite import cast, check_shape, in_range, like, widen
from .fused import DOMAIN, other_than
from .quantized import matmul_integer_to_float

lacks("RotaryEmbedding", DOMAIN, **other_than(scale=[1], is_packed_batching=[0]))
lacks("MRotaryEmbedding", DOMAIN, **other_than(mrope_layout=[0, 1]))
lacks("Attention", DOMAIN, **other_than(do_rotary=[0]))
lacks("QAttention", DOMAIN, **other_than(do_rotary=[0], past_present_share_buffer=[0]))
lacks("MultiHeadAttention", DOMAIN, cache_indirection=lambda node: any(node.inputs[9:10]))
lacks(
    "GroupQueryAttention",
    DOMAIN,
    local_window_size=lambda node: node.attrs.get("local_window_size") == 0,
    qk_output=lambda node: node.attrs.get("qk_output") and node.attrs.get("sliding_window_cache"),
    **other_than(k_quant_type=["NONE"], v_quant_type=["NONE"], sliding_window_cache=[0, 1]),
)


@composite("RotaryEmbedding", domain=DOMAIN)
def rotary(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    check_shape("position_ids", positions, [x.shape[0], x.shape[-2]], [1], [])
    if positions.ndim < 2:  # the position of the first token
        positions = b.Add(b.Reshape(positions, [1, 1]), b.Range(0, x.shape[-2], 1))
    if x.ndim == 3 and not num_heads:
        num_heads = x.shape[2] // (2 * cos.shape[1])
    return rotary_embedding(
        b,
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        num_heads=num_heads,
        rotary_embedding_dim=rotary_embedding_dim,
    )


@composite("MRotaryEmbedding", domain=DOMAIN)
def multimodal_rotary(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: list[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Value:
    """A token has a place in time, height and width. Each pair of elements is turned by one of the three."""
    heads = x if x.ndim == 4 else split_heads(b, x, num_heads)
    width, pairs = rotary_embedding_dim or heads.shape[3], sum(mrope_section)
    if len(mrope_section) != 3 or min(mrope_section) < 0 or 2 * pairs != width:
        raise ValueError(f"mrope_section must be 3 counts that add up to half of {width}, and is {mrope_section}")
    check_shape("position_ids", positions, [3, x.shape[0], x.shape[-2]])
    check_shape("cos_cache", cos, [None, pairs])
    check_shape("sin_cache", sin, cos.shape)
    if mrope_layout:  # they take turns, and time has what is left
        axes = [pair % 3 if pair // 3 < mrope_section[pair % 3] else 0 for pair in range(pairs)]
    else:
        axes = np.repeat(range(3), mrope_section).tolist()
    rows = b.Gather(b.Transpose(in_range(b, positions, cos.shape[0], "position"), perm=[1, 2, 0]), axes, axis=2)
    places = b.Add(b.Mul(rows, pairs), b.Range(0, pairs, 1))
    cos, sin = (widen(b, b.Gather(b.Reshape(table, [-1]), places)) for table in (cos, sin))
    y = rotate(b, heads, b.Mul(cos, like(scale, cos)), b.Mul(sin, like(scale, sin)), interleaved)
    return y if x.ndim == 4 else merge_heads(b, y)


def _padding_conditions(b: Builder, mask: Value, batch: Any, length: Any, keys: Value) -> list[Value]:
    """Which keys count, from any of the forms that a mask may take."""
    total = keys.shape[0]
    if mask.ndim == 1:  # each entry's end, then perhaps each entry's start
        conditions = [b.Less(keys, per_batch(b, b.Slice(mask, [0], [batch])))]
        if mask.shape[0] == 2 * batch:
            conditions.append(b.GreaterOrEqual(keys, per_batch(b, b.Slice(mask, [batch], [2 * batch]))))
        elif mask.shape[0] != batch and mask.shape[0] != 3 * batch + 2:
            raise ValueError(f"a mask of {mask.shape[0]} indices does not fit a batch of {batch}")
        return conditions
    check_shape("the mask", mask, [batch, total], [batch, length, total], [batch, 1, mask.shape[-1], mask.shape[-1]])
    if mask.ndim == 4:  # a square for the longest sequence
        mask = b.Slice(mask, [total - length, 0], [total, total], [2, 3])
    else:
        mask = b.Unsqueeze(mask, [1, 2] if mask.ndim == 2 else [1])
    return [b.Greater(mask, np.zeros((), dtype_of(mask)))]


def _attend_masked(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    offset: Any,
    mask: Value,
    extra_bias: Value,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> Attended:
    q, k, v = widen(b, q), widen(b, k), widen(b, v)
    (batch, _, length, _), dtype = q.shape, dtype_of(q)
    keys, bias = b.Range(0, k.shape[2], 1), None
    check_shape("attention_bias", extra_bias, [None, None, length, k.shape[2]])
    if mask is not None:
        bias = restrict(b, None, _padding_conditions(b, mask, batch, length, keys), np.array(mask_filter_value, dtype))
    # A lone query is the newest token, and sees every key.
    if unidirectional and not (k.shape[2] != offset + length and length == 1):
        causal = band(b, query_positions(b, length, offset), keys, -1, 0)
        bias = restrict(b, bias, causal, np.array(np.finfo(dtype).min))
    if extra_bias is not None:
        bias = widen(b, extra_bias) if bias is None else b.Add(bias, widen(b, extra_bias))
    return attend(b, q, k, v, bias, scale or None)


def _remember(b: Builder, past: Value, new: Value, used: int | None) -> tuple[Value, Value]:
    """What to attend to, and the next cache. With `used`, the cache is a buffer of which so many rows are filled."""
    if past is None:
        return new, new
    if used is None:
        joined = b.Concat(past, new, axis=2)
        return joined, joined
    if used < 0 or used + new.shape[2] > past.shape[2]:
        raise ValueError(f"a cache of {past.shape[2]} rows has no room for {new.shape[2]} more after {used}")
    joined = b.Concat(b.Slice(past, [0], [used], [2]), new, axis=2)
    return joined, b.Concat(joined, b.Slice(past, [joined.shape[2]], [past.shape[2]], [2]), axis=2)


def _self_attention(
    b: Builder,
    projected: Value,
    sizes: list[int] | None,
    heads: int,
    mask: Value,
    past: Value,
    extra_bias: Value,
    used: int | None,
    **attrs: Any,
) -> tuple[Value, ...]:
    """`projected` holds queries, keys and values side by side, and `past` stacks keys on values."""
    check_shape("past", past, [2, None, None, None, None])
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1:  # it stands for every key, so it changes nothing
        check_shape("the mask", mask, [projected.shape[0], 1], [1, 1])
        mask = None
    parts = b.Split(projected, list(sizes or [projected.shape[2] // 3] * 3), axis=2, outputs=3)
    q, k, v = (split_heads(b, part, heads) for part in parts)
    pasts = [None if past is None else b.Squeeze(b.Slice(past, [i], [i + 1]), [0]) for i in range(2)]
    (k, present_key), (v, present_value) = _remember(b, pasts[0], k, used), _remember(b, pasts[1], v, used)
    result = _attend_masked(b, q, k, v, k.shape[2] - q.shape[2], mask, extra_bias, **attrs)
    y = merge_heads(b, cast(b, result.output, dtype_of(q)))
    if k.shape[3] != v.shape[3]:
        return (y,)
    return y, b.Concat(b.Unsqueeze(present_key, [0]), b.Unsqueeze(present_value, [0]), axis=0)


@composite("Attention", domain=DOMAIN)
def projected_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value = None,
    mask: Value = None,
    past: Value = None,
    extra_bias: Value = None,
    past_length: Const[int | None] = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: list[int] | None = None,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Value, ...]:
    if past_present_share_buffer and past is not None and past_length is None:
        raise ValueError("past_present_share_buffer needs the input past_sequence_length")
    check_shape("weights", weights, [None, None])
    check_shape("bias", bias, weights.shape[1:])
    projected = b.MatMul(x, weights) if bias is None else b.Add(b.MatMul(x, weights), bias)
    return _self_attention(
        b,
        projected,
        qkv_hidden_sizes,
        num_heads,
        mask,
        past,
        extra_bias,
        past_length if past_present_share_buffer else None,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


@composite("QAttention", domain=DOMAIN)
def quantized_attention(
    b: Builder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value = None,
    x_zero: Value = None,
    weight_zero: Value = None,
    past: Value = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
) -> tuple[Value, ...]:
    for name, single in ("input_scale", x_scale), ("input_zero_point", x_zero):
        check_shape(name, single, [], [1])
    check_shape("weight_scale", weight_scale, [], [1], weights.shape[1:])
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(
        b,
        projected,
        None,
        num_heads,
        mask,
        past,
        None,
        None,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )


def _unpack(b: Builder, packed: Value) -> list[Value]:
    """[batch, length, heads, parts, size] as so many parts of [batch, length, heads * size]."""
    batch, length, heads, parts, size = packed.shape
    return [
        b.Reshape(b.Slice(packed, [i], [i + 1], [3]), [batch, length, heads * size], allowzero=1) for i in range(parts)
    ]


@composite("MultiHeadAttention", domain=DOMAIN)
def multi_head_attention(
    b: Builder,
    q: Value,
    k: Value = None,
    v: Value = None,
    bias: Value = None,
    mask: Value = None,
    extra_bias: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    past_length: Const[int | None] = None,
    cache_indirection: Value = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, ...]:
    if k is None:
        q, k, v = _unpack(b, q)
    elif v is None:
        k, v = _unpack(b, k)
    check_shape("value", v, [None] * k.ndim)
    check_shape("bias", bias, [2 * q.shape[2] + (v.shape[2] if v.ndim == 3 else v.shape[1] * v.shape[3])])

    def heads(x: Value, start: int) -> Value:
        if x.ndim == 4:  # a cache, which holds its bias already
            return x
        return split_heads(b, x if bias is None else b.Add(x, b.Slice(bias, [start], [start + x.shape[2]])), num_heads)

    q, k, v = heads(q, 0), heads(k, q.shape[2]), heads(v, 2 * q.shape[2])
    keys, present_key = _remember(b, past_key, k, past_length)
    values, present_value = _remember(b, past_value, v, past_length)
    result = _attend_masked(
        b,
        q,
        keys,
        values,
        keys.shape[2] - k.shape[2],
        mask,
        extra_bias,
        unidirectional=unidirectional,
        scale=scale,
        mask_filter_value=mask_filter_value,
    )
    y, scores = (cast(b, x, dtype_of(q)) for x in (result.output, result.biased))
    return merge_heads(b, y), present_key, present_value, scores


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
    """How many of `count` tokens a windowed cache has lost. When it is full it drops all that the window has left."""
    group = capacity - window + 1
    return b.Mul(b.Div(b.Add(b.Max(b.Sub(count, capacity), 0), group - 1), group), group)


def _slide_caches(
    b: Builder, pasts: list[Value], news: list[Value], starts: Value, ends: Value, window: int
) -> tuple[Value, list[Value], list[Value]]:
    """For windowed caches: the keys' positions, the keys and values to attend to, and the next caches."""
    if pasts[0] is None or window < 1 or pasts[0].shape[2] < window:
        raise ValueError(f"sliding_window_cache needs a past that has at least local_window_size rows, {window}")
    capacity = pasts[0].shape[2]
    before, after = (_evicted(b, count, capacity, window) for count in (starts, ends))
    staged = b.Range(0, capacity + news[0].shape[2], 1)  # a step may evict what its first tokens still see
    kept = b.Add(b.Range(0, capacity, 1), b.Squeeze(b.Sub(after, before), [3]))
    seen, present = (
        [_write_cache(b, past, new, b.Sub(starts, before), slots) for past, new in zip(pasts, news)]
        for slots in (staged, kept)
    )
    return b.Add(staged, before), seen, present


def _columns_at(b: Builder, bias: Value, keys: Value) -> Value:
    """Each batch entry's own columns. Keys past the last column are masked anyway."""
    rows = [keys.shape[0], *bias.shape[1:3]]
    columns = b.Expand(b.Min(keys, bias.shape[3] - 1), [*rows, keys.shape[3]])
    return b.GatherElements(b.Expand(bias, [*rows, bias.shape[3]]), columns, axis=3)


def _with_sink(b: Builder, k: Value, v: Value, bias: Value, sink: Value, length: Any) -> tuple[Value, Value, Value]:
    """A sink is the score of one more key, whose value is zero."""
    k, v = (b.Concat(x, b.Expand(np.zeros((), dtype_of(x)), [*x.shape[:2], 1, x.shape[3]]), axis=2) for x in (k, v))
    rows = [k.shape[0], bias.shape[1] if sink.shape[0] == 1 else sink.shape[0], length]
    sink = b.Expand(b.Reshape(cast(b, sink, dtype_of(bias)), [-1, 1, 1]), [*rows, 1])
    return k, v, b.Concat(b.Expand(bias, [*rows, bias.shape[3]]), sink, axis=3)


def _rms_norm(b: Builder, x: Value, weight: Value, epsilon: float) -> Value:
    return b.Mul(b.Normalize(x, domain="onnxops", axes=[-1], epsilon=epsilon, center=0), weight)


@composite("GroupQueryAttention", domain=DOMAIN)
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
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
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
    dtype, ends = dtype_of(q), in_range(b, b.Add(per_batch(b, last_indices), 1), total + 1, "sequence length")

    def start_of(x: Value) -> Value:
        return b.Max(b.Sub(ends, x.shape[2] if query_lengths is None else per_batch(b, query_lengths)), 0)

    queries = query_positions(b, length, start_of(q))
    if do_rotary:
        if positions is None:
            positions = b.Squeeze(queries, [1, 3])
        elif positions.ndim != 2 or positions.shape[0] != batch or positions.shape[1] < length:
            raise ValueError(f"position_ids must have shape {[batch, length]}, and has {list(positions.shape)}")
        elif query_lengths is None and length == total:  # a first prompt counts up from the first id
            positions = b.Add(b.Slice(positions, [0, 0], [1, 1]), b.Range(0, length, 1))
        angles = angles_at(b, cos, sin, positions)
        q = rotate(b, q, *angles, rotary_interleaved)
        k = k if k.shape[2] == 0 else rotate(b, k, *angles, rotary_interleaved)
    if sliding_window_cache:
        if not causal or k.shape[2] != length:
            raise ValueError("sliding_window_cache needs causal attention, and a key for each query")
        keys, seen, present = _slide_caches(b, [past_key, past_value], [k, v], start_of(k), ends, local_window_size)
        extra_bias = None if extra_bias is None else _columns_at(b, extra_bias, keys)
    else:
        slots = b.Range(0, total if past_key is None else max(total, past_key.shape[2]), 1)
        present = [_write_cache(b, past, new, start_of(new), slots) for past, new in ((past_key, k), (past_value, v))]
        keys, seen = b.Range(0, total, 1), [b.Slice(cache, [0], [total], [2]) for cache in present]

    q, k, v = (widen(b, x) for x in (q, *seen))
    conditions = band(b, queries, keys, local_window_size - 1, 0) if causal else [b.Less(keys, ends)]
    bias = restrict(b, widen(b, extra_bias), conditions, np.array(-np.inf, dtype_of(q)))
    if head_sink is not None or smooth_softmax == 1:
        k, v, bias = _with_sink(b, k, v, bias, np.zeros(1, dtypes.FLOAT32) if head_sink is None else head_sink, length)
    result = attend(b, q, k, v, bias, scale or None, softcap)
    y = merge_heads(b, cast(b, result.output, dtype))
    if not qk_output:
        return y, *present
    scores = b.Where(b.Equal(result.biased, np.array(-np.inf, dtype_of(q))), np.zeros((), dtype_of(q)), result.biased)
    return y, *present, cast(b, b.Slice(scores if qk_output == 1 else result.weights, [0], [total], [3]), dtype)
