"""Makes each gradient through a lazy walk right, or an error that names the node where it would be lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tinygrad import Tensor

from ..arguments.weights import Weights
from ..ops.lib.primitives import dtype_of
from ..ops.quantize import quantises
from ..parse import dtypes
from ..parse.graph import Graph, Node, Value
from ..registry import Operators
from ..tensors import tiny
from ..tensors.tiny import gradients
from ..tensors.tiny.gradients import Gap
from ..tensors.tiny.patches import refuse_lost_gradients
from ..tensors.tiny.tensors import tensors_in
from ..walk import Observer


class _Input(NamedTuple):
    position: int
    tensor: Tensor
    graph: Any  # the Tensor's, before the node ran


class GradientGuard(Observer):
    """Finds the gaps in tinygrad's graph: where a node reads a float Tensor on the host, or quantises it.

    An array or an integer Tensor carries its gaps by name. The first float Tensor that is computed from it gets a
    factor of one that is marked with them, and `tensors/tiny/gradients.py` refuses a gradient that reaches the mark.
    """

    def __init__(self, operators: Operators, weights: Weights, device: str, feeds: Mapping[str, Value]) -> None:
        self._operators, self._weights, self._device = operators, weights, device
        self._fed, self._inputs = set(feeds), _float_tensors(feeds.values())
        self._carried: dict[str, set[Gap]] = defaultdict(set)
        self._running: dict[Node, list[_Input]] = {}  # more than one inside a subgraph

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        args = self._with_trainable_weights(node, args)
        inputs = enumerate(self._varying(node, args))
        self._running[node] = [_Input(at, x, x.uop) for at, arg in inputs for x in _float_tensors([arg])]
        return args

    def _varying(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        return args[: self._operators[node].flat_from]

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        """The results, with their marks."""
        varying, before, results = self._varying(node, args), self._running.pop(node), list(results)
        if any(one.tensor.uop is not one.graph for one in before):  # a custom op has realised it, for later readers too
            sources = [*(one.graph for one in before), *(x.uop for x in self._inputs)]
            for one in before:
                self._carried[node.inputs[one.position]].update(Gap(str(node), source) for source in sources)
        from_floats, from_integers = self._new_gaps(node, args, before, results), set[Gap]()
        for name, arg in zip(node.inputs, varying):
            (from_integers if _is_whole(arg) else from_floats).update(self._gaps_of(name, arg, node))
        for body in node.graphs.values():
            from_floats.update(gap for info in body.outputs for gap in self._carried.get(info.name, ()))

        for at, (name, result) in enumerate(zip(node.outputs, results)):
            if varying and not _is_whole(result) or node.graphs or quantises(node):
                results[at] = result = self._marked(name, result, from_floats | from_integers)
            elif from_integers and dtype_of(result) != dtypes.BOOL:
                self._carried[name] |= from_integers
            flat = not varying or _is_whole(result)
            if flat and isinstance(result, Tensor) and not any(result is arg for arg in args):
                results[at] = result.detach()  # tinygrad would pass gradients through integers and bools
        return results

    def _with_trainable_weights(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        """A weight stays an array if some node needs it in Python. A node that computes on Tensors gets its Tensor."""
        form = self._operators[node]
        data = [at for at in range(len(args)) if not form.const(at) and not (at and form.passes_consts)]
        if form.structural or not any(isinstance(args[at], Tensor) for at in data):
            return args
        return [self._trainable(node.inputs[at], arg) if at in data else arg for at, arg in enumerate(args)]

    def _new_gaps(self, node: Node, args: Sequence[Value], before: list[_Input], results: list[Value]) -> set[Gap]:
        """For the float Tensors that went into `node`, and are missing from its results' graphs."""
        op = self._operators[node]
        if op.structural:  # it hands values on as they are
            kept = {one.graph for one in before if not op.const(one.position)}
        elif quantises(node) or not before:
            kept = set()
        elif op.custom:
            kept = gradients.reached(_float_tensors(results), {x.uop for x in tensors_in(args)}, by_gradient=True)
        else:  # what our own ops detach or compare has a true gradient of zero, and a kernel may read under a view
            sources = {x.uop: gradients.under_views(x.uop) for x in tensors_in(args)}
            read = gradients.reached(_float_tensors(results), set(sources.values()), by_gradient=False)
            kept = {graph for graph, source in sources.items() if source in read}
        return {
            Gap(str(node), graph, constant=bool(op.const(at)) and self._is_weight(node.inputs[at]))
            for at, tensor, graph in before
            if graph not in kept and tensor.numel()
        }

    def outputs(self, graph: Graph, results: Sequence[Value]) -> list[Value]:
        """An array that carries gaps becomes a Tensor, to hold the mark."""
        outputs = []
        for info, result in zip(graph.outputs, results):
            result = self._trainable(info.name, result)
            if gaps := self._carried.get(info.name):
                result = self._marked(info.name, tiny.to_tensor(result, self._device), gaps)
            outputs.append(result)
        return outputs

    def _is_weight(self, name: str) -> bool:
        return name in self._weights.arrays and name not in self._fed

    def _is_host_weight(self, name: str, value: Value) -> bool:
        """A small float weight stays an array if a shape or a condition is computed from it."""
        array = isinstance(value, np.ndarray) and self._is_weight(name)
        return array and value.dtype in dtypes.NATIVE and dtypes.is_float(value.dtype)

    def _trainable(self, name: str, value: Value) -> Value:
        return self._weights.tensor(name).to(self._device) if self._is_host_weight(name, value) else value

    def _gaps_of(self, name: str, value: Value, node: Node) -> Iterable[Gap]:
        if self._is_host_weight(name, value) and value.size:
            return [Gap(str(node), self._weights.tensor(name).uop, constant=True)]
        return self._carried.get(name, ())

    def _marked(self, name: str, value: Value, gaps: set[Gap]) -> Value:
        if not gaps or value is None or 0 in getattr(value, "shape", ()):
            return value
        if isinstance(value, list):
            return [self._marked(name, item, gaps) for item in value]
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            self._carried[name] |= gaps
            return value
        refuse_lost_gradients()
        one = tiny.to_tensor(np.ones((), dtype_of(value)), value.device or self._device)
        gradients.mark(one, gaps)
        return value * one


def _float_tensors(values: Iterable[Value]) -> list[Tensor]:
    return [x for x in tensors_in(values) if x.is_floating_point()]


def _is_whole(value: Value) -> bool:
    """Whether it is a tensor of integers or bools."""
    name = dtype_of(value).name if isinstance(value, Tensor | np.ndarray) else ""
    return name == "bool" or "int" in name
