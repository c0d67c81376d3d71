"""Element-wise arithmetic."""
from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np
from tinygrad import Tensor, dtypes

from .. import tiny
from ..core.graph import Value
from ..core.registry import host_op, op
from .cast import convert, widen
from .lib import special
from .lib.common import in_float32
from .lib.either import dtype_of
from .lib.elementwise import Function, binary, check_operands, unary, variadic

unary("Abs", special.absolute, np.abs)
unary("Neg", operator.neg, np.negative)
unary("Sign", special.sign, np.sign)
unary("Ceil", Tensor.ceil, np.ceil)
unary("Floor", Tensor.floor, np.floor)
unary("Round", special.round_to_even, np.rint)
unary("Reciprocal", lambda x: special.opaque(x).reciprocal(), np.reciprocal)
unary("Sqrt", Tensor.sqrt, np.sqrt)
unary("Exp", Tensor.exp, np.exp)
unary("Expm1", special.expm1, np.expm1)
unary("Log", Tensor.log, np.log)
unary("Log1p", special.log1p, np.log1p)
unary("Sin", special.sin, np.sin)
unary("Cos", special.cos, np.cos)
unary("Tan", special.tan, np.tan)
unary("Asin", special.asin, np.arcsin)
unary("Acos", special.acos, np.arccos)
unary("Atan", special.atan, np.arctan)
unary("Sinh", special.sinh, np.sinh)
unary("Cosh", special.cosh, np.cosh)
unary("Tanh", special.tanh, np.tanh)
unary("Asinh", special.asinh, np.arcsinh)
unary("Acosh", special.acosh, np.arccosh)
unary("Atanh", special.atanh, np.arctanh)
unary("Erf", lambda x: special.erf(x if x.is_floating_point() else x.float()).cast(x.dtype))


def _subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - (special.opaque(b) if b.is_floating_point() else b)


def _safe_divisor(a: Tensor, b: Tensor) -> Tensor:
    """`b`, with 1 in place of 0 and -1: the processor traps on a / 0 and on INT_MIN / -1."""
    if tiny.can_read():
        _check_divisor(a, b)
    elif a.numel():
        tiny.defer_check(b.eq(0))
    return (b.eq(0) if dtypes.is_unsigned(b.dtype) else b.eq(0) | b.eq(-1)).where(1, b)


def _check_divisor(a: Value, b: Value) -> None:
    if dtype_of(b).kind in "iu" and 0 not in (*a.shape, *b.shape) and not tiny.to_numpy(b).all():
        raise ValueError("integer division by zero")


def _divide(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return special.divide(a, b)
    quotient = a.div(_safe_divisor(a, b), rounding_mode="trunc")
    return b.eq(0).where(0, quotient if dtypes.is_unsigned(b.dtype) else b.eq(-1).where(-a, quotient))


def _divide_arrays(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    _check_divisor(a, b)
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _power(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return special.power(x, y.cast(x.dtype))
    if y.is_floating_point():
        return convert(special.power(x.double(), y.double()), dtype_of(x))
    outside = (y < 0) | (y > 63)  # there only the powers of 0, 1 and -1 fit, and parity decides them
    result = special.whole_power(x, outside.where((y & 1) + 2, y).cast(dtypes.int32), 6)
    return ((y < 0) & x.ne(1) & x.ne(-1)).where(0, result)


def _power_arrays(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        result = np.power(x, np.where((y < 0) | (y > 63), (y & 1) + 2, y).astype(x.dtype))
        return np.where((y < 0) & (np.abs(x) != 1), 0, result).astype(x.dtype)
    return np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)


binary("Add", operator.add, np.add)
binary("Sub", _subtract, np.subtract)
binary("Mul", operator.mul, np.multiply)
binary("Div", _divide, _divide_arrays)
binary("Pow", _power, _power_arrays, same_types=False)


def _float_remainder(a: Tensor, b: Tensor, fmod: int) -> Tensor:
    """Exact, by long division: float64 holds the product of a float32 and 28 bits of the quotient."""
    rest, unit = special.fold(a).double(), special.fold(b).double()
    for shift in range(252, -1, -28):
        step = special.opaque(unit * 2.0**shift)
        rest = rest - (rest / step).trunc() * step
    rest = (rest < 0).where(rest + unit, rest).float()
    rest = (b.isinf() & a.isfinite()).where(a, (a < 0).where(-rest, rest))
    if fmod:
        return rest
    return rest.eq(0).where((b < 0).where(rest.const_like(-0.0), 0.0), (rest < 0).ne(b < 0).where(rest + b, rest))


@in_float32
def _remainder(a: Tensor, b: Tensor, fmod: int) -> Tensor:
    if a.is_floating_point():
        return _float_remainder(a, b, fmod)
    divisor = _safe_divisor(a, b)
    return a.fmod(divisor) if fmod else a.mod(divisor)


@op("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Value:
    check_operands(a, b)
    return NotImplemented if a.dtype == dtypes.float64 else _remainder(a, b, fmod)  # no type is wider than float64


@host_op("Mod")
def mod_arrays(a: np.ndarray, b: np.ndarray, *, fmod: int = 0) -> np.ndarray:
    check_operands(a, b)
    _check_divisor(a, b)
    return np.fmod(a, b) if fmod else np.mod(a, b)


def _over_all(function: Function) -> Function:
    return lambda *xs: functools.reduce(function, xs)


_sum = _over_all(operator.add)
variadic("Max", _over_all(lambda a, b: ((b > a) | b.isnan()).where(b, a)), _over_all(np.maximum))
variadic("Min", _over_all(lambda a, b: ((b < a) | b.isnan()).where(b, a)), _over_all(np.minimum))
variadic("Sum", _sum, lambda *xs: _sum(*map(widen, xs)).astype(xs[0].dtype))
variadic("Mean", lambda *xs: special.divide(_sum(*xs), len(xs)),
         lambda *xs: (_sum(*map(widen, xs)) / len(xs)).astype(xs[0].dtype))


def _scalar(bound: Value) -> Value:
    return bound if isinstance(bound, int | float) else bound.reshape(())


@op("Clip")
@in_float32
def clip(x: Tensor, min: Value = None, max: Value = None, *, consumed_inputs: Any = None) -> Tensor:
    if min is not None:
        x = (x < _scalar(min)).where(_scalar(min), x)
    return x if max is None else (x > _scalar(max)).where(_scalar(max), x)


@host_op("Clip")
def clip_array(x: np.ndarray, min: Value = None, max: Value = None, *, consumed_inputs: Any = None) -> np.ndarray:
    raised = x if min is None else np.where(x < _scalar(min), _scalar(min), x)
    return (raised if max is None else np.where(raised > _scalar(max), _scalar(max), raised)).astype(x.dtype)
