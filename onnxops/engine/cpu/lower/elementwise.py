"""Element-wise ops, as C for one element. Helpers such as `exp_f` are in kernels/scalar.h."""
from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from ....core import dtypes
from ....core.dtypes import BOOL, FLOAT32, HALVES, NATIVE
from ...trace.steps import AT_LEAST, AT_MOST, Check
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ..codegen import c_type

_FLOAT, _DOUBLE, _INTEGER, _BOOL = "f", "d", "i", "b"
_NUMBER = _FLOAT + _DOUBLE + _INTEGER


def kind(x: View) -> str:
    return _FLOAT if x.dtype in (FLOAT32, *HALVES) else {"f": _DOUBLE, "b": _BOOL}.get(x.dtype.kind, _INTEGER)


def number(value: float) -> str:
    """A float literal."""
    value = float(np.float32(value))
    if math.isfinite(value):
        return f"({value.hex()}f)"
    return "INF" if value > 0 else "(-INF)" if value < 0 else "(INF - INF)"


def _simple(name: str, codes: dict[str, str], result: np.dtype | None = None, **defaults: float) -> None:
    """`codes` has the C for each kind of input, where {name} stands for an attribute."""
    @lowers(name)
    def lower(t: Tracer, *xs: View, consumed_inputs: Any = None, **attrs: Any) -> Any:
        code = next((code for kinds, code in codes.items() if kind(xs[0]) in kinds), None)
        if not code or attrs.keys() - defaults.keys() or any(x.dtype != xs[0].dtype for x in xs):
            return NotImplemented
        values = {key: number(value) for key, value in (defaults | attrs).items()}
        return t.elementwise(code.format("{0}", "{1}", **values), result or xs[0].dtype, *xs)


def _from_libm(name: str) -> dict[str, str]:
    return {_FLOAT: f"__builtin_{name}f({{0}})", _DOUBLE: f"__builtin_{name}({{0}})"}


for _name, _symbol in {"Add": "+", "Sub": "-", "Mul": "*"}.items():
    _simple(_name, {_NUMBER: f"{{0}} {_symbol} {{1}}"})
for _name, _symbol in dict(Equal="==", Less="<", Greater=">", LessOrEqual="<=", GreaterOrEqual=">=").items():
    _simple(_name, {_NUMBER + _BOOL: f"{{0}} {_symbol} {{1}}"}, BOOL)
for _name, _symbol in {"And": "&", "Or": "|", "Xor": "^"}.items():
    _simple(_name, {_BOOL: f"{{0}} {_symbol} {{1}}"})
    _simple(f"Bitwise{_name}", {_INTEGER: f"{{0}} {_symbol} {{1}}"})
for _name in "Sqrt Ceil Floor Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Expm1 Log1p".split():
    _simple(_name, _from_libm(_name.lower()))
for _name in "Exp Log Tanh Erf".split():
    _simple(_name, _from_libm(_name.lower()) | {_FLOAT: f"{_name.lower()}_f({{0}})"})
_simple("Sin", _from_libm("sin") | {_FLOAT: "sine({0}, 0)"})
_simple("Cos", _from_libm("cos") | {_FLOAT: "sine({0}, 0.5)"})
_simple("Round", _from_libm("rint"))
_simple("Abs", _from_libm("fabs") | {_INTEGER: "{0} < 0 ? -{0} : {0}"})
_simple("Neg", {_NUMBER: "-{0}"})
_simple("Sign", {_NUMBER: "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"})
_simple("Reciprocal", {_FLOAT + _DOUBLE: "1 / {0}"})
_simple("Not", {_BOOL: "!{0}"})
_simple("BitwiseNot", {_INTEGER: "~{0}"})
_simple("IsNaN", {_FLOAT + _DOUBLE: "{0} != {0}"}, BOOL)
_simple("IsInf", {_FLOAT + _DOUBLE: "{0} == INF ? {detect_positive} != 0 : {0} == -INF && {detect_negative}"},
        BOOL, detect_positive=1, detect_negative=1)
_simple("Relu", {_FLOAT: "relu({0})", _NUMBER: "{0} < 0 ? 0 : {0}"})
_simple("Sigmoid", {_FLOAT: "sigmoid_f({0})", _DOUBLE: "1 / (1 + __builtin_exp(-{0}))"})
_simple("Softplus", {_FLOAT: "softplus_f({0})"})
_simple("Softsign", {_FLOAT: "{0} / (1 + magnitude({0}))"})
_simple("Mish", {_FLOAT: "{0} * tanh_f(softplus_f({0}))"})
_simple("Swish", {_FLOAT: "{0} * sigmoid_f({0} * {alpha})"}, alpha=1)
_simple("HardSwish", {_FLOAT: "{0} * at_most(relu({0} * (1 / 6.f) + 0.5f), 1)"})
_simple("HardSigmoid", {_FLOAT: "at_most(relu({0} * {alpha} + {beta}), 1)"}, alpha=0.2, beta=0.5)
_simple("LeakyRelu", {_FLOAT: "{0} < 0 ? {0} * {alpha} : {0}"}, alpha=0.01)
_simple("ThresholdedRelu", {_FLOAT: "{0} > {alpha} ? {0} : 0"}, alpha=1)
_simple("Elu", {_FLOAT: "{0} < 0 ? {alpha} * expm1_f(at_most({0}, 0)) : {0}"}, alpha=1)
_simple("Celu", {_FLOAT: "{0} < 0 ? {alpha} * expm1_f(at_most({0} / {alpha}, 88)) : {0}"}, alpha=1)
_simple("Shrink", {_FLOAT: "{0} < -{lambd} ? {0} + {bias} : {0} > {lambd} ? {0} - {bias} : 0"}, bias=0, lambd=0.5)


@lowers("Selu", since=6)
def selu(t: Tracer, x: View, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Any:
    return t.Mul(t.Elu(x, alpha=alpha), np.array(gamma, x.dtype))


@lowers("PRelu", since=7)
def prelu(t: Tracer, x: View, slope: View) -> Any:
    return t.elementwise("{0} < 0 ? {0} * {1} : {0}", x.dtype, x, slope) if x.dtype == slope.dtype else NotImplemented


@lowers("Gelu")
def gelu(t: Tracer, x: View, *, approximate: str = "none") -> Any:
    function = {"none": "gelu_f", "tanh": "gelu_tanh_f"}.get(approximate)
    return t.elementwise(f"{function}({{0}})", x.dtype, x) if function and kind(x) == _FLOAT else NotImplemented


def _fold(t: Tracer, code: str, xs: tuple[View, ...]) -> Any:
    if any(x.dtype != xs[0].dtype for x in xs):
        return NotImplemented
    return functools.reduce(lambda a, b: t.elementwise(code, a.dtype, a, b), xs)


@lowers("Sum")
def sum_(t: Tracer, *xs: View) -> Any:
    return _fold(t, "{0} + {1}", xs) if len(xs) < 3 or xs[0].dtype not in HALVES else NotImplemented


@lowers("Max")
def max_(t: Tracer, *xs: View) -> Any:
    return _fold(t, "{1} > {0} | {1} != {1} ? {1} : {0}", xs)


@lowers("Min")
def min_(t: Tracer, *xs: View) -> Any:
    return _fold(t, "{1} < {0} | {1} != {1} ? {1} : {0}", xs)


@lowers("Clip")
def clip(t: Tracer, x: View, min: Any = None, max: Any = None, *, consumed_inputs: Any = None) -> Any:
    for bound, code in ((min, AT_LEAST), (max, AT_MOST)):
        if bound is not None:
            bound = bound if isinstance(bound, View) else t.literal(np.array(bound, FLOAT32))
            if bound.size != 1:
                return NotImplemented
            x = t.elementwise(code, x.dtype, x, bound.reshape(()))
    return x


@lowers("Where")
def where(t: Tracer, condition: View, x: View, y: View) -> Any:
    return t.elementwise("{0} ? {1} : {2}", x.dtype, condition, x, y) if x.dtype == y.dtype else NotImplemented


def _integer_division(t: Tracer, code: str, a: View, b: View) -> View:
    """The processor traps on a divisor of 0, and on the lowest value over -1."""
    unsafe = "{1} == 0" if a.dtype.kind == "u" else "{1} == 0 | {1} == -1"
    return t.elementwise(code.replace("DIVISOR", f"({unsafe} ? 1 : {{1}})"), a.dtype, a, b,
                         check=Check("{1} == 0", "integer division by zero", t.node))


@lowers("Div")
def div(t: Tracer, a: View, b: View) -> Any:
    if a.dtype != b.dtype or kind(a) == _BOOL:
        return NotImplemented
    if kind(a) != _INTEGER:
        return t.elementwise("{0} / {1}", a.dtype, a, b)
    return _integer_division(t, "{0} / DIVISOR" if a.dtype.kind == "u" else "{1} == -1 ? -{0} : {0} / DIVISOR", a, b)


@lowers("Mod")
def mod(t: Tracer, a: View, b: View, *, fmod: int = 0) -> Any:
    if a.dtype != b.dtype or kind(a) == _BOOL:
        return NotImplemented
    rest = _integer_division(t, "{0} % DIVISOR", a, b) if kind(a) == _INTEGER \
        else t.elementwise("__builtin_fmod({0}, {1})", a.dtype, a, b)
    zero = "0" if kind(a) == _INTEGER else "__builtin_copysign(0, {1})"
    return rest if fmod else t.elementwise(f"{{0}} == 0 ? {zero} : ({{0}} < 0) != ({{1}} < 0) ? {{0}} + {{1}} : {{0}}",
                                           a.dtype, rest, b)


_SHORT_POWERS = {1: "{0}", 2: "{0} * {0}", 3: "{0} * {0} * {0}", 4: "{0} * {0} * ({0} * {0})", -1: "1 / {0}",
                 0.5: "{0} == -INF ? INF : __builtin_sqrt({0}) + 0",
                 0.75: "{0} == -INF ? INF : __builtin_sqrt({0}) * __builtin_sqrt(__builtin_sqrt({0}))"}


@lowers("Pow")
def power(t: Tracer, x: View, y: View) -> Any:
    if kind(x) not in (_FLOAT, _DOUBLE):
        return NotImplemented
    exponent = t.peek(y) if y.size == 1 else None
    short = None if exponent is None else _SHORT_POWERS.get(exponent.item())
    short = short.replace("sqrt", "sqrtf") if short and kind(x) == _FLOAT else short
    return t.elementwise(short or f"__builtin_pow{'f' * (kind(x) == _FLOAT)}({{0}}, {{1}})", x.dtype, x, y)


def convert(t: Tracer, x: View, dtype: np.dtype) -> Any:
    if dtype not in NATIVE or dtype in HALVES and kind(x) == _DOUBLE:  # through float32 it would be rounded twice
        return NotImplemented
    if dtype == x.dtype:
        return x
    code = "{0} != 0" if dtype == BOOL else f"({c_type(dtype)}){{0}}"
    if dtype.kind in "iu" and kind(x) in (_FLOAT, _DOUBLE):
        code = "to_i32({0})" if np.can_cast(dtype, np.int32) else "to_integer({0})"
        code = f"{{0}} >= 0x1p63 & {{0}} < 0x1p64 ? (u64){{0}} : {code}" if dtype == np.uint64 else code
    return t.elementwise(code, dtype, x)


@lowers("Cast", since=6)
def cast(t: Tracer, x: View, *, to: int, saturate: int = 1, round_mode: str = "up") -> Any:
    return convert(t, x, dtypes.from_code(to))


@lowers("CastLike")
def cast_like(t: Tracer, x: View, like: View, *, saturate: int = 1, round_mode: str = "up") -> Any:
    return t.Cast(x, to=next(code for code, dtype in dtypes.BY_CODE.items() if dtype == like.dtype))
