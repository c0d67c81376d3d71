"""Element-wise arithmetic."""

from __future__ import annotations

import functools
import operator

from ..parse.dtypes import FLOAT32, FLOAT64, INT32, is_float
from ..parse.graph import Value
from ..primitives.protocol import Function, kind_of
from ..registry import op
from ..shapes.equations import exactly_divided
from ..shapes.rules import arithmetic, elementwise, same_shape
from .cast import convert
from .lib.common import in_float32
from .lib.elementwise import at_least, at_most, equal, maximum, minimum, primitive, where
from .lib.families import binary, check_operands, on_floats, unary, variadic
from .lib.primitives import beside, cast, checked, dtype_of
from .shape import reshape


def _rounding(name: str) -> Function:
    function = primitive(name)
    return unary(name, lambda x: function(x) if is_float(dtype_of(x)) else x, flat_from=0)


absolute = unary("Abs", primitive("Abs"))
unary("Neg", operator.neg)
unary("Sign", primitive("Sign"), flat_from=0)
ceil, floor, round_to_even = map(_rounding, ("Ceil", "Floor", "Round"))
sqrt, exp, expm1, log, log1p, tanh = map(on_floats, ("Sqrt", "Exp", "Expm1", "Log", "Log1p", "Tanh"))
for _name in "Reciprocal Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh".split():
    on_floats(_name)
_erf = primitive("Erf")
unary("Erf", lambda x: _erf(x) if is_float(dtype_of(x)) else convert(_erf(convert(x, FLOAT32)), dtype_of(x)))

quotient = primitive("Div")
# `whole_quotient` and `_remainder` round the quotient toward zero, and `_modulo` rounds it down. An integer divisor
# must not be 0 or -1.
whole_quotient = primitive("Quotient")
_remainder = primitive("Remainder")
_modulo = primitive("Modulo")
_float_power = primitive("Pow")


def norm_root(root: Function, sums: Value) -> Value:
    """The last step of a norm. A root's slope at 0 is infinite, which would make a zero vector's gradient NaN."""
    if not kind_of(sums).differentiable:
        return root(sums)
    is_zero = equal(sums, 0)
    return where(is_zero, 0, root(where(is_zero, 1, sums)))


def _safe_divisor(a: Value, b: Value) -> Value:
    """`b`, checked, and with 1 in place of 0 and -1: the processor traps on a / 0 and on INT_MIN / -1."""
    if 0 not in a.shape:
        b = checked(b, lambda b: equal(b, 0), "integer division by zero")
    unsafe = equal(b, 0)
    return where(unsafe if dtype_of(b).kind == "u" else unsafe | equal(b, -1), 1, b)


def divide(a: Value, b: Value) -> Value:
    if dtype_of(a).kind not in "iu":
        return quotient(a, b)
    result = whole_quotient(a, _safe_divisor(a, b))
    return result if dtype_of(b).kind == "u" else where(equal(b, -1), -a, result)


def whole_power(x: Value, count: Value, bits: int) -> Value:
    """x^count by squaring, for an integer `count` in [0, 2^bits)."""
    result = where(equal(count & 1, 0), 1, x)
    for bit in range(1, bits):
        x = where(count < 1 << bit, 1, x)
        x = x * x
        result = result * where(equal(count & 1 << bit, 0), 1, x)
    return result


def _power(x: Value, y: Value) -> Value:
    if is_float(dtype := dtype_of(x)):
        return _float_power(x, cast(y, dtype))
    if is_float(dtype_of(y)):
        return convert(_float_power(cast(x, FLOAT64), cast(y, FLOAT64)), dtype)
    outside = (y < 0) | (y > 63)  # there only the powers of 0, 1 and -1 fit, and parity decides them
    result = whole_power(x, cast(where(outside, (y & 1) + 2, y), INT32), 6)
    return where((y < 0) & ~equal(absolute(x), 1), 0, result)


binary("Add", operator.add, shape=arithmetic(operator.add))
binary("Sub", primitive("Sub"), shape=arithmetic(operator.sub))
binary("Mul", operator.mul, shape=arithmetic(operator.mul))
binary("Div", divide, shape=arithmetic(exactly_divided))
power = binary("Pow", _power, same_types=False)
variadic("Max", lambda *xs: functools.reduce(maximum, xs))
variadic("Min", lambda *xs: functools.reduce(minimum, xs))
variadic("Sum", lambda *xs: functools.reduce(operator.add, xs))
variadic("Mean", lambda *xs: quotient(functools.reduce(operator.add, xs), len(xs)))


@op("Mod", shape=elementwise)
@in_float32
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    check_operands(a, b)
    return (_remainder if fmod else _modulo)(a, b if is_float(dtype_of(a)) else _safe_divisor(a, b))


@op("Clip", shape=same_shape)
@in_float32
def clip(x: Value, min: Value = None, max: Value = None) -> Value:
    """The bounds are attributes before opset 11."""
    for bound, function in ((min, at_least), (max, at_most)):
        if isinstance(bound, int | float):
            x = function(x, beside(x, bound, dtype_of(x)))
        elif bound is not None:
            x = function(x, reshape(bound, []))
    return x
