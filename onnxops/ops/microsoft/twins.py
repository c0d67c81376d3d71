"""onnxruntime's own spellings of standard ops, most of them older than the standard's, and two from numpy."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import numpy as np

from ...consts import Const
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import OPS, host_op, op
from .. import index, pad, sample  # noqa: F401
from ..generate import range_, range_shape
from ..lib.common import check_shape
from ..lib.primitives import dtype_of
from ..lib.window import Convolution, Pooling, TransposedConvolution
from ..select import unique
from .fused import DOMAIN, channels_first

for _name in ("GridSample", "Trilu", "GatherND", "Pad"):  # each is the newest version of the standard op
    OPS[DOMAIN, _name][1] = OPS["", _name][max(OPS["", _name])]


@op("MatMulInteger16", domain=DOMAIN)
def matmul_integer_16(b: Builder, left: Value, right: Value) -> Value:
    wide = np.dtype(np.uint32 if dtype_of(left) == dtype_of(right) == np.uint16 else np.int32)
    return b.MatMul(b.cast(left, wide), b.cast(right, wide))


@op("ExpandDims", domain=DOMAIN)
def expand_dims(b: Builder, x: Value, axis: Const[int]) -> Value:
    return b.Unsqueeze(x, [axis])


@op("ConvTransposeWithDynamicPads", domain=DOMAIN)
def conv_transpose(
    b: Builder,
    x: Value,
    weight: Value,
    borders: Const[list[int] | None] = None,
    bias: Value = None,
    *,
    attrs: TransposedConvolution,
) -> Value:
    attrs = replace(attrs, pads=list(map(int, borders))) if borders else attrs
    return b.ConvTranspose(x, weight, bias, **vars(attrs))


@op("QLinearConv", domain=DOMAIN)
def quantized_conv(b: Builder, x: Value, *operands: Value, channels_last: int = 0, attrs: Convolution) -> Value:
    return channels_first(b, lambda x: b.QLinearConv(x, *operands, **vars(attrs)), x, channels_last)


@op("NhwcMaxPool", domain=DOMAIN)
def max_pool(b: Builder, x: Value, *, attrs: Pooling) -> Value:
    return channels_first(b, lambda x: b.MaxPool(x, **vars(attrs)), x, channels_last=1)


@host_op("Range", domain=DOMAIN, shape=range_shape)
def steps(start: Const[np.ndarray], limit: Const[np.ndarray], delta: Const[np.ndarray | None] = None) -> np.ndarray:
    return range_(start, limit, np.ones((), start.dtype) if delta is None else delta)


@op("Unique", domain=DOMAIN, reads_values=True, typed_like=(0, None))
def unique_in_order(x: Value) -> tuple[Value, ...]:
    check_shape("the input", x, [None])
    values, _, places, counts = unique(x, sorted=0)
    return values, places, counts


@host_op("Inverse", domain=DOMAIN)
def inverse(x: np.ndarray) -> np.ndarray:
    return np.linalg.inv(x.astype(np.float64)).astype(x.dtype)


@host_op("CDist", domain=DOMAIN)
def distances(
    left: np.ndarray, right: np.ndarray, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> np.ndarray:
    """As a product, in float64: in float32 the distance of two close points would cancel."""
    check_shape("A", left, [None, None])
    check_shape("B", right, [None, left.shape[1]])
    rows, columns = left.astype(np.float64), right.astype(np.float64).T
    squares = np.maximum((rows * rows).sum(1, keepdims=True) - 2 * rows @ columns + (columns * columns).sum(0), 0)
    return (np.sqrt(squares) if metric == "euclidean" else squares).astype(left.dtype)
