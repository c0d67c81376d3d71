"""What a graph's nodes demand of its inputs' open dims, as equations.

One pass carries shapes through the graph, with a variable for each open dim, and applies each op's shape rule. A size
that no rule knows is None, and demands nothing.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from ..parse.graph import Definition, Graph, Node, ValueInfo
from ..system.records import record
from .symbols import Dim, Sym, Symbols, Terms, same

Size: TypeAlias = "int | Sym | None"
_MOST_ITEMS, _MOST_TERMS, _LARGEST = 16, 8, 2**62


@record(eq=False)
class Known:
    """What is known of a value. Indexing gives a dim."""

    shape: tuple[Size, ...] | None = None
    items: tuple[Size, ...] | None = None  # its elements, if it is a few integers
    width: Size = None  # its last dim, if its rank is unknown
    caches: frozenset[Sym] = frozenset()  # the dims of the model's inputs that this value extends, as a cache does
    placeholder: bool = False  # whether a branch of an If gives it a shape that is always empty

    def __getitem__(self, axis: int) -> Size:
        return self.shape[axis] if self.shape is not None else self.width if axis == -1 else None

    @property
    def dims(self) -> list[Size]:
        if self.shape is None:
            raise ValueError("its rank is unknown")
        return list(self.shape)

    @property
    def ints(self) -> list[int]:
        numbers = [item for item in self.items or () if isinstance(item, int)]
        if self.items is None or len(numbers) < len(self.items):
            raise ValueError("its elements are unknown")
        return numbers

    def with_width(self, width: Size) -> Known:
        return Known((*self.shape[:-1], width)) if self.shape else Known(width=width)


UNKNOWN, OMITTED = Known(), Known()
Rule: TypeAlias = "Callable[..., Known | Sequence[Known]]"


class Equations:
    def __init__(self, definition: Definition, rule_of: Callable[[Node], Rule | None]) -> None:
        self._symbols, self._weights, self._rule_of = Symbols(), definition.weights, rule_of
        self.inputs = definition.graph.inputs
        self.axes: dict[tuple[str, int], Sym] = {}  # the variable for each open dim of an input
        self.named: dict[str, list[Sym]] = {}  # by dim name: the name's own variable, then those of its axes
        self.history = self.variable(None)  # how many tokens a language model has seen before this call
        self.zeros: dict[Sym, None] = {}  # each of these equals 0
        self.elements: dict[str, Size] = {}  # the inputs that count tokens, and what they hold
        self.windows: dict[Sym, int] = {}  # the rows of windowed caches
        self.thresholds: set[int] = set()  # the constants that a size may be compared with
        self.convolved: dict[Sym, int] = {}  # how many rows a convolution needs from a cache
        self._lost: set[int] = set()  # the variables that enter a node whose rule cannot say what becomes of them
        self._values = {info.name: self._input(info) for info in definition.graph.inputs}
        self.outputs = dict(zip((info.name for info in definition.graph.outputs), self.run(definition.graph)))
        kept = frozenset[Sym]().union(*(output.caches for output in self.outputs.values()))
        for cache in kept & self.convolved.keys():
            self.equate(cache, self.convolved[cache])
        bounded = {term for zero in self.zeros if _is_bound(zero) for term in zero.terms}
        # The dims that an output has more of, and that the graph lets grow.
        self.growing = frozenset(dim for dim in kept - self.convolved.keys() if bounded.isdisjoint(dim.terms))

    def variable(self, name: object) -> Sym:
        variable = self._symbols.variable(name, hint=1, signed=False)
        assert isinstance(variable, Sym)
        return variable

    def _input(self, info: ValueInfo) -> Known:
        shape: list[Size] = []
        for axis, dim in enumerate(info.shape or ()):
            place = info.name, axis
            shape.append(dim if isinstance(dim, int) else self.axes.setdefault(place, self.variable(place)))
            if isinstance(dim, str):
                for name in dim, *terms_of(dim):
                    self.named.setdefault(name, [self.variable(name)])
                self.named[dim].append(self.axes[place])
        return Known(tuple(shape)) if info.shape is not None and info.kind == "tensor" else UNKNOWN

    @functools.cached_property
    def by_name(self) -> list[Size]:
        """What the dims' names say: each of these equals 0."""
        zeros = []
        for label, (variable, *axes) in self.named.items():
            terms = [int(term) if term.isdecimal() else self.named[term][0] for term in terms_of(label)]
            zeros += [size_sum(-variable, other) for other in (*axes, size_sum(*terms))]
        return zeros

    def open_axes(self, info: ValueInfo) -> dict[int, Sym]:
        places = [(info.name, axis) for axis in range(len(info.shape or ()))]
        return {place[1]: self.axes[place] for place in places if place in self.axes}

    def passes_on(self, name: str, output: str) -> bool:
        """Whether the output seems to be that input, unchanged."""
        return self.outputs[output] is self._values[name] is not UNKNOWN

    def loses(self, variable: Sym) -> bool:
        """Whether the graph may tie this dim to another in a way that the equations do not show."""
        return not self._lost.isdisjoint(*variable.terms)

    def run(self, graph: Graph) -> list[Known]:
        for node in graph.nodes:
            if rule := self._rule_of(node):
                with suppress(LookupError, TypeError, ValueError, ArithmeticError):  # running it will say what is wrong
                    results = rule(self, node, *map(self._look_up, node.inputs))
                    self._values.update(zip(node.outputs, [results] if isinstance(results, Known) else results))
            made = [self._look_up(name) for name in node.outputs if name]
            if any(x.shape is None or any(dim is None for dim in x.shape) for x in made):
                self._lost |= _variables(map(self._look_up, node.reads)) - _variables(made)
        return [self._look_up(info.name) for info in graph.outputs]

    def fixed_shapes(self, body: Graph) -> dict[str, tuple[int, ...]]:
        """Those of a subgraph's outputs that no open dim affects."""
        self._values |= {info.name: self._input(info) for info in body.inputs}
        shapes: Iterable[tuple[ValueInfo, Any]] = zip(body.outputs, (output.shape for output in self.run(body)))
        return {info.name: shape for info, shape in shapes if shape is not None and {int} >= set(map(type, shape))}

    def _look_up(self, name: str) -> Known:
        if not name:
            return OMITTED
        return self._values.get(name) or (of_array(self._weights[name]) if name in self._weights else UNKNOWN)

    def equate(self, a: Size, b: Size) -> Size:
        """Demands that they are equal, and returns the one that says more."""
        if a is not b and isinstance(gap := computed(operator.sub, a, b), Sym):
            self.zeros[gap] = None
        return b if a is None or isinstance(b, int) else a

    def fit(self, x: Known, *shape: Size) -> None:
        for pair in zip(x.shape or (), shape):
            self.equate(*pair)

    def quotient(self, a: Size, b: Size) -> Size:
        """`a / b`, where the node requires that `b` divides `a`."""
        if (whole := computed(exactly_divided, a, b)) is not None or a is None or b is None:
            return whole
        unknown = self.variable(("quotient", a, b))
        self.equate(unknown * b, a)
        return unknown

    def appended(self, rows: Size) -> frozenset[Sym]:
        """For `Known.caches`: the dim, if it is an input's own."""
        return frozenset(axis for axis in self.axes.values() if axis is rows)


def _variables(values: Iterable[Known]) -> set[int]:
    dims = (dim for value in values for dim in value.shape or () if isinstance(dim, Sym))
    return {atom for dim in dims for atoms in dim.terms for atom in atoms}


def _is_bound(zero: Sym) -> bool:
    """Whether the equation says that a sum of sizes is a positive constant, such as a weight's dim."""
    constant = zero.terms.get((), 0)
    return all(factor * constant < 0 for atoms, factor in zero.terms.items() if atoms)


def terms_of(label: str) -> list[str]:
    """A dim's name may be a sum, such as `past + length`."""
    return [term.strip() for term in label.split("+")]


def computed(function: Callable[..., Size], *sizes: Size) -> Size:
    """Reduces `sizes` with `function`. The result is None if any is unknown, or if the polynomial grows too large."""
    if any(size is None for size in sizes):
        return None
    result = functools.reduce(function, sizes)
    terms: Terms = result.terms if isinstance(result, Sym) else {(): result or 0}
    short = len(terms) <= _MOST_TERMS and all(len(t) <= _MOST_TERMS and abs(c) < _LARGEST for t, c in terms.items())
    return result if short else None


size_sum = functools.partial(computed, operator.add, 0)
size_product = functools.partial(computed, operator.mul, 1)


def exactly_divided(a: Dim, b: Dim) -> Size:
    return whole if same((whole := a // b) * b, a) else None


def is_just(size: Size, number: int) -> bool:
    """Whether `size` is this constant. On a variable, `==` would compare its hint and record a guard."""
    return isinstance(size, int) and size == number


def of_array(array: np.ndarray) -> Known:
    few = array.dtype.kind in "iu" and array.ndim < 2 and array.size <= _MOST_ITEMS
    few = few and (array.size < 2 or array.strides != (0,))  # a stride of 0 marks a weight that was not read
    return Known(array.shape, tuple(array.ravel().tolist()) if few else None)


def vector(items: Iterable[Size]) -> Known:
    items = tuple(items)
    return Known((len(items),), items if len(items) <= _MOST_ITEMS else None)


def listed(x: Known) -> Sequence[Size]:
    """The elements of an input that holds a shape. They are all None if only its length is known."""
    count = x[0]
    if x.items is None and not (isinstance(count, int) and count <= _MOST_ITEMS):
        raise ValueError("its length is unknown")
    return x.items if x.items is not None else [None] * operator.index(count or 0)
