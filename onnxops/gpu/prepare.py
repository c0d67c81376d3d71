"""The graph that a device runs: rewritten, with its constants folded and its weights in the chosen precision."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from ..compiler.fold import fold
from ..compiler.rewrite import FLOAT_RULES
from ..compiler.rewrite.clean import drop_dead, simplify
from ..compiler.rewrite.facts import Facts
from ..compiler.rewrite.pattern import rewrite
from ..errors import NodeError
from ..parse import dtypes
from ..parse.graph import NEWEST, Graph, Node
from ..registry import SMALL, Operators
from ..runtime.constants import Constants, weight_key
from . import products as products  # importing it registers its ops

_GROWS = ("ConstantOfShape", "Expand", "Tile")  # folded, these would only cost memory


@dataclass(frozen=True)
class Prepared:
    graph: Graph
    keys: dict[str, str]  # of the constants that it reads, by name
    assumed: dict[str, str]  # digests of the constants whose values decided the graph, or the others' shapes
    fusions: dict[str, int]


def prepare(graph: Graph, constants: Constants, operators: Operators, precision: str | None) -> Prepared:
    """Its inputs are not constants, even those that are initializers."""
    if any(node.op == "Gradient" for node in graph.all_nodes()):  # it names inner values in its attributes
        return Prepared(graph, {name: weight_key(name) for name in graph.captured}, {}, {})
    facts = Facts(graph, constants, operators)
    graph, fusions = rewrite(drop_dead(simplify(graph, facts)), FLOAT_RULES, facts)
    graph = drop_dead(graph)
    folder = _Folder(facts, {name: weight_key(name) for name in graph.captured}, precision)
    nodes = tuple(folder.in_half_precision(node) for node in graph.nodes if not folder.folds(node))
    graph = replace(graph, nodes=nodes)
    # A small value that no update can change stays on the host, where shapes are computed.
    keys, literals = {}, []
    for name in graph.captured:
        key = folder.keys[name]
        if constants.from_weights(key) or constants[key].size > SMALL:
            keys[name] = key
        else:
            literals.append(Node("Constant", (), (name,), {"value": constants[key]}, version=NEWEST))
    graph = replace(graph, nodes=(*literals, *nodes))
    return Prepared(graph, keys, constants.digests(facts.assumed), dict(Counter(fusions)))


@dataclass
class _Folder:
    facts: Facts
    keys: dict[str, str]
    precision: str | None

    def folds(self, node: Node) -> bool:
        """Whether its outputs are now constants."""
        facts, op = self.facts, self.facts.operators[node]
        if not op.on_arrays or node.op in _GROWS:
            return False
        if not (folded := fold(node, op, list(map(self.keys.get, node.inputs)), facts.constants)):
            return False
        outputs = {name: key for name, key in zip(node.outputs, folded.keys) if name}
        try:
            if not all(isinstance(facts.constants[key], np.ndarray) for key in outputs.values()):
                return False
        except NodeError:  # it reports itself when it runs
            return False
        facts.assumed |= folded.shaped_by
        self.keys |= outputs
        return True

    def in_half_precision(self, node: Node) -> Node:
        """A product by constant weights as an op of products.py, if `precision` asks for halves. Else `node`."""
        is_product = node.op in ("MatMul", "Gemm", "Conv") and self.facts.is_standard(node)
        if not is_product or self.precision not in ("float16", "bfloat16"):
            return node
        (x, name, bias), attrs, constants = (*node.inputs, "")[:3], node.attrs, self.facts.constants
        if name not in self.keys or bias and bias not in self.keys:
            return node
        w, is_conv = constants[self.keys[name]], node.op == "Conv"
        plain = all(attrs.get(key, usual) == usual for key, usual in dict(group=1, alpha=1, beta=1, transA=0).items())
        if not plain or not w.size or (w.ndim < 3 if is_conv else w.ndim != 2):
            return node
        transposed = int(is_conv or bool(attrs.get("transB")))
        columns = w.shape[1 - transposed]
        if bias and (constants[self.keys[bias]].shape, constants[self.keys[bias]].dtype) != ((columns,), w.dtype):
            return node
        if w.dtype != dtypes.FLOAT32 and w.dtype not in dtypes.HALVES:
            return node
        layout = {"transposed": transposed, "stored": self.precision if w.dtype == dtypes.FLOAT32 else w.dtype.name}
        packing = Node("HalfMatrix", (name,), ("matrix",), layout, "onnxops", name=node.label, place=node.place)
        (key,) = constants.define(packing, [self.keys[name]])
        self.keys[packed := f"{name}\0{key}"] = key
        own: dict[str, object] = {"dtype": w.dtype.name}
        if is_conv:
            own |= {"shape": list(w.shape), **self.facts.operators[node].attributes(node)}
        op = "HalfConv" if is_conv else "HalfMatMul"
        return replace(node, op=op, domain="onnxops", version=NEWEST, inputs=(x, packed, bias), attrs=own)
