"""Comparisons, selection, and ops on truth values and bits."""

from __future__ import annotations

import functools
import math
import operator

from ..parse.dtypes import BOOL
from ..parse.graph import Value
from ..primitives.protocol import Function
from ..registry import op
from ..shapes.rules import comparison, elementwise, same_shape
from .cast import convert, widen
from .lib.elementwise import equal, is_nan, primitive, where
from .lib.families import binary, check_operands, unary
from .lib.primitives import dtype_of
from .shape import broadcast_shapes


def _on_bits(function: Function) -> Function:
    def checked(*xs: Value) -> Value:
        if dtype_of(xs[0]).kind not in "iub":
            raise TypeError("the inputs must hold integers or bools")
        return function(*xs)

    return checked


binary("Equal", equal, typed_like=(None,))
_ordering = functools.partial(binary, shape=comparison, typed_like=(None,))
_ordering("Less", operator.lt)
_ordering("Greater", operator.gt)
_ordering("LessOrEqual", primitive("LessOrEqual"))
_ordering("GreaterOrEqual", primitive("GreaterOrEqual"))
for _name, _function in {"And": operator.and_, "Or": operator.or_, "Xor": operator.xor}.items():
    binary(_name, _on_bits(_function))
    binary(f"Bitwise{_name}", _on_bits(_function))
unary("Not", lambda x: ~convert(x, BOOL))
unary("BitwiseNot", _on_bits(operator.invert))
unary("IsNaN", is_nan, typed_like=(None,))


@op("IsInf", shape=same_shape, typed_like=(None,), halves="exact")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    """It needs the declared type, since models use it to guard an output against overflow."""
    x = widen(x)  # a float8 type may have no infinity to compare with
    return equal(x, math.inf) & bool(detect_positive) | equal(x, -math.inf) & bool(detect_negative)


@op("Where", shape=elementwise, typed_like=(1,), halves="moved")
def select(condition: Value, x: Value, y: Value) -> Value:
    check_operands(x, y)
    broadcast_shapes(condition.shape, x.shape, y.shape)
    return where(convert(condition, BOOL), x, y)


@op("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    if direction not in ("LEFT", "RIGHT") or dtype_of(x).kind not in "iu":
        raise ValueError(f"it needs integers, and a direction of LEFT or RIGHT, not '{direction}'")
    check_operands(x, y)
    outside = (y < 0) | (y > 8 * dtype_of(x).itemsize - 1)  # C leaves these shifts undefined
    count = where(outside, 0, y)
    if direction == "LEFT":
        return where(outside, 0, x << count)
    return where(outside, -convert(x < 0, dtype_of(x)), x >> count)
