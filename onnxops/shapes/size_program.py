"""A size program checks a plan's guards and computes its sizes, from the sizes of a call's inputs.

It is an array of rows (code, a, b), where `a` and `b` are usually earlier rows. `Symbols.program` writes one. The
runtime runs it in C, and `evaluate` in Python.
"""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np


class Opcode(IntEnum):
    """What a row does. size_program.h has the same list."""

    VARIABLE, CONSTANT, ADD, MULTIPLY, DIVIDE, MAXIMUM, HALF_ULP, ZERO, NOT_ZERO, NOT_NEGATIVE, RESULT = range(11)
    # These work on float64s, which rows hold as their bits. A result that is no number fails as a guard does.
    TO_FLOAT, TO_INTEGER, TO_FLOAT32, FLOAT_FLOOR, FLOAT_ROOT, FLOAT_SUM, FLOAT_PRODUCT, FLOAT_QUOTIENT = range(11, 19)


_TESTS = {Opcode.ZERO: operator.eq, Opcode.NOT_ZERO: operator.ne, Opcode.NOT_NEGATIVE: operator.ge}


def float32_half_ulp(value: int) -> int:
    return (1 << value.bit_length()) >> 25


def bits_of(number: float) -> int:
    return int.from_bytes(struct.pack("<d", number), "little", signed=True)


_ON_FLOATS: dict[Opcode, Callable[..., float]] = {
    Opcode.TO_FLOAT32: lambda a, _: np.float32(a),  # type: ignore[dict-item, return-value]
    Opcode.FLOAT_FLOOR: lambda a, _: np.floor(a),
    Opcode.FLOAT_ROOT: lambda a, _: np.sqrt(a),
    Opcode.FLOAT_SUM: operator.add,
    Opcode.FLOAT_PRODUCT: operator.mul,
    Opcode.FLOAT_QUOTIENT: operator.truediv,
}


def float_row(code: Opcode, a: int, b: int) -> int:
    """The value of a row that has one of the codes for floats."""
    x, y = np.array([a, b], np.int64).view(np.float64)
    with np.errstate(all="ignore"):
        number = float(a) if code == Opcode.TO_FLOAT else x if code == Opcode.TO_INTEGER else _ON_FLOATS[code](x, y)
    if math.isnan(number) or code == Opcode.TO_INTEGER and abs(number) >= 2.0**63:
        raise ArithmeticError("a size is no number")
    return int(number) if code == Opcode.TO_INTEGER else bits_of(number)


def _operands(row: Sequence[int]) -> Sequence[int]:
    return () if row[0] <= Opcode.CONSTANT else row[1:2] if row[0] in _TESTS or row[0] == Opcode.RESULT else row[1:]


def _needed(rows: Sequence[Sequence[int]], wanted: Iterable[int]) -> list[int]:
    """The `wanted` rows and those that they read, in order."""
    needed = set(wanted)
    for at in reversed(range(len(rows))):
        if at in needed:
            needed.update(_operands(rows[at]))
    return sorted(needed)


def by_level(program: np.ndarray, measured: Collection[int]) -> tuple[np.ndarray, list[int]]:
    """The rows that a plan needs, sorted by level, and the level of each. A measure then runs only its own rows.
    A trace that was taken back leaves levels that are not `measured`."""
    if not program[program[:, 0] == Opcode.VARIABLE, 2].any():
        return program, [0] * len(program)
    rows, levels, live = program.tolist(), list[int](), {0, *measured}
    for row in rows:
        own = row[2] if row[0] == Opcode.VARIABLE or row[0] in _TESTS else 0
        levels.append(max([own, *(levels[at] for at in _operands(row))]))
    wanted = (
        at
        for at, (code, _, _) in enumerate(rows)
        if not levels[at] or code == Opcode.RESULT or code in _TESTS and levels[at] in live
    )
    order = sorted(_needed(rows, wanted), key=levels.__getitem__)
    assert live.issuperset(levels[at] for at in order), "a size is used, and never measured"
    places = {at: place for place, at in enumerate(order)}
    for row in map(rows.__getitem__, order):
        operands = _operands(row)
        row[1 : 1 + len(operands)] = map(places.__getitem__, operands)
    return np.array([rows[at] for at in order], np.int64), [levels[at] for at in order]


def evaluate(
    program: np.ndarray, variables: Sequence[Any], wanted: Collection[int], larger: Callable[..., Any]
) -> dict[int, Any]:
    """The `wanted` results of a size program, on another library's symbolic integers. Testing each guard tells that
    library what the results rely on."""
    rows, values, results = program.tolist(), dict[int, Any](), {}
    operations = {
        Opcode.ADD: operator.add,
        Opcode.MULTIPLY: operator.mul,
        Opcode.DIVIDE: operator.floordiv,
        Opcode.MAXIMUM: larger,
    }
    last = (at for at, (code, _, b) in enumerate(rows) if code in _TESTS or code == Opcode.RESULT and b in wanted)
    for at in _needed(rows, last):
        code, a, b = rows[at]
        if code <= Opcode.CONSTANT:
            values[at] = variables[a] if code == Opcode.VARIABLE else a + b
        elif code in operations:
            values[at] = operations[code](values[a], values[b])
        elif code == Opcode.HALF_ULP:
            values[at] = float32_half_ulp(int(values[a]))
        elif code > Opcode.RESULT:
            values[at] = float_row(Opcode(code), int(values[a]), int(values[b]))
        elif code == Opcode.RESULT:
            results[b] = values[a]
        elif not _TESTS[code](values[a], 0):
            raise ValueError("the plan does not cover these sizes")
    return results
