"""Linear quantization."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..parse import dtypes
from ..parse.dtypes import FLOAT32, FLOAT64, INT32
from ..parse.graph import Node, Value
from ..primitives.builder import Builder
from ..registry import op
from ..shapes.rules import same_shape
from .cast import convert, widen
from .lib.common import axis_of
from .lib.elementwise import at_most, equal, primitive, where
from .lib.primitives import beside, dtype_of, stored
from .linalg import matmul_shape
from .math import quotient, round_to_even
from .shape import expand, slice_


def quantises(node: Node) -> bool:
    """Whether it makes integers that stand for floats, so that their gradient is not truly zero."""
    return "Quantize" in node.op or node.op == "BitCast"


def saturated(steps: Value, zero_point: Value, dtype: np.dtype, saturate: int = 1) -> Value:
    """Rounds a float count of steps to even, adds the zero point, if any, and clamps the sum to `dtype`."""
    if dtype_of(steps) == FLOAT32 and dtype.kind in "iu" and dtype in dtypes.NATIVE and dtype.itemsize < 4:
        zero_point = beside(steps, 0, dtype) if zero_point is None else zero_point
        return _quantized(steps, zero_point, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return _saturated(steps, zero_point, dtype, saturate)


def _saturated(steps: Value, zero_point: Value, dtype: np.dtype, saturate: int = 1) -> Value:
    is_float = dtypes.is_float(dtype)
    steps = steps if is_float else round_to_even(steps)
    if zero_point is not None:
        zero_point = convert(zero_point, dtype_of(steps))
        steps = where(equal(zero_point, 0), steps, steps + zero_point) if is_float else steps + zero_point  # -0 stays
    if not is_float:
        low, high = dtypes.info(dtype).min, dtypes.info(dtype).max
        steps = where(steps > low, at_most(steps, high), low)  # NaN becomes the lowest
    return convert(steps, dtype, saturate)


# In C, all of `saturated` takes four instructions.
_quantized = primitive("Quantized", lambda steps, zero_point, *_: _saturated(steps, zero_point, dtype_of(zero_point)))


def requantized(b: Builder, sums: Value, x_scale: Value, w_scale: Value, y_scale: Value, y_zero: Value) -> Value:
    x_scale, w_scale, y_scale = (b.Cast(scale, to=1) for scale in (x_scale, w_scale, y_scale))
    factor = stored(b.Div(b.Mul(x_scale, w_scale), y_scale))
    return saturated(b.Mul(convert(sums, FLOAT32), factor), y_zero, dtype_of(y_zero))


def centered(x: Value, zero_point: Value, dtype: np.dtype) -> Value:
    """x - zero_point, computed in `dtype`."""
    return convert(x, dtype) if zero_point is None else convert(x, dtype) - convert(zero_point, dtype)


def _is_single(parameter: Value) -> bool:
    return math.prod(parameter.shape) == 1


def spread(parameter: Value, shape: tuple[Any, ...], axis: int, block_size: int) -> Value:
    """A scale or zero point for the whole tensor, for each slice or for each block, made to broadcast to `shape`."""
    if parameter is None or _is_single(parameter):
        return parameter if parameter is None else parameter.reshape(())
    axis = axis_of(axis, len(shape)) if len(shape) != 1 else 0
    before, size, after = shape[:axis], shape[axis], shape[axis + 1 :]
    blocks = -(-size // block_size) if block_size > 0 else 0
    if tuple(parameter.shape) != (wanted := (*before, blocks, *after) if block_size > 0 else (size,)):
        raise ValueError(f"a scale or zero point has shape {list(parameter.shape)}, and needs {list(wanted)}")
    if block_size <= 0:
        return parameter.reshape((size,) + (1,) * len(after))
    repeats = min(block_size, size)
    repeated = expand(parameter.reshape((*before, blocks, 1, *after)), [*before, blocks, repeats, *after])
    return slice_(repeated.reshape((*before, blocks * repeats, *after)), [0], [size], [axis])


@op("QuantizeLinear", shape=same_shape, typed_like=(None,))
def quantize_linear(
    x: Value,
    scale: Value,
    zero_point: Value = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = dtypes.from_code(output_dtype or 2) if zero_point is None else dtype_of(zero_point)
    if output_dtype and dtype != dtypes.from_code(output_dtype):
        raise TypeError("output_dtype differs from the zero point's type")
    exact = dtypes.from_code(precision) if precision else dtype_of(scale)
    exact = FLOAT64 if exact.kind == "i" else exact if exact in dtypes.NATIVE else FLOAT32
    scale, zero_point = (spread(parameter, x.shape, axis, block_size) for parameter in (scale, zero_point))
    steps = convert(quotient(widen(convert(x, exact)), widen(convert(scale, exact))), exact)
    return saturated(widen(steps), zero_point, dtype, saturate)


@op("DequantizeLinear", shape=same_shape, typed_like=(1,))
def dequantize_linear(
    x: Value, scale: Value, zero_point: Value = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = dtypes.from_code(output_dtype) if output_dtype else dtype_of(scale)
    scale, zero_point = (spread(parameter, x.shape, axis, block_size) for parameter in (scale, zero_point))
    return convert(
        centered(x, zero_point, FLOAT32) * convert(scale, FLOAT32), dtype if dtype in dtypes.NATIVE else FLOAT32
    )


@op("DynamicQuantizeLinear", shape=same_shape, typed_like=(None,))
def dynamic_quantize(b: Builder, x: Value) -> tuple[Value, Value, Value]:
    values = b.Pad(convert(x, FLOAT32).reshape((math.prod(x.shape),)), [0, 1])  # the range always holds zero
    low, high = b.ReduceMin(values, keepdims=0), b.ReduceMax(values, keepdims=0)
    scale = stored(where(equal(high, low), 1, quotient(high - low, 255)))
    zero_point = b.QuantizeLinear(-low, scale)
    return b.QuantizeLinear(x, scale, zero_point), scale, zero_point


def by_row(parameter: Value) -> Value:
    """A scale or zero point of a product's left side, where a vector has one value for each row."""
    if parameter is None or parameter.ndim != 1:
        return parameter
    return parameter.reshape(() if _is_single(parameter) else (parameter.shape[0], 1))


def check_per_line(name: str, parameter: Value, x: Value, axis: int) -> None:
    """A product's scale or zero point has one value, or one for each row (`axis` -2) or column (-1) of `x`."""
    if parameter is None or _is_single(parameter) and parameter.ndim <= max(x.ndim, 1):
        return
    lines = x.shape[axis] if x.ndim > 1 else 1
    wanted = [lines] if parameter.ndim == 1 else [*x.shape[:-2], *([lines, 1] if axis == -2 else [1, lines])]
    pairs = zip(reversed(parameter.shape), reversed(wanted))
    if parameter.ndim > x.ndim or not all(size == full or size == 1 for size, full in pairs):
        raise ValueError(f"{name} has shape {list(parameter.shape)}, and needs one value or shape {wanted}")


@op("MatMulInteger", shape=matmul_shape)
def matmul_integer(b: Builder, left: Value, right: Value, left_zero: Value = None, right_zero: Value = None) -> Value:
    check_per_line("a_zero_point", left_zero, left, -2)
    check_per_line("b_zero_point", right_zero, right, -1)
    wide = FLOAT32 if any(dtypes.is_float(dtype_of(x)) for x in (left, right)) else INT32  # for QLinearMatMul
    return b.MatMul(centered(left, by_row(left_zero), wide), centered(right, right_zero, wide))


@op("QLinearMatMul")
def qlinear_matmul(
    b: Builder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    y_scale: Value,
    y_zero: Value,
) -> Value:
    for name, parameter in ("a_scale", left_scale), ("y_scale", y_scale), ("y_zero_point", y_zero):
        check_per_line(name, parameter, left, -2)
    check_per_line("b_scale", right_scale, right, -1)
    rows = [by_row(parameter) for parameter in (left_scale, y_scale, y_zero)]
    if right.ndim == 1:  # the product has no columns
        rows = [parameter.reshape(parameter.shape[:-1]) for parameter in rows]
    right_scale = b.Reshape(right_scale, []) if _is_single(right_scale) else right_scale
    return requantized(b, b.MatMulInteger(left, right, left_zero, right_zero), rows[0], right_scale, *rows[1:])
