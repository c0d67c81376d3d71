"""Rewrites that find a framework's larger ops in a graph. Each new op's own function spells the pattern out again."""

from __future__ import annotations

import numpy as np

from ..compiler.rewrite import activation, normalize
from ..compiler.rewrite.pattern import Applied, Either, Match, Rule
from ..ops.lib.common import like
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import op


@op("Linear", domain="onnxops")
def linear(b: Builder, x: Value, weights: Value, bias: Value, *, transposed: bool = False) -> Value:
    return b.Add(b.MatMul(x, b.Transpose(weights, perm=[1, 0]) if transposed else weights), bias)


def _to_linear(match: Match) -> str | None:
    if not match.read_once(match["product"]):
        return None
    if (transposed := "transpose" in match) and match.node(match["transpose"]).attrs.get("perm") != [1, 0]:
        return None
    return match.emit("Linear", match["x"], match["weights"], match["bias"], domain="onnxops", transposed=transposed)


@op("DotProductAttention", domain="onnxops")
def dot_product_attention(
    b: Builder, q: Value, transposed_k: Value, v: Value, mask: Value = None, *, factor: float, safe: bool
) -> Value:
    """As torch exports its own. `factor` scales both queries and keys. If `safe`, a query that sees no key gives 0."""
    if factor != 1:
        q, transposed_k = (b.Mul(x, like(factor, x)) for x in (q, transposed_k))
    scores = b.MatMul(q, transposed_k)
    weights = b.Softmax(scores if mask is None else b.Add(scores, mask))
    return b.MatMul(b.Where(b.IsNaN(weights), like(0, weights), weights) if safe else weights, v)


def _to_attention(match: Match) -> str | None:
    softmax = match.node(match["weights"])
    if softmax.attrs.get("axis", -1 if softmax.version >= 13 else 1) != -1 or match.number_rank > 1:
        return None
    factor = match.value(match["factor"]) if "factor" in match else np.ones(())
    if factor is None or factor.shape not in ((), (1,)) or not ("factor" in match or "safe" in match):
        return None
    inputs = [match[key] for key in ("q", "k", "v", "mask") if key in match]
    return match.emit(
        "DotProductAttention", *inputs, domain="onnxops", factor=float(factor.item()), safe="safe" in match
    )


_SCALED = Applied("MatMul", Applied("Mul", "q", "factor"), Applied("Mul", "k", "factor"))
_SCORES = Either(_SCALED, Applied("MatMul", "q", "k"))
_WEIGHTS = Applied("Softmax", Either(Applied("Add", _SCORES, "mask"), _SCORES), name="weights")
_PRODUCT = Applied("MatMul", "x", Either(Applied("Transpose", "weights", name="transpose"), "weights"), name="product")
_SAFE_WEIGHTS = Applied("Where", Applied("IsNaN", _WEIGHTS), 0, "weights", name="safe")
_ATTENTION = Applied("MatMul", Either(_SAFE_WEIGHTS, _WEIGHTS), "v")
# Linear layers come last, since the mask that attention adds to its product would pass for a bias.
PASSES = (
    (*normalize.RULES, *activation.RULES, Rule("attention", _ATTENTION, _to_attention)),
    (Rule("linear", Applied("Add", _PRODUCT, "bias"), _to_linear),),
)
