"""Products by constant weights that are stored in half precision, as a matrix [inner, columns]. Sums are in float32.

Results have their columns last in memory, so a convolution's channels stay last from layer to layer.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor

from ..ops.lib.primitives import dtype_of
from ..ops.lib.window import Convolution
from ..parse.dtypes import BY_NAME, FLOAT16
from ..parse.graph import Value
from ..registry import host_op, op
from ..tensors import tiny

_TILE = 16  # rows, columns and terms: every tensor core of tinygrad's divides it


@host_op("HalfMatrix", domain="onnxops")
def half_matrix(w: np.ndarray, *, transposed: int, stored: str) -> np.ndarray:
    """From [inner, columns]; or if `transposed`, from [columns, channels, *taps], with the channels innermost."""
    matrix = np.moveaxis(w, 1, -1).reshape(len(w), -1).T if transposed else w
    packed = matrix.astype(BY_NAME[stored], order="C")
    if packed.dtype == FLOAT16 and np.isinf(packed).sum() > np.isinf(w).sum():
        raise ValueError("a weight is too large for float16: use precision='bfloat16'")
    return packed


@op("HalfMatMul", domain="onnxops", symbolic=False, on_arrays=False)
def half_matmul(x: Tensor, w: Tensor, bias: Tensor | None = None, *, dtype: str) -> Tensor:
    if dtype_of(x).name != dtype or x.shape[-1:] != w.shape[:1] or not x.numel():
        raise ValueError("the input does not fit the weights, or is empty")
    return _finished(_product(x, w, 1), x.shape[:-1], bias, x)


@op("HalfConv", domain="onnxops", symbolic=False, on_arrays=False)
def half_conv(
    x: Tensor, w: Tensor, bias: Tensor | None = None, *, dtype: str, shape: list[int], attrs: Convolution
) -> Tensor:
    """`shape` is that of the weights before they were packed."""
    window = attrs.window(x.shape, shape)
    if dtype_of(x).name != dtype or not x.numel() or not all(axis.output for axis in window):
        raise ValueError("the input does not fit the weights, or is empty")
    rank = len(window)
    channels_first = 0, -1, *range(1, rank + 1)
    image = x.permute(0, *range(2, x.ndim), 1).contiguous()
    if tiny.in_memory(x) is not x:  # so it is no input or weight, which must keep their buffers
        x.replace(image.permute(channels_first))  # its other readers take the same buffer
    if any(axis.before or axis.after for axis in window):  # a copy costs less than a test for each term
        image = image.pad((None, *((axis.before, axis.after) for axis in window), None)).contiguous()
    kernel, stride, dilation = (tuple(getattr(a, key) for a in window) for key in ("kernel", "stride", "dilation"))
    patches = image.permute(channels_first)._pool(kernel, stride, dilation)
    y = _product(patches.permute(0, *range(2, 2 + 2 * rank), 1), w, rank + 1)
    return _finished(y, (x.shape[0], *(axis.output for axis in window)), bias, x).permute(channels_first)


def _finished(y: Tensor, rows: Sequence[Value], bias: Tensor | None, x: Tensor) -> Tensor:
    y = y.reshape(*rows, -1)
    return (y if bias is None else y + bias.float()).cast(x.dtype)


def _product(x: Tensor, w: Tensor, summed: int) -> Tensor:
    """Sums over the last `summed` axes of `x`, in float32."""
    rows, terms, (inner, columns) = x.shape[:-summed], x.shape[-summed:], w.shape
    height = math.prod(rows)
    whole_tiles = height >= _TILE and inner % _TILE == columns % _TILE == 0
    if whole_tiles and tiny.has_tensor_cores(str(w.device), dtype_of(w)):  # they take two stored matrices of one type
        left = x.reshape(height, inner).cast(w.dtype).pad(((0, -height % _TILE), None)).contiguous()
        y = left.dot(w, dtype="float32")
        return y.contiguous()[:height] if height % _TILE else y
    right = w.T.reshape(columns, *terms).float()
    return (tiny.in_memory(x).float().reshape(*rows, 1, *terms) * right).sum(tuple(range(-summed, 0)))
