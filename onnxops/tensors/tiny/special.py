"""Functions on float32 and float64 Tensors, where tinygrad's own lose accuracy or mishandle NaN and infinity.

Each branch of a `where` gets a harmless input wherever the other is taken, or its gradient would be 0 * inf.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from tinygrad import Tensor, dtypes

from ...ops.math import whole_power
from ...primitives.protocol import Declined
from .arithmetic import opaque
from .tensors import numpy_dtype, to_tensor

Unary = Callable[[Tensor], Tensor]
_LN2 = math.log(2)
_PI = Fraction("3.14159265358979323846264338327950288419716939937510")
_HUGE = 1e8  # from here on, x * x + 1 is x * x even in float64


def _scalar(number: float, like: Tensor) -> Tensor:
    return to_tensor(np.asarray(number, numpy_dtype(like.dtype)), like.device)


def nan_for(x: Tensor) -> Tensor:
    """A NaN in memory. tinygrad takes a constant one to equal itself, which hides it from a later `isnan`."""
    return _scalar(math.nan, x)


def divide(a: Tensor, b: Tensor | float) -> Tensor:
    """A correctly rounded quotient. tinygrad multiplies by a constant's reciprocal, and merges two divisions."""
    if not isinstance(b, Tensor):
        b = _scalar(b, a)
    return opaque(a / opaque(b))


def absolute(x: Tensor) -> Tensor:
    return (x < 0).where(-x, x.eq(0).where(0, x))


def sign(x: Tensor) -> Tensor:
    return x.isnan().where(x, x.sign()) if x.is_floating_point() else (x > 0).cast(x.dtype) - (x < 0).cast(x.dtype)


def is_odd(whole: Tensor) -> Tensor:
    return (whole * 0.5).trunc() != whole * 0.5


def round_to_even(x: Tensor) -> Tensor:
    whole = x.trunc()
    rest = magnitude(x - whole)
    away = (rest > 0.5) | (rest.eq(0.5) & is_odd(whole))
    return away.where((x < 0).where(whole - 1, whole + 1), whole)


def magnitude(x: Tensor) -> Tensor:
    """|x| with a slope of 1 at zero, for functions that are computed by symmetry."""
    return (x < 0).where(-x, x)


def _odd(function: Unary) -> Unary:
    """An odd function, from its values for x >= 0."""

    def extended(x: Tensor) -> Tensor:
        y = function(magnitude(x))
        return (x < 0).where(-y, y)

    return extended


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The polynomial at `x`, for coefficients from the constant term up."""
    result = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        result = (result + coefficient) * x
    return result + coefficients[0]


def _series(x: Tensor, term: Callable[[int], float], count: int) -> Tensor:
    """The sum of term(k) * x^k. `count` terms are enough for float32."""
    return _polynomial(x, [term(k) for k in range(2 * count + 1 if x.dtype == dtypes.float64 else count)])


def _by_size(x: Tensor, limit: float, small: Unary, large: Unary) -> Tensor:
    near = magnitude(x) < limit
    return near.where(small(near.where(x, limit)), large(near.where(limit, x)))


def expm1(x: Tensor) -> Tensor:
    return _by_size(x, 0.25, lambda x: x * _series(x, lambda k: 1 / math.factorial(k + 1), 6), lambda x: x.exp() - 1)


def log1p(x: Tensor) -> Tensor:
    def small(x: Tensor) -> Tensor:
        ratio = x / (2 + x)
        return ratio * _series(ratio * ratio, lambda k: 2 / (2 * k + 1), 4)

    return _by_size(x, 0.25, small, lambda x: (1 + x).log())


def sigmoid(x: Tensor) -> Tensor:
    decay = (-magnitude(x)).exp()
    return (x < 0).where(decay, 1) / (1 + decay)


def softplus(x: Tensor) -> Tensor:
    return (x < 0).where(0, x) + log1p((-magnitude(x)).exp())


@_odd
def tanh(x: Tensor) -> Tensor:
    drop = expm1(-2 * x)
    return -drop / (2 + drop)


def sinh(x: Tensor) -> Tensor:
    return _by_size(
        x,
        0.5,
        lambda x: x * _series(x * x, lambda k: 1 / math.factorial(2 * k + 1), 4),
        lambda x: (x - _LN2).exp() - (-x - _LN2).exp(),
    )


def cosh(x: Tensor) -> Tensor:
    return _by_size(x, 20, lambda x: (x.exp() + (-x).exp()) * 0.5, lambda x: (magnitude(x) - _LN2).exp())


@_odd
def asinh(x: Tensor) -> Tensor:
    return _by_size(x, _HUGE, lambda x: log1p(x + x * x / (1 + (1 + x * x).sqrt())), lambda x: x.log() + _LN2)


def acosh(x: Tensor) -> Tensor:
    excess = (x < 1).where(nan_for(x), x - 1)
    return _by_size(excess, _HUGE, lambda t: log1p(t + (t * (t + 2)).sqrt()), lambda t: (t + 1).log() + _LN2)


@_odd
def atanh(x: Tensor) -> Tensor:
    return log1p(2 * x / (1 - x)) * 0.5


@_odd
def atan(x: Tensor) -> Tensor:
    steep = x > 1
    x = steep.where(steep.where(x, 1).reciprocal(), x)
    for _ in range(2):  # halving the angle shortens the series
        x = x / (1 + (1 + x * x).sqrt())
    angle = x * _series(x * x, lambda k: 4 * (-1) ** k / (2 * k + 1), 5)
    return steep.where(math.pi / 2 - angle, angle)


def asin(x: Tensor) -> Tensor:
    return atan(x / ((1 - x) * (1 + x)).sqrt())


def acos(x: Tensor) -> Tensor:
    return 2 * atan(((1 - x) / (1 + x)).sqrt())


def _less_half_turns(x: Tensor, offset: float) -> tuple[Tensor, Tensor]:
    """A mask of where this reduction is exact, and the angle in [-pi/2, pi/2] whose sine is sin(x + offset * pi)."""
    bits = 26 if x.dtype == dtypes.float64 else 11
    turns = (x * (1 / math.pi) + (offset + 0.5)).floor()
    angle, rest = x, _PI
    for step in range(1, 4):  # pi in parts so short that their products with `turns` are exact
        part = Fraction(round(rest * 2 ** (bits * step - 2)), 2 ** (bits * step - 2)) if step < 3 else rest
        angle, rest = opaque(angle - opaque(turns - offset) * float(part)), rest - part
    return magnitude(x) < 2.0 ** (bits + 1), is_odd(turns).where(-angle, angle)


def sin(x: Tensor) -> Tensor:
    exact, angle = _less_half_turns(x, 0)
    return exact.where(angle, x).sin()


def cos(x: Tensor) -> Tensor:
    exact, angle = _less_half_turns(x, 0.5)
    sine = exact.where(angle, x * 0.5).sin()
    return exact.where(sine, 1 - 2 * sine * sine)


def tan(x: Tensor) -> Tensor:
    return sin(x) / cos(x)


@functools.cache
def _erfc_fit(degree: int) -> list[float]:
    """erfc(x) * exp(x * x) * (x + 3) as a polynomial in 1.125 * (x - 3) / (x + 3) + 0.125, for x up to 24."""

    def scaled(point: float) -> float:
        x = 3 * (1 + point) / (1.25 - point)
        return math.erfc(x) * math.exp(x * x) * (x + 3)

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(scaled), degree)).tolist()


def erfc(x: Tensor) -> Tensor:
    """1 - erf(x), for x >= 0."""
    inverse = (x + 3).reciprocal()
    fit = _erfc_fit(22 if x.dtype == dtypes.float64 else 9)
    return (-x * x).exp() * inverse * _polynomial(1.25 - 6.75 * inverse, fit)


@_odd
def erf(x: Tensor) -> Tensor:
    def term(k: int) -> float:
        return 2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1))

    return _by_size(x, 0.5, lambda x: x * _series(x * x, term, 6), lambda x: 1 - erfc(x))


def gelu(x: Tensor) -> Tensor:
    tail = erfc(magnitude(x) * math.sqrt(0.5)) * 0.5
    return x * (x < 0).where(tail, 1 - tail)


def power(x: Tensor, y: Tensor) -> Tensor:
    """C's `pow`. Small whole exponents and 0.5 give exact results where there are any."""
    whole = y.trunc().eq(y)
    small = whole & (magnitude(y) < 32)
    count = small.where(y, 0)
    product = whole_power(x, magnitude(count).cast(dtypes.int32), 5)
    product = (count < 0).where((count < 0).where(product, 1).reciprocal(), product)

    size = small.where(1, absolute(x))
    general = y.eq(0.5).where(size.sqrt(), (size.eq(1) & ~y.isfinite()).where(1, (y * size.log2()).exp2()))
    negated = whole.where(is_odd(y).where(-general, general), x.isfinite().where(nan_for(general), general))

    fixed = y.eq(0.5).where(y, count)  # the exact results do not depend on y, so a factor of 1 carries its gradient
    one = 1 + (fixed - fixed.detach()) * (x.isfinite() & x.ne(0)).where(magnitude(x), 1).log()
    return small.where(product, (x < 0).where(negated, general)) * one


def subtract(a: Tensor, b: Tensor) -> Tensor:
    return a - (opaque(b) if b.is_floating_point() else b)


def remainder(a: Tensor, b: Tensor, floored: bool) -> Tensor:
    """Exact for floats too, by long division: float64 holds the product of a float32 and 28 bits of the quotient."""
    if not a.is_floating_point():
        return a.mod(b) if floored else a.fmod(b)
    if a.dtype == dtypes.float64:
        raise Declined
    rest, unit = magnitude(a).double(), magnitude(b).double()
    for shift in range(252, -1, -28):
        step = opaque(unit * 2.0**shift)
        rest = rest - (rest / step).trunc() * step
    rest = (rest < 0).where(rest + unit, rest).float()
    rest = (b.isinf() & a.isfinite()).where(a, (a < 0).where(-rest, rest))
    if not floored:
        return rest
    return rest.eq(0).where((b < 0).where(rest.const_like(-0.0), 0.0), (rest < 0).ne(b < 0).where(rest + b, rest))
