"""The sizes of inputs' open dims, as far as other inputs and the graph fix them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ..parse.graph import ValueInfo
from .equations import Equations, Size
from .symbols import Sym

Shape = tuple[int | None, ...]  # None for a dim that nothing fixes


@dataclass(frozen=True)
class InputSizes:
    shape: Shape | None  # None for an undeclared rank
    grows: int | None = None  # for a cache: the axis that its output has more of. It is 0 in `shape`.
    window: int | None = None  # for a windowed cache: the least number of rows, which `shape` has unless it was named


def input_sizes(
    e: Equations, given: Mapping[str, Sequence[int]], pairs: Mapping[str, str] = {}
) -> dict[str, InputSizes]:
    """For each input whose shape is not `given`. Caches among them are empty.

    A named dim takes its size from the given inputs, and else from the graph. `pairs` has the output that is each
    input's next value. An input that only other outputs append to is no cache, and is empty only if nothing fixes it.
    """
    sizes = Sizes(e)
    joined = {variable: name for (name, _), variable in e.axes.items() if variable in e.growing and name not in given}
    growing = {v for v, name in joined.items() if name not in pairs or v in e.outputs[pairs[name]].caches}
    for variable in growing:
        sizes.assume(variable, 0)
    sizes.assume_shapes(e.inputs, given)
    sizes.assume_windows()
    sizes.assume(e.history, sizes.first(e.growing, 0))
    sizes.solve()
    if len(joined) > len(growing):
        for variable in joined:
            sizes.assume(variable, 0)
        sizes.solve()

    def of(info: ValueInfo) -> InputSizes:
        axes = e.open_axes(info).items()
        grows = next((axis for axis, variable in axes if variable in growing), None)
        return InputSizes(sizes.shape(info), grows, next((e.windows[v] for _, v in axes if v in e.windows), None))

    return {info.name: of(info) for info in e.inputs if info.name not in given}


class Sizes:
    """Solves a graph's equations, one unknown at a time. A settled size stays, even if an equation disagrees."""

    def __init__(self, equations: Equations) -> None:
        self._equations, self._settled = equations, dict[int, int]()
        self._by_graph: list[Size] = list(equations.zeros)
        self._by_name = list(equations.by_name)

    def __getitem__(self, size: Size) -> int | None:
        if not isinstance(size, Sym):
            return size
        terms = self._substituted(size)
        return None if any(terms) else terms.get((), 0)

    def first(self, sizes: Iterable[Size], default: int) -> int:
        """The value of the first of `sizes` that is settled."""
        return next((settled for size in sizes if (settled := self[size]) is not None), default)

    def shape(self, info: ValueInfo) -> Shape | None:
        axes = self._equations.open_axes(info)
        shape = tuple(d if isinstance(d, int) else self[axes[a]] for a, d in enumerate(info.shape or ()))
        return None if info.shape is None else shape

    def assume(self, variable: Sym, size: int) -> None:
        ((atom,),) = variable.terms
        self._settled.setdefault(atom, size)

    def assume_names(self, sizes: Mapping[str, int]) -> None:
        for name, size in sizes.items():
            for variable in self._equations.named[name]:
                self.assume(variable, size)

    def assume_shapes(self, infos: Iterable[ValueInfo], shapes: Mapping[str, Sequence[int]]) -> None:
        """The other dims with their names follow."""
        named: dict[str, int] = {}
        for info in infos:
            if info.shape and len(shape := shapes.get(info.name, ())) == len(info.shape):
                for axis, variable in self._equations.open_axes(info).items():
                    self.assume(variable, shape[axis])
                    named |= {label: shape[axis]} if isinstance(label := info.shape[axis], str) else {}
        self.assume_names(named)

    def assume_windows(self) -> None:
        for variable, rows in self._equations.windows.items():
            self.assume(variable, rows)

    def solve(self) -> None:
        """Names count only where the graph says nothing, as exports give one name to dims that differ."""
        while self._apply(self._by_graph) or self._apply(self._by_name):
            pass

    def _apply(self, zeros: list[Size]) -> bool:
        """Settles what these equations can, and drops those that are used up. Returns whether it settled any."""
        count, pending = len(self._settled), list[Size]()
        for zero in zeros:
            terms = self._substituted(zero) if isinstance(zero, Sym) else {}
            constant = terms.pop((), 0)
            if len(terms) == 1 and len(atoms := next(iter(terms))) == 1:
                size, rest = divmod(-constant, terms[atoms])
                if size >= 0 and not rest:
                    self._settled[atoms[0]] = size
            elif terms:
                pending.append(zero)
        zeros[:] = pending
        return len(self._settled) > count

    def _substituted(self, size: Sym) -> dict[tuple[int, ...], int]:
        """Its terms, with the settled variables put in."""
        terms: dict[tuple[int, ...], int] = defaultdict(int)
        for atoms, factor in size.terms.items():
            unknown = tuple(atom for atom in atoms if atom not in self._settled)
            terms[unknown] += factor * math.prod(self._settled.get(atom, 1) for atom in atoms)
        return {atoms: factor for atoms, factor in terms.items() if factor}
