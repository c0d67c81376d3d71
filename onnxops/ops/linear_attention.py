"""Linear attention: each head keeps a matrix that maps keys to values, and each token changes it."""

from __future__ import annotations

import itertools
import math

import numpy as np

from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..registry import Attributes, Context, op
from ..shapes.equations import OMITTED, Equations, Known, size_product
from .cast import widen
from .lib.common import check_shape, like
from .lib.primitives import dtype_of, filled, product, reduce
from .recurrent import over_time
from .sequence import join

_RULES = ("linear", "gated", "delta", "gated_delta")


class Heads(Attributes):
    """LinearAttention's attributes in both domains."""

    q_num_heads: int
    kv_num_heads: int
    update_rule: str = "gated_delta"
    scale: float = 0.0
    chunk_size: int = 64


def linear_attention_shape(
    e: Equations, node: Node, q: Known, k: Known, v: Known, past: Known = OMITTED, *_: Known
) -> list[Known]:
    readers, heads = node.attrs["q_num_heads"], node.attrs.get("v_num_heads") or node.attrs["kv_num_heads"]
    state = q[0], heads, e.quotient(q[-1], readers), e.quotient(v[-1], heads)
    e.fit(past, *state)
    return [q.with_width(size_product(max(readers, heads), state[3])), Known(state)]


@op("LinearAttention", since=27, shape=linear_attention_shape)
def linear_attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    past: Value = None,
    decay: Value = None,
    beta: Value = None,
    *,
    attrs: Heads,
    v_num_heads: int = 0,
    ctx: Context,
) -> tuple[Value, ...]:
    """As in onnxruntime, there may also be fewer heads of queries, or of keys, than of values."""
    update_rule, q_num_heads, kv_num_heads = attrs.update_rule, attrs.q_num_heads, attrs.kv_num_heads
    gated, delta = "gated" in update_rule, "delta" in update_rule
    if update_rule not in _RULES or gated and decay is None or delta and beta is None:
        raise ValueError(f"update_rule {update_rule!r} is unknown, or lacks its decay or beta")
    check_shape("query", q, [None, None, None])
    (batch, length, _), heads, dtype = q.shape, v_num_heads or kv_num_heads, dtype_of(q)

    def in_heads(name: str, x: Value, count: int) -> Value:
        check_shape(name, x, [batch, length, None])
        if count < 1 or x.shape[2] % count != 0:
            raise ValueError(f"cannot split the {name}, {list(x.shape)}, into {count} heads")
        return b.Reshape(widen(x), [batch, length, count, x.shape[2] // count], allowzero=1)

    q, v = in_heads("query", q, q_num_heads), in_heads("value", v, heads)
    size = int(q.shape[3])
    k = in_heads("key", k, kv_num_heads if v_num_heads else int(k.shape[-1]) // max(size, 1))
    if k.shape[3] != size or heads % k.shape[2] or max(heads, q_num_heads) % min(heads, q_num_heads):
        raise ValueError(f"cannot match the heads of {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
    check_shape("past_state", past, [batch, heads, size, v.shape[3]])
    state = b.Expand(like(0, q), [batch, heads, size, v.shape[3]]) if past is None else widen(past)
    keep = rate = b.Expand(like(1, q), [batch, length, heads, 1])
    if gated:
        check_shape("decay", decay, [batch, length, heads], [batch, length, heads * size])
        keep = b.Exp(in_heads("decay", decay, heads))
    if delta:
        check_shape("beta", beta, [batch, length, heads], [batch, length, 1])
        rate = b.Expand(b.Unsqueeze(widen(beta), [3]), list(rate.shape))
    trail = int(any(ctx.node.outputs[2:]))
    y, *states = b.Recall(
        q, k, v, state, keep, rate, domain="onnxops", delta=int(delta), trail=trail, outputs=2 + trail
    )
    y = b.Reshape(y, [batch, length, math.prod(y.shape[2:])], allowzero=1)
    y = b.Mul(y, like(attrs.scale or 1 / math.sqrt(size), y))
    return b.cast(y, dtype), *(b.cast(state, dtype if past is None else dtype_of(past)) for state in states)


@op("Recall", domain="onnxops", symbolic=False)
def recall(
    b: Builder, q: Value, k: Value, v: Value, state: Value, keep: Value, rate: Value, *, delta: int, trail: int
) -> tuple[Value, ...]:
    """For each token: scales the state's rows by `keep`, stores `rate` times the value under the key, and looks the
    query up. With `delta`, what the key finds is first taken from the value. It gives what the queries find, the
    last state and, with `trail`, the state after each token.

    `state` is [batch, heads, key size, value size], and the others are [batch, length, their heads, their size].
    """
    batch, length, heads, width = v.shape
    readers = max(q.shape[2], heads)
    group, trail_shape = readers // heads, [batch, length, *state.shape[1:]]
    if not length or 0 in state.shape:
        return b.Expand(like(0, v), [batch, length, readers, width]), state, b.Expand(like(0, v), trail_shape)
    q, k = (b.Gather(x, np.arange(count) * x.shape[2] // count, axis=2) for x, count in ((q, readers), (k, heads)))
    parts = [b.Reshape(q, [batch, length, heads, -1]), k, v, keep, rate]
    bounds = [0, *itertools.accumulate(part.shape[3] for part in parts)]

    def step(token: Value, _: Value, state: Value) -> list[Value]:
        q, k, v, keep, rate = (token[..., start:end] for start, end in itertools.pairwise(bounds))
        state = state * keep[..., None]
        if delta:
            v = v - reduce("sum", k[..., None] * state, 2)
        state = state + k[..., None] * (rate * v)[:, :, None]
        found = product(q.reshape((batch, heads, group, -1)), state)
        return [join([found, state], 2) if trail else found, state]

    tokens = b.Transpose(b.Concat(*parts, axis=3), perm=[1, 0, 2, 3])
    first = filled(state, (batch, heads, group + (state.shape[2] if trail else 0), width))  # only its shape counts
    results, _, state = over_time(step, tokens, [first, state], None, backward=False)
    results = b.Transpose(results, perm=[1, 0, 2, 3, 4])
    return b.Reshape(results[:, :, :, :group], [batch, length, readers, width]), state, results[:, :, :, group:]
