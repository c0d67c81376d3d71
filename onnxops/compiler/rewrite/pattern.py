"""Finds patterns in a graph, and puts other nodes in their place.

A pattern describes a value. A string matches any value and gives it that name, so a repeated string means the same
value. A number matches a constant with that one element. `Applied` matches a node's first output.

A rule only computes its root's output anew. The nodes that it matched stay for as long as anything else reads them.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.graph import Graph, Node
from ...registry import SMALL
from ...system.records import record
from .clean import map_subgraphs
from .facts import Facts

OPSET = 21  # of the nodes that rules emit
_COMMUTATIVE = ("Add", "Mul")


class Applied:
    """A standard op whose first inputs match `inputs`. The rule must look at its other inputs and its attributes."""

    def __init__(self, op: str, *inputs: Pattern, name: str = "") -> None:
        self.op, self.name = op, name
        self.orders = (inputs, inputs[::-1]) if op in _COMMUTATIVE and inputs[0] != inputs[1] else (inputs,)


class Either:
    def __init__(self, *options: Pattern) -> None:
        self.options = options


Pattern = Applied | Either | str | int | float


def product(*factors: Pattern) -> Pattern:
    """The factors multiplied in any order and grouping."""
    if len(factors) == 1:
        return factors[0]
    first, *rest = factors
    sides = [side for side in itertools.product((True, False), repeat=len(rest)) if not all(side)]
    return Either(
        *(
            Applied(
                "Mul",
                product(first, *(factor for factor, left in zip(rest, side) if left)),
                product(*(factor for factor, left in zip(rest, side) if not left)),
            )
            for side in sides
        )
    )


@record()
class Rule:
    name: str  # as `report().fusions` counts it
    pattern: Pattern
    build: Callable[[Match], str | None]  # returns the name from its last `emit`, or None to decline


@record()
class Scope:
    """The nodes of one graph so far. A match never crosses into a subgraph, where a node may run many times."""

    facts: Facts
    readers: Counter[str]  # has a key for every name in the model
    producers: dict[str, Node] = field(default_factory=dict)


@record()
class Found:
    names: dict[str, str] = field(default_factory=dict)
    nodes: tuple[Node, ...] = ()
    numbers: tuple[str, ...] = ()  # the constants that numbers in the pattern matched


class Match:
    """What a rule works with. `match["x"]` is the graph's name for "x"; the other methods take the graph's names."""

    def __init__(self, scope: Scope, found: Found) -> None:
        self._scope, self._facts, self._found = scope, scope.facts, found
        self.root = found.nodes[0]
        self.emitted: list[Node] = []
        self.assumed: set[str] = set()
        # Constants of shape [1, 1] raise the rank of a result, so a rule must keep this one.
        self.number_rank = max((np.asarray(self.value(name)).ndim for name in found.numbers), default=0)

    def __getitem__(self, key: str) -> str:
        return self._found.names[key]

    def __contains__(self, key: str) -> bool:
        return key in self._found.names

    def node(self, name: str) -> Node:
        return self._scope.producers[name]

    def is_computed(self, name: str) -> bool:
        """Whether a node of this graph makes it."""
        return name in self._scope.producers

    def read_once(self, name: str) -> bool:
        return self._scope.readers[name] == 1

    def dtype(self, name: str) -> np.dtype | None:
        return self._facts.dtypes.get(name)

    def shape(self, name: str) -> tuple[int, ...] | None:
        """A constant's shape. None for any other value."""
        if (array := self._facts.array(name)) is None:
            return None
        self.assumed |= self._facts.shaped_by.get(name, frozenset())
        return array.shape

    def value(self, name: str) -> np.ndarray | None:
        """A small constant's elements. If the rule succeeds, updating them means compiling again."""
        if (array := self._facts.array(name)) is None or array.size > SMALL:
            return None
        self.assumed.add(self._facts.keys[name])
        return array

    def moderate(self, *names: str) -> bool:
        """Whether these are constants that may be multiplied in another order: finite, and far from overflow."""
        return all(name in self._facts.keys for name in names) and self._test("Moderate", *names)

    def has_exact_filter(self, weight: str) -> bool:
        """Whether a convolution by this constant may give exact results, which a rule must not round."""
        return self._test("HasExactFilter", weight)

    def _test(self, op: str, *names: str) -> bool:
        test = Node(op, names, ("holds",), domain="onnxops")
        (key,) = self._facts.constants.define(test, [self._facts.keys[name] for name in names])
        self.assumed.add(key)
        return bool(self._facts.constants[key])

    def reduced_axes(self, key: str) -> tuple[int, ...]:
        """The axes of a reduction that keeps its dims. Empty if it does not, or if they are not known."""
        node = self.node(self[key])
        axes = self.value(node.inputs[1]) if any(node.inputs[1:]) else node.attrs.get("axes")  # as in old opsets
        return tuple(sorted(np.ravel(axes).tolist())) if axes is not None and node.attrs.get("keepdims", 1) else ()

    def emit(self, op: str, *inputs: str | np.ndarray | list[int], domain: str = "", **attrs: Any) -> str:
        """Adds a node, and returns its output's name. Arrays and lists of ints become constants."""
        arrays = [np.array(one, np.int64) if isinstance(one, list) else one for one in inputs]
        names = tuple(one if isinstance(one, str) else self.emit("Constant", value=one) for one in arrays)
        name = f"{self.root.outputs[0]}/{len(self.emitted)}"
        while name in self._scope.readers:
            name += "'"
        labels = (label for node in self._found.nodes[::-1] for label in node.fused or (node.label,))
        version, fused = 1 if domain else OPSET, tuple(dict.fromkeys(labels))
        self.emitted.append(Node(op, names, (name,), attrs, domain, version, self.root.name, self.root.place, fused))
        self._scope.readers[name] = 0
        self._facts.learn(self.emitted[-1])
        return name


def rewrite(model: Graph, rules: Sequence[Rule], facts: Facts) -> tuple[Graph, Counter[str]]:
    """One pass in running order, so that a rule may match what an earlier node was turned into."""
    by_root: dict[str, list[Rule]] = defaultdict(list)
    for rule in rules:
        for op in _roots(rule.pattern):
            by_root[op].append(rule)
    fusions: Counter[str] = Counter()
    readers = _count_readers(model)

    def visit(graph: Graph) -> Graph:
        scope, nodes = Scope(facts, readers), []
        for node in graph.nodes:
            node = map_subgraphs(node, visit)
            scope.producers.update(dict.fromkeys(node.outputs[:1], node))
            replacement = [node]
            for rule in by_root.get(node.op, ()) if node.outputs and not any(node.outputs[1:]) else ():
                if emitted := _apply(rule, node, scope):
                    replacement = emitted
                    fusions[rule.name] += 1
                    break
            nodes += replacement
        return replace(graph, nodes=tuple(nodes))

    return visit(model), fusions


def _count_readers(model: Graph) -> Counter[str]:
    nodes = list(model.all_nodes())
    graphs = [model, *(body for node in nodes for body in node.graphs.values())]
    readers = Counter(name for node in nodes for name in node.inputs)
    readers.update(info.name for graph in graphs for info in graph.outputs)
    readers.update({name: 0 for node in nodes for name in node.outputs})
    readers.update({info.name: 0 for graph in graphs for info in graph.inputs})
    return readers


def _apply(rule: Rule, root: Node, scope: Scope) -> list[Node]:
    for found in _search(rule.pattern, root.outputs[0], Found(), scope):
        match = Match(scope, found)
        if rule.build(match) and all(map(scope.facts.is_ours, match.emitted)):
            nodes = [*match.emitted[:-1], replace(match.emitted[-1], outputs=root.outputs[:1])]
            for node in nodes:
                scope.producers[node.outputs[0]] = node
                scope.readers.update(node.inputs)
                scope.facts.learn(node)
            scope.facts.assumed |= match.assumed
            return nodes
    return []


def _roots(pattern: Pattern) -> set[str]:
    if isinstance(pattern, Either):
        return set().union(*map(_roots, pattern.options))
    assert isinstance(pattern, Applied)
    return {pattern.op}


def _search(pattern: Pattern, name: str, found: Found, scope: Scope) -> Iterator[Found]:
    """Every way to extend `found` so that the value `name` matches `pattern`."""
    if isinstance(pattern, Applied):
        node = scope.producers.get(name)
        if node and node.op == pattern.op and scope.facts.is_standard(node):
            found = Found(found.names, (*found.nodes, node), found.numbers)
            for named in _search(pattern.name, name, found, scope) if pattern.name else (found,):
                for order in pattern.orders:
                    yield from _search_all(order, node.inputs, named, scope)
    elif isinstance(pattern, Either):
        for option in pattern.options:
            yield from _search(option, name, found, scope)
    elif isinstance(pattern, str):
        if found.names.get(pattern, name) == name:
            yield Found(found.names | {pattern: name}, found.nodes, found.numbers)
    elif _is_number(scope.facts.array(name), pattern):
        yield Found(found.names, found.nodes, (*found.numbers, name))


def _search_all(patterns: Sequence[Pattern], names: Sequence[str], found: Found, scope: Scope) -> Iterator[Found]:
    if not patterns:
        yield found
    elif names and names[0]:
        for extended in _search(patterns[0], names[0], found, scope):
            yield from _search_all(patterns[1:], names[1:], extended, scope)


def _is_number(array: np.ndarray | None, number: float) -> bool:
    """An int must be exact. A float may be off by its dtype's rounding, or by the digits that people leave out."""
    if array is None or array.size != 1 or array.dtype not in dtypes.NATIVE:
        return False
    slack = 0.0
    if isinstance(number, float) and dtypes.is_float(array.dtype):
        slack = float(dtypes.info(array.dtype).eps) * (0.5 if array.dtype in dtypes.HALVES else 8)
    return abs(float(array.item()) - number) <= slack * abs(number)
