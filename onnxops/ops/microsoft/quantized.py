"""onnxruntime's ops on 8-bit activations. Each is a standard op between a dequantization and a quantization."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ...parse import dtypes
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import op
from ...shapes.rules import same_shape
from ..cast import widen
from ..lib.common import axis_of, check_shape, like
from ..lib.primitives import dtype_of
from ..linalg import matmul_shape
from ..recurrent import Recurrence, recurrent_shape
from .fused import DOMAIN, add_bias, channels_first, embed


def _scalar(b: Builder, value: Value) -> Value:
    """Exporters give a single scale or zero point the shape [1] as often as []."""
    return b.Reshape(value, []) if value is not None and value.ndim and math.prod(value.shape) == 1 else value


def _paired(b: Builder, scale: Value, zero: Value) -> tuple[Value, Value]:
    scale, zero = _scalar(b, scale), _scalar(b, zero)
    check_shape("the zero point", zero, scale.shape)
    return scale, zero


@op("DequantizeLinear", domain=DOMAIN, shape=same_shape, typed_like=(1,))
def dequantize(b: Builder, x: Value, scale: Value, zero: Value = None, *, axis: int = 1) -> Value:
    return b.DequantizeLinear(x, *_paired(b, scale, zero), axis=axis)


@op("QuantizeLinear", domain=DOMAIN, shape=same_shape, typed_like=(None,))
def quantize(b: Builder, x: Value, scale: Value, zero: Value = None, *, axis: int = 1) -> Value:
    return b.QuantizeLinear(x, *_paired(b, scale, zero), axis=axis)


def _single(b: Builder, value: Value) -> Value:
    """A scale or a zero point that must hold for a whole tensor."""
    check_shape("a scale or zero point", value, [], [1])
    return _scalar(b, value)


def _restore(b: Builder, x: Value, scale: Value, zero: Value) -> Value:
    return b.DequantizeLinear(x, _single(b, scale), _single(b, zero))


def _quantize_like(b: Builder, y: Value, scale: Value, zero: Value, x: Value) -> Value:
    return b.QuantizeLinear(y, _single(b, scale), like(0, x) if zero is None else _single(b, zero))


@op("MatMulIntegerToFloat", domain=DOMAIN, shape=matmul_shape, typed_like=(2,))
def matmul_integer_to_float(
    b: Builder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value = None,
    right_zero: Value = None,
    bias: Value = None,
) -> Value:
    check_shape("bias", bias, right.shape[-1:] if right.ndim > 1 else [1])
    sums = b.cast(b.MatMulInteger(left, right, _scalar(b, left_zero), _scalar(b, right_zero)), dtypes.FLOAT32)
    scale = b.Mul(_scalar(b, widen(left_scale)), _scalar(b, widen(right_scale)))
    y = b.Mul(sums, scale)
    check_shape("the scaled product", y, sums.shape)
    return b.cast(add_bias(b, y, bias), dtype_of(left_scale))


@op("DynamicQuantizeMatMul", domain=DOMAIN, shape=matmul_shape)
def dynamic_quantize_matmul(
    b: Builder, x: Value, weight: Value, weight_scale: Value, weight_zero: Value = None, bias: Value = None
) -> Value:
    quantized, scale, zero = b.DynamicQuantizeLinear(widen(x), outputs=3)
    return b.cast(
        matmul_integer_to_float(b, quantized, weight, scale, weight_scale, zero, weight_zero, bias), dtype_of(x)
    )


@op("QGemm", domain=DOMAIN)
def quantized_gemm(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    addend: Value = None,
    y_scale: Value = None,
    y_zero: Value = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    check_shape("A", left, [None, None])
    check_shape("B", right, [None, None])
    right_scale, right_zero = _paired(b, right_scale, right_zero)
    rows, columns = b.Transpose(left) if transA else left, b.Transpose(right) if transB else right
    sums = b.MatMulInteger(rows, columns, _single(b, left_zero), right_zero)
    check_shape("b_scale", right_scale, [], [right.shape[0 if transB else 1]])
    scale = b.Mul(b.Mul(_single(b, left_scale), like(alpha, left_scale)), right_scale)
    y = b.Mul(b.cast(add_bias(b, sums, addend), dtypes.FLOAT32), scale)
    check_shape("the product plus C", y, sums.shape)
    return y if y_scale is None else _quantize_like(b, y, y_scale, y_zero, left)


@op("DynamicQuantizeLSTM", domain=DOMAIN, shape=recurrent_shape)
def dynamic_quantize_lstm(
    b: Builder,
    x: Value,
    weight: Value,
    recurrence: Value,
    bias: Value,
    lengths: Value,
    hidden: Value,
    cell: Value,
    peepholes: Value,
    weight_scale: Value,
    weight_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    attrs: Recurrence,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    """Only the weights are quantized here. onnxruntime also rounds each step's inputs to 8 bits."""

    def restored(values: Value, scale: Value, zero: Value) -> Value:
        check_shape("a weight's scale", scale, values.shape[:1], values.shape[::2])
        check_shape("a weight's zero point", zero, values.shape[:1], values.shape[::2])
        values, zero = b.cast(values, dtypes.FLOAT32), b.cast(zero, dtypes.FLOAT32)
        scale, zero = (b.Reshape(part, [values.shape[0], 1, -1]) for part in (scale, zero))
        return b.Transpose(b.Mul(b.Sub(values, zero), scale), perm=[0, 2, 1])

    w, r = restored(weight, weight_scale, weight_zero), restored(recurrence, recurrence_scale, recurrence_zero)
    return b.LSTM(x, w, r, bias, lengths, hidden, cell, peepholes, outputs=3, input_forget=input_forget, **vars(attrs))


@op("QEmbedLayerNormalization", domain=DOMAIN)
def quantized_embed_layer_norm(
    b: Builder,
    ids: Value,
    segments: Value,
    word_table: Value,
    position_table: Value,
    segment_table: Value,
    gamma: Value,
    beta: Value,
    mask: Value,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    """Only the rows that are read become floats, so the tables stay small."""
    parameters = [(word_scale, word_zero), (position_scale, position_zero), (segment_scale, segment_zero)]
    gamma, beta = _restore(b, gamma, gamma_scale, gamma_zero), _restore(b, beta, beta_scale, beta_zero)
    tables = [word_table, position_table, segment_table]
    return embed(
        b, ids, segments, None, mask, tables, gamma, beta, epsilon, lambda at, rows: _restore(b, rows, *parameters[at])
    )[:2]


def _register_binary(name: str) -> None:
    @op(f"QLinear{name}", domain=DOMAIN)
    def binary(
        b: Builder,
        left: Value,
        left_scale: Value,
        left_zero: Value,
        right: Value,
        right_scale: Value,
        right_zero: Value,
        y_scale: Value,
        y_zero: Value = None,
    ) -> Value:
        y = getattr(b, name)(_restore(b, left, left_scale, left_zero), _restore(b, right, right_scale, right_zero))
        return _quantize_like(b, y, y_scale, y_zero, left)


def _register_unary(name: str, compute: Callable[..., Value]) -> None:
    @op(f"QLinear{name}", domain=DOMAIN)
    def unary(
        b: Builder, x: Value, x_scale: Value, x_zero: Value, y_scale: Value, y_zero: Value = None, **attrs: Any
    ) -> Value:
        return _quantize_like(b, compute(b, _restore(b, x, x_scale, x_zero), **attrs), y_scale, y_zero, x)


def _softmax(b: Builder, x: Value, *, opset: int, axis: int = -1) -> Value:
    if opset >= 13:
        return b.Softmax(x, axis=axis)
    return b.Reshape(b.Softmax(b.Flatten(x, axis=axis_of(axis, x.ndim)), axis=1), list(x.shape), allowzero=1)


def _pool(name: str) -> Callable[..., Value]:
    def pool(b: Builder, x: Value, *, channels_last: int = 0, **attrs: Any) -> Value:
        return channels_first(b, lambda x: getattr(b, name)(x, **attrs), x, channels_last)

    return pool


_register_binary("Add")
_register_binary("Mul")
_register_unary("Sigmoid", lambda b, x: b.Sigmoid(x))
_register_unary("LeakyRelu", lambda b, x, alpha=0.01: b.LeakyRelu(x, alpha=alpha))
_register_unary("Softmax", _softmax)
_register_unary("AveragePool", _pool("AveragePool"))
_register_unary("GlobalAveragePool", _pool("GlobalAveragePool"))


@op("QLinearConcat", domain=DOMAIN)
def quantized_concat(b: Builder, y_scale: Value, y_zero: Value, *triples: Value, axis: int) -> Value:
    parts = [_restore(b, *triples[start : start + 3]) for start in range(0, len(triples), 3)]
    return _quantize_like(b, b.Concat(*parts, axis=axis), y_scale, y_zero, triples[0])


@op("QLinearWhere", domain=DOMAIN)
def quantized_where(
    b: Builder,
    condition: Value,
    x: Value,
    x_scale: Value,
    x_zero: Value,
    y: Value,
    y_scale: Value,
    y_zero: Value,
    z_scale: Value,
    z_zero: Value,
) -> Value:
    chosen = b.Where(condition, _restore(b, x, x_scale, x_zero), _restore(b, y, y_scale, y_zero))
    return _quantize_like(b, chosen, z_scale, z_zero, x)
