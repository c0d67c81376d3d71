"""Attention and rotary embedding. Shapes are [batch, heads, length, size] unless a function says otherwise."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..primitives.protocol import kind_of
from ..registry import Attributes, Context, op
from ..shapes.rules import same_shape
from ..system.records import record
from .attention_shapes import attention_shape
from .cast import widen
from .lib.common import check_shape, in_range, like
from .lib.primitives import dtype_of


def split_heads(b: Builder, x: Value, heads: int | None) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads != 0:
        raise ValueError(f"cannot split {list(x.shape)} into {heads} heads")
    return b.Transpose(b.Reshape(x, [*x.shape[:2], heads, x.shape[2] // heads], allowzero=1), perm=[0, 2, 1, 3])


def merge_heads(b: Builder, x: Value) -> Value:
    batch, heads, length, size = x.shape
    return b.Reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [batch, length, heads * size], allowzero=1)


def per_batch(b: Builder, values: Value) -> Value:
    """An integer for each batch entry, ready to broadcast against scores."""
    return b.Reshape(b.cast(values, dtypes.INT64), [math.prod(values.shape), 1, 1, 1], allowzero=1)


def query_positions(b: Builder, length: Any, offset: Value) -> Value:
    """Where each query stands among the keys, as a column."""
    return b.Add(b.Unsqueeze(b.Range(0, length, 1), [1]), offset)


def restrict(b: Builder, bias: Value, conditions: list[Value], fill: np.ndarray) -> Value:
    """`bias`, which may be None, with `fill` wherever one of `conditions` fails."""
    for condition in conditions:
        bias = b.Where(condition, np.zeros_like(fill) if bias is None else bias, fill)
    return bias


def hide_outside_window(
    b: Builder, bias: Value, q: Value, keys: Value, starts: Value, left: int, right: int, fill: np.ndarray
) -> Value:
    """`bias` with `fill` for the keys that lie over `left` before a query or `right` after it. Negative: no bound."""
    if max(left, right) < 0:
        return bias
    distance = b.Sub(keys, query_positions(b, q.shape[2], starts))
    bias = restrict(b, bias, [b.GreaterOrEqual(distance, -left)], fill) if left >= 0 else bias
    return restrict(b, bias, [b.LessOrEqual(distance, right)], fill) if right >= 0 else bias


class AttendAttributes(Attributes):
    left: int = -1  # how many keys back a query sees; negative for all
    right: int = -1  # and how many ahead
    scale: float | None = None
    softcap: float = 0.0
    blind_is_zero: bool = False  # a query that sees no key gives zeros, and not NaN


@record()
class Attended:
    output: Value
    scaled: Value  # this and the next three are the scores, after each operation on them
    capped: Value
    biased: Value
    weights: Value


def check_heads(q: Value, k: Value, v: Value) -> None:
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        raise ValueError(f"cannot match the heads of {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
    check_shape("the keys", k, [q.shape[0], None, None, q.shape[3]])
    check_shape("the values", v, [*k.shape[:3], None])


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    bias: Value,
    scale: float | None,
    softcap: float = 0.0,
    softmax_dtype: np.dtype | None = None,
) -> Attended:
    """Query heads that share a key head get an axis of their own, so that keys and values are never repeated."""
    check_heads(q, k, v)
    batch, heads, length, size = q.shape

    def grouped(x: Value) -> Value:
        first, count, *rest = (1,) * (4 - x.ndim) + tuple(x.shape)
        if count != 1 and count != heads:
            raise ValueError(f"a mask of shape {list(x.shape)} does not fit {heads} heads")
        return b.Reshape(x, [first, *((1, 1) if count == 1 else (k.shape[1], heads // k.shape[1])), *rest], allowzero=1)

    def ungrouped(x: Value) -> Value:
        return b.Reshape(x, [batch, heads, length, x.shape[-1]], allowzero=1)

    scaled = b.MatMul(grouped(q), b.Unsqueeze(b.Transpose(k, perm=[0, 1, 3, 2]), [2]))
    if scale != 1:
        scaled = b.Mul(scaled, like(1 / math.sqrt(max(int(size), 1)) if scale is None else scale, q))
    capped = b.Mul(b.Tanh(b.Div(scaled, like(softcap, q))), like(softcap, q)) if softcap else scaled
    biased = capped if bias is None else b.Add(capped, grouped(bias))
    weights = b.cast(b.Softmax(b.cast(biased, softmax_dtype or dtype_of(q)), axis=-1), dtype_of(q))
    output = b.MatMul(weights, b.Unsqueeze(b.cast(v, dtype_of(q)), [2]))
    return Attended(*map(ungrouped, (output, scaled, capped, biased, weights)))


def attend_masked(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    starts: Value,
    ends: Value = None,
    bias: Value = None,
    sink: Value = None,
    *,
    attrs: AttendAttributes,
    softmax_dtype: np.dtype | None = None,
) -> Attended:
    """The first query stands at `starts` among the keys, of which `ends` count: each is one number, or one for each
    batch entry. A `sink` is the score, for each head, of one more key whose value is zero."""
    keys, hidden, (batch, _, length, _) = b.Range(0, k.shape[2], 1), like(-np.inf, q), q.shape
    scale, softcap = attrs.scale, attrs.softcap
    bias = hide_outside_window(b, bias, q, keys, per_batch(b, starts), attrs.left, attrs.right, hidden)
    bias = restrict(b, bias, [] if ends is None else [b.Less(keys, per_batch(b, ends))], hidden)
    if sink is not None:
        rows = [batch, q.shape[1], length]
        sink = b.Expand(b.Reshape(sink, [-1, 1, 1]), [*rows, 1])
        bias = b.Concat(b.Expand(like(0, q) if bias is None else bias, [*rows, k.shape[2]]), sink, axis=3)
        k, v = (b.Pad(x, [0, 1], None, [2]) for x in (k, v))
    if not attrs.blind_is_zero or bias is None:
        return attend(b, q, k, v, bias, scale, softcap, softmax_dtype)
    blind = b.Equal(b.ReduceMax(bias, [-1]), hidden)
    if kind_of(q).differentiable:  # a blind query's softmax is NaN, which would reach the gradients
        result = attend(b, q, k, v, b.Where(blind, like(0, q), bias), scale, softcap, softmax_dtype)
        result = replace(result, biased=b.Add(result.capped, bias))
    else:
        result = attend(b, q, k, v, bias, scale, softcap, softmax_dtype)
    return replace(
        result, **{part: b.Where(blind, like(0, q), getattr(result, part)) for part in ("output", "weights")}
    )


@op("Attend", domain="onnxops")
def attend_within(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    starts: Value,
    ends: Value = None,
    bias: Value = None,
    sink: Value = None,
    *,
    attrs: AttendAttributes,
) -> Value:
    """The output of `attend_masked`. Its kernel skips the keys that a query does not see."""
    return attend_masked(b, q, k, v, starts, ends, bias, sink, attrs=attrs).output


def _mask_as_bias(b: Builder, mask: Value, total: Any, hidden: np.ndarray) -> Value:
    bias = restrict(b, None, [mask], hidden) if dtype_of(mask) == dtypes.BOOL else b.cast(mask, hidden.dtype)
    if bias.ndim and bias.shape[-1] < total:
        bias = b.Concat(bias, b.Expand(hidden, [*bias.shape[:-1], total - bias.shape[-1]]), axis=-1)
    return bias


@op("Attention", since=23, shape=attention_shape, typed_like=(0, 1, 2, 0))
def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value = None,
    past_key: Value = None,
    past_value: Value = None,
    valid_keys: Value = None,
    *,
    is_causal: int = 0,
    scale: float | None = None,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    ctx: Context,
) -> tuple[Value, ...]:
    if (past_key is None) != (past_value is None) or qk_matmul_output_mode not in range(4):
        raise ValueError("past_key and past_value go together, and qk_matmul_output_mode is from 0 to 3")
    packed, dtype, q = q.ndim == 3, dtype_of(q), widen(q)
    if packed:
        q, k, v = split_heads(b, q, q_num_heads), split_heads(b, k, kv_num_heads), split_heads(b, v, kv_num_heads)
    if valid_keys is not None:
        check_shape("nonpad_kv_seqlen", valid_keys, [q.shape[0]])
        total = k.shape[2] + (0 if past_key is None else past_key.shape[2])
        valid_keys = in_range(b, valid_keys, total + 1, "nonpad_kv_seqlen")
    starts = b.Identity(0)
    if past_key is not None:
        starts, k, v = b.Identity(past_key.shape[2]), b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    elif valid_keys is not None:
        starts = b.Sub(valid_keys, q.shape[2])
    check_heads(q, k, v)
    bias = None if mask is None else _mask_as_bias(b, mask, k.shape[2], like(-np.inf, q))
    operands = q, widen(k), b.cast(v, dtype_of(q)), starts, valid_keys, bias
    may_be_blind = mask is not None or valid_keys is not None or left_window_size >= 0
    right = 0 if is_causal else right_window_size
    attrs = AttendAttributes(
        left=left_window_size, right=right, scale=scale, softcap=softcap, blind_is_zero=may_be_blind
    )
    bounded = max(attrs.left, attrs.right) >= 0 or valid_keys is not None
    softmax_dtype = dtypes.from_code(softmax_precision) if softmax_precision else dtype_of(q)
    if (bounded or past_key is not None) and not any(ctx.node.outputs[3:]) and softmax_dtype == dtype_of(q):
        y, scores = b.Attend(*operands, domain="onnxops", **vars(attrs)), None
    else:
        result = attend_masked(b, *operands, attrs=attrs, softmax_dtype=softmax_dtype)
        y, scores = result.output, (result.scaled, result.capped, result.biased, result.weights)[qk_matmul_output_mode]
    return b.cast(merge_heads(b, y) if packed else y, dtype), k, v, b.cast(scores, dtype)


def angles_at(b: Builder, cos: Value, sin: Value, positions: Value) -> tuple[Value, Value]:
    check_shape("cos_cache", cos, [None, None])
    check_shape("sin_cache", sin, cos.shape)
    positions = in_range(b, positions, cos.shape[0], "position")
    return b.Gather(cos, positions), b.Gather(sin, positions)


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Turns pairs of the first elements of each head. `cos` and `sin` are [batch or 1, length, pairs]."""
    pairs, size, dtype = cos.shape[-1], x.shape[3], dtype_of(x)
    if cos.ndim != 3 or 2 * pairs > size:
        raise ValueError(f"angles of shape {list(cos.shape)} do not fit heads of size {size}")
    check_shape("the cosines", cos, [x.shape[0], x.shape[2], None], [1, x.shape[2], None])
    check_shape("the sines", sin, cos.shape)
    # Each element's partner comes from reversing an axis of two, which copies nothing.
    axis, layout = (4, [pairs, 2]) if interleaved else (3, [2, pairs])
    turning = b.Reshape(widen(b.Slice(x, [0], [2 * pairs], [3])), [*x.shape[:3], *layout], allowzero=1)
    partners = b.Slice(turning, [1], [-3], [axis], [-1])
    cos, sin = (b.Unsqueeze(b.cast(table, dtype_of(turning)), [1, axis]) for table in (cos, sin))
    signs = like([-1, 1] if interleaved else [[-1], [1]], turning)
    turned = b.Add(b.Mul(turning, cos), b.Mul(b.Mul(partners, sin), signs))
    turned = b.Reshape(b.cast(turned, dtype), [*x.shape[:3], 2 * pairs], allowzero=1)
    return turned if 2 * pairs == size else b.Concat(turned, b.Slice(x, [2 * pairs], [size], [3]), axis=3)


@op("RotaryEmbedding", since=23, shape=same_shape)
def rotary_embedding(
    b: Builder,
    x: Value,
    cos: Value,
    sin: Value,
    positions: Value = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    heads = x if x.ndim == 4 else split_heads(b, x, num_heads)
    width = rotary_embedding_dim or heads.shape[3]
    if width % 2 != 0 or cos.shape[-1] < width // 2:
        raise ValueError(f"cannot rotate {width} elements with {cos.shape[-1]} angles")
    if positions is not None:
        cos, sin = angles_at(b, cos, sin, positions)
    cos, sin = (b.Slice(table, [0], [width // 2], [-1]) for table in (cos, sin))
    y = rotate(b, heads, cos, sin, interleaved)
    return y if x.ndim == 4 else merge_heads(b, y)
