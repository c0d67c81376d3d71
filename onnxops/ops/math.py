"""Element-wise arithmetic."""

from __future__ import annotations

import functools
import math
import operator

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core.dtypes import FLOAT32, FLOAT64, is_float
from ..core.graph import Value
from ..core.registry import algebra
from .cast import convert
from .lib import special
from .lib.common import dtype_of, in_float32
from .lib.either import beside
from .lib.elementwise import binary, check_operands, on_floats, unary, variadic
from .lib.primitives import Function, Traced, at_least, at_most, equal, maximum, minimum, primitive, where
from .shape import reshape


def in_python(function: Function) -> Function:
    """A function on Python floats as one on arrays, for what numpy lacks."""
    return lambda x: np.vectorize(function, [np.float64])(x).astype(x.dtype)


def _rounding(name: str, tensor: Function, host: Function) -> Function:
    function = primitive(name, tensor, host)
    return unary(name, lambda x: function(x) if is_float(dtype_of(x)) else x)


absolute = unary("Abs", primitive("Abs", special.absolute, np.abs))
unary("Neg", operator.neg)
unary("Sign", primitive("Sign", special.sign, np.sign))
ceil = _rounding("Ceil", Tensor.ceil, np.ceil)
floor = _rounding("Floor", Tensor.floor, np.floor)
round_to_even = _rounding("Round", special.round_to_even, np.rint)
on_floats("Reciprocal", lambda x: special.opaque(x).reciprocal(), np.reciprocal)
sqrt = on_floats("Sqrt", Tensor.sqrt, np.sqrt)
exp = on_floats("Exp", Tensor.exp, np.exp)
expm1 = on_floats("Expm1", special.expm1, np.expm1)
log = on_floats("Log", Tensor.log, np.log)
log1p = on_floats("Log1p", special.log1p, np.log1p)
on_floats("Sin", special.sin, np.sin)
on_floats("Cos", special.cos, np.cos)
on_floats("Tan", special.tan, np.tan)
on_floats("Asin", special.asin, np.arcsin)
on_floats("Acos", special.acos, np.arccos)
on_floats("Atan", special.atan, np.arctan)
on_floats("Sinh", special.sinh, np.sinh)
on_floats("Cosh", special.cosh, np.cosh)
tanh = on_floats("Tanh", special.tanh, np.tanh)
on_floats("Asinh", special.asinh, np.arcsinh)
on_floats("Acosh", special.acosh, np.arccosh)
on_floats("Atanh", special.atanh, np.arctanh)
_erf = primitive("Erf", special.erf, in_python(math.erf))
unary("Erf", lambda x: _erf(x) if is_float(dtype_of(x)) else convert(_erf(convert(x, FLOAT32)), dtype_of(x)))

quotient = primitive("Div", special.divide, np.divide)
# `whole_quotient` and `_remainder` round the quotient toward zero, and `_modulo` rounds it down. An integer divisor
# must not be 0 or -1.
whole_quotient = primitive(
    "Quotient", functools.partial(Tensor.div, rounding_mode="trunc"), lambda a, b: (a - np.fmod(a, b)) // b
)
_remainder = primitive("Remainder", lambda a, b: special.remainder(a, b, floored=False), np.fmod)
_modulo = primitive("Modulo", lambda a, b: special.remainder(a, b, floored=True), np.mod)
_float_power = primitive("Pow", special.power, np.power)


def _safe_divisor(a: Value, b: Value) -> Value:
    """`b`, checked, and with 1 in place of 0 and -1: the processor traps on a / 0 and on INT_MIN / -1."""
    unsafe = equal(b, 0)
    if isinstance(b, Traced):
        b = b if 0 in a.shape else b.checked(unsafe, "integer division by zero")
    elif 0 not in (*a.shape, *b.shape):
        if isinstance(b, Tensor) and not tiny.can_read():
            tiny.defer_check(unsafe)
        elif not tiny.to_numpy(b).all():
            raise ValueError("integer division by zero")
    return where(unsafe if dtype_of(b).kind == "u" else unsafe | equal(b, -1), 1, b)


def divide(a: Value, b: Value) -> Value:
    if dtype_of(a).kind not in "iu":
        return quotient(a, b)
    result = whole_quotient(a, _safe_divisor(a, b))
    return result if dtype_of(b).kind == "u" else where(equal(b, -1), -a, result)


def _power_of_tensors(x: Tensor, y: Tensor) -> Tensor:
    if x.is_floating_point():
        return special.power(x, y.cast(x.dtype))
    if y.is_floating_point():
        return convert(special.power(x.double(), y.double()), dtype_of(x))
    outside = (y < 0) | (y > 63)  # there only the powers of 0, 1 and -1 fit, and parity decides them
    result = special.whole_power(x, outside.where((y & 1) + 2, y).int(), 6)
    return ((y < 0) & x.ne(1) & x.ne(-1)).where(0, result)


def _power_of_arrays(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind in "iu" and y.dtype.kind in "iu":
        result = np.power(x, np.where((y < 0) | (y > 63), (y & 1) + 2, y).astype(x.dtype))
        return np.where((y < 0) & (np.abs(x) != 1), 0, result).astype(x.dtype)
    return np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype)


def _power(x: Value, y: Value) -> Value:
    if isinstance(x, Traced):
        return _float_power(x, y.cast(x.dtype)) if is_float(x.dtype) else NotImplemented
    return _power_of_tensors(x, y) if isinstance(x, Tensor) else _power_of_arrays(x, y)


binary("Add", operator.add)
binary("Sub", primitive("Sub", special.subtract, np.subtract))
binary("Mul", operator.mul)
binary("Div", divide)
power = binary("Pow", _power, same_types=False)
variadic("Max", lambda *xs: functools.reduce(maximum, xs))
variadic("Min", lambda *xs: functools.reduce(minimum, xs))
variadic("Sum", lambda *xs: functools.reduce(operator.add, xs))
variadic("Mean", lambda *xs: quotient(functools.reduce(operator.add, xs), len(xs)))


@algebra("Mod")
@in_float32
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    check_operands(a, b)
    if isinstance(a, Tensor) and dtype_of(a) == FLOAT64:  # its long division needs a wider type
        return NotImplemented
    return (_remainder if fmod else _modulo)(a, b if is_float(dtype_of(a)) else _safe_divisor(a, b))


@algebra("Clip")
@in_float32
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """The bounds are attributes before opset 11."""
    for bound, function in ((min, at_least), (max, at_most)):
        if isinstance(bound, int | float):
            x = function(x, beside(x, bound, dtype_of(x)))
        elif bound is not None:
            x = function(x, reshape(bound, []))
    return x
