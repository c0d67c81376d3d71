"""Memory that blocks assign to: a loop's variable, or the result of an If. Its shape may change as the plan runs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...parse.dtypes import INT64
from ...shapes.symbols import Dim, hint, known_equal, level, never_negative
from .expr import load
from .steps import Move
from .tracer import NeedsHost, Tracer
from .views import View


class Varying(NamedTuple):
    """A dim that is measured. Knowing that it is never 0 lets `x[-1:]` have a fixed shape."""

    least: int
    usual: int


def varying_dims(a: View, b: View, known: Mapping[int, Varying] = {}) -> dict[int, Varying]:
    """By axis, the dims of a variable that holds both, with those that are `known` to vary."""
    if (a.dtype, a.ndim) != (b.dtype, b.ndim):
        raise NeedsHost("a type or a rank depends on the trip or the branch")
    found = {}
    for axis, (first, second) in enumerate(zip(a.shape, b.shape)):
        if axis in known or not (known_equal(first, second) or not level(first - second) and first == second):
            usual = max(hint(first), hint(second)) + 2 * (hint(first) != hint(second))
            before = known.get(axis, Varying(1, usual))
            found[axis] = before._replace(least=before.least * all(never_negative(dim - 1) for dim in (first, second)))
    return found


class Variable:
    """Each varying dim has a cell of its own. Those axes are outermost, so that appending moves no element."""

    def __init__(self, t: Tracer, like: View, varying: Mapping[int, Varying]) -> None:
        self._t, self._like, self._varying = t, like, varying
        self._order = sorted(range(like.ndim), key=lambda axis: axis not in varying)
        self._cells = {axis: t.new((), INT64) for axis in varying}
        self.buffer = t.new(like.shape, like.dtype).buffer
        if varying:
            self.buffer.size = -1

    def start_with(self, value: View) -> None:
        for source, target in self._pairs(value):
            self._t.map(load(source), target)

    def assign(self, value: View) -> list[Move]:
        """The copies for the end of a block."""
        pairs = list(self._pairs(value))
        pairs[0] = self._t.dense(value, self._order), pairs[0][1]
        return [Move(*pair) for pair in pairs]

    def current(self) -> View:
        view = self._view({axis: self._t.measure(self._cells[axis], *dim) for axis, dim in self._varying.items()})
        self.buffer.size = view.size
        return view

    def _pairs(self, value: View) -> Iterator[tuple[View, View]]:
        yield value, self._view({axis: value.shape[axis] for axis in self._cells})
        for axis, cell in self._cells.items():
            yield self._t.view(self._t.literal(value.shape[axis])), cell

    def _view(self, dims: Mapping[int, Dim]) -> View:
        shape = [dims.get(axis, dim) for axis, dim in enumerate(self._like.shape)]
        view = replace(self._t.new(shape, self._like.dtype, self._order), buffer=self.buffer)
        self.buffer.extents += [view.size] * bool(dims)
        return view
