"""Integers that are known only at run time, such as a batch size or a sentence's length.

A `Sym` is a polynomial over atoms, and carries the value it has in the call being traced. Comparing one answers
from that value and records a guard, so a plan is valid for just the calls that would have been traced alike.

A measured variable gets its value while the plan runs, from a kernel's result, so its value in the trace is made up.
It has a level of its own, above all earlier ones, and a Sym has the highest level of its variables: the plan computes
it when that variable is measured. Level 0 is known before the plan runs.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import numpy as np

from ..errors import OnnxError
from .size_program import Opcode, evaluate, float32_half_ulp, float_row

Terms: TypeAlias = Mapping[tuple[int, ...], int]  # a sorted product of atoms -> its coefficient
Dim: TypeAlias = "int | Sym"
_MANY_TERMS = 8
INT32_MAX = 2**31 - 1


class NeedsValue(OnnxError):
    """The node needs a value in Python that this plan's kernels have yet to compute."""


# A guard relates a difference, its gap, to 0. It is kept as (test, sign, shift): that test of gap * sign + shift.
_TESTS = {
    "==": (Opcode.ZERO, 1, 0),
    "!=": (Opcode.NOT_ZERO, 1, 0),
    ">=": (Opcode.NOT_NEGATIVE, 1, 0),
    ">": (Opcode.NOT_NEGATIVE, 1, -1),
    "<=": (Opcode.NOT_NEGATIVE, -1, 0),
    "<": (Opcode.NOT_NEGATIVE, -1, -1),
}


class Symbols:
    """The atoms and guards of one trace. An atom is a variable, or a result such as a quotient or a maximum."""

    def __init__(self) -> None:
        self._hints: list[int] = []
        self._signed: list[bool] = []
        self._levels: list[int] = []
        self._atoms: dict[tuple[Opcode, Hashable, Dim], Dim] = {}
        self._guards: dict[tuple[Opcode, Dim], None] = {}
        self._interned: dict[frozenset[Any], Sym] = {}
        self.products: dict[tuple[int | None, ...], Dim] = {}  # a memo: layers repeat the same products
        self.pinned: list[int | bytes] = []  # the values that the plan is valid for alone
        self.equal: dict[Sym, tuple[Sym, Dim]] = {}  # the pairs that a guard holds equal, by their difference
        self.assumptions: dict[tuple[Opcode, Dim, int], None] = {}  # guards on measured sizes, each with its level
        self.speculates = False  # whether comparing a measured size may add an assumption; if not, it needs the value
        self.scope = 0  # the level at which the innermost branch starts. Its assumptions matter only if it runs.
        self.last_trips: dict[int, Dim] = {}  # for the level of a loop's counter, the last value that it takes

    @property
    def next_level(self) -> int:
        return len(self._hints) + 1

    def measured(self, hint: int, signed: bool) -> Dim:
        return self.atom(Opcode.VARIABLE, None, self.next_level, hint, signed)

    def variable(self, name: Hashable, hint: int, signed: bool) -> Dim:
        return self.atom(Opcode.VARIABLE, name, 0, hint, signed)

    def atom(self, code: Opcode, a: Hashable, b: Dim, hint: int, signed: bool) -> Dim:
        if (code, a, b) not in self._atoms:
            self._hints.append(hint)
            self._signed.append(signed)
            self._levels.append(b if code == Opcode.VARIABLE else max(level(a), level(b)))  # type: ignore[arg-type]
            self._atoms[code, a, b] = self.make({(len(self._hints) - 1,): 1})
        return self._atoms[code, a, b]

    def guard(self, gap: Dim, relation: str) -> None:
        """The plan is valid only where `gap` stands in this relation to 0."""
        if isinstance(gap, Sym):
            code, sign, shift = _TESTS[relation]
            tested = gap * sign + shift if (sign, shift) != (1, 0) else gap
            if gap.level:
                self.assumptions[code, tested, max(gap.level, self.scope)] = None
            else:
                self._guards[code, tested] = None

    def assume(self, value: Dim) -> bool:
        """Whether `value` is not negative. If it is measured that is assumed, so it should fail only for bad input."""
        if not never_negative(value):
            if not level(value):
                return False
            self.guard(value, ">=")
        return True

    def holds_zero(self, gap: Sym) -> bool:
        """Whether a guard says that `gap` is 0."""
        if not gap.level:
            return gap in self.equal
        tried = itertools.product([Opcode.ZERO], (gap, -gap), (gap.level, self.scope))
        return not self.assumptions.keys().isdisjoint(tried)

    def may_lower(self, atoms: tuple[int, ...], factor: int) -> bool:
        """Whether a term can be negative."""
        return factor < 0 or any(self._signed[atom] for atom in atoms)

    def level_of(self, atoms: Iterable[int]) -> int:
        return max(map(self._levels.__getitem__, atoms), default=0)

    def make(self, terms: Terms) -> Dim:
        """The polynomial with these terms. Equal ones are one object, and constant ones are plain ints."""
        terms = {atoms: factor for atoms, factor in terms.items() if factor}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if key not in self._interned:
            value = sum(factor * math.prod(self._hints[a] for a in atoms) for atoms, factor in terms.items())
            signed = any(itertools.starmap(self.may_lower, terms.items()))
            self._interned[key] = Sym(self, terms, value, signed, self.level_of(itertools.chain(*terms)))
        return self._interned[key]

    def value_at(self, value: Dim, variables: Mapping[Any, int]) -> int:
        """In a call with these variables, whether or not that passes the guards."""
        program = self.program(list(variables), [value], guarded=False)
        return evaluate(program, list(variables.values()), [0], max)[0]

    def program(self, variables: Sequence[Hashable], results: Iterable[Dim], guarded: bool = True) -> np.ndarray:
        """The rows that check the guards and compute `results`, from a call's `variables` in this order. The row of a
        measured variable, or of an assumption, ends in its level."""
        rows: dict[tuple[Opcode, int, int], int] = {}
        atoms: list[int] = []
        places = {name: at for at, name in enumerate(variables)}

        def row(code: Opcode, a: int, b: int = 0) -> int:
            return rows.setdefault((code, a, b), len(rows))

        def term(factors: tuple[int, ...], coefficient: int) -> int:
            coefficient = max(min(coefficient, 2**64 - 2), -(2**64))  # a size that large fails all the same
            parts = [atoms[atom] for atom in factors]
            if coefficient != 1 or not parts:
                parts.append(row(Opcode.CONSTANT, coefficient // 2, coefficient - coefficient // 2))
            return functools.reduce(functools.partial(row, Opcode.MULTIPLY), parts)

        def value(dim: Any) -> int:
            return functools.reduce(functools.partial(row, Opcode.ADD), itertools.starmap(term, _terms(dim).items()))

        for code, a, b in self._atoms:
            operands = (0 if b else places[a], b) if code == Opcode.VARIABLE else (value(a), value(b))
            atoms.append(row(code, *operands))  # type: ignore[arg-type]
        for code, gap in self._guards if guarded else ():
            row(code, value(gap))
        for code, gap, checked_at in self.assumptions if guarded else ():
            row(code, value(gap), checked_at)
        for at, result in enumerate(results):
            row(Opcode.RESULT, value(result), at)
        return np.array(list(rows), np.int64)


@contextmanager
def without_guessing(symbols: Symbols) -> Iterator[None]:
    """For work that a kernel can do as well. It is abandoned if it would assume something about a measured size."""
    before, symbols.speculates = symbols.speculates, False
    try:
        with suppress(NeedsValue):
            yield
    finally:
        symbols.speculates = before


def _terms(value: Any) -> Terms:
    return value.terms if isinstance(value, Sym) else {(): operator.index(value)}


def _comparison(holds: str, fails: str, test: Callable[[int, int], bool]) -> Callable[[Sym, Any], bool]:
    def compare(self: Sym, other: Any) -> bool:
        if not hasattr(other, "__index__"):
            return NotImplemented  # type: ignore[no-any-return]
        gap = 0 if self is other else self - other
        if isinstance(gap, Sym) and gap.level:
            if (sign := _known_sign(gap, test)) is not None:
                return test(sign, 0)
            if not self.symbols.speculates:
                raise NeedsValue
            # Ops test two dims for equality to check that they agree, so that is a better guess than made-up values.
            agree = test(1, 0) == test(-1, 0) and all(level(side) and hint(side) > 1 for side in (self, other))
            result = test(0 if agree else gap.hint, 0)
            self.symbols.guard(gap, holds if result else fails)
            return result
        result = test(hint(gap), 0)
        if isinstance(gap, Sym):
            lowest = gap.terms.get((), 0)
            if gap.signed or test(lowest, 0) != test(lowest + 1, 0):
                self.symbols.guard(gap, holds if result else fails)
                if (holds if result else fails) == "==":
                    self.symbols.equal[gap] = self.symbols.equal[-gap] = (self, other)  # type: ignore[index]
        return result

    return compare


def _known_sign(gap: Sym, test: Callable[[int, int], bool]) -> int | None:
    """A number for which `test` gives what it gives for a measured `gap`, whatever its value."""
    for bound, signs in (gap - 1, [1]), (-gap - 1, [-1]), (gap, [0, 1]), (-gap, [0, -1]):
        if test(signs[0], 0) == test(signs[-1], 0) and never_negative(bound):
            return signs[0]
    return 0 if gap.symbols.holds_zero(gap) else None


class Sym:
    __slots__ = ("hint", "level", "signed", "symbols", "terms")

    def __init__(self, symbols: Symbols, terms: Terms, hint: int, signed: bool, level: int) -> None:
        self.symbols, self.terms, self.hint, self.signed, self.level = symbols, terms, hint, signed, level

    @property
    def name(self) -> str:
        """Equal for equal Syms of one trace."""
        return repr(sorted(self.terms.items()))

    def __add__(self, other: Dim) -> Dim:
        if not hasattr(other, "__index__"):
            return NotImplemented
        if same(other, 0):
            return self
        total = defaultdict(int, self.terms)
        for atoms, factor in _terms(other).items():
            total[atoms] += factor
        return self.symbols.make(total)

    def __mul__(self, other: Dim) -> Dim:
        if type(other) is int and other == 1:
            return self
        if type(other) is Sym:
            key: tuple[Any, ...] = id(self), id(other)
        elif hasattr(other, "__index__"):
            key = id(self), None, other
        else:
            return NotImplemented
        if (result := self.symbols.products.get(key)) is None:
            result = self.symbols.products[key] = self._times(other)
        return result

    def _times(self, other: Dim) -> Dim:
        total: dict[tuple[int, ...], int] = defaultdict(int)
        for atoms, factor in self.terms.items():
            for other_atoms, other_factor in _terms(other).items():
                total[tuple(sorted(atoms + other_atoms))] += factor * other_factor
        return self.symbols.make(total)

    def __neg__(self) -> Dim:
        return self * -1

    def __abs__(self) -> Dim:
        return -self if self < 0 else self

    def __sub__(self, other: Dim) -> Dim:
        return self + -(int(other) if isinstance(other, np.integer) else other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self.symbols, self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(self.symbols, other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - self // other * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - other // self * self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """Its value now, which the plan is then valid for alone."""
        if self.level:
            raise NeedsValue
        self.symbols.guard(self - self.hint, "==")
        self.symbols.pinned.append(self.hint)
        return self.hint

    def __repr__(self) -> str:
        return str(self.hint)  # as it should read in an error message

    __radd__, __rmul__, __hash__ = __add__, __mul__, object.__hash__
    __eq__ = _comparison("==", "!=", operator.eq)  # type: ignore[assignment]
    __ne__ = _comparison("!=", "==", operator.ne)  # type: ignore[assignment]
    __lt__, __ge__ = _comparison("<", ">=", operator.lt), _comparison(">=", "<", operator.ge)
    __gt__, __le__ = _comparison(">", "<=", operator.gt), _comparison("<=", ">", operator.le)


def _divide(symbols: Symbols, top: Dim, bottom: Dim) -> Dim:
    if bottom == 0:
        raise ZeroDivisionError("integer division by zero")

    def leading(value: Dim) -> tuple[tuple[int, ...], int]:
        return max(_terms(value).items(), key=lambda term: (len(term[0]), term[0][::-1]))

    atoms, factor = leading(bottom)
    quotient: Dim = 0
    rest = top
    while not same(rest, 0):  # long division, for as long as it is exact
        rest_atoms, rest_factor = leading(rest)
        if rest_factor % factor or Counter(atoms) - Counter(rest_atoms):
            break
        part = symbols.make({tuple(sorted((Counter(rest_atoms) - Counter(atoms)).elements())): rest_factor // factor})
        quotient, rest = quotient + part, rest - part * bottom
    if same(rest, 0) or not isinstance(rest, Sym) and not isinstance(bottom, Sym):
        return quotient + hint(rest) // hint(bottom)
    signed = _signed(top) or _signed(bottom)
    return symbols.atom(Opcode.DIVIDE, top, bottom, hint(top) // hint(bottom), signed)


def _signed(value: Dim) -> bool:
    return value.signed if isinstance(value, Sym) else value < 0


def hint(value: Dim) -> int:
    """Its value in the call being traced. This records no guard, so use it only to choose among correct options."""
    return value.hint if isinstance(value, Sym) else int(value)


def level(value: Dim) -> int:
    """0, unless it depends on a measured size."""
    return value.level if isinstance(value, Sym) else 0


def linear(value: Dim, at: int) -> tuple[Dim, Dim] | None:
    """`first` and `step`, if `value` is first + step * the variable of the level `at`, and they have lower levels."""
    if not isinstance(value, Sym):
        return value, 0
    parts: tuple[dict[tuple[int, ...], int], ...] = {}, {}
    for atoms, factor in value.terms.items():
        others = tuple(atom for atom in atoms if atom != at - 1)
        if len(atoms) - len(others) > 1 or value.symbols.level_of(others) >= at:
            return None
        parts[len(atoms) - len(others)][others] = factor
    return value.symbols.make(parts[0]), value.symbols.make(parts[1])


def never_negative(value: Dim) -> bool:
    """Whether it is 0 or more whatever is measured. As in `fits`, only True is guarded."""
    if not isinstance(value, Sym):
        return value >= 0
    symbols = value.symbols
    if not value.level:
        return value.hint >= 0 and max(map(abs, value.terms.values())) < 2**64 - 2 and value >= 0
    terms = value.terms.items()
    least = symbols.make({a: factor for a, factor in terms if not symbols.level_of(a) or symbols.may_lower(a, factor)})
    if not level(least) and never_negative(least):
        return True
    if value.level not in symbols.last_trips or not (line := linear(value, value.level)):
        return False
    return all(never_negative(line[0] + line[1] * trip) for trip in (symbols.last_trips[value.level], 0))


def fits(value: Dim, low: int, high: int) -> bool:
    """Whether low <= value <= high. Only True is guarded, so the code for False must be right for any value."""
    if isinstance(value, Sym) and value.level:  # it is only assumed not to overflow, since a wrong guess is costly
        holds = value.symbols.assume if high >= INT32_MAX and low <= value.hint <= high else never_negative
        return holds(value - low) and holds(high - value)
    simple = not isinstance(value, Sym) or all(abs(factor) < 2**63 for factor in value.terms.values())
    return simple and low <= hint(value) <= high and low <= value <= high


def same(a: Dim, b: Dim) -> bool:
    """Whether the two are equal in every call. This records no guard."""
    return a is b or type(a) is not Sym and type(b) is not Sym and a == b


def known_equal(a: Dim, b: Dim) -> bool:
    """As `same`, but it also goes by the guards so far."""
    gap = 0 if a is b else a - b
    return gap.symbols.holds_zero(gap) if isinstance(gap, Sym) else gap == 0


def all_same(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def product(values: Iterable[Dim]) -> Dim:
    return math.prod(values)  # type: ignore[arg-type]


def largest(*values: Dim) -> Dim:
    """As `max`, with no guard."""

    def larger(a: Dim, b: Dim) -> Dim:
        sym = a if isinstance(a, Sym) else b
        if same(a, b) or not isinstance(sym, Sym):
            return max(a, b)
        return sym.symbols.atom(Opcode.MAXIMUM, a, b, max(hint(a), hint(b)), _signed(a) and _signed(b))

    return functools.reduce(larger, values)


def smallest(*values: Dim) -> Dim:
    """As `min`, with no guard."""
    return -largest(*(-value for value in values))


def maximum(a: Dim, b: Dim) -> Dim:
    """As `max`, but it assumes nothing about a measured size."""
    if not level(a - b):
        return max(a, b)
    return a if never_negative(a - b) else b if never_negative(b - a) else largest(a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    return -maximum(-a, -b)


def shortened(value: Dim) -> Dim:
    """The same value, as one atom if it has many terms. Long running sums would cost quadratic time."""
    if not isinstance(value, Sym) or len(value.terms) <= _MANY_TERMS:
        return value
    return value.symbols.atom(Opcode.ADD, value, 0, value.hint, value.signed)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


def half_ulp(value: Dim) -> Dim:
    """Half the gap between float32's neighbours at `value`, which is not negative."""
    result = float32_half_ulp(hint(value))
    return value.symbols.atom(Opcode.HALF_ULP, value, 0, result, signed=False) if isinstance(value, Sym) else result


def on_floats(code: Opcode, a: Dim, b: Dim = 0) -> Dim:
    """The result of one of the codes for floats. It raises an ArithmeticError where a size program would fail."""
    result, sym = float_row(code, hint(a), hint(b)), a if isinstance(a, Sym) else b
    return sym.symbols.atom(code, a, b, result, _signed(a) or _signed(b)) if isinstance(sym, Sym) else result
