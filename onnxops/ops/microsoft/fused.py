"""onnxruntime's fused norms, activations and linear layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from ...parse.dtypes import FLOAT32
from ...parse.graph import Node, Value
from ...primitives.builder import Builder
from ...registry import Context, op
from ...shapes.equations import UNKNOWN, Equations, Known
from ...shapes.rules import broadcast_known, same_shape
from ..cast import widen
from ..lib.common import check_shape, in_range, like
from ..lib.primitives import dtype_of
from ..lib.window import Convolution
from ..linalg import Scaling
from ..norm import deviation

DOMAIN = "com.microsoft"
# The activations that a fused op may name, and the order of their parameters.
_ACTIVATIONS = {
    "Relu": (),
    "Sigmoid": (),
    "Tanh": (),
    "Softplus": (),
    "Softsign": (),
    "HardSwish": (),
    "Elu": ("alpha",),
    "LeakyRelu": ("alpha",),
    "ThresholdedRelu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


# mypy cannot follow a Literal that is computed.
_GemmActivation = Literal[("", *_ACTIVATIONS)]  # type: ignore[valid-type]
_ConvActivation = Literal[("", "Clip", *_ACTIVATIONS)]  # type: ignore[valid-type]


def add_bias(b: Builder, x: Value, bias: Value) -> Value:
    return x if bias is None else b.Add(x, b.cast(bias, dtype_of(x)))


def channels_first(b: Builder, function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Applies a function on standard images to `x`, whose channels may be last."""
    if not channels_last:
        return function(x)
    y = function(b.Transpose(x, perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]))
    return b.Transpose(y, perm=[0, *range(2, x.ndim), 1])


def _norm(b: Builder, x: Value, scale: Value, bias: Value, axes: list[int], epsilon: float, center: int) -> Value:
    normalized = b.Normalize(x, domain="onnxops", axes=axes, epsilon=epsilon, center=center)
    return add_bias(b, b.Mul(normalized, b.cast(scale, dtype_of(x))), bias)


def _skip_norm_shapes(e: Equations, node: Node, x: Known, skip: Known, scale: Known, *_: Known) -> list[Known]:
    y = broadcast_known(e, x, skip, scale)
    return [y, UNKNOWN, UNKNOWN, y]


@op("SkipLayerNormalization", domain=DOMAIN, shape=_skip_norm_shapes, typed_like=(0, None, None, 0))
def skip_layer_norm(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value = None,
    bias: Value = None,
    *,
    epsilon: float = 1e-12,
    ctx: Context,
) -> tuple[Value, ...]:
    center = int(ctx.node.op == "SkipLayerNormalization")
    check_shape("skip", skip, x.shape, [1, *x.shape[1:]], x.shape[-2:])
    for name, vector in ("gamma", scale), ("beta", shift), ("bias", bias):
        check_shape(name, vector, x.shape[-1:])
    total = b.Add(add_bias(b, widen(x), bias), widen(skip))
    y, mean, inverse = _norm(b, total, scale, shift, [-1], epsilon, center), None, None
    if any(ctx.node.outputs[1:3]):
        mean = b.ReduceMean(total, [-1]) if center else b.Expand(like(0, total), [*total.shape[:-1], 1])
        inverse = b.Reciprocal(deviation(b, b.Sub(total, mean), [-1], epsilon))
    return b.cast(y, dtype_of(x)), b.cast(mean, FLOAT32), b.cast(inverse, FLOAT32), b.cast(total, dtype_of(x))


@op("SkipSimplifiedLayerNormalization", domain=DOMAIN, shape=_skip_norm_shapes, typed_like=(0, None, None, 0))
def skip_rms_norm(
    b: Builder, x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12, ctx: Context
) -> tuple[Value, ...]:
    return skip_layer_norm(b, x, skip, scale, None, bias, epsilon=epsilon, ctx=ctx)


def embed(
    b: Builder,
    ids: Value,
    segments: Value,
    positions: Value,
    mask: Value,
    tables: Sequence[Value],
    scale: Value,
    shift: Value,
    epsilon: float,
    restore: Callable[[int, Value], Value],
) -> tuple[Value, Value, Value]:
    """The normalised embeddings, the mask's lengths, and the sum before the norm.

    `tables` are those of words, positions and segments. `restore` makes floats of rows from the table at that place.
    """
    check_shape("input_ids", ids, [None, None])
    check_shape("segment_ids", segments, ids.shape)
    check_shape("mask", mask, ids.shape)
    check_shape("position_ids", positions, ids.shape, [1, ids.shape[1]])
    check_shape("gamma", scale, [None])
    check_shape("beta", shift, scale.shape)
    for table in tables:
        check_shape("an embedding table", table, [None, *scale.shape])
    if (segments is None) != (tables[2] is None):
        raise ValueError("segment_ids and segment_embedding go together")
    if positions is None and ids.shape[1] > tables[1].shape[0]:
        raise ValueError(f"{ids.shape[1]} tokens are more than the {tables[1].shape[0]} positions of the model")

    def rows(at: int, indices: Value, what: str) -> Value:
        return restore(at, b.Gather(tables[at], in_range(b, indices, tables[at].shape[0], what)))

    if positions is None:
        placed = restore(1, b.Slice(tables[1], [0], [ids.shape[1]]))
    else:
        placed = rows(1, positions, "position")
    total = b.Add(rows(0, ids, "word index"), placed)
    if segments is not None:
        total = b.Add(total, rows(2, segments, "segment index"))
    if mask is None:
        lengths = b.Expand(np.zeros((), np.int32), [ids.shape[0]])
    else:
        lengths = b.ReduceSum(b.cast(b.Equal(mask, like(1, mask)), np.dtype(np.int32)), [1], keepdims=0)
    return _norm(b, total, scale, shift, [-1], epsilon, center=1), lengths, total


@op("EmbedLayerNormalization", domain=DOMAIN, typed_like=(2, None, 2))
def embed_layer_norm(
    b: Builder,
    ids: Value,
    segments: Value,
    word_table: Value,
    position_table: Value,
    segment_table: Value,
    scale: Value,
    shift: Value,
    mask: Value = None,
    positions: Value = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> tuple[Value, ...]:
    tables = [word_table, position_table, segment_table]
    y, lengths, total = embed(
        b, ids, segments, positions, mask, tables, scale, shift, epsilon, lambda _, rows: widen(rows)
    )
    return b.cast(y, dtype_of(word_table)), lengths, b.cast(total, dtype_of(word_table))


@op("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN, shape=same_shape)
def bias_gelu(b: Builder, x: Value, bias: Value = None, *, ctx: Context) -> Value:
    check_shape("bias", bias, x.shape[-1:])
    return b.Gelu(add_bias(b, x, bias), approximate="tanh" if ctx.node.op == "FastGelu" else "none")


@op("QuickGelu", domain=DOMAIN, shape=same_shape)
def quick_gelu(b: Builder, x: Value, *, alpha: float = 1.702) -> Value:
    return b.Mul(x, b.Sigmoid(x if alpha == 1 else b.Mul(x, like(alpha, x))))


@op("FusedMatMul", "TransposeMatMul", domain=DOMAIN)
def fused_matmul(
    b: Builder,
    left: Value,
    right: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, rows_first: int, transposed: int) -> Value:
        order = list(range(x.ndim))
        if rows_first:  # the rows' axis stands before the batch's
            order = [*order[1:-1], 0, x.ndim - 1]
        if transposed:
            order[-2:] = order[-2:][::-1]
        return x if x.ndim < 2 else b.Transpose(x, perm=order)

    if (transBatchA or transBatchB) and not left.ndim == right.ndim > 2:
        raise ValueError("transBatchA and transBatchB need inputs of one rank, 3 or more")
    left, right = arranged(left, transBatchA, transA), arranged(right, transBatchB, transB)
    if alpha == 1:
        return b.MatMul(left, right)
    y = b.MatMul(widen(left), widen(right))  # half precision may hold neither this nor alpha
    return b.cast(b.Mul(y, like(alpha, y)), dtype_of(left))


def _activate(b: Builder, x: Value, name: str, attrs: dict[str, Any]) -> Value:
    return getattr(b, name)(x, **attrs) if name else x


@op("FusedGemm", domain=DOMAIN)
def fused_gemm(
    b: Builder,
    left: Value,
    right: Value,
    addend: Value = None,
    *,
    attrs: Scaling,
    activation: _GemmActivation = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = b.Gemm(left, right, addend, **vars(attrs))
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    taken = {key: given[key] for key in _ACTIVATIONS.get(activation, ()) if given[key] is not None}
    return _activate(b, y, activation, taken)


@op("FusedConv", domain=DOMAIN)
def fused_conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value = None,
    residual: Value = None,
    *,
    attrs: Convolution,
    activation: _ConvActivation = "",
    activation_params: Sequence[float] = (),
) -> Value:
    y = b.Conv(x, weight, bias, **vars(attrs))
    check_shape("Z", residual, y.shape)
    y = add_bias(b, y, residual)
    if activation == "Clip":
        return b.Clip(y, *(like(bound, y) for bound in activation_params))
    return _activate(b, y, activation, dict(zip(_ACTIVATIONS.get(activation, ()), activation_params)))
