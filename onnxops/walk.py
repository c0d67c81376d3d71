"""The walk: the one loop over a graph's nodes, and the one function that applies a node.

An `Evaluator` decides what the values are: tinygrad's Tensors, numpy's arrays, or the symbolic views that the compiler
traces. So this loop also serves the debugger, constant folding, compiling and other devices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Protocol

import numpy as np

from .errors import OnnxError
from .parse.graph import Graph, Node, Value
from .primitives.builder import Builder
from .primitives.protocol import Declined
from .registry import Context, Form, Operators
from .system.records import record

Values = dict[str, Value]
RunBody = Callable[[Graph, Values], list[Value]]
Move = Callable[[Value], Value]  # turns an input into the kind of tensor that a function is to get


def run_graph(graph: Graph, feeds: Values, evaluator: Evaluator) -> list[Value]:
    """The outputs of `graph`, which may be a subgraph."""

    def run_body(body: Graph, feeds: Values) -> list[Value]:
        for observer in evaluator.observers:
            observer.enter_subgraph()
        return run_graph(body, feeds, evaluator)

    evaluator.values.update(feeds)
    outer = set(graph.captured)
    for index, node in enumerate(graph.nodes):
        if evaluator.postpones(node):
            continue
        args: Sequence[Value] = [evaluator.look_up(name) for name in node.inputs]
        for observer in evaluator.observers:
            args = observer.before(index, node, args)
        with evaluator.blaming(node, args):
            results = evaluator.compute(node, args, run_body)
            node.check_results(results)
        for observer in reversed(evaluator.observers):
            results = observer.after(node, args, results)
        evaluator.store(node, results)
        unused = (name for name in (*node.reads, *node.outputs) if graph.last_use.get(name, index) == index)
        evaluator.release(name for name in unused if name not in outer)
    outputs = [evaluator.look_up(info.name) for info in graph.outputs]
    for name in {info.name for info in graph.outputs} - outer:
        evaluator.values.pop(name, None)
    return outputs


class Observer(Protocol):
    """Sees each node of a walk, and may replace its inputs or its results."""

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        return args

    def enter_subgraph(self) -> None:
        return

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        return results


class Evaluator(Builder):
    """Computes nodes on one kind of value. As a `Builder`, it also computes the ops inside a composite."""

    def __init__(self, operators: Operators) -> None:
        self.operators = operators
        self.values: Values = {}  # names are unique across subgraphs, so one table serves them all
        self.observers: list[Observer] = []

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        """One node's results. It chooses the forms to try, and calls `apply`."""
        raise NotImplementedError

    def apply(
        self,
        node: Node,
        args: Sequence[Value],
        forms: Sequence[Form],
        move_for: Callable[[Form], Move],
        run_body: RunBody | None = None,
    ) -> Sequence[Value] | None:
        """The results of the first of `forms` that takes the node. None if none does, or if a primitive declines."""
        op, context = self.operators[node], self.context(node)
        bodies = {key: Subgraph(body, run_body, self.read_once) for key, body in node.graphs.items() if run_body}
        with suppress(Declined):
            for form in forms:
                inputs = form.inputs(node, args, self.read, move_for(form))
                results = form.bind(op, self, inputs, op.attributes(node) | bodies, context)()
                if results is not NotImplemented:
                    return results if isinstance(results, tuple) else (results,)
        return None

    @contextmanager
    def blaming(self, node: Node, args: Sequence[Value]) -> Iterator[None]:
        """Any failure inside becomes a NodeError that names the node."""
        try:
            yield
        except OnnxError:
            raise
        except Exception as error:
            raise self.blame(node, args, error) from error

    def blame(self, node: Node, args: Sequence[Value], error: Exception) -> OnnxError:
        return node.error(list(map(self.described, args)), error)

    def described(self, value: Value) -> Value:
        """What stands for `value` in an error's message."""
        return value

    # The values, for the loop

    def look_up(self, name: str) -> Value:
        if not name or name in self.values:
            return self.values.get(name)
        return self.captured(name)

    def captured(self, name: str) -> Value:
        """A value that no node makes, such as a weight."""
        raise NotImplementedError

    def postpones(self, node: Node) -> bool:
        """Whether the node is left out of this walk, to run later."""
        return False

    def store(self, node: Node, results: Sequence[Value]) -> None:
        self.values.update((name, result) for name, result in zip(node.outputs, results) if name)

    def release(self, names: Iterable[str]) -> None:
        """No later node reads these."""

    # What an op may ask for

    def context(self, node: Node) -> Context:
        return Context(node, functools.partial(self.draw, node), self.differentiate)

    def read(self, value: Value) -> np.ndarray:
        """The elements of a `Const` input."""
        raise NotImplementedError

    def read_once(self, value: Value) -> np.ndarray:
        """As `read`, without caching: for a value such as a loop's condition, which is new in each iteration."""
        return self.read(value)

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        """See `Context`."""
        raise Declined

    def differentiate(self, variables: Values, others: Values, name: str) -> Sequence[Value]:
        """See `Context`."""
        raise Declined


@record()
class Subgraph:
    """How a subgraph reaches an op: call it with its inputs, and get the list of its outputs."""

    graph: Graph
    run: RunBody
    read: Callable[[Value], np.ndarray]  # for a result that the op needs in Python

    def __call__(self, *args: Value) -> list[Value]:
        if len(args) != len(self.graph.inputs):
            raise ValueError(f"the subgraph takes {len(self.graph.inputs)} inputs, got {len(args)}")
        return self.run(self.graph, {info.name: arg for info, arg in zip(self.graph.inputs, args)})
