"""Sorts a size program by level, so that each `Measure` runs only the rows that follow from its size."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from ..shapes.size_program import Opcode

_TESTS = (Opcode.ZERO, Opcode.NOT_ZERO, Opcode.NOT_NEGATIVE)


def by_level(program: np.ndarray, measured: Collection[int]) -> tuple[np.ndarray, list[int]]:
    """The rows that the plan needs, and the level of each. A trace that was taken back leaves levels that are not
    `measured`."""
    if not program[program[:, 0] == Opcode.VARIABLE, 2].any():
        return program, [0] * len(program)
    rows, levels = program.tolist(), list[int]()
    for row in rows:
        own = row[2] if row[0] == Opcode.VARIABLE or row[0] in _TESTS else 0
        levels.append(max([own, *(levels[at] for at in _operands(row))]))
    needed = set()
    for at, row in reversed(list(enumerate(rows))):
        if at in needed or not levels[at] or row[0] == Opcode.RESULT or row[0] in _TESTS and levels[at] in measured:
            assert not levels[at] or levels[at] in measured, "a size is used, and never measured"
            needed.update([at, *_operands(row)])
    places = {at: place for place, at in enumerate(sorted(needed, key=lambda at: (levels[at], at)))}
    for row in map(rows.__getitem__, places):
        operands = _operands(row)
        row[1 : 1 + len(operands)] = map(places.__getitem__, operands)
    return np.array([rows[at] for at in places], np.int64), [levels[at] for at in places]


def _operands(row: list[int]) -> list[int]:
    return [] if row[0] <= Opcode.CONSTANT else row[1:2] if row[0] in (*_TESTS, Opcode.RESULT) else row[1:]
