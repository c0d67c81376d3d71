"""Cuts a few nodes out of a model, and runs them alone on values that are known."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ...model import Model
from ...parse.dtypes import FLOAT32, HALVES
from ...parse.graph import Definition, Graph, Node, Value, ValueInfo, leaves
from ...precision.widen import widen
from ...runtime.engine import Engine
from ...runtime.instance import Instance
from ...runtime.plan import Code

Values = Mapping[str, Value]


@dataclass(frozen=True)
class Piece:
    graph: Graph
    feeds: dict[str, Value]

    @property
    def outputs(self) -> list[str]:
        return [info.name for info in self.graph.outputs]


class Cutter:
    """`definition` is as the file has it. Pieces run with `model`'s device, ops and precision."""

    def __init__(self, model: Model, definition: Definition) -> None:
        self.model, self.definition = model, definition
        self.graph = definition.graph.select([info.name for info in definition.graph.outputs])
        self.nodes = self.graph.nodes
        self._makers = {name: index for index, node in enumerate(self.nodes) for name in node.outputs if name}

    def results(self, node: Node) -> list[str]:
        """The node's outputs that something reads."""
        return [name for name in node.outputs if name in self.graph.last_use]

    def rounded_feeds(self, piece: Piece) -> list[np.ndarray]:
        """The half-precision feeds that nodes computed. In the whole model, their readers may get them unrounded."""
        computed = [value for name, value in piece.feeds.items() if name in self._makers]
        return [x for value in computed for x in leaves(value) if isinstance(x, np.ndarray) and x.dtype in HALVES]

    def is_random(self, node: Node) -> bool:
        return is_random(node, self.model._instance)

    def cut(self, outputs: Iterable[str], values: Values, inside: Collection[str] = ()) -> Piece:
        """The fewest nodes that compute `outputs` from `values`. The names `inside` are computed, even if known."""
        names = list(dict.fromkeys(outputs))
        pending, kept, feeds = list(names), set[int](), {}
        while pending:
            name = pending.pop()
            if name in values and not (name in self._makers and (name in names or name in inside)):
                feeds[name] = values[name]
            elif name in self._makers and self._makers[name] not in kept:
                kept.add(self._makers[name])
                pending += self.nodes[self._makers[name]].reads
        nodes = tuple(self.nodes[index] for index in sorted(kept))
        made = {name for node in nodes for name in node.outputs}
        feeds = {name: value for name, value in feeds.items() if name not in made}
        inputs = tuple(declare(*item) for item in feeds.items())
        results = tuple(declare(name, values[name]) if name in values else ValueInfo(name) for name in names)
        return Piece(Graph(nodes, inputs, results), feeds)

    def cut_group(self, labels: Iterable[str], values: Values) -> Piece:
        """The nodes of one kernel, with the views between them and the constants that they fold."""
        members = sorted({index for label in labels for index in self._labelled.get(label, ())})
        reached: set[str] = set()
        for index in range(members[0], members[-1] + 1) if members else ():
            if index in members or not reached.isdisjoint(self.nodes[index].reads):
                reached.update(self.nodes[index].outputs)
        inside = reached | self._constants
        made = [name for index in members for name in self.results(self.nodes[index]) if name in values]
        read = {name for node in self.cut(made, values, inside).graph.nodes for name in node.reads}
        return self.cut([name for name in made if name not in read], values, inside)

    def run(self, piece: Piece, compiled: bool) -> dict[str, Value]:
        known = self.definition.weights
        weights = {name: known[name] for name in piece.graph.captured if name in known}
        definition = Definition(piece.graph, weights, opsets=self.definition.opsets)
        whole = self.model._instance
        if whole.options.precision == "float32":
            definition = widen(definition)
        shared = replace(whole.shared, definition=replace(definition, weights={}), code=Code())
        model = Model(Engine(shared, definition.weights), replace(whole.options, jit=compiled), whole.device)
        return model.arrays(piece.feeds)

    @cached_property
    def _labelled(self) -> dict[str, list[int]]:
        """The indices of the nodes with each label. A label inside a subgraph leads to the node that holds it."""
        found: dict[str, list[int]] = {}
        for index, node in enumerate(self.nodes):
            for inner in Graph((node,), (), ()).all_nodes():
                found.setdefault(inner.label, []).append(index)
        return found

    @cached_property
    def _constants(self) -> set[str]:
        names = set(self.definition.weights)
        for node in self.nodes:
            if names.issuperset(node.reads) and not self.is_random(node):
                names.update(node.outputs)
        return names


def is_random(node: Node, instance: Instance) -> bool:
    """Whether the node, or one in its subgraphs, draws random numbers. A Dropout does so only if it may be training."""
    if node.op == "Dropout":
        return any(node.inputs[2:]) and bool(np.any(instance.definition.weights.get(node.inputs[2], True)))
    inner = (one for body in node.graphs.values() for one in body.nodes)
    return instance.shared.operators[node].random or any(is_random(one, instance) for one in inner)


def declare(name: str, value: Value) -> ValueInfo:
    """The type of a value. What holds nothing is declared to hold floats."""
    if value is None:
        return ValueInfo(name, FLOAT32, optional=True, notation="optional()")
    if isinstance(value, list):
        inner = declare(name, value[0] if value else np.float32(0))
        return ValueInfo(name, inner.dtype, kind="sequence", notation=f"seq({inner.notation})")
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        dtype = FLOAT32 if type(item) is float else np.asarray(item).dtype
        return ValueInfo(name, dtype, kind="map", notation=f"map({'string' if isinstance(key, str) else 'int64'},)")
    return ValueInfo(name, np.asarray(value).dtype, np.shape(value))
