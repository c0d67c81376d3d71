"""What is known of a graph's values before it runs: some dtypes, and which values are constants."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ...errors import NodeError
from ...parse import dtypes
from ...parse.graph import Graph, Node
from ...registry import Operators
from ...runtime.constants import Constants, weight_key
from ..fold import fold

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Pow"})
_KEEPS_DTYPE = ARITHMETIC | frozenset(
    """
    Abs AveragePool BatchNormalization Clip Concat Conv ConvTranspose Cos Erf Exp Expand Flatten Gather Gelu Gemm
    Identity LeakyRelu Log MatMul Max MaxPool Min Neg Pad Reciprocal ReduceMean ReduceSum Relu
    Reshape Sigmoid Sin Slice Softmax Split Sqrt Squeeze Tanh Tile Transpose Unsqueeze""".split()
)
_QUANTIZERS = {"DequantizeLinear": 1, "QuantizeLinear": 2}  # the input whose dtype the result has
_FOLDED = {*ARITHMETIC, *_QUANTIZERS, "Cast", "Constant", "Reshape", "Sqrt", "Transpose", "Unsqueeze"}


class Facts:
    """Filled in running order, by `learn`. Names are unique across subgraphs, so one table serves them all."""

    def __init__(self, graph: Graph, constants: Constants, operators: Operators) -> None:
        self.constants, self.operators = constants, operators
        self.assumed: set[str] = set()
        fed = {info.name for info in graph.inputs}
        weights = [name for name in graph.captured if name in constants.weights and name not in fed]
        self.keys = {name: weight_key(name) for name in weights}  # of the values that depend on no input
        self.shaped_by: dict[str, frozenset[str]] = {}  # the keys of the constants whose values decide their shapes
        self.dtypes = {name: constants.weights[name].dtype for name in weights}
        self.dtypes |= {i.name: i.dtype for i in graph.inputs if i.kind == "tensor" and i.dtype is not None}

    def array(self, name: str) -> np.ndarray | None:
        """A constant's value. None for any other, and for a broken node, which reports itself when it runs."""
        with suppress(NodeError):
            return self.constants[self.keys[name]] if name in self.keys else None
        return None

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
        keys = [self.keys.get(source) for source in node.inputs]
        if node.op in _FOLDED and (folded := fold(node, self.operators[node], keys, self.constants)):
            self.keys[name] = folded.keys[0]
            inherited = (self.shaped_by.get(source, ()) for source in node.inputs)
            self.shaped_by[name] = frozenset(folded.shaped_by).union(*inherited)
        if node.op == "Constant" and (array := self.array(name)) is not None:
            self.dtypes[name] = array.dtype
        elif node.op == "Cast" and node.attrs["to"] in dtypes.BY_CODE:
            self.dtypes[name] = dtypes.BY_CODE[node.attrs["to"]]
        elif node.op in _KEEPS_DTYPE and node.inputs and node.inputs[0] in self.dtypes:
            self.dtypes[name] = self.dtypes[node.inputs[0]]
        elif node.op == "LayerNormalization":  # before opset 17, it has its scale's dtype
            if (model := node.inputs[node.version < 17]) in self.dtypes:
                self.dtypes[name] = self.dtypes[model]
        elif node.op in _QUANTIZERS and not node.attrs.get("output_dtype"):
            if (model := "".join(node.inputs[_QUANTIZERS[node.op] :][:1])) in self.dtypes:
                self.dtypes[name] = self.dtypes[model]
