"""Matrix products and determinants."""

from __future__ import annotations

import numpy as np

from ..parse.dtypes import FLOAT64
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..registry import Attributes, op
from ..shapes.equations import Equations, Known
from ..shapes.rules import broadcast_known
from .cast import convert
from .lib.common import check_shape, in_float32, in_range
from .lib.elementwise import equal, where
from .lib.primitives import beside, dtype_of, filled, positions, product, stored
from .math import absolute
from .shape import broadcast_shapes


def matmul_shape(e: Equations, node: Node, a: Known, b: Known, *_: Known) -> Known:
    e.equate(a[-1], b[-2])
    if a.shape is None or len(a.shape) == 1:
        return Known(width=b.dims[-1])
    return Known((*broadcast_known(e, Known(a.shape[:-2]), Known(tuple(b.dims[:-2]))).dims, a[-2], b[-1]))


@op("MatMul", rereads=True, symbolic=False, shape=matmul_shape)
def matmul(a: Value, b: Value) -> Value:
    if dtype_of(a) != dtype_of(b):
        raise TypeError("the inputs differ in type")
    if not a.ndim or not b.ndim:
        raise ValueError("an input is a scalar")
    if a.shape[-1] != (inner := b.shape[-min(b.ndim, 2)]):
        raise ValueError(f"the inner sizes {a.shape[-1]} and {inner} differ")
    broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return product(a, b)


class Scaling(Attributes):
    """Gemm's attributes: it computes alpha A B + beta C."""

    alpha: float = 1.0
    beta: float = 1.0
    transA: int = 0
    transB: int = 0


def _gemm_shape(e: Equations, node: Node, a: Known, b: Known, *_: Known) -> Known:
    def read(x: Known, flag: str) -> Known:
        return Known((*x.dims[:-2], x[-1], x[-2])) if node.attrs.get(flag) else x

    return matmul_shape(e, node, read(a, "transA"), read(b, "transB"))


@op("Gemm", shape=_gemm_shape)
@in_float32
def gemm(b: Builder, left: Value, right: Value, c: Value = None, *, attrs: Scaling, broadcast: int = 0) -> Value:
    alpha, beta = attrs.alpha, attrs.beta
    whole = dtype_of(left).kind in "iu" and all(factor == int(factor) for factor in (alpha, beta))
    dtype = FLOAT64 if dtype_of(left).kind in "iu" and not whole else dtype_of(left)

    def scaled(x: Value, factor: float) -> Value:
        return convert(x, dtype) if factor == 1 else b.Mul(convert(x, dtype), np.array(factor).astype(dtype))

    if right.ndim != 2:
        raise ValueError("B must be a matrix")
    if attrs.transA and left.ndim > 1:
        left = b.Transpose(left, perm=[*range(left.ndim - 2), -1, -2])
    # As for a MatMul node, a lazy library may fuse with the work before it; `b.MatMul` would store its inputs first.
    result = scaled(matmul(left, b.Transpose(right) if attrs.transB else right), alpha)
    if c is not None and broadcast_shapes(result.shape, c.shape) != tuple(result.shape):
        raise ValueError(f"C does not broadcast to {list(result.shape)}")
    return convert(b.Add(result, scaled(c, beta)) if c is not None and beta else result, dtype_of(left))


@op("GroupedMatMul")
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


def check_square(x: Value) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("the input must hold square matrices")


@op("Det", symbolic=False)
@in_float32
def det(b: Builder, x: Value) -> Value:
    """By Gaussian elimination."""
    check_square(x)
    if 0 in x.shape:
        return filled(x, x.shape[:-2], beside(x, 1, dtype_of(x)))
    rows, factors = x.ndim - 2, []
    while x.shape[-1] > 1:  # swap the row with the largest first element to the top, and eliminate with it
        best = b.ArgMax(absolute(x[..., :1]), axis=rows)
        chosen = equal(positions(x, x.shape[rows], rows, x.ndim), best)
        top = b.ReduceSum(where(chosen, x, 0), [rows])
        pivot, others = top[..., :1], where(chosen, x[..., :1, :], x)[..., 1:, :]
        factors.append(where(equal(best, 0), pivot, -pivot))
        x = stored(others[..., 1:] - others[..., :1] / where(equal(pivot, 0), 1, pivot) * top[..., 1:])
    for factor in factors:
        x = x * factor
    return x.reshape(x.shape[:-2])
