"""Mixtures of experts. Each token goes through the few small networks that its router scores highest."""

from __future__ import annotations

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from ...parse import dtypes
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import Attributes, op
from ...shapes.rules import same_shape
from ..lib.common import check_shape, in_float32, like
from ..lib.primitives import dtype_of, read
from .blocks import as_floats
from .fused import DOMAIN, add_bias

_GATED = ("swiglu", "geglu")
_LEAST_BLOCK = 16
_Bits = Literal[0, 2, 3, 4, 8]  # 0 stands for `expert_weight_bits`


class Mixture(Attributes):
    """The attributes that MoE and QMoE share."""

    k: int = 1
    normalize_routing_weights: int = 0
    activation_type: Literal["relu", "relu2", "gelu", "silu", "identity", "swiglu", "geglu"] = "relu"
    use_sparse_mixer: Literal[0] = 0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float = math.inf
    swiglu_limit_after_activation: int = 0

    def activate(self, b: Builder, x: Value, up: Value) -> Value:
        """`up` is the third layer's result, if there is one."""
        name = self.activation_type
        if name in _GATED and up is None:
            size = x.shape[1] // 2
            interleaved = self.swiglu_fusion == 1
            spans = [(0, 2 * size, 2), (1, 2 * size, 2)] if interleaved else [(0, size, 1), (size, 2 * size, 1)]
            x, up = (b.Slice(x, [start], [end], [1], [step]) for start, end, step in spans)
        if name == "swiglu":
            limit, after = like(self.swiglu_limit, x), self.swiglu_limit_after_activation
            x = b.Swish(x if after else b.Clip(x, None, limit), alpha=self.activation_alpha)
            x = b.Clip(x, None, limit) if after else x
            up = b.Add(b.Clip(up, -limit, limit), like(self.activation_beta, x))
        elif name in ("gelu", "geglu"):
            x = b.Gelu(x, approximate="tanh")
        elif name == "silu":
            x = b.Swish(x)
        elif name != "identity":
            x = b.Relu(x)
            x = b.Mul(x, x) if name == "relu2" else x
        return x if up is None else b.Mul(x, up)


class Layer(NamedTuple):
    """One linear layer of every expert. Without `scales` the weights are floats, and `bits` is 8."""

    weights: Value  # [experts, columns, depth], or packed codes as MatMulNBits has them
    bias: Value
    scales: Value = None
    zeros: Value = None
    bits: int = 8


@op("MoE", domain=DOMAIN, shape=same_shape)
@in_float32
def moe(
    b: Builder,
    x: Value,
    scores: Value,
    w1: Value,
    bias1: Value,
    w2: Value,
    bias2: Value = None,
    w3: Value = None,
    bias3: Value = None,
    *,
    attrs: Mixture,
) -> Value:
    chosen = _choose(b, x, scores, attrs.k)
    if attrs.normalize_routing_weights:
        shares = b.Softmax(b.GatherElements(scores, chosen, axis=1))
    else:
        shares = b.GatherElements(b.Softmax(scores), chosen, axis=1)
    return _mix(b, x, scores.shape[1], chosen, shares, [Layer(w1, bias1), Layer(w2, bias2), Layer(w3, bias3)], attrs)


@op("QMoE", domain=DOMAIN, lacks={"global_scale": lambda node: any(node.inputs[15:])}, shape=same_shape)
@in_float32
def quantized_moe(
    b: Builder,
    x: Value,
    scores: Value,
    w1: Value,
    scales1: Value,
    bias1: Value,
    w2: Value,
    scales2: Value,
    bias2: Value = None,
    w3: Value = None,
    scales3: Value = None,
    bias3: Value = None,
    zeros1: Value = None,
    zeros2: Value = None,
    zeros3: Value = None,
    router_weights: Value = None,
    *float_scales: Value,
    attrs: Mixture,
    quant_type: Literal["int"] = "int",
    weights_prepacked: Literal[-1, 0] = -1,
    expert_weight_bits: Literal[2, 3, 4, 8] = 4,
    fc1_expert_weight_bits: _Bits = 0,
    fc2_expert_weight_bits: _Bits = 0,
    fc3_expert_weight_bits: _Bits = 0,
    block_size: int = 0,
    accuracy_level: int = 0,
) -> Value:
    """The schema is silent on the shares, so they are onnxruntime's on a CPU: those from `scores` always add up to 1,
    and those from `router_weights` are never negative."""
    layers = [
        Layer(w1, bias1, scales1, zeros1, fc1_expert_weight_bits or expert_weight_bits),
        Layer(w2, bias2, scales2, zeros2, fc2_expert_weight_bits or expert_weight_bits),
        Layer(w3, bias3, scales3, zeros3, fc3_expert_weight_bits or expert_weight_bits),
    ]
    if any(w is not None and (scales is None or dtype_of(w) != dtypes.UINT8) for w, _, scales, *_ in layers):
        raise ValueError("the weights must be uint8, and have scales")
    chosen = _choose(b, x, scores, attrs.k)
    check_shape("router_weights", router_weights, scores.shape)
    if router_weights is None:
        shares = b.Softmax(b.GatherElements(scores, chosen, axis=1))
    else:
        shares = b.GatherElements(router_weights, chosen, axis=1)
        if attrs.normalize_routing_weights:
            total = b.ReduceSum(shares, [1])
            shares = b.Where(b.Equal(total, like(0, x)), total, b.Div(shares, total))
        shares = b.Relu(shares)
    blocking = (block_size, accuracy_level) if block_size > 0 else ()
    return _mix(b, x, scores.shape[1], chosen, shares, layers, attrs, *blocking)


def _choose(b: Builder, x: Value, scores: Value, k: int) -> Value:
    """Each token's experts. Of equal scores the last wins, as in onnxruntime."""
    check_shape("the input", x, [None] * 2, [None] * 3)
    check_shape("router_probs", scores, [math.prod(x.shape[:-1]), None])
    count = scores.shape[1]
    if not 1 <= k <= count:
        raise ValueError(f"k is {k}, and there are {count} experts")
    return b.Sub(count - 1, b.TopK(b.Slice(scores, [-1], [-1 - count], [1], [-1]), [k], outputs=2)[1])


def _mix(
    b: Builder,
    x: Value,
    count: int,
    chosen: Value,
    shares: Value,
    layers: list[Layer],
    attrs: Mixture,
    block_size: int = 0,
    level: int = 0,
) -> Value:
    """There is a row for each token and each of its experts. They are sorted by expert, computed, and put back."""
    (tokens, k), hidden, (first, second, third) = chosen.shape, int(x.shape[-1]), layers
    fused = attrs.activation_type in _GATED and third.weights is None
    if attrs.activation_type in _GATED and attrs.swiglu_fusion not in ((1, 2) if fused else (0,)):
        raise ValueError("a gated activation needs either fc3, or a swiglu_fusion of 1 or 2")
    inner = int(math.prod(second.weights.shape)) * 8 // second.bits // max(int(count) * hidden, 1)
    experts, order = b.TopK(b.Reshape(chosen, [tokens * k], allowzero=1), [tokens * k], largest=0, outputs=2)

    def times(rows: Value, layer: Layer, columns: int) -> Value:
        weights, bias, scales, zeros, bits = _laid_out(b, layer, int(count), columns, int(rows.shape[1]), block_size)
        return b.ExpertMatMul(rows, experts, weights, bias, scales, zeros, domain="onnxops", bits=bits, level=level)

    rows = b.Gather(b.Reshape(x, [tokens, hidden], allowzero=1), b.Div(order, k))
    up = None if third.weights is None else times(rows, third, inner)
    results = times(attrs.activate(b, times(rows, first, inner * (1 + fused)), up), second, hidden)
    places = b.ScatterElements(order, order, b.Range(0, tokens * k, 1))
    weighted = b.Mul(b.Gather(results, b.Reshape(places, [tokens, k], allowzero=1)), b.Unsqueeze(shares, [2]))
    return b.Reshape(b.ReduceSum(weighted, [1]), list(x.shape), allowzero=1)


def _laid_out(b: Builder, layer: Layer, count: int, columns: int, depth: int, block_size: int) -> Layer:
    """As ExpertMatMul takes it. Older exports give the weights a transposed shape, with the same bytes."""
    weights, bias, scales, zeros, bits = layer
    shape = [count, columns, depth * bits // 8]
    check_shape("the weights", weights, shape, [count, depth, columns * bits // 8])
    check_shape("the bias", bias, [count, columns])
    weights = b.Reshape(weights, shape)
    if scales is None:
        return Layer(weights, bias)
    size = block_size or -(-depth // _LEAST_BLOCK) * _LEAST_BLOCK
    blocks = -(-depth // size)
    if size % _LEAST_BLOCK or depth * bits % 8:
        raise ValueError(f"block_size must be a multiple of {_LEAST_BLOCK}, and a row of weights whole bytes")
    check_shape("the scales", scales, [count, columns, blocks], *[[count, columns]] * (blocks == 1))
    if zeros is not None:
        along_columns = [[count, -(-columns * bits // 8)]] * (blocks == 1)
        check_shape("the zero points", zeros, [count, columns, -(-blocks * bits // 8)], *along_columns)
        zeros = b.Reshape(b.Unpack(zeros, blocks if zeros.ndim == 3 else columns, bits=bits), [count, columns, blocks])
    if bits == 3:  # kernels read no field that lies across two bytes
        weights, bits = b.Pack(b.Unpack(weights, depth, bits=3), bits=4), 4
        zeros = np.full((count, columns, blocks), 4, np.uint8) if zeros is None else zeros
    if spare := (blocks * size - depth) * bits // 8:
        weights = b.Pad(weights, [0, spare], None, [2])
    return Layer(weights, bias, b.Reshape(scales, [count, columns, blocks]), zeros, bits)


@op("ExpertMatMul", domain="onnxops")
def expert_matmul(
    b: Builder,
    x: Value,
    experts: Value,
    weights: Value,
    bias: Value = None,
    scales: Value = None,
    zeros: Value = None,
    *,
    bits: int,
    level: int,
) -> Value:
    """Each row of `x` through the layer of its expert. Neighbours with one expert share a pass over its weights.

    `scales` and `zeros` are [experts, columns, blocks]. `level` is MatMulNBits's `accuracy_level`.
    """

    def through(rows: Value, chosen: Value) -> Value:
        """`rows` has a matrix for each of `chosen`."""
        w = b.Gather(weights, chosen)
        if scales is not None:
            w = b.Reshape(as_floats(b, w, bits), [*w.shape[:2], scales.shape[2], -1])
            zero = like(2 ** (bits - 1), w) if zeros is None else b.cast(b.Gather(zeros, chosen), dtype_of(w))
            w = b.Mul(b.Sub(w, b.Unsqueeze(zero, [-1])), b.Unsqueeze(b.Gather(scales, chosen), [-1]))
            w = b.Slice(b.Reshape(w, [*w.shape[:2], -1]), [0], [x.shape[1]], [2])
        return b.Reshape(b.MatMul(rows, b.Transpose(w, perm=[0, 2, 1])), [-1, weights.shape[1]])

    if not x.shape[0]:
        return b.Expand(like(0, x), [0, weights.shape[1]])
    if x.shape[0] <= weights.shape[0]:  # a step: this reads no value in Python, so a TinyJit can record it
        y = through(b.Unsqueeze(x, [1]), experts)
    else:
        chosen = read(experts)
        runs = itertools.pairwise([0, *(np.flatnonzero(np.diff(chosen)) + 1).tolist(), len(chosen)])
        y = b.Concat(*(through(x[None, start:end], chosen[start : start + 1]) for start, end in runs), axis=0)
    return add_bias(b, y, None if bias is None else b.Gather(bias, experts))
