"""Linear quantization. Every function here takes Tensors or numpy arrays."""
from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np
from tinygrad import Tensor

from ..core import dtypes
from ..core.dtypes import FLOAT32, FLOAT64, INT32, UINT8
from ..core.graph import Value
from ..core.registry import algebra, both, op
from .cast import convert, widen
from .lib import special
from .lib.common import axis_of, dtype_of
from .lib.primitives import where
from .linalg import matmul
from .reduce import largest, smallest
from .shape import expand, slice_


def _divide(a: Value, b: Value) -> Value:
    return special.divide(a, b) if isinstance(a, Tensor) else a / b


def saturated(steps: Value, zero_point: Value, dtype: np.dtype, saturate: int = 1) -> Value:
    """Rounds a float count of steps to even, adds the zero point, if any, and clamps the sum to `dtype`."""
    is_float = dtypes.is_float(dtype)
    if not is_float:
        steps = special.round_to_even(steps) if isinstance(steps, Tensor) else np.rint(steps)
    if zero_point is not None:
        zero_point = convert(zero_point, dtype_of(steps))
        steps = where(zero_point != 0, steps + zero_point, steps) if is_float else steps + zero_point  # -0 stays
    if not is_float:
        low, high = ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max
        steps = where(steps > low, where(steps > high, high, steps), low)  # NaN becomes the lowest
    return convert(steps, dtype, saturate)


def quantize(x: Value, scale: Value, zero_point: Value = None) -> Value:
    """x / scale + zero_point, in the zero point's type or else uint8. Both must broadcast to `x`."""
    steps = _divide(convert(x, FLOAT32), convert(scale, FLOAT32))
    return saturated(steps, zero_point, UINT8 if zero_point is None else dtype_of(zero_point))


def centered(x: Value, zero_point: Value, dtype: np.dtype) -> Value:
    """x - zero_point, computed in `dtype`."""
    return convert(x, dtype) if zero_point is None else convert(x, dtype) - convert(zero_point, dtype)


def dequantize(x: Value, scale: Value, zero_point: Value = None) -> Value:
    """(x - zero_point) * scale, in float32. Both must broadcast to `x`."""
    return centered(x, zero_point, FLOAT32) * convert(scale, FLOAT32)


def _is_single(parameter: Value) -> bool:
    return math.prod(parameter.shape) == 1


def spread(parameter: Value, shape: tuple[Any, ...], axis: int, block_size: int) -> Value:
    """A scale or zero point for the whole tensor, for each slice or for each block, made to broadcast to `shape`."""
    if parameter is None or _is_single(parameter):
        return parameter if parameter is None else parameter.reshape(())
    axis = axis_of(axis, len(shape)) if len(shape) != 1 else 0
    before, size, after = shape[:axis], shape[axis], shape[axis + 1:]
    blocks = -(-size // block_size) if block_size > 0 else 0
    if tuple(parameter.shape) != (wanted := (*before, blocks, *after) if block_size > 0 else (size,)):
        raise ValueError(f"a scale or zero point has shape {list(parameter.shape)}, and needs {list(wanted)}")
    if block_size <= 0:
        return parameter.reshape((size,) + (1,) * len(after))
    repeats = min(block_size, size)
    repeated = expand(parameter.reshape((*before, blocks, 1, *after)), [*before, blocks, repeats, *after])
    return slice_(repeated.reshape((*before, blocks * repeats, *after)), [0], [size], [axis])


@both("QuantizeLinear")
def quantize_linear(x: Value, scale: Value, zero_point: Value = None, *, axis: int = 1, block_size: int = 0,
                    output_dtype: int = 0, precision: int = 0, saturate: int = 1) -> Value:
    dtype = dtypes.from_code(output_dtype or 2) if zero_point is None else dtype_of(zero_point)
    if output_dtype and dtype != dtypes.from_code(output_dtype):
        raise TypeError("output_dtype differs from the zero point's type")
    exact = dtypes.from_code(precision) if precision else dtype_of(scale)
    exact = FLOAT64 if exact.kind == "i" else exact if exact in dtypes.NATIVE else FLOAT32
    scale, zero_point = (spread(parameter, x.shape, axis, block_size) for parameter in (scale, zero_point))
    steps = convert(_divide(widen(convert(x, exact)), widen(convert(scale, exact))), exact)
    return saturated(widen(steps), zero_point, dtype, saturate)


@algebra("DequantizeLinear")
def dequantize_linear(x: Value, scale: Value, zero_point: Value = None, *, axis: int = 1, block_size: int = 0,
                      output_dtype: int = 0) -> Value:
    dtype = dtypes.from_code(output_dtype) if output_dtype else dtype_of(scale)
    scale, zero_point = (spread(parameter, x.shape, axis, block_size) for parameter in (scale, zero_point))
    return convert(dequantize(x, scale, zero_point), dtype if dtype in dtypes.NATIVE else FLOAT32)


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    values = x.reshape(x.numel()).pad((0, 1))  # the range always holds zero
    low, high = smallest(values, (0,)).reshape(()), largest(values, (0,)).reshape(())
    scale = high.eq(low).where(1, special.divide(high - low, 255)).contiguous()
    zero_point = quantize(-low, scale)
    return quantize(x, scale, zero_point), scale, zero_point


def by_row(parameter: Value) -> Value:
    """A scale or zero point of a product's left side, where a vector has one value for each row."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(() if _is_single(parameter) else (parameter.shape[0], 1))


@both("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero_point: Value = None, b_zero_point: Value = None) -> Value:
    wide = FLOAT32 if dtypes.is_float(dtype_of(a)) or dtypes.is_float(dtype_of(b)) else INT32  # for QLinearMatMul
    return matmul(centered(a, by_row(a_zero_point), wide), centered(b, b_zero_point, wide))


@both("QLinearMatMul")
def qlinear_matmul(a: Value, a_scale: Value, a_zero_point: Value, b: Value, b_scale: Value, b_zero_point: Value,
                   y_scale: Value, y_zero_point: Value) -> Value:
    sums = convert(matmul_integer(a, b, a_zero_point, b_zero_point), FLOAT32)
    b_scale = b_scale.reshape(()) if _is_single(b_scale) else b_scale
    factor = _divide(widen(by_row(a_scale)) * widen(b_scale), widen(by_row(y_scale)))
    if b.ndim == 1 and factor.ndim:  # the product has no columns
        factor = factor[..., 0]
    return saturated(sums * factor, by_row(y_zero_point), dtype_of(y_zero_point))
