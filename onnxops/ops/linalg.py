"""Matrix products and determinants."""

from __future__ import annotations

import math

import numpy as np
from tinygrad import Tensor

from ..core.builder import Builder
from ..core.dtypes import FLOAT64
from ..core.graph import Value
from ..core.registry import both, composite, host_op, op
from .cast import convert, widen
from .lib.common import dtype_of, in_float32
from .lib.composite import check_shape, in_range
from .lib.either import positions
from .reduce import total
from .shape import broadcast_shapes

_LARGEST_DET = 8  # elimination takes a few kernels for each row, so larger matrices go to the host
_LONGEST_SUM = 2**16  # terms; summing a product in blocks takes memory, so it starts later than for a reduction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] <= _LONGEST_SUM:
        return a.dot(b, dtype=a.dtype)
    b = b.transpose(-1, -2) if b.ndim > 1 else b
    products = a.unsqueeze(-2) * b.unsqueeze(-3) if min(a.ndim, b.ndim) > 1 else a * b
    return total(products, (products.ndim - 1,)).squeeze(-1)


@both("MatMul", rereads=True)
def matmul(a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        raise TypeError("the inputs differ in type")
    if not a.ndim or not b.ndim:
        raise ValueError("an input is a scalar")
    if a.shape[-1] != (inner := b.shape[-min(b.ndim, 2)]):
        raise ValueError(f"the inner sizes {a.shape[-1]} and {inner} differ")
    broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = widen(a), widen(b)
    return convert(_dot(left, right) if isinstance(a, Tensor) else left @ right, dtype_of(a))


@composite("Gemm")
@in_float32
def gemm(
    b: Builder,
    left: Value,
    right: Value,
    c: Value = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    broadcast: int = 0,
) -> Value:
    whole = dtype_of(left).kind in "iu" and all(factor == int(factor) for factor in (alpha, beta))
    dtype = FLOAT64 if dtype_of(left).kind in "iu" and not whole else dtype_of(left)

    def scaled(x: Value, factor: float) -> Value:
        return convert(x, dtype) if factor == 1 else b.Mul(convert(x, dtype), np.array(factor).astype(dtype))

    if right.ndim != 2:
        raise ValueError("B must be a matrix")
    if transA and left.ndim > 1:
        left = b.Transpose(left, perm=[*range(left.ndim - 2), -1, -2])
    # As for a MatMul node, tinygrad may fuse with the work before it; `b.MatMul` would store its inputs first.
    multiply = matmul if isinstance(left, Tensor) and isinstance(right, Tensor) else b.MatMul
    result = scaled(multiply(left, b.Transpose(right) if transB else right), alpha)
    if c is not None and broadcast_shapes(result.shape, c.shape) != tuple(result.shape):
        raise ValueError(f"C does not broadcast to {list(result.shape)}")
    return convert(b.Add(result, scaled(c, beta)) if c is not None and beta else result, dtype_of(left))


@composite("GroupedMatMul")
@in_float32
def grouped_matmul(
    b: Builder, x: Value, weights: Value, groups: Value, bias: Value = None, *, transB: int = 0
) -> Value:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or groups.shape[0] != x.shape[0]:
        raise ValueError("the shapes must be [M, K], [G, K, N] and [M, S]")
    weights = b.Transpose(weights, perm=[0, 2, 1]) if transB else weights
    check_shape("the bias", bias, weights.shape[::2])
    groups = in_range(b, groups, weights.shape[0], "group")
    result = b.Squeeze(b.MatMul(b.Unsqueeze(x, [1, 2]), b.Gather(weights, groups)), [2])
    return result if bias is None else b.Add(result, b.Gather(bias, groups))


def _check_square(x: Value) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("the input must hold square matrices")


@op("Det")
@in_float32
def det(x: Tensor) -> Value:
    _check_square(x)
    if x.shape[-1] > _LARGEST_DET or not x.numel():
        return NotImplemented
    rows, factors = x.ndim - 2, []
    while x.shape[-1] > 1:  # swap the row with the largest first element to the top, and eliminate with it
        best = x.isnan().where(math.inf, x.abs())[..., :1].argmax(rows, keepdim=True)
        chosen = positions(x, int(x.shape[rows]), rows, x.ndim).eq(best)
        top = total(chosen.where(x, 0), (rows,))
        pivot, others = top[..., :1], chosen.where(x[..., :1, :], x)[..., 1:, :]
        factors.append(best.eq(0).where(pivot, -pivot))
        x = (others[..., 1:] - others[..., :1] / pivot.eq(0).where(1, pivot) * top[..., 1:]).contiguous()
    for factor in factors:
        x = x * factor
    return x.reshape(x.shape[:-2])


@host_op("Det")
def det_array(x: np.ndarray) -> np.ndarray:
    _check_square(x)
    return np.linalg.det(widen(x)).astype(x.dtype)
