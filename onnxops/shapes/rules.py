"""For equations.py: the shapes that common ops give, and what they demand of their inputs' shapes.

A rule may raise where it knows too little, and its outputs are then unknown.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from ..parse.graph import Node
from .equations import (
    OMITTED,
    UNKNOWN,
    Equations,
    Known,
    Rule,
    Size,
    computed,
    exactly_divided,
    is_just,
    listed,
    of_array,
    product,
    total,
    vector,
)

_R = TypeVar("_R", bound=Rule)
RULES: dict[str, Rule] = {}
_TO_THE_END = 2**31 - 1  # a slice that ends here or later has no end
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": exactly_divided}


def _rule(names: str) -> Callable[[_R], _R]:
    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _ints(node: Node, name: str, given: Known) -> list[int]:
    """What is an attribute in old opsets, and an input in new ones."""
    return list(node.attrs.get(name, ())) if given is OMITTED else given.ints


@_rule("Identity Cast CastLike")
def _unchanged(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    return x


@_rule(
    """Abs Neg Not Sqrt Reciprocal Exp Log Erf Sin Cos Floor Ceil Round IsNaN IsInf Clip Relu LeakyRelu PRelu Elu Selu
    Tanh Sigmoid HardSigmoid HardSwish Swish Mish Softplus Gelu FastGelu QuickGelu BiasGelu Softmax LogSoftmax Dropout
    CumSum Trilu ScatterND ScatterElements QuantizeLinear DequantizeLinear DynamicQuantizeLinear BatchNormalization
    InstanceNormalization GroupNormalization LpNormalization GatedRMSNorm GatedAdd RotaryEmbedding MRotaryEmbedding
    MoE QMoE"""
)
def _same_shape(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    return Known(x.shape, width=x.width)


@_rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def _norm(e: Equations, node: Node, x: Known, scale: Known, *_: Known) -> Known:
    return _broadcast(e, x, scale)


@_rule("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def _skip_norm(e: Equations, node: Node, x: Known, skip: Known, scale: Known, *_: Known) -> list[Known]:
    y = _broadcast(e, x, skip, scale)
    return [y, UNKNOWN, UNKNOWN, y]


def _broadcast(e: Equations, *xs: Known) -> Known:
    """An open dim is taken to equal what it is broadcast against, though 1 would do too."""

    def joined(sizes: Sequence[Size]) -> Size:
        return functools.reduce(e.equate, [size for size in sizes if not is_just(size, 1)] or [1])

    if any(x.shape is None for x in xs):
        return Known(width=joined([x[-1] for x in xs if x.shape != ()]))
    columns = itertools.zip_longest(*(x.dims[::-1] for x in xs), fillvalue=1)
    return Known(tuple(map(joined, columns))[::-1])


@_rule("Add Sub Mul Div Pow Mod Max Min Sum Mean Where And Or Xor Equal")
def _elementwise(e: Equations, node: Node, *xs: Known) -> Known:
    y = _broadcast(e, *xs)
    if node.op in _ARITHMETIC and xs[0].items and xs[1].items:
        a, b = (x.items * (len(listed(y)) // len(x.items) if y.shape else 1) for x in xs if x.items)
        return replace(y, items=tuple(computed(_ARITHMETIC[node.op], *pair) for pair in zip(a, b)))
    return y


@_rule("Less LessOrEqual Greater GreaterOrEqual")
def _comparison(e: Equations, node: Node, a: Known, b: Known) -> Known:
    if all(is_just(size, 1) for x in (a, b) for size in x.shape or ()):
        e.thresholds.update(item for x in (a, b) for item in x.items or () if isinstance(item, int))
    return _broadcast(e, a, b)


@_rule("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL2")
def _reduce(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    rank, keeps = len(x.dims), node.attrs.get("keepdims", 1)
    every = () if node.attrs.get("noop_with_empty_axes") else range(rank)
    chosen = {axis % rank for axis in _ints(node, "axes", axes) or every}
    return Known(tuple(1 if a in chosen else size for a, size in enumerate(x.dims) if keeps or a not in chosen))


@_rule("MatMul MatMulInteger MatMulIntegerToFloat DynamicQuantizeMatMul")
def _matmul(e: Equations, node: Node, a: Known, b: Known, *_: Known) -> Known:
    e.equate(a[-1], b[-2])
    if a.shape is None or len(a.shape) == 1:
        return Known(width=b.dims[-1])
    return Known((*_broadcast(e, Known(a.shape[:-2]), Known(tuple(b.dims[:-2]))).dims, a[-2], b[-1]))


@_rule("MatMulNBits MatMulBnb4")
def _quantized_matmul(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    sizes = node.attrs["K"], node.attrs["N"]
    depth, width = sizes if node.attrs.get("transB", 1) else sizes[::-1]
    e.equate(x[-1], depth)
    return x.widened(width)


@_rule("Gemm")
def _gemm(e: Equations, node: Node, a: Known, b: Known, *_: Known) -> Known:
    def read(x: Known, flag: str) -> Known:
        return Known((*x.dims[:-2], x[-1], x[-2])) if node.attrs.get(flag) else x

    return _matmul(e, node, read(a, "transA"), read(b, "transB"))


@_rule("Conv")
def _conv(e: Equations, node: Node, x: Known, w: Known, *_: Known) -> Known:
    e.equate(x[1], product(w[1], node.attrs.get("group", 1)))
    rank, plain = len(w.dims) - 2, node.attrs.get("auto_pad", "NOTSET") in ("NOTSET", "VALID")
    strides, dilations = (node.attrs.get(name, [1] * rank) for name in ("strides", "dilations"))
    pads, sizes = node.attrs.get("pads", [0] * 2 * rank), list[Size]()
    for at in range(rank):
        lost = total(product(total(w[2 + at], -1), dilations[at]), -pads[at], -pads[rank + at])
        sizes.append(computed(operator.sub, x[2 + at], lost) if plain and strides[at] == 1 else None)
        if plain and isinstance(lost, int) and lost >= strides[at]:  # a state holds what the next call's windows reach
            e.convolved |= {rows: lost + 1 - strides[at] for rows in x.caches if _has_term(x[2 + at], rows)}
    return Known((x[0], w[0], *sizes))


def _has_term(size: Size, term: Size) -> bool:
    return bool(getattr(size, "terms", {}).keys() & getattr(term, "terms", {}).keys())


@_rule("Constant")
def _constant(e: Equations, node: Node) -> Known:
    return of_array(np.asarray(*node.attrs.values()))


@_rule("Shape")
def _shape(e: Equations, node: Node, x: Known) -> Known:
    return vector(x.dims[node.attrs.get("start") : node.attrs.get("end")])


@_rule("ConstantOfShape")
def _constant_of_shape(e: Equations, node: Node, shape: Known) -> Known:
    return Known(tuple(listed(shape)))


@_rule("Expand")
def _expand(e: Equations, node: Node, x: Known, shape: Known) -> Known:
    return _broadcast(e, x, Known(tuple(listed(shape))))


@_rule("Range")
def _range(e: Equations, node: Node, *bounds: Known) -> Known:
    start, limit, step = (x.items[0] if x.items else None for x in bounds)
    return Known((computed(operator.sub, limit, start) if is_just(step, 1) else None,))


@_rule("Reshape")
def _reshape(e: Equations, node: Node, x: Known, shape: Known) -> Known:
    copies = not node.attrs.get("allowzero")
    sizes = [x[axis] if copies and is_just(size, 0) else size for axis, size in enumerate(listed(shape))]
    count = None if x.shape is None else product(*x.shape)
    rest = product(*(size for size in sizes if not is_just(size, -1)))
    if any(is_just(size, -1) for size in sizes):
        sizes = [e.quotient(count, rest) if is_just(size, -1) else size for size in sizes]
    else:
        e.equate(count, rest)
    return Known(tuple(sizes), x.items if len(sizes) < 2 else None)


@_rule("Flatten")
def _flatten(e: Equations, node: Node, x: Known) -> Known:
    axis = node.attrs.get("axis", 1)
    return Known((product(*x.dims[:axis]), product(*x.dims[axis:])))


@_rule("Squeeze")
def _squeeze(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    ones = [axis for axis, size in enumerate(x.dims) if is_just(size, 1)]
    chosen = {axis % len(x.dims) for axis in _ints(node, "axes", axes) or ones}
    return replace(x, shape=tuple(size for axis, size in enumerate(x.dims) if axis not in chosen))


@_rule("Unsqueeze")
def _unsqueeze(e: Equations, node: Node, x: Known, axes: Known = OMITTED) -> Known:
    sizes, added = x.dims, _ints(node, "axes", axes)
    for axis in sorted(axis % (len(sizes) + len(added)) for axis in added):
        sizes.insert(axis, 1)
    return Known(tuple(sizes), x.items if len(sizes) < 2 else None, caches=x.caches)


@_rule("Transpose")
def _transpose(e: Equations, node: Node, x: Known) -> Known:
    return Known(tuple(x[axis] for axis in node.attrs.get("perm") or range(len(x.dims))[::-1]), caches=x.caches)


@_rule("Concat")
def _concat(e: Equations, node: Node, *xs: Known) -> Known:
    rank = next((len(x.shape) for x in xs if x.shape), 0)
    axis = node.attrs.get("axis", 1) % rank
    if all(x.items is not None for x in xs) or rank == 1 and any(x.items for x in xs):
        return vector(item for x in xs for item in listed(x))
    columns = [[x[a] if a < rank - 1 else x[-1] for x in xs] for a in range(rank)]
    shape = [total(*sizes) if a == axis else functools.reduce(e.equate, sizes) for a, sizes in enumerate(columns)]
    return Known(tuple(shape), caches=e.appended(xs[0][axis]).union(*(x.caches for x in xs)))


@_rule("Split")
def _split(e: Equations, node: Node, x: Known, split: Known = OMITTED) -> list[Known]:
    axis, count = node.attrs.get("axis", 0) % len(x.dims), len(node.outputs)
    sizes: Sequence[Size] = _ints(node, "split", split)
    e.equate(x[axis], total(*sizes) if sizes else None)
    sizes = sizes or [computed(exactly_divided, x[axis], count)] * count
    return [Known((*x.dims[:axis], size, *x.dims[axis + 1 :])) for size in sizes]


@_rule("Slice")
def _slice(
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
    chosen, strides = _ints(node, "axes", axes) or range(count), _ints(node, "steps", steps) or [1] * count
    for axis, start, end, step in zip(chosen, firsts, lasts, strides):
        size, sizes[axis] = sizes[axis], None
        if not (isinstance(start, int) and isinstance(end, int)):
            continue
        if isinstance(size, int):
            sizes[axis], items = len(range(size)[start:end:step]), x.items and x.items[start:end:step]
        elif step == 1 and start >= 0 and (end < 0 or end >= _TO_THE_END):
            sizes[axis] = total(size, min(end, 0), -start)
    return Known(tuple(sizes), items, caches=x.caches)


@_rule("Gather")
def _gather(e: Equations, node: Node, x: Known, indices: Known) -> Known:
    axis = node.attrs.get("axis", 0) % len(x.dims)
    items = tuple(x.items[index] for index in indices.ints) if x.items and indices.items else None
    return Known((*x.dims[:axis], *indices.dims, *x.dims[axis + 1 :]), items)


@_rule("GatherBlockQuantized")
def _quantized_embedding(e: Equations, node: Node, x: Known, indices: Known, *_: Known) -> Known:
    return UNKNOWN if node.attrs.get("gather_axis") else Known((*indices.dims, *[None] * (len(x.dims) - 1)))


@_rule("If")
def _branches(e: Equations, node: Node, condition: Known) -> list[Known]:
    def either(a: Known, b: Known) -> Known:
        alike = a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape)
        shape = (
            tuple(x if is_just(computed(operator.sub, x, y), 0) else None for x, y in zip(a.dims, b.dims))
            if alike
            else None
        )
        empty = any(is_just(size, 0) for x in (a, b) for size in x.shape or ())
        return Known(shape, caches=a.caches | b.caches, placeholder=empty or a.placeholder or b.placeholder)

    return list(map(either, e.run(node.graphs["then_branch"]), e.run(node.graphs["else_branch"])))


@_rule("LSTM GRU RNN DynamicQuantizeLSTM")
def _recurrent(e: Equations, node: Node, x: Known, w: Known, r: Known, *rest: Known) -> list[Known]:
    plain, batch_first = not node.domain, node.attrs.get("layout")
    e.equate(x[-1], w[2] if plain else w[1])
    ways, hidden = r[0], r[2] if plain else r[1]
    state = (x[0], ways, hidden) if batch_first else (ways, x[1], hidden)
    for initial in rest[2:4]:
        e.fit(initial, *state)
    return [Known((x[0], x[1], ways, hidden) if batch_first else (x[0], *state)), Known(state), Known(state)]


@_rule("CausalConvWithState")
def _causal_conv(
    e: Equations, node: Node, x: Known, w: Known, bias: Known = OMITTED, past: Known = OMITTED
) -> list[Known]:
    rows = product(total(w[-1], -1), node.attrs.get("dilation", 1))
    state = (x[0], rows, *x.dims[2:]) if node.attrs.get("channels_last") else (x[0], e.equate(x[1], w[0]), rows)
    e.fit(past, *state)
    return [Known(x.shape), Known(state)]


@_rule("LinearAttention")
def _linear_attention(
    e: Equations, node: Node, q: Known, k: Known, v: Known, past: Known = OMITTED, *_: Known
) -> list[Known]:
    readers, heads = node.attrs["q_num_heads"], node.attrs.get("v_num_heads") or node.attrs["kv_num_heads"]
    state = q[0], heads, e.quotient(q[-1], readers), e.quotient(v[-1], heads)
    e.fit(past, *state)
    return [q.widened(product(max(readers, heads), state[3])), Known(state)]


@_rule("TensorScatter")
def _tensor_scatter(e: Equations, node: Node, past: Known, new: Known, *_: Known) -> Known:
    axis = node.attrs.get("axis", -2) % len(past.dims)
    e.fit(past, *(None if a == axis else size for a, size in enumerate(new.dims)))
    return Known(past.shape)


def _in_heads(e: Equations, x: Known, heads: int | None) -> Known:
    """As [batch, heads, length, size]."""
    return x if len(x.shape or ()) == 4 else Known((x[0], heads, x[1], e.quotient(x[-1], heads)))


def _cached(e: Equations, past: Known, new: Known, grows: bool = True) -> Known:
    """The next cache. Its last two axes are the rows and their size."""
    e.fit(past, *new.dims[:-2], None, new[-1])
    if past is OMITTED or not grows:
        return new if past is OMITTED else Known(past.shape)
    return Known((*new.dims[:-2], total(past[-2], new[-2]), new[-1]), caches=e.appended(past[-2]))


def _padded(inputs: Sequence[Known]) -> list[Known]:
    return [*inputs, *[OMITTED] * 9]


@_rule("GroupQueryAttention")
def _group_query_attention(e: Equations, node: Node, *inputs: Known) -> list[Known]:
    q, k, _, past_key, past_value, _, count, *_ = inputs
    heads, shared, windowed = (
        node.attrs["num_heads"],
        node.attrs["kv_num_heads"],
        node.attrs.get("sliding_window_cache"),
    )
    size = e.quotient(q[-1], heads + 2 * shared * (k is OMITTED))
    e.equate(k[-1], product(shared, size))
    seen = total(e.history, q[1])
    e.equate(count.items[0] if count.items else None, seen)
    e.fit(_padded(inputs)[10], None, None, q[1], seen)
    e.fit(inputs[5], q[0])
    e.elements |= {node.inputs[5]: total(seen, -1), node.inputs[6]: seen}
    if windowed:
        e.windows |= dict.fromkeys(e.appended(past_key[2]) | e.appended(past_value[2]), node.attrs["local_window_size"])
    new = Known((q[0], shared, q[1], size))
    return [q.widened(product(heads, size)), *(_cached(e, past, new, not windowed) for past in (past_key, past_value))]


@_rule("MultiHeadAttention")
def _multi_head_attention(e: Equations, node: Node, *inputs: Known) -> list[Known]:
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
    return [Known((q[0], q[1], product(v[1], v[3]))), keys, values]


@_rule("Attention QAttention")
def _attention(e: Equations, node: Node, *inputs: Known) -> list[Known]:
    if node.domain:
        return _projected_attention(e, node, *_padded(inputs))
    q, k, v, mask, past_key, past_value, *_ = _padded(inputs)
    query = _in_heads(e, q, node.attrs.get("q_num_heads"))
    k, v = (_in_heads(e, x, node.attrs.get("kv_num_heads")) for x in (k, v))
    e.fit(k, q[0], None, None, query[3])
    e.fit(v, *k.dims[:3])
    keys, values = _cached(e, past_key, k), _cached(e, past_value, v)
    _broadcast(e, mask, Known((q[0], query[1], query[2], keys[2])))
    return [q.widened(v[3] if q is query else product(query[1], v[3])), keys, values]


def _projected_attention(e: Equations, node: Node, x: Known, w: Known, *rest: Known) -> list[Known]:
    mask, past = (rest[3], rest[6]) if node.op == "QAttention" else rest[1:3]
    heads, grows = node.attrs["num_heads"], not node.attrs.get("past_present_share_buffer")
    width = (node.attrs.get("qkv_hidden_sizes") or [e.quotient(w[1], 3)])[-1]
    e.equate(x[-1], w[0])
    present = _cached(e, past, Known((2, x[0], heads, x[1], e.quotient(width, heads))), grows)
    if len(mask.shape or ()) in (2, 3) and grows and not is_just(mask[-1], 1):
        e.equate(mask[-1], present[3])
    return [x.widened(width), present]
