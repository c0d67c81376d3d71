"""Traces a stage's nodes, except those that must wait for the host, or that need a kernel's result in Python."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ...parse.branches import inlined
from ...parse.graph import Graph, Node, Value
from ...runtime.constants import digest
from ...shapes.symbols import NeedsValue
from ...walk import RunBody, run_graph
from .tracer import NeedsHost, Tracer

MOST_SPECIALISED = 3  # plans for one node's exact sizes or values; after that it runs on the host
_IDLE_STAGES = 3


class StageTracer(Tracer):
    """Outside blocks, a node that cannot be traced now is set aside, and so are those that read its results."""

    def trace(self) -> None:
        self.on_host: list[Node] = []  # the nodes that run in Python, after the kernels
        self.later: list[Node] = []  # those that wait for the next stage
        self._waiting: set[str] = set()  # the results of both
        self._from_later: set[str] = set()
        self.why_on_host: dict[Node, str] = {}
        self.specialised: dict[tuple[str, ...], str] = {}  # as in `Program`, for this trace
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
        self.node, pinned = node, self.symbols.pinned
        pinned.clear()
        undo = self.checkpoint()
        try:
            if len(self.program.specialised.get(node.outputs, ())) >= MOST_SPECIALISED:
                raise NeedsHost("it would need a plan for each size or value")
            results = self.trace_node(node, args)
            if self.measures and self.caches.written and not self.depth:  # a fallback would find the caches changed
                raise NeedsValue
        except (NeedsHost, NeedsValue) as obstacle:
            if on_host := isinstance(obstacle, NeedsHost) or node is self.stage.nodes[0]:  # no stage would know more
                self.why_on_host[node] = str(obstacle) or "it needs values of its own in Python"
            undo()  # the node will run later, from its start
            if self.depth:
                raise
            self._set_aside(node, on_host)
            return [None] * len(node.outputs)
        self.count += len(node.fused) or node.domain != "onnxops"
        if pinned:
            self.specialised[node.outputs] = digest(np.array(pinned, object))
        return self._take_branch(node, results[0]) if results and isinstance(results[0], Graph) else results

    def _take_branch(self, node: Node, branch: Graph) -> Sequence[Value]:
        """The results of an If whose branch is known."""
        if self.depth:
            return self.inline(branch, [])
        nodes = inlined(node, branch)  # some of them may be set aside, so its outputs need nodes of their own
        self.count -= len(nodes) - len(branch.nodes)
        run_graph(Graph(nodes, (), ()), {}, self)
        return [self.values.get(name) for name in node.outputs]

    def store(self, node: Node, results: Sequence[Value]) -> None:
        pairs = zip(node.outputs, results)
        self.values.update((name, result) for name, result in pairs if name and name not in self._waiting)
