"""What is known of a graph's values before it runs: some dtypes, and which values are constants."""
from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from .. import dtypes
from ..graph import Graph, Node
from ..registry import SMALL, Operators

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow"})
_KEEPS_DTYPE = ARITHMETIC | frozenset("""
    Abs AveragePool BatchNormalization Clip Concat Conv ConvTranspose Cos Erf Exp Expand Flatten Gather Gelu Gemm
    Identity LayerNormalization LeakyRelu Log MatMul Max MaxPool Min Neg Pad Reciprocal ReduceMean ReduceSum Relu
    Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Tanh Tile Transpose Unsqueeze""".split())
_QUANTIZERS = {"DequantizeLinear": 1, "QuantizeLinear": 2}  # the input whose dtype the result has
_LITERALS = {"value": None, "value_float": np.float32, "value_floats": np.float32, "value_int": np.int64,
             "value_ints": np.int64}


@dataclass(frozen=True)
class Constant:
    """A value that depends on no input."""
    shape: tuple[int, ...]
    array: np.ndarray | None = None  # its elements, if they are few and need no arithmetic
    value_from: frozenset[str] = frozenset()  # the initializers whose values decide `array`
    shape_from: frozenset[str] = frozenset()  # and those whose values decide `shape`


class Facts:
    """Filled in running order, by `learn`. Names are unique across subgraphs, so one table serves them all."""

    def __init__(self, graph: Graph, weights: Mapping[str, np.ndarray], operators: Operators) -> None:
        self.operators = operators
        self.baked: set[str] = set()
        self.dtypes: dict[str, np.dtype] = {}
        self.constants: dict[str, Constant] = {}
        fed = {info.name for info in graph.inputs}
        for name in graph.captured:
            if name in weights and name not in fed:
                self._add(name, weights[name], frozenset({name}))
        self.dtypes |= {i.name: i.dtype for i in graph.inputs if i.kind == "tensor" and i.dtype is not None}

    def _add(self, name: str, array: np.ndarray, value_from: frozenset[str] = frozenset()) -> None:
        self.dtypes[name] = array.dtype
        self.constants[name] = Constant(array.shape, array if array.size <= SMALL else None, value_from)

    def is_ours(self, node: Node) -> bool:
        """Whether the node means what the spec says, and not what a user's function does."""
        found = self.operators.find(node.domain, node.op, node.version)
        return found is not None and not found.custom

    def is_standard(self, node: Node) -> bool:
        """Also false for arithmetic that broadcasts along an `axis`, as it could before opset 7."""
        return not node.domain and self.is_ours(node) and not (node.op in ARITHMETIC and "axis" in node.attrs)

    def learn(self, node: Node) -> None:
        if not node.outputs or not self.is_standard(node):
            return
        name = node.outputs[0]
        if node.op == "Constant":
            for key in node.attrs.keys() & _LITERALS.keys():
                self._add(name, np.asarray(node.attrs[key], _LITERALS[key]))
        elif node.op == "Cast" and node.attrs["to"] in dtypes.BY_CODE:
            self.dtypes[name] = dtypes.BY_CODE[node.attrs["to"]]
        elif node.op in _KEEPS_DTYPE and node.inputs and node.inputs[0] in self.dtypes:
            self.dtypes[name] = self.dtypes[node.inputs[0]]
        elif node.op in _QUANTIZERS and not node.attrs.get("output_dtype"):
            if (model := "".join(node.inputs[_QUANTIZERS[node.op]:][:1])) in self.dtypes:
                self.dtypes[name] = self.dtypes[model]
        if node.inputs and name in self.dtypes and all(source in self.constants for source in node.inputs):
            try:
                constant = self._derive(node, *(self.constants[source] for source in node.inputs))
            except (ValueError, TypeError, OverflowError):  # a broken node reports itself when it runs
                return
            if constant:
                self.constants[name] = constant

    def _derive(self, node: Node, first: Constant, *others: Constant) -> Constant | None:
        if node.op == "Cast":
            source, target = self.dtypes[node.inputs[0]], self.dtypes[node.outputs[0]]
            plain = {source, target} <= dtypes.NATIVE and (dtypes.is_float(target) or not dtypes.is_float(source))
            with np.errstate(all="ignore"):
                return replace(first, array=first.array.astype(target) if plain and first.array is not None else None)
        shape_from = first.shape_from.union(*(other.shape_from for other in others))
        if node.op in ARITHMETIC or node.op == "Sqrt":
            return Constant(np.broadcast_shapes(first.shape, *(other.shape for other in others)), shape_from=shape_from)
        if node.op in _QUANTIZERS:
            return Constant(first.shape, shape_from=first.shape_from)
        if node.op not in ("Reshape", "Unsqueeze"):
            return None
        argument = others[0].array if others else node.attrs.get("axes")
        if argument is None:
            return None
        blank, sizes = np.broadcast_to(False, first.shape), np.ravel(argument).tolist()
        shape = (blank.reshape(sizes) if node.op == "Reshape" else np.expand_dims(blank, sizes)).shape
        return Constant(shape, shape_from=shape_from.union(*(other.value_from for other in others)))
