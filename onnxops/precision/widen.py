"""`precision="float32"`: rewrites a half-precision model to compute in float32.

Unlike halves.py, it applies on every device, and also removes the model's own casts to half precision.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from ..parse.dtypes import BY_CODE, FLOAT32, HALVES, code_of
from ..parse.graph import NEWEST, Definition, Graph, Node
from .declared import TYPE_ATTRIBUTES, as_float32

_TYPE_ATTRIBUTES = (*TYPE_ATTRIBUTES, "precision", "softmax_precision", "stash_type")


def widen(definition: Definition) -> Definition:
    """Inputs, initializers and outputs keep their names and types: casts stand between them and the nodes."""
    graph = definition.graph
    ends = [info for info in (*graph.inputs, *graph.outputs) if info.dtype in HALVES]
    if odd := [info.name for info in ends if info.kind != "tensor" or info.optional]:
        raise UnsupportedError(f"precision='float32' cannot widen {odd[0]!r}, which is not a plain tensor")
    sources = [info.name for info in graph.inputs if info.dtype in HALVES]
    sources += [name for name, array in definition.weights.items() if array.dtype in HALVES]
    makes_halves = (
        _attribute(key, value, {}) is not value
        for node in graph.all_nodes()
        for key, value in node.attrs.items()
        if key not in node.graphs
    )
    if not (sources or any(makes_halves)):
        return definition
    if any(node.op == "BitCast" for node in graph.all_nodes()):
        raise UnsupportedError("precision='float32' would change the bits that BitCast reads")
    results = {info.name: info.dtype for info in graph.outputs if info.dtype in HALVES and info.name not in sources}
    taken = {*definition.weights, *(name for node in graph.all_nodes() for name in (*node.inputs, *node.outputs))}
    suffix = ".float32"
    while any(name + suffix in taken for name in (*sources, *results)):
        suffix += "_"
    wide = {name: name + suffix for name in (*sources, *results)}

    def cast(source: str, result: str, dtype: Any) -> Node:
        return Node("Cast", (source,), (result,), {"to": code_of(dtype)}, version=NEWEST)

    nodes = (
        *(cast(name, wide[name], FLOAT32) for name in sources if name in graph.last_use),
        *(_node(node, wide) for node in graph.nodes),
        *(cast(wide[name], name, dtype) for name, dtype in results.items()),
    )
    return replace(definition, graph=replace(graph, nodes=nodes), original=definition.original or graph)


def _node(node: Node, wide: dict[str, str]) -> Node:
    return replace(
        node,
        inputs=tuple(wide.get(name, name) for name in node.inputs),
        outputs=tuple(wide.get(name, name) for name in node.outputs),
        attrs={key: _attribute(key, value, wide) for key, value in node.attrs.items()},
    )


def _attribute(key: str, value: Any, wide: dict[str, str]) -> Any:
    if isinstance(value, Graph):
        inputs, outputs = (
            tuple(as_float32(info, wide.get(info.name, info.name)) for info in infos)
            for infos in (value.inputs, value.outputs)
        )
        return Graph(tuple(_node(node, wide) for node in value.nodes), inputs, outputs)
    if isinstance(value, np.ndarray) and value.dtype in HALVES:
        return value.astype(FLOAT32)
    if key in _TYPE_ATTRIBUTES and isinstance(value, int) and BY_CODE.get(value) in HALVES:
        return code_of(FLOAT32)
    return "FLOAT" if key == "to" and value == "FLOAT16" else value  # before opset 6, a type has a name
