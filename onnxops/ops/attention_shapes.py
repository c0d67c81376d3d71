"""The shape rules of the attention ops, which tell a stream the sizes of its caches."""

from __future__ import annotations

from collections.abc import Sequence

from ..parse.graph import Node
from ..shapes.equations import OMITTED, Equations, Known, is_just, size_product, size_sum
from ..shapes.rules import broadcast_known


def _in_heads(e: Equations, x: Known, heads: int | None) -> Known:
    """As [batch, heads, length, size]."""
    return x if len(x.shape or ()) == 4 else Known((x[0], heads, x[1], e.quotient(x[-1], heads)))


def _cached(e: Equations, past: Known, new: Known, grows: bool = True) -> Known:
    """The next cache. Its last two axes are the rows and their size."""
    e.fit(past, *new.dims[:-2], None, new[-1])
    if past is OMITTED or not grows:
        return new if past is OMITTED else Known(past.shape)
    return Known((*new.dims[:-2], size_sum(past[-2], new[-2]), new[-1]), caches=e.appended(past[-2]))


def _padded(inputs: Sequence[Known]) -> list[Known]:
    return [*inputs, *[OMITTED] * 9]


def attention_shape(e: Equations, node: Node, *inputs: Known) -> list[Known]:
    q, k, v, mask, past_key, past_value, *_ = _padded(inputs)
    query = _in_heads(e, q, node.attrs.get("q_num_heads"))
    k, v = (_in_heads(e, x, node.attrs.get("kv_num_heads")) for x in (k, v))
    e.fit(k, q[0], None, None, query[3])
    e.fit(v, *k.dims[:3])
    keys, values = _cached(e, past_key, k), _cached(e, past_value, v)
    broadcast_known(e, mask, Known((q[0], query[1], query[2], keys[2])))
    return [q.with_width(v[3] if q is query else size_product(query[1], v[3])), keys, values]


def group_query_attention_shape(e: Equations, node: Node, *inputs: Known) -> list[Known]:
    q, k, _, past_key, past_value, _, count, *_ = inputs
    heads, shared = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    windowed = node.attrs.get("sliding_window_cache")
    size = e.quotient(q[-1], heads + 2 * shared * (k is OMITTED))
    e.equate(k[-1], size_product(shared, size))
    seen = size_sum(e.history, q[1])
    e.equate(count.items[0] if count.items else None, seen)
    e.fit(_padded(inputs)[10], None, None, q[1], seen)
    e.fit(inputs[5], q[0])
    e.elements |= {node.inputs[5]: size_sum(seen, -1), node.inputs[6]: seen}
    if windowed:
        e.windows |= dict.fromkeys(e.appended(past_key[2]) | e.appended(past_value[2]), node.attrs["local_window_size"])
    new = Known((q[0], shared, q[1], size))
    return [
        q.with_width(size_product(heads, size)),
        *(_cached(e, past, new, not windowed) for past in (past_key, past_value)),
    ]


def multi_head_attention_shape(e: Equations, node: Node, *inputs: Known) -> list[Known]:
    q, k, v, _, mask, _, past_key, past_value, used, *_ = _padded(inputs)
    if k is OMITTED or v is OMITTED:  # packed as [batch, length, heads, parts, size]
        packed = q if k is OMITTED else k
        k = v = Known((packed[0], packed[2], packed[1], packed[4]))
    query, k, v = (_in_heads(e, x, node.attrs["num_heads"]) for x in (q, k, v))
    e.fit(k, q[0], query[1], None, query[3] if len(q.shape or ()) < 5 else None)
    e.fit(v, *k.dims[:3])
    keys, values = _cached(e, past_key, k, used is OMITTED), _cached(e, past_value, v, used is OMITTED)
    if len(mask.shape or ()) > 1 and used is OMITTED:
        e.equate(mask[-1], keys[2])
    return [Known((q[0], q[1], size_product(v[1], v[3]))), keys, values]


def projected_attention_shape(e: Equations, node: Node, x: Known, w: Known, *rest: Known) -> list[Known]:
    rest = tuple(_padded(rest))
    mask, past = (rest[3], rest[6]) if node.op == "QAttention" else rest[1:3]
    heads, grows = node.attrs["num_heads"], not node.attrs.get("past_present_share_buffer")
    width = (node.attrs.get("qkv_hidden_sizes") or [e.quotient(w[1], 3)])[-1]
    e.equate(x[-1], w[0])
    present = _cached(e, past, Known((2, x[0], heads, x[1], e.quotient(width, heads))), grows)
    if len(mask.shape or ()) in (2, 3) and grows and not is_just(mask[-1], 1):
        e.equate(mask[-1], present[3])
    return [x.with_width(width), present]
