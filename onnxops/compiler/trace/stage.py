"""Traces a stage: all of its nodes that wait for no result of the host's, and for no kernel's result in Python."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from ...parse.graph import NEWEST, Graph, Node, Value
from ...walk import RunBody, run_graph
from .sequences import Later
from .tracer import NeedsHost, NeedsValue, Tracer

_IDLE_STAGES = 3


class StageTracer(Tracer):
    """Outside blocks, a node that cannot be traced now is set aside, and so are those that read its results."""

    def trace(self) -> None:
        self.on_host: list[Node] = []  # the nodes that run in Python, after the kernels
        self.later: list[Node] = []  # those that wait for the next stage
        self._waiting: set[str] = set()  # the results of both
        self._from_later: set[str] = set()
        if count := self.stage.first_on_host:
            self.on_host, self.later = list(self.stage.nodes[:count]), list(self.stage.nodes[count:])
        else:
            run_graph(Graph(self.stage.nodes, (), ()), {}, self)

    @cached_property
    def _host_batch(self) -> int:
        """A long run of host nodes would take a stage each. After a few, its nodes go in ever larger batches."""
        return 2**self.stage.idle if self.stage.idle >= _IDLE_STAGES else 0

    def postpones(self, node: Node) -> bool:
        if self._waiting.isdisjoint(node.reads):
            return False
        follows = len(self.on_host) < self._host_batch and self._from_later.isdisjoint(node.reads)
        self._set_aside(node, on_host=follows and self.operators[node].on_arrays)
        return True

    def _set_aside(self, node: Node, on_host: bool) -> None:
        (self.on_host if on_host else self.later).append(node)
        self._waiting.update(node.outputs)
        self._from_later.update(() if on_host else node.outputs)

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        try:
            return super().compute(node, args, run_body)
        except (NeedsHost, NeedsValue) as obstacle:
            if self.depth:
                raise
            self._set_aside(node, on_host=isinstance(obstacle, NeedsHost))
            return [None] * len(node.outputs)

    def take_branch(self, node: Node, branch: Graph) -> Sequence[Value]:
        """Some of its nodes may be set aside, so each output gets a node that gives it the name that others read."""
        if self.depth:
            return super().take_branch(node, branch)
        links = [
            Node("Identity", (info.name,), (name,), version=NEWEST, name=node.label, place=node.place)
            for info, name in zip(branch.outputs, node.outputs)
            if name
        ]
        self.count -= len(links)
        run_graph(Graph((*branch.nodes, *links), (), ()), {}, self)
        return [self.values.get(name) for name in node.outputs]

    def store(self, node: Node, results: Sequence[Value]) -> None:
        for name, result in zip(node.outputs, results):
            if name and isinstance(result, Later):
                self.later += result.nodes
                self.count -= len(result.nodes)
                self._waiting.add(name)
                self._from_later.add(name)
            elif name and name not in self._waiting:
                self.values[name] = result
