"""onnxruntime's fused norms, activations and linear layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.graph import Node, Value
from ...registry import Context, lacks, op
from ...tensors.builder import Builder
from ..fused import deviation
from ..lib.common import axis_of
from ..lib.composite import cast, check_shape, in_range, like, widen
from ..lib.primitives import dtype_of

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


def other_than(**covered: Sequence[object]) -> dict[str, Callable[[Node], bool]]:
    """For `lacks`: attributes, each with the values that are covered."""

    def test(name: str) -> Callable[[Node], bool]:
        return lambda node: name in node.attrs and node.attrs[name] not in covered[name]

    return {name: test(name) for name in covered}


lacks("FusedGemm", DOMAIN, **other_than(activation=["", *_ACTIVATIONS]))
lacks("FusedConv", DOMAIN, **other_than(activation=["", "Clip", *_ACTIVATIONS]))


def add_bias(b: Builder, x: Value, bias: Value) -> Value:
    return x if bias is None else b.Add(x, cast(b, bias, dtype_of(x)))


def channels_first(b: Builder, function: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    """Applies a function on standard images to `x`, whose channels may be last."""
    if not channels_last:
        return function(x)
    y = function(b.Transpose(x, perm=[0, x.ndim - 1, *range(1, x.ndim - 1)]))
    return b.Transpose(y, perm=[0, *range(2, x.ndim), 1])


def _norm(b: Builder, x: Value, scale: Value, bias: Value, axes: list[int], epsilon: float, center: int) -> Value:
    normalized = b.Normalize(x, domain="onnxops", axes=axes, epsilon=epsilon, center=center)
    return add_bias(b, b.Mul(normalized, cast(b, scale, dtype_of(x))), bias)


def _skip_norm(
    b: Builder,
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value,
    bias: Value,
    epsilon: float,
    ctx: Context,
    center: int,
) -> tuple[Value, ...]:
    check_shape("skip", skip, x.shape, [1, *x.shape[1:]], x.shape[-2:])
    for name, vector in ("gamma", scale), ("beta", shift), ("bias", bias):
        check_shape(name, vector, x.shape[-1:])
    total = b.Add(add_bias(b, widen(b, x), bias), widen(b, skip))
    y, mean, inverse = _norm(b, total, scale, shift, [-1], epsilon, center), None, None
    if any(ctx.node.outputs[1:3]):
        mean = b.ReduceMean(total, [-1]) if center else b.Expand(like(0, total), [*total.shape[:-1], 1])
        inverse = b.Reciprocal(deviation(b, b.Sub(total, mean), [-1], epsilon))
    return (
        cast(b, y, dtype_of(x)),
        cast(b, mean, dtypes.FLOAT32),
        cast(b, inverse, dtypes.FLOAT32),
        cast(b, total, dtype_of(x)),
    )


@op("SkipLayerNormalization", domain=DOMAIN)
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
    return _skip_norm(b, x, skip, scale, shift, bias, epsilon, ctx, center=1)


@op("SkipSimplifiedLayerNormalization", domain=DOMAIN)
def skip_rms_norm(
    b: Builder, x: Value, skip: Value, scale: Value, bias: Value = None, *, epsilon: float = 1e-12, ctx: Context
) -> tuple[Value, ...]:
    return _skip_norm(b, x, skip, scale, None, bias, epsilon, ctx, center=0)


@op("SimplifiedLayerNormalization")  # onnxruntime puts it in the default domain
def simplified_layer_norm(
    b: Builder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, ctx: Context
) -> tuple[Value, Value]:
    axes, x = list(range(axis_of(axis, x.ndim), x.ndim)), widen(b, x)
    y = _norm(b, x, scale, None, axes, epsilon, center=0)
    check_shape("the input, once scaled,", y, x.shape)
    inverse = b.Reciprocal(deviation(b, x, axes, epsilon)) if any(ctx.node.outputs[1:]) else None
    return cast(b, y, dtype_of(scale)), cast(b, inverse, dtypes.from_code(stash_type))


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
        lengths = b.ReduceSum(cast(b, b.Equal(mask, like(1, mask)), np.dtype(np.int32)), [1], keepdims=0)
    return _norm(b, total, scale, shift, [-1], epsilon, center=1), lengths, total


@op("EmbedLayerNormalization", domain=DOMAIN)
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
    y, lengths, total = embed(
        b,
        ids,
        segments,
        positions,
        mask,
        [word_table, position_table, segment_table],
        scale,
        shift,
        epsilon,
        lambda _, rows: widen(b, rows),
    )
    return cast(b, y, dtype_of(word_table)), lengths, cast(b, total, dtype_of(word_table))


@op("Gelu", "BiasGelu", "FastGelu", domain=DOMAIN)
def bias_gelu(b: Builder, x: Value, bias: Value = None, *, ctx: Context) -> Value:
    check_shape("bias", bias, x.shape[-1:])
    return b.Gelu(add_bias(b, x, bias), approximate="tanh" if ctx.node.op == "FastGelu" else "none")


@op("QuickGelu", domain=DOMAIN)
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
    y = b.MatMul(widen(b, left), widen(b, right))  # half precision may hold neither this nor alpha
    return cast(b, b.Mul(y, like(alpha, y)), dtype_of(left))


def _activate(b: Builder, x: Value, name: str, attrs: dict[str, float]) -> Value:
    return getattr(b, name)(x, **attrs) if name else x


@op("FusedGemm", domain=DOMAIN)
def fused_gemm(
    b: Builder,
    left: Value,
    right: Value,
    addend: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = b.Gemm(left, right, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activate(
        b,
        y,
        activation,
        {key: value for key, value in given.items() if value is not None and key in _ACTIVATIONS.get(activation, ())},
    )


@op("FusedConv", domain=DOMAIN)
def fused_conv(
    b: Builder,
    x: Value,
    weight: Value,
    bias: Value = None,
    residual: Value = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attrs: Any,
) -> Value:
    y = b.Conv(x, weight, bias, **attrs)
    check_shape("Z", residual, y.shape)
    y = add_bias(b, y, residual)
    if activation == "Clip":
        return b.Clip(y, *(like(bound, y) for bound in activation_params))
    return _activate(b, y, activation, dict(zip(_ACTIVATIONS.get(activation, ()), activation_params)))
