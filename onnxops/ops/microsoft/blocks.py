"""onnxruntime's ops on weights that are quantized in blocks.

A byte may pack several elements: lowest bits first, but for MatMulBnb4.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from ...parse import dtypes
from ...parse.graph import Node, Value
from ...primitives.builder import Builder
from ...registry import Attributes, host_op, op
from ...shapes.equations import UNKNOWN, Equations, Known
from ..cast import widen
from ..lib.common import axis_of, check_shape, in_float32, like
from ..lib.primitives import dtype_of
from .fused import DOMAIN, add_bias

# What each 4-bit code of bitsandbytes stands for, by `quant_type`: FP4, then NF4.
_BNB4_LEVELS = np.array(
    [
        [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
        [
            -1,
            -0.6961928,
            -0.52507305,
            -0.3949175,
            -0.28444138,
            -0.18477343,
            -0.091050036,
            0,
            0.0795803,
            0.1609302,
            0.2461123,
            0.33791524,
            0.44070983,
            0.562617,
            0.72295684,
            1,
        ],
    ],
    np.float32,
)


def _shifts(bits: int) -> np.ndarray:
    if bits not in (2, 4, 8):
        raise ValueError(f"bits must be 2, 4 or 8, got {bits}")
    return np.arange(0, 8, bits, dtype=np.uint8)


def as_floats(b: Builder, x: Value, bits: int) -> Value:
    """The fields of each byte, along the last axis."""
    if bits != 8:
        fields = b.BitwiseAnd(b.BitShift(b.Unsqueeze(x, [-1]), _shifts(bits), direction="RIGHT"), np.uint8(2**bits - 1))
        x = b.Reshape(fields, [*x.shape[:-1], x.shape[-1] * 8 // bits], allowzero=1)
    return b.cast(x, dtypes.FLOAT32)


class Blocks(Attributes):
    """MatMulNBits's attributes. Each of the N columns has K weights, with a scale for each block of them."""

    K: int
    N: int
    block_size: int
    bits: int = 4
    accuracy_level: int = 0
    weight_prepacked: Literal[0] = 0


def _product_shape(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    sizes = node.attrs["K"], node.attrs["N"]
    depth, width = sizes if node.attrs.get("transB", 1) else sizes[::-1]
    e.equate(x[-1], depth)
    return x.with_width(width)


@op("MatMulNBits", domain=DOMAIN, shape=_product_shape)
@in_float32
def matmul_n_bits(
    b: Builder,
    x: Value,
    weight: Value,
    scales: Value,
    zeros: Value = None,
    groups: Value = None,
    bias: Value = None,
    *,
    attrs: Blocks,
) -> Value:
    """`accuracy_level` only permits rounding `x`, which this form never does."""
    K, N, block_size, bits = attrs.K, attrs.N, attrs.block_size, attrs.bits
    if math.prod(weight.shape) == 0 and x.shape[-1] == K:  # an omitted projection, such as an adapter's
        check_shape("bias", bias, [N])
        return add_bias(b, b.Expand(like(0, x), [*x.shape[:-1], N]), bias)
    blocks = -(-K // max(block_size, 1))
    sizes = x.shape[-1], math.prod(weight.shape) * len(_shifts(bits)), math.prod(scales.shape)
    if sizes != (K, N * blocks * block_size, N * blocks):
        raise ValueError(f"the shapes do not fit K={K} and N={N} in blocks of {block_size} with {bits} bits")
    check_shape("g_idx", groups, [K], [blocks * block_size])
    check_shape("bias", bias, [N])

    def rows(values: Value, count: int) -> Value:
        values = b.Reshape(values, [N, -1])
        return b.Slice(as_floats(b, values, bits) if dtype_of(values) == np.uint8 else values, [0], [count], [1])

    def spread(values: Value) -> Value:
        if groups is not None:
            return b.Gather(rows(values, blocks), b.Slice(groups, [0], [K]), axis=1)
        return rows(b.Expand(b.Unsqueeze(rows(values, blocks), [2]), [block_size]), K)

    if zeros is not None:
        each = -(-blocks * bits // 8) if dtype_of(zeros) == np.uint8 else blocks
        check_shape("zero_points", b.Reshape(zeros, [-1]), [N * each])
    centered = b.Sub(rows(weight, K), np.float32(2 ** (bits - 1)) if zeros is None else spread(zeros))
    return add_bias(b, b.MatMul(x, b.Transpose(b.Mul(centered, spread(scales)))), bias)


@host_op("BlockCodes", domain="onnxops")
def block_codes(values: np.ndarray, *, bits: int, multiple: int) -> np.ndarray:
    """The columns of an integer matrix as the packed, unsigned rows that MatMulNBits takes, padded to `multiple`."""
    offset = 0 if values.dtype.name.startswith("u") else 2 ** (bits - 1)
    codes = np.pad(
        values.astype(np.uint8) if not offset else values.astype(np.int8).view(np.uint8) + np.uint8(offset),
        [(0, -len(values) % multiple), (0, 0)],
    )
    packed = np.bitwise_or.reduce(codes.reshape(-1, 8 // bits, codes.shape[1]) << _shifts(bits)[:, None], axis=1)
    return np.ascontiguousarray(packed.T)


@op("MatMulBnb4", domain=DOMAIN, shape=_product_shape)
def matmul_bnb4(
    b: Builder,
    x: Value,
    codes: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run through the flattened [N, K] weight. Compiled, it folds into a matrix of floats."""
    if min(K, N, block_size) < 1:
        raise ValueError("K, N and block_size must be positive")
    blocks, count = -(-N * K // block_size), -(-N * K // 2)
    codes, scales = b.Reshape(codes, [-1]), b.Reshape(scales, [-1])
    check_shape("B", codes, [count])
    check_shape("absmax", scales, [blocks])
    pairs = _BNB4_LEVELS[quant_type][np.stack(np.divmod(np.arange(256), 16), axis=1)]
    levels = b.Reshape(b.Gather(pairs, b.cast(codes, np.dtype(np.int32))), [-1])
    if spare := blocks * block_size - 2 * count:
        levels = b.Pad(levels, [0, spare])
    values = b.Mul(b.Reshape(levels, [blocks, block_size]), b.Unsqueeze(widen(scales), [1]))
    weight = b.cast(b.Reshape(b.Slice(b.Reshape(values, [-1]), [0], [N * K]), [N, K]), dtype_of(scales))
    weight = b.cast(weight, dtype_of(x))
    return b.MatMul(x, b.Transpose(weight) if transB else weight)


def _check_blocks(
    b: Builder, table: Value, scales: Value, zeros: Value, blocked: int, block_size: int, per_byte: int
) -> None:
    sizes = [*table.shape[:-1], table.shape[-1] * per_byte]
    sizes[blocked] = (sizes[blocked] + block_size - 1) // block_size if block_size else 1
    if dtypes.is_float(dtype_of(table)):  # one scale may then serve a whole axis that is not in blocks
        sizes = [1 if axis != blocked and scales.shape[axis] == 1 else size for axis, size in enumerate(sizes)]
    check_shape("scales", scales, sizes)
    check_shape("zero_points", zeros, [*scales.shape[:-1], (scales.shape[-1] + per_byte - 1) // per_byte])


def _embedding_shape(e: Equations, node: Node, x: Known, indices: Known, *_: Known) -> Known:
    return UNKNOWN if node.attrs.get("gather_axis") else Known((*indices.dims, *[None] * (len(x.dims) - 1)))


@op("GatherBlockQuantized", domain=DOMAIN, shape=_embedding_shape, typed_like=(2,))
def gather_block_quantized(
    b: Builder,
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """An index out of range gives zeros, as its schema says."""
    axis, blocked = axis_of(gather_axis, table.ndim), axis_of(quantize_axis, table.ndim)
    default_zero = 2 ** (bits - 1)
    if dtype_of(table) != np.uint8:  # the narrow types hold one element each, and are widened to one that kernels read
        native = dtypes.FLOAT16 if dtypes.is_float(dtype_of(table)) else np.dtype(np.int8)
        table, zeros, bits, default_zero = b.cast(table, native), b.cast(zeros, native), 8, 0
    elif bits != 8 and axis in (blocked, table.ndim - 1):
        raise ValueError("cannot gather along an axis that is packed or quantized")
    _check_blocks(b, table, scales, zeros, blocked, block_size, 8 // bits)
    count, indices = table.shape[axis], b.cast(indices, dtypes.INT64)
    indices = b.Where(b.Less(indices, 0), b.Add(indices, count), indices)
    valid = b.And(b.GreaterOrEqual(indices, 0), b.Less(indices, count))
    indices = b.Where(valid, indices, 0)
    values = as_floats(b, b.Gather(table, indices, axis=axis), bits)

    def for_each_value(per_block: Value, packing: int) -> Value:
        if axis == blocked:
            return as_floats(b, b.Gather(per_block, b.Div(indices, block_size or count), axis=axis), packing)
        chosen = b.Gather(per_block, b.Mul(indices, int(per_block.shape[axis] != 1)), axis=axis)
        moved = blocked if blocked < axis else blocked + indices.ndim - 1
        size = values.shape[moved]
        return b.Gather(as_floats(b, chosen, packing), b.Div(b.Range(0, size, 1), block_size or size), axis=moved)

    centered = b.Sub(values, like(default_zero, values) if zeros is None else for_each_value(zeros, bits))
    y = b.Mul(centered, for_each_value(scales, 8))
    valid = b.Reshape(valid, [*valid.shape, *[1] * (table.ndim - 1 - axis)], allowzero=1)
    return b.cast(b.Where(valid, y, like(0, y)), dtype_of(scales))
