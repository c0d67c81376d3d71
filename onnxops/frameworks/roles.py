"""Decides what each initializer is to a framework: a parameter, a buffer, or a constant in Python."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ..parse import dtypes
from ..parse.graph import Graph, Node
from ..registry import SMALL, Operators

_STATISTICS = {("", "BatchNormalization"): slice(3, 5)}
# The ops that take quantisation scales, besides those with a Q in their names.
_QUANTISED = ("MatMulIntegerToFloat", "MatMulNBits", "MatMulBnb4", "DequantizeLinear")
_TAKE_MASKS = ("Add", "Where", "Attention", "MultiHeadAttention")
Chooser = Callable[[Node], Iterable[str]]


class Roles:
    def __init__(self, graph: Graph, operators: Operators) -> None:
        self._operators, self._nodes = operators, list(graph.all_nodes())
        self._data = self._computed_from_inputs(graph)
        self._dynamic_scales = {
            name for node in self._nodes if node.op == "DynamicQuantizeLinear" for name in node.outputs[1:2]
        }
        self._read_in_python = self._sources(self._const_inputs)
        self._exponents = self._sources(lambda node: node.inputs[1:] if node.op == "Pow" else ())
        self._possible_masks = self._sources(lambda node: node.inputs if node.op in _TAKE_MASKS else ())
        self._untrained = self._sources(self._statistics_and_scales)

    def is_data(self, name: str, array: np.ndarray) -> bool:
        """Whether it is a parameter or a buffer.

        Exporters store the scalars of a model's code as initializers. Training would turn two kinds into NaN: a whole
        exponent, whose base may be negative, and a mask's fill.
        """
        if array.dtype not in dtypes.NATIVE or name in self._read_in_python:
            return False
        if not dtypes.is_float(array.dtype):
            return array.size > SMALL or array.dtype not in (dtypes.INT32, dtypes.INT64, dtypes.BOOL)
        return array.ndim > 0 or not (name in self._exponents and float(array).is_integer() or _has_fill(array))

    def is_parameter(self, name: str, array: np.ndarray) -> bool:
        if not (self.is_data(name, array) and dtypes.is_float(array.dtype)) or name in self._untrained:
            return False
        return not ((array.size == 1 or name in self._possible_masks) and _has_fill(array))

    def _computed_from_inputs(self, graph: Graph) -> set[str]:
        """The values that depend on an input's elements, and not only on its shape."""
        graphs = [graph, *(body for node in self._nodes for body in node.graphs.values())]
        names = {info.name for one in graphs for info in one.inputs}
        for node in self._nodes:
            if node.graphs or not names.isdisjoint(self._elements_read(node)):
                names.update(filter(None, node.outputs))
        return names

    def _elements_read(self, node: Node) -> Sequence[str]:
        op = self._operators[node]
        return node.inputs[: op.flat_from] if op.structural or op.halves == "any" else node.inputs

    def _sources(self, choose: Chooser) -> set[str]:
        """The chosen inputs of all nodes, and what they are computed from, as far as no input is involved."""
        names: set[str] = set()
        for node in reversed(self._nodes):
            names.update(name for name in choose(node) if name and name not in self._data)
            if not names.isdisjoint(node.outputs):
                names.update(filter(None, self._elements_read(node)))
        return names

    def _const_inputs(self, node: Node) -> Iterator[str]:
        op = self._operators[node]
        return (name for at, name in enumerate(node.inputs) if op.const(at) or at and op.passes_consts)

    def _statistics_and_scales(self, node: Node) -> Iterable[str]:
        if (node.domain, node.op) in _STATISTICS:
            return node.inputs[_STATISTICS[node.domain, node.op]]
        if node.op == "Mul" and not self._dynamic_scales.isdisjoint(node.inputs):  # by the weights' scale
            return node.inputs
        if node.op.startswith("QLinear"):  # all their floats are scales
            return node.inputs
        if "Q" in node.op or node.op in _QUANTISED:
            parameters = self._operators[node].signature.parameters
            return (name for name, role in zip(node.inputs, parameters) if "scale" in role or "zero" in role)
        return ()


def _has_fill(array: np.ndarray) -> bool:
    """Whether it holds an infinity or the largest float, as a mask does."""
    return bool((abs(array) >= dtypes.info(array.dtype).max).any())
