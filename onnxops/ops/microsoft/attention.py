"""onnxruntime's attention ops. They compute in float32 or wider."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np

from ...consts import Const
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import Attributes, Context, op
from ...shapes.rules import same_shape
from ..attention import (
    attend,
    check_heads,
    hide_outside_window,
    merge_heads,
    per_batch,
    restrict,
    rotary_embedding,
    rotate,
    split_heads,
)
from ..attention_shapes import multi_head_attention_shape, projected_attention_shape
from ..cast import widen
from ..lib.common import check_shape, in_range, like
from ..lib.primitives import dtype_of
from .fused import DOMAIN
from .quantized import matmul_integer_to_float


class RotaryAttributes(Attributes):
    interleaved: int = 0
    num_heads: int = 0
    rotary_embedding_dim: int = 0
    scale: float = 1.0
    is_packed_batching: int = 0


class HeadAttributes(Attributes):
    num_heads: int
    unidirectional: int = 0
    scale: float = 0.0
    mask_filter_value: float = -10000.0


_ROTARY_GAPS = {  # MRotaryEmbedding has both
    "scale": lambda node: node.attrs.get("scale", 1) != 1,
    "is_packed_batching": lambda node: node.attrs.get("is_packed_batching"),
}


@op("RotaryEmbedding", domain=DOMAIN, shape=same_shape, lacks=_ROTARY_GAPS)
def rotary(b: Builder, x: Value, positions: Value, cos: Value, sin: Value, *, attrs: RotaryAttributes) -> Value:
    check_shape("position_ids", positions, [x.shape[0], x.shape[-2]], [1], [])
    if positions.ndim < 2:  # the position of the first token
        positions = b.Add(b.Reshape(positions, [1, 1]), b.Range(0, x.shape[-2], 1))
    count = x.shape[2] // (2 * cos.shape[1]) if x.ndim == 3 and not attrs.num_heads else attrs.num_heads
    width = attrs.rotary_embedding_dim
    return rotary_embedding(
        b, x, cos, sin, positions, interleaved=attrs.interleaved, num_heads=count, rotary_embedding_dim=width
    )


@op("MRotaryEmbedding", domain=DOMAIN, shape=same_shape)
def multimodal_rotary(
    b: Builder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    mrope_section: list[int],
    mrope_layout: Literal[0, 1] = 0,
    attrs: RotaryAttributes,
) -> Value:
    """A token has a place in time, height and width. Each pair of elements is turned by one of the three."""
    heads = x if x.ndim == 4 else split_heads(b, x, attrs.num_heads)
    width, pairs = attrs.rotary_embedding_dim or heads.shape[3], sum(mrope_section)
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
    cos, sin = (widen(b.Gather(b.Reshape(table, [-1]), places)) for table in (cos, sin))
    y = rotate(b, heads, b.Mul(cos, like(attrs.scale, cos)), b.Mul(sin, like(attrs.scale, sin)), attrs.interleaved)
    return y if x.ndim == 4 else merge_heads(b, y)


def _padding_conditions(b: Builder, mask: Value, batch: Any, length: Any, keys: Value) -> list[Value]:
    """Which keys count, from any of the forms that a mask may take."""
    total = keys.shape[0]
    if mask.ndim == 1:  # each entry's end, then perhaps each entry's start

        def bounds(start: Any) -> Value:
            return per_batch(b, in_range(b, b.Slice(mask, [start], [start + batch]), total + 1, "mask index"))

        conditions = [b.Less(keys, bounds(0))]
        if mask.shape[0] == 2 * batch:
            conditions.append(b.GreaterOrEqual(keys, bounds(batch)))
        elif mask.shape[0] != batch and mask.shape[0] != 3 * batch + 2:
            raise ValueError(f"a mask of {mask.shape[0]} indices does not fit a batch of {batch}")
        return conditions
    check_shape("the mask", mask, [batch, total], [batch, length, total], [batch, 1, mask.shape[-1], mask.shape[-1]])
    if mask.ndim == 4:  # a square for the longest sequence
        mask = b.Slice(mask, [total - length, 0], [total, total], [2, 3])
    else:
        mask = b.Unsqueeze(mask, [1, 2] if mask.ndim == 2 else [1])
    return [b.Greater(mask, np.zeros((), dtype_of(mask)))]


def _attend_padded(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    offset: Any,
    mask: Value,
    extra_bias: Value,
    attrs: HeadAttributes,
    wants_scores: bool = False,
) -> tuple[Value, Value]:
    """The output and, if they are wanted, the scores. Padding gets a finite penalty, as in onnxruntime."""
    q, k, v = widen(q), widen(k), widen(v)
    (batch, _, length, _), dtype = q.shape, dtype_of(q)
    keys, bias, scale, penalty = b.Range(0, k.shape[2], 1), None, attrs.scale or None, attrs.mask_filter_value
    check_shape("attention_bias", extra_bias, [None, None, length, k.shape[2]])
    if mask is not None:
        bias = restrict(b, None, _padding_conditions(b, mask, batch, length, keys), np.array(penalty, dtype))
    # A lone query is the newest token, and sees every key.
    causal = attrs.unidirectional and not (k.shape[2] != offset + length and length == 1)
    skips = causal and not wants_scores and penalty > -1e30  # else a masked key could tie with a later one
    if causal and not skips:
        bias = hide_outside_window(b, bias, q, keys, offset, -1, 0, np.array(np.finfo(dtype).min))
    if extra_bias is not None:
        bias = widen(extra_bias) if bias is None else b.Add(bias, widen(extra_bias))
    if skips:
        check_heads(q, k, v)
        return b.Attend(q, k, v, offset, None, bias, domain="onnxops", right=0, scale=scale), None
    result = attend(b, q, k, v, bias, scale)
    return result.output, result.biased


def _append_to_cache(b: Builder, past: Value, new: Value, used: int | None) -> tuple[Value, Value]:
    """What to attend to, and the next cache. With `used`, the cache is a buffer of which so many rows are filled."""
    if past is None:
        return new, new
    if used is None:
        joined = b.Concat(past, new, axis=2)
        return joined, joined
    if used < 0 or used + new.shape[2] > past.shape[2]:
        raise ValueError(f"a cache of {past.shape[2]} rows has no room for {new.shape[2]} more after {used}")
    present = b.TensorScatter(past, new, b.Expand(used, [past.shape[0]]))
    return b.Slice(present, [0], [used + new.shape[2]], [2]), present


def _self_attention(
    b: Builder,
    projected: Value,
    mask: Value,
    past: Value,
    attrs: HeadAttributes,
    sizes: list[int] | None = None,
    extra_bias: Value = None,
    used: int | None = None,
) -> tuple[Value, ...]:
    """`projected` holds queries, keys and values side by side, and `past` stacks keys on values."""
    check_shape("past", past, [2, None, None, None, None])
    if mask is not None and mask.ndim == 2 and mask.shape[1] == 1:  # it stands for every key, so it changes nothing
        check_shape("the mask", mask, [projected.shape[0], 1], [1, 1])
        mask = None
    parts = b.Split(projected, list(sizes or [projected.shape[2] // 3] * 3), axis=2, outputs=3)
    q, k, v = (split_heads(b, part, attrs.num_heads) for part in parts)
    pasts = [None if past is None else b.Squeeze(b.Slice(past, [i], [i + 1]), [0]) for i in range(2)]
    (k, present_key), (v, present_value) = (
        _append_to_cache(b, pasts[0], k, used),
        _append_to_cache(b, pasts[1], v, used),
    )
    y, _ = _attend_padded(b, q, k, v, k.shape[2] - q.shape[2], mask, extra_bias, attrs)
    y = merge_heads(b, b.cast(y, dtype_of(q)))
    if k.shape[3] != v.shape[3]:
        return (y,)
    return y, b.Concat(b.Unsqueeze(present_key, [0]), b.Unsqueeze(present_value, [0]), axis=0)


@op("Attention", domain=DOMAIN, shape=projected_attention_shape)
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
    attrs: HeadAttributes,
    qkv_hidden_sizes: list[int] | None = None,
    past_present_share_buffer: int = 0,
    do_rotary: Literal[0] = 0,
    rotary_embedding_dim: int = 0,
) -> tuple[Value, ...]:
    if past_present_share_buffer and past is not None and past_length is None:
        raise ValueError("past_present_share_buffer needs the input past_sequence_length")
    check_shape("weights", weights, [None, None])
    check_shape("bias", bias, weights.shape[1:])
    projected = b.MatMul(x, weights) if bias is None else b.Add(b.MatMul(x, weights), bias)
    used = past_length if past_present_share_buffer else None
    return _self_attention(b, projected, mask, past, attrs, qkv_hidden_sizes, extra_bias, used)


@op("QAttention", domain=DOMAIN, shape=projected_attention_shape, typed_like=(3,))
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
    attrs: HeadAttributes,
    past_present_share_buffer: Literal[0] = 0,
    do_rotary: Literal[0] = 0,
) -> tuple[Value, ...]:
    for name, single in ("input_scale", x_scale), ("input_zero_point", x_zero):
        check_shape(name, single, [], [1])
    check_shape("weight_scale", weight_scale, [], [1], weights.shape[1:])
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attention(b, projected, mask, past, attrs)


def _unpack(b: Builder, packed: Value) -> list[Value]:
    """[batch, length, heads, parts, size] as so many parts of [batch, length, heads * size]."""
    batch, length, heads, parts, size = packed.shape
    return [
        b.Reshape(b.Slice(packed, [i], [i + 1], [3]), [batch, length, heads * size], allowzero=1) for i in range(parts)
    ]


@op(
    "MultiHeadAttention",
    domain=DOMAIN,
    shape=multi_head_attention_shape,
    lacks={"cache_indirection": lambda node: any(node.inputs[9:10])},
)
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
    attrs: HeadAttributes,
    ctx: Context,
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
        biased = x if bias is None else b.Add(x, b.Slice(bias, [start], [start + x.shape[2]]))
        return split_heads(b, biased, attrs.num_heads)

    q, k, v = heads(q, 0), heads(k, q.shape[2]), heads(v, 2 * q.shape[2])
    keys, present_key = _append_to_cache(b, past_key, k, past_length)
    values, present_value = _append_to_cache(b, past_value, v, past_length)
    offset, wants_scores = keys.shape[2] - k.shape[2], any(ctx.node.outputs[3:])
    results = _attend_padded(b, q, keys, values, offset, mask, extra_bias, attrs, wants_scores)
    y, scores = (b.cast(x, dtype_of(q)) for x in results)
    return merge_heads(b, y), present_key, present_value, scores
