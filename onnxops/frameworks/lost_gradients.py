"""Makes each gradient in a framework right, or an error that names the node where it would be lost."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ..ops.lib.primitives import cast, dtype_of
from ..ops.quantize import quantises
from ..parse import dtypes
from ..parse.graph import Node, Value, leaves
from ..primitives.protocol import is_tensor, kind_of
from ..registry import Operators
from ..walk import Move, Observer


class LostGradients(Observer):
    """A gradient is lost where a node reads a float tensor on the host, or quantises it.

    Such a node gets a mark: a scalar 1 whose gradient raises. Integers and arrays carry their marks by name, and the
    first float tensor that is computed from them is multiplied by those.
    """

    def __init__(
        self,
        operators: Operators,
        look_up: Callable[[str], Value],
        wants_gradient: Callable[[Value], bool],
        make_mark: Callable[[Sequence[Value], str], Value],
        as_tensor: Move,
    ) -> None:
        self._operators, self._look_up, self._wants_gradient = operators, look_up, wants_gradient
        self._make_mark, self._as_tensor = make_mark, as_tensor
        self._lost: list[Value] = []  # in the node that is running
        self._carried: dict[str, list[Value]] = {}

    def note(self, node: Node, args: Sequence[Value], on_host: bool) -> None:
        """For each op that is applied, inside composites too."""
        op = self._operators[node]
        loses_all = on_host and not op.structural or quantises(node)
        for at, arg in enumerate(args[: op.flat_from]):
            if (loses_all or op.const(at)) and self._has_gradient(arg):
                self._lost.append(arg)

    def _has_gradient(self, x: Value) -> bool:
        return kind_of(x).differentiable and dtypes.is_float(dtype_of(x)) and self._wants_gradient(x)

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        if not self._lost and not self._carried:
            return results
        varying = node.inputs[: self._operators[node].flat_from]
        carried = [mark for name in varying for mark in self._carried.get(name, ())] + self._from_subgraphs(node)
        own = [self._make_mark(self._lost, f"there is no gradient through {node}")] if self._lost else []
        self._lost, results = [], list(results)
        for at, (name, result) in enumerate(zip(node.outputs, results)):
            kinds = {dtype_of(x).name for x in leaves(result) if is_tensor(x)}
            is_index = any("int" in kind for kind in kinds) and not quantises(node)  # its true gradient is zero
            if kinds != {"bool"} and (marks := carried if is_index else carried + own):
                results[at] = self._marked(name, result, marks)
        return results

    def _from_subgraphs(self, node: Node) -> list[Value]:
        """A mark cannot leave a subgraph that JAX has traced. So if an output carries one, the node gets a new one, for
        all that it reads."""
        if not any(info.name in self._carried for body in node.graphs.values() for info in body.outputs):
            return []
        marks = [mark for name in node.reads for mark in self._carried.get(name, ())]
        lost = list(filter(self._has_gradient, leaves(list(map(self._look_up, node.reads)))))
        return marks + [self._make_mark(lost, f"there is no gradient through {node}")] if lost else marks

    def mark_of(self, name: str) -> Value:
        """The product of the marks that a value carries, or None."""
        return functools.reduce(operator.mul, self._carried[name]) if name in self._carried else None

    def _marked(self, name: str, value: Value, marks: list[Value]) -> Value:
        if isinstance(value, list):
            return [self._marked(name, item, marks) for item in value]
        tensor = self._as_tensor(value) if is_tensor(value) and dtypes.is_float(dtype_of(value)) else None
        if tensor is None or isinstance(tensor, np.ndarray):
            self._carried[name] = list({id(mark): mark for mark in marks}.values())
            return value
        return tensor * cast(functools.reduce(operator.mul, marks), dtype_of(tensor))
