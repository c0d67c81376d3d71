"""Comparisons, selection, and ops on truth values and bits."""
from __future__ import annotations

import math
import operator

import numpy as np
from tinygrad import Tensor

from ..core.dtypes import BOOL
from ..core.graph import Value
from ..core.registry import host_op, op
from .cast import convert
from .lib.common import in_float32
from .lib.either import both, where
from .lib.elementwise import binary, check_operands, unary
from .shape import broadcast_shapes

binary("Equal", Tensor.eq, np.equal)
binary("Less", operator.lt, np.less)
binary("Greater", operator.gt, np.greater)
binary("LessOrEqual", lambda a, b: (a < b) | a.eq(b), np.less_equal)  # tinygrad's <= is true for NaN
binary("GreaterOrEqual", lambda a, b: (a > b) | a.eq(b), np.greater_equal)
for _name, _function in {"And": operator.and_, "Or": operator.or_, "Xor": operator.xor}.items():
    binary(_name, _function, _function)
    binary(f"Bitwise{_name}", _function, _function)
unary("Not", Tensor.logical_not, np.logical_not)
unary("BitwiseNot", operator.invert, np.invert)
unary("IsNaN", Tensor.isnan, np.isnan)


@op("IsInf")
@in_float32
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return (x.eq(math.inf) & bool(detect_positive)) | (x.eq(-math.inf) & bool(detect_negative))


@host_op("IsInf")
def is_inf_array(x: np.ndarray, *, detect_negative: int = 1, detect_positive: int = 1) -> np.ndarray:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@both("Where")
def select(condition: Value, x: Value, y: Value) -> Value:
    check_operands(x, y)
    broadcast_shapes(condition.shape, x.shape, y.shape)
    return where(convert(condition, BOOL), x, y)


def _is_left(direction: str) -> bool:
    if direction not in ("LEFT", "RIGHT"):
        raise ValueError(f"direction is '{direction}', not LEFT or RIGHT")
    return direction == "LEFT"


@op("BitShift")
def bit_shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    check_operands(x, y)
    outside = (y < 0) | (y > 8 * x.dtype.itemsize - 1)  # C leaves these shifts undefined
    count = outside.where(0, y)
    if _is_left(direction):
        return outside.where(0, x << count)
    return outside.where(-(x < 0).cast(x.dtype), x >> count)


@host_op("BitShift")
def bit_shift_arrays(x: np.ndarray, y: np.ndarray, *, direction: str) -> np.ndarray:
    check_operands(x, y)
    return x << y if _is_left(direction) else x >> y
