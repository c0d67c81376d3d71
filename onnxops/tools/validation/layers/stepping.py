"""Runs an ONNX model one node at a time, on values that the caller holds and may replace."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ....compiler.stepper import NodeEngine, Stepper
from ....evaluators.draws import Draws
from ....model import Model
from ....parse.graph import WIDENED, Graph, Node, Value, ValueInfo
from ....precision.halves import keep_float32
from ....runtime.engine import Call
from ....walk import RunBody, run_graph
from ..float16 import Rounding
from ..pieces import Values, is_random
from .families import is_product
from .grids import grid_of
from .records import SIZE_OPS, Record, Role, Show, is_numbers

RunNode = Callable[[Node, Values], dict[str, Value]]
_FEW = 1 << 15  # elements. numpy is done with so many long before a kernel is compiled.
# And with any number in these ops, for the few runs of a comparison.
_QUICK_IN_NUMPY = frozenset("Conv MatMul Gemm Add Sub Mul Div Relu QuantizeLinear DequantizeLinear".split())


class _Stepper(Stepper):
    """Compiles a node only where that pays, or where only its kernel computes in the chosen precision."""

    jit = True

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        keys = [self.keys.get(name, "") for name in node.inputs]
        is_constant = all(name in self.keys for name in node.reads)
        is_quick = node.op in _QUICK_IN_NUMPY and node.attrs.get("group", 1) == 1 and WIDENED not in node.attrs
        is_quick = is_quick or sum(getattr(arg, "size", 0) for arg in args) < _FEW
        is_rounded = any(keys) and is_product(node.op) and self.engine.shared.precision not in (None, "float32")
        is_compiled = any((node, *known) in self.engine.first_alike for known in (keys, [""] * len(keys)))
        if is_constant or self.jit and (is_compiled or is_rounded or not is_quick):
            return super().compute(node, args, run_body)
        return self._host.run_node(node, args, run_body)


class Steps:
    """A model and its inputs. Every run draws the same random numbers."""

    def __init__(self, model: Model, inputs: Values) -> None:
        self.instance, self.inputs = model._instance, inputs
        definition, self.operators = self.instance.definition, self.instance.shared.operators
        self.outputs = {info.name: info.name for info in definition.graph.outputs}  # and the value that each is
        used = replace(definition.graph.select(list(self.outputs)), outputs=())  # so none is renamed or rounded
        self.graph = keep_float32(used, definition.graph, definition.weights, self.operators)
        self.given = {**definition.weights, **inputs}
        self.precision = self.instance.options.precision
        self._rounding = Rounding(self.instance)
        self.rounds = self._rounding.needed

    def begin(self, kernels: bool = True) -> RunNode:
        """The function that runs each node of one run. Without `kernels`, it may be given other weights too."""
        instance, engine = self.instance, self.instance.open()
        call = Call(instance.threads, Draws(instance.options.seed or 0))
        walk = instance.shared.host_walk(engine.weights, call.draws)
        if kernels:
            if NodeEngine not in engine.derived:
                engine.derived[NodeEngine] = NodeEngine(instance.shared, engine.weights)
            walk = _Stepper(engine.derived[NodeEngine], call)
            walk.entering(self.inputs)
            walk.jit = instance.options.jit
        walk.observers += [self._rounding] * self.rounds

        def run(node: Node, values: Values) -> dict[str, Value]:
            names = list(filter(None, node.outputs))
            feeds = {name: values[name] for name in node.reads}
            results = run_graph(Graph((node,), (), tuple(map(ValueInfo, names))), feeds, walk)
            walk.values.clear()
            return dict(zip(names, results))

        return run

    def freed(self, last_use: dict[str, int] | None = None) -> Iterator[tuple[Node, list[str]]]:
        """Each node, with the values that are not needed after it."""
        last = {name: at for at, node in enumerate(self.graph.nodes) for name in node.outputs if name}
        freed: list[list[str]] = [[] for _ in self.graph.nodes]
        for name, at in (last | self.graph.last_use | (last_use or {})).items():
            if name not in self.outputs:
                freed[at].append(name)
        return zip(self.graph.nodes, freed)

    def run(self, show: Show) -> dict[str, Value]:
        """Shows every value to `show`, and returns the outputs."""
        values, run = dict(self.given), self.begin()
        records = {name: Record(name, "", (), "data" if name in self.inputs else "weight") for name in values}
        for name, value in values.items():
            show(records[name], value)
        for node, freed in self.freed():
            results, args = run(node, values), [values.get(name) for name in node.inputs]
            role = self._role(node, {records[name].role for name in node.reads})
            first = records.get(node.inputs[0]) if node.inputs else None
            for name, value in results.items():
                records[name] = Record(name, node.op, node.reads, role, node)
                if role != "weight" and is_numbers(value):
                    records[name].grid = grid_of(node, args, np.asarray(value), first.grid if first else None)
                show(records[name], value)
            values |= results
            for name in freed:
                del values[name]
        return {name: values[name] for name in self.outputs}

    def _role(self, node: Node, read: set[Role]) -> Role:
        if self.is_random(node) or "data" in read and node.op not in SIZE_OPS:
            return "data"
        return "weight" if read <= {"weight"} else "shape"

    def is_random(self, node: Node) -> bool:
        return is_random(node, self.instance)
