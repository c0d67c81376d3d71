"""Rewrites a half-precision graph so that it keeps float32 between its nodes, as onnxruntime does on the CPU.

Every path on the CPU runs the graph that `keep_float32` returns. Without that call, each node rounds its results.

Inputs, weights, caches and the results of casts stay in 16 bits. A node that computes is marked to widen them as it
reads them, so no wide copy is stored, and its results are float32. A `Narrow` node rounds those where the declared type
can be seen: at an output, at a cache, and before a user's op or an op that depends on the exact type.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..parse.dtypes import code_of
from ..parse.graph import NEWEST, WIDENED, Graph, Node
from ..registry import Operators
from .declared import Declared, as_float32, declared_halves, handed_out, typed_like

_RENAMED = "\0half"  # follows the model's name for a value, in each name that this module makes
# The ops that add rows to a cache: the positions of the past and of the present, and of the inputs that it never holds.
_CACHE_WRITERS: dict[tuple[str, str], tuple[int, int, tuple[int, ...]]] = {
    ("", "Concat"): (0, 0, ()),
    ("", "TensorScatter"): (0, 0, ()),
    ("", "Attention"): (4, 1, (0, 3)),
    ("com.microsoft", "GroupQueryAttention"): (3, 1, (10,)),
    ("com.microsoft", "MultiHeadAttention"): (6, 1, (5,)),
}
_REWRITTEN: weakref.WeakKeyDictionary[Graph, Graph | None] = weakref.WeakKeyDictionary()


def keep_float32(graph: Graph, model: Graph, weights: Mapping[str, np.ndarray], operators: Operators) -> Graph:
    """`graph` is `model`, a part of it or a rewrite of one. Its outputs keep their names and their declared types."""
    if graph not in _REWRITTEN:
        types = declared_halves(graph, weights, operators)
        _REWRITTEN[graph] = (
            _Rewriter(types, _cache_outputs(model, operators), weights, operators).main(graph) if types else None
        )
    return _REWRITTEN[graph] or graph


def is_added(node: Node) -> bool:
    """Whether `keep_float32` added the node, so that it is none of the model's."""
    return node.domain == "onnxops" and node.op in ("Narrow", "Widen")


def own_name(name: str) -> str:
    """The model's name for a value of the rewritten graph."""
    return name.partition(_RENAMED)[0]


def _cache_outputs(model: Graph, operators: Operators) -> set[str]:
    """The results of the nodes that add rows to an input of the model, and hand it out again."""
    nodes = list(model.all_nodes())
    given, leaving = {info.name for info in model.inputs}, {info.name for info in model.outputs}
    for node in nodes:
        if operators[node].halves == "moved" and not given.isdisjoint(node.inputs[:1]):
            given.update(node.outputs)
    for node in reversed(nodes):
        if operators[node].halves == "moved" and not leaving.isdisjoint(node.outputs):
            leaving.update(node.inputs[:1])
        for body in node.graphs.values() if node.op == "If" else ():
            leaving.update(body.outputs[at].name for at, name in handed_out(node, body).items() if name in leaving)
    found: set[str] = set()
    for node in nodes:
        if (node.domain, node.op) in _CACHE_WRITERS:
            past, present, _ = _CACHE_WRITERS[node.domain, node.op]
            if given.intersection(node.inputs[past : past + 1]) and leaving.intersection(node.outputs[present:][:1]):
                found.update(filter(None, node.outputs))
    return found


class _Rewriter:
    def __init__(
        self, types: dict[str, Declared], caches: set[str], weights: Collection[str], operators: Operators
    ) -> None:
        self._types, self._caches, self._weights, self._operators = types, caches, weights, operators
        self._wide: set[str] = set()  # the values that are declared as halves, and held in float32
        self._results: set[str] = set()
        self._count = 0

    def main(self, graph: Graph) -> Graph:
        self._results = {info.name for info in graph.outputs}
        nodes = self._nodes(graph)
        for name, info in {info.name: info for info in graph.outputs}.items():
            if name in self._wide:
                declared = self._types[name] if info.dtype is None else info.dtype
                nodes.append(_narrowing(self._held(name), name, declared))
        return replace(graph, nodes=tuple(nodes))

    def _held(self, name: str) -> str:
        """The name under which nodes read a value. A float32 output is renamed, as its rounded copy takes its name."""
        return name + _RENAMED if name in self._results and name in self._wide else name

    def _fresh(self, name: str) -> str:
        self._count += 1
        return f"{name}{_RENAMED}{self._count}"

    def _as_declared(self, name: str, nodes: list[Node]) -> str:
        if name not in self._wide:
            return name
        nodes.append(_narrowing(self._held(name), self._fresh(name), self._types[name]))
        return nodes[-1].outputs[0]

    def _as_float32(self, name: str, nodes: list[Node]) -> str:
        if name in self._wide or name not in self._types:
            return self._held(name)
        nodes.append(Node("Widen", (name,), (self._fresh(name),), {}, "onnxops", NEWEST, name))
        return nodes[-1].outputs[0]

    def _nodes(self, graph: Graph) -> list[Node]:
        nodes: list[Node] = []
        for node in graph.nodes:
            if node.op in ("Cast", "CastLike") and node.inputs[0] in self._wide and not self._operators[node].custom:
                node = self._cast_of_unrounded(node)
            exact, widened = self._exact_inputs(node), self._widened_inputs(node)
            inputs = [
                self._as_declared(name, nodes) if at in exact else self._held(name)
                for at, name in enumerate(node.inputs)
            ]
            attrs = {**node.attrs, **self._bodies(node, graph), **({WIDENED: widened} if widened else {})}
            if not node.graphs:
                self._wide.update(
                    name
                    for at, name in enumerate(node.outputs)
                    if name in self._types and typed_like(node, self._operators[node], at) in widened
                )
            outputs = tuple(map(self._held, node.outputs))
            nodes.append(replace(node, inputs=tuple(inputs), outputs=outputs, attrs=attrs, name=node.label))
        return nodes

    def _cast_of_unrounded(self, node: Node) -> Node:
        """A cast to the type that a value is declared to have does not round it."""
        source, target = self._types[node.inputs[0]], self._types.get(node.outputs[0])
        if type(source) is type(target) and source == target:
            return replace(node, op="Identity", inputs=node.inputs[:1], attrs={}, version=NEWEST)
        if isinstance(source, str) and isinstance(target, np.dtype):
            attrs = {"rounds_to": code_of(target)}
            return replace(
                node, op="Recast", inputs=(node.inputs[0], source), attrs=attrs, domain="onnxops", version=NEWEST
            )
        return node

    def _exact_inputs(self, node: Node) -> Collection[int]:
        """The positions of the inputs that must have their declared types."""
        everything = range(len(node.inputs))
        if self._operators[node].custom or self._operators[node].halves == "exact":
            return everything
        if node.op == "DequantizeLinear" and node.inputs[0] in self._weights:  # its result is a weight too
            return everything
        if node.op == "MatMulBnb4":  # its weights are folded in the type of its scales
            return [2]
        if (node.domain, node.op) in _CACHE_WRITERS and not self._caches.isdisjoint(node.outputs):
            return [at for at in everything if at not in _CACHE_WRITERS[node.domain, node.op][2]]
        return [1] if node.op in ("CastLike", "Recast") else []

    def _widened_inputs(self, node: Node) -> list[int]:
        """The positions of the inputs that the node reads in float32, if they are halves."""
        halves = self._operators[node].halves
        if halves == "any" or halves == "moved" and self._wide.isdisjoint(node.inputs):
            return []
        exact = self._exact_inputs(node)
        return [at for at, name in enumerate(node.inputs) if name in self._types and at not in exact]

    def _bodies(self, node: Node, owner: Graph) -> dict[str, Graph]:
        """A loop's body takes and gives float32. The subgraphs of a user's op take and give the declared types."""
        custom = self._operators[node].custom
        for body in () if custom else node.graphs.values():
            self._wide.update(info.name for info in body.inputs if info.name in self._types)
        nodes = {key: self._nodes(body) for key, body in node.graphs.items()}
        exact = self._exact_branch_results(node, owner) if node.op == "If" else set()
        if node.graphs and not custom:
            self._wide.update(name for at, name in enumerate(node.outputs) if name in self._types and at not in exact)
        bodies = {}
        for key, body in node.graphs.items():
            outputs = [
                replace(info, name=self._as_declared(info.name, nodes[key]))
                if custom or at in exact
                else as_float32(info, self._as_float32(info.name, nodes[key]))
                for at, info in enumerate(body.outputs)
            ]
            bodies[key] = replace(body, nodes=tuple(nodes[key]), outputs=tuple(outputs))
        return bodies

    def _exact_branch_results(self, node: Node, owner: Graph) -> set[int]:
        """The outputs of an If that stay in 16 bits, as a merged decoder's caches must: those that are so in each
        branch, and those that the model only hands out."""
        read = {name for other in owner.nodes for name in other.reads}
        return {
            at
            for at, name in enumerate(node.outputs)
            if (name in self._results and name not in read)
            or self._wide.isdisjoint(info.name for body in node.graphs.values() for info in body.outputs[at : at + 1])
        }


def _narrowing(source: str, result: str, declared: Declared) -> Node:
    if isinstance(declared, str):
        return Node("Narrow", (source, declared), (result,), {}, "onnxops", NEWEST, own_name(source))
    return Node("Narrow", (source,), (result,), {"to": code_of(declared)}, "onnxops", NEWEST, own_name(source))
