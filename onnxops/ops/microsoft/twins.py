"""onnxruntime's own spellings of standard ops, most of them older than the standard's, and two from numpy."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...consts import Const
from ...parse.graph import Value
from ...registry import host_op, lacks, op
from ...tensors.builder import Builder
from ..index import gather_nd, trilu
from ..lib.composite import cast, check_shape
from ..lib.primitives import dtype_of
from ..pad import pad
from ..sample import grid_sample
from ..select import unique
from ..shape import range_
from .fused import DOMAIN, channels_first, other_than

lacks("CDist", DOMAIN, **other_than(metric=["sqeuclidean", "euclidean"]))
op("GridSample", domain=DOMAIN)(grid_sample)
op("Trilu", domain=DOMAIN)(trilu)
op("GatherND", domain=DOMAIN)(gather_nd)
op("Pad", domain=DOMAIN, symbolic=False)(pad)


@op("MatMulInteger16", domain=DOMAIN)
def matmul_integer_16(b: Builder, left: Value, right: Value) -> Value:
    wide = np.dtype(np.uint32 if dtype_of(left) == dtype_of(right) == np.uint16 else np.int32)
    return b.MatMul(cast(b, left, wide), cast(b, right, wide))


@op("ExpandDims", domain=DOMAIN)
def expand_dims(b: Builder, x: Value, axis: Const[int]) -> Value:
    return b.Unsqueeze(x, [axis])


@op("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose(
    b: Builder, x: Value, weight: Value, pads: Const[list[int] | None] = None, bias: Value = None, **attrs: Any
) -> Value:
    return b.ConvTranspose(x, weight, bias, **attrs, **({"pads": [int(size) for size in pads]} if pads else {}))


@op("QLinearConv", domain=DOMAIN)
def quantized_conv(b: Builder, x: Value, *operands: Value, channels_last: int = 0, **attrs: Any) -> Value:
    return channels_first(b, lambda x: b.QLinearConv(x, *operands, **attrs), x, channels_last)


@op("NhwcMaxPool", domain=DOMAIN)
def max_pool(b: Builder, x: Value, **attrs: Any) -> Value:
    return channels_first(b, lambda x: b.MaxPool(x, **attrs), x, channels_last=1)


@host_op("Range", domain=DOMAIN)
def steps(start: Const[np.ndarray], limit: Const[np.ndarray], delta: Const[np.ndarray | None] = None) -> np.ndarray:
    return range_(start, limit, np.ones((), start.dtype) if delta is None else delta)


@op("Unique", domain=DOMAIN, reads_values=True)
def unique_in_order(x: Value) -> tuple[Value, ...]:
    check_shape("the input", x, [None])
    values, _, places, counts = unique(x, sorted=0)
    return values, places, counts


@host_op("Inverse", domain=DOMAIN)
def inverse(x: np.ndarray) -> np.ndarray:
    return np.linalg.inv(x.astype(np.float64)).astype(x.dtype)


@host_op("CDist", domain=DOMAIN)
def distances(left: np.ndarray, right: np.ndarray, *, metric: str = "sqeuclidean") -> np.ndarray:
    """As a product, in float64: in float32 the distance of two close points would cancel."""
    check_shape("A", left, [None, None])
    check_shape("B", right, [None, left.shape[1]])
    rows, columns = left.astype(np.float64), right.astype(np.float64).T
    squares = np.maximum((rows * rows).sum(1, keepdims=True) - 2 * rows @ columns + (columns * columns).sum(0), 0)
    return (np.sqrt(squares) if metric == "euclidean" else squares).astype(left.dtype)
