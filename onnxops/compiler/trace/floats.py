"""Shape arithmetic that goes through floats, as in `int(ceil(length / stride))`.

It is traced as maps, like any other. If an op then needs the result in Python, those maps are worked out on symbols,
and the plan computes the result among its sizes, with the same rounding.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...parse.dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64
from ...registry import SMALL
from ...shapes.size_program import Opcode, bits_of
from ...shapes.symbols import Dim, NeedsValue, Sym, fits, on_floats, same, without_guessing
from .emitter import Emitter
from .expr import Expr
from .integers import ON_BOOLS, PREDICATES, PRIMITIVES, fits_in
from .steps import Map, Step
from .views import POSITIONS, Buffer, View

_EXACT = 1 << 24  # float32 holds every integer up to this
_MAX_MAPS = 64  # that one value is followed back through


class _Unknown(Exception):
    """Only a kernel can compute the value."""


class Float(NamedTuple):
    bits: Dim  # of a float64
    whole: Dim | None = None  # its value, if that is known to be an integer. Unlike bits, it can be simplified.

    @property
    def rank(self) -> Dim:
        """An integer that orders floats."""
        return self.bits if self.bits >= 0 else -(2**63) - self.bits


def _float(bits: Dim, whole: Dim | None = None) -> Float:
    return Float(bits, whole if whole is not None and fits(whole, -_EXACT, _EXACT) else None)


def _number(value: float) -> Float:
    return _float(bits_of(value), int(value) if value.is_integer() else None)


def _sum(a: Float, b: Float) -> Float:
    whole = None if a.whole is None or b.whole is None else a.whole + b.whole
    return _float(on_floats(Opcode.FLOAT_SUM, a.bits, b.bits), whole)


def _product(a: Float, b: Float) -> Float:
    whole = None if a.whole is None or b.whole is None else a.whole * b.whole
    return _float(on_floats(Opcode.FLOAT_PRODUCT, a.bits, b.bits), whole)


def _quotient(a: Float, b: Float) -> Float:
    bits = on_floats(Opcode.FLOAT_QUOTIENT, a.bits, b.bits)
    divides = a.whole is not None and b.whole is not None and same(a.whole % b.whole, 0)
    return _float(bits, a.whole // b.whole if divides else None)  # type: ignore[operator]


def _negated(x: Float) -> Float:
    return _product(x, _number(-1.0))


def _floor(x: Float) -> Float:
    if x.whole is not None:
        return x
    return _float(bits := on_floats(Opcode.FLOAT_FLOOR, x.bits), on_floats(Opcode.TO_INTEGER, bits))


_ON_FLOATS: dict[str, Callable[..., Float]] = {
    "Add": _sum,
    "Sub": lambda a, b: _sum(a, _negated(b)),
    "Mul": _product,
    "Div": _quotient,
    "Reciprocal": lambda x: _quotient(_number(1.0), x),
    "Neg": _negated,
    "Sqrt": lambda x: Float(on_floats(Opcode.FLOAT_ROOT, x.bits)),
    "Floor": _floor,
    "Ceil": lambda x: _negated(_floor(_negated(x))),
    "Max": lambda a, b: b if b.rank > a.rank else a,
    "Min": lambda a, b: b if b.rank < a.rank else a,
}
_ON_FLOATS |= {"AtLeast": _ON_FLOATS["Max"], "AtMost": _ON_FLOATS["Min"]}


def from_sizes(t: Emitter, view: View) -> np.ndarray | None:
    """The elements of an integer `view`, as ints and Syms, if small maps compute them from sizes and constants."""
    with suppress(_Unknown, ArithmeticError), without_guessing(t.symbols):
        return _Memory(t).elements(_maps_behind(t.steps, view), view)
    return None


def from_measures(t: Emitter, view: View, measure: Callable[[View], Dim]) -> np.ndarray:
    """The elements of an integer `view` that a kernel computes. For sums and products, it measures their
    operands instead, so that `x[i : i + 3]` is seen to take three rows."""
    if view.dtype.kind != "i" or not _is_small([*view.shape, view.size]):
        raise NeedsValue
    wanted, maps = {view.buffer}, []
    for step in reversed(t.steps):
        if not wanted.isdisjoint(written := [out.buffer for out in step.writes]):
            if isinstance(step, Map) and _is_polynomial(step):
                maps.append(step)
                wanted.update(read.buffer for read in step.reads)
            else:
                wanted.difference_update(written)
    try:
        return _Memory(t, measure).elements(maps[::-1], view)
    except _Unknown:
        raise NeedsValue from None


def _is_polynomial(step: Map) -> bool:
    if not _is_small([*step.out.shape, step.out.buffer.size, step.out.offset]):
        return False
    return all(
        part.dtype in (INT32, INT64) and (part.op in ("Add", "Sub", "Mul", "Neg", "cast") or not part.args)
        for part in step.expr.parts()
    )


def _maps_behind(steps: Sequence[Step], view: View) -> list[Map]:
    """The steps that `view` depends on, in order."""
    unwritten: dict[Buffer, Dim] = {}  # how many elements of each buffer have no writer yet
    maps: list[Map] = []

    def need(view: View) -> None:
        buffer = view.buffer
        if buffer.input is not None or buffer.lies_in or not _is_small([*view.shape, view.size, buffer.size]):
            raise _Unknown
        if buffer.constant is None and buffer is not POSITIONS:
            unwritten.setdefault(buffer, buffer.size)

    need(view)
    for step in reversed(steps):
        if not unwritten:
            break
        if any(written.buffer in unwritten for written in step.writes):
            if not isinstance(step, Map) or len(maps) == _MAX_MAPS or not _is_small([step.out.offset]):
                raise _Unknown
            maps.append(step)
            for each in step.out, *step.reads:
                need(each)
            unwritten[step.out.buffer] -= step.out.size
            if same(unwritten[step.out.buffer], 0):
                del unwritten[step.out.buffer]
    if unwritten:  # such as the state of the loop around it
        raise _Unknown
    return maps[::-1]


def _is_small(sizes: Sequence[Dim]) -> bool:
    return all(not isinstance(size, Sym) and size <= SMALL for size in sizes)


class _Memory:
    """Runs maps one element at a time. A value is a `Float`, or a Dim for an integer or a bool."""

    def __init__(self, t: Emitter, measure: Callable[[View], Dim] | None = None) -> None:
        self._t, self._measure, self._stored = t, measure, dict[tuple[Buffer, Dim], Any]()

    def elements(self, maps: Sequence[Map], view: View) -> np.ndarray:
        for step in maps:
            self.run(step)
        items = [self.load(view, index) for index in np.ndindex(*view.shape)]  # type: ignore[call-overload]
        return np.array(items, object).reshape(view.shape)  # type: ignore[arg-type]

    def run(self, step: Map) -> None:
        parts = step.expr.parts()
        for index in np.ndindex(*step.out.shape):  # type: ignore[call-overload]
            values: dict[Expr, Any] = {}
            for part in parts:
                operands = [values[arg] for arg in part.args]
                value = self.load(part.view, index, *operands) if part.view else _apply(part, *operands)
                values[part] = _in_type(value, part.dtype)
            self._stored[step.out.buffer, _place(step.out, index)] = values[step.expr]

    def load(self, view: View, index: Sequence[int], shift: Dim = 0) -> Any:
        buffer, place = view.buffer, _place(view, index) + shift
        if buffer is POSITIONS:
            return place
        if buffer.constant and not isinstance(place, Sym):
            return _literal(np.ravel(self._t.peek(self._t.constant(buffer.constant)))[place], view.dtype)  # type: ignore[arg-type]
        if (buffer, place) in self._stored:
            return self._stored[buffer, place]
        if not self._measure:
            raise _Unknown
        return self._measure(replace(view, shape=(), strides=(), offset=place))


def _place(view: View, index: Sequence[int]) -> Dim:
    return sum((at * stride for at, stride in zip(index, view.strides)), view.offset)


def _literal(value: Any, dtype: np.dtype) -> Float | Dim:
    if value != value:
        raise _Unknown
    return int(value) if dtype.kind in "iub" else _number(float(value))


def _apply(part: Expr, *operands: Any) -> Any:
    op = part.op
    if op in ("number", "size"):
        return _literal(part.value, part.dtype) if op == "number" else part.value
    if op == "cast":
        return _cast(operands[0], part.dtype)
    if op == "Where":
        return PRIMITIVES[op](*operands)
    if op == "check" and not operands[2]:
        return operands[0]
    if op in PREDICATES and isinstance(operands[0], Float):
        wholes = [x.whole for x in operands]
        return PREDICATES[op](*([x.rank for x in operands] if any(x is None for x in wholes) else wholes))
    functions = _ON_FLOATS if isinstance(operands[0], Float) else PRIMITIVES | (ON_BOOLS if part.dtype == BOOL else {})
    if op not in functions:
        raise _Unknown
    return functions[op](*operands)


def _cast(x: Float | Dim, dtype: np.dtype) -> Float | Dim:
    if dtype == BOOL:
        return bool(x.rank if isinstance(x, Float) else x)
    if dtype.kind in "iu" and isinstance(x, Float):
        return on_floats(Opcode.TO_INTEGER, x.bits) if x.whole is None else x.whole
    if dtype.kind in "iu" or isinstance(x, Float):
        return x
    if not fits(x, -(2**53), 2**53):  # float64 would round it on the way to float32
        raise _Unknown
    return _float(on_floats(Opcode.TO_FLOAT, x), x)


def _in_type(x: Float | Dim, dtype: np.dtype) -> Float | Dim:
    """Rounds `x` to `dtype`. For these operations, rounding the float64 result gives what float32 arithmetic does."""
    if not isinstance(x, Float):
        if fits_in(x, dtype):
            return x if isinstance(x, Sym) else int(x)
    elif dtype in (FLOAT32, FLOAT64):
        return x if dtype == FLOAT64 or x.whole is not None else Float(on_floats(Opcode.TO_FLOAT32, x.bits))
    raise _Unknown
