"""Which values a model declares as float16 or bfloat16. A file seldom says, so this follows its nodes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..parse.dtypes import BY_CODE, FLOAT16, FLOAT32, HALVES
from ..parse.graph import Graph, Node, ValueInfo
from ..registry import Op, Operators

# A half-precision dtype; or the name of a user's op's result, whose type is known only once that op has run.
Declared = np.dtype | str

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def as_float32(info: ValueInfo, name: str) -> ValueInfo:
    """`info` under another name, with float32 in place of a half-precision type."""
    return replace(info, name=name, dtype=FLOAT32 if info.dtype in HALVES else info.dtype)


def typed_like(node: Node, op: Op, output: int) -> int | None:
    """The position of the input whose type this output has; None if the op or an attribute decides that."""
    if any(node.attrs.get(key) for key in TYPE_ATTRIBUTES):
        return None
    if node.op == "Dropout" and node.version < 10:  # its mask was a float then
        return 0
    if node.op == "LinearAttention" and output and any(node.inputs[3:4]):  # its state has a type of its own
        return 3
    is_old_norm = node.op == "LayerNormalization" and node.version < 17  # onnxruntime's own, typed like its scale
    positions = (1, None) if is_old_norm else op.typed_like
    position = positions[min(output, len(positions) - 1)]
    return position if position is not None and position < len(node.inputs) else None


def handed_out(node: Node, body: Graph) -> dict[int, str]:
    """For each output of `body`, by position, the output of `node` that it becomes."""
    return {at: name for at, name in enumerate(node.outputs, node.op == "Loop") if name and at < len(body.outputs)}


def declared_halves(graph: Graph, weights: Mapping[str, np.ndarray], operators: Operators) -> dict[str, Declared]:
    """By name, in subgraphs too. A sequence or an optional has the type of its elements."""
    types: dict[str, Declared] = {}

    def note(name: str, declared: Declared | None) -> None:
        if name and (isinstance(declared, str) or declared in HALVES):
            types.setdefault(name, declared)  # type: ignore[arg-type]

    def visit(graph: Graph) -> None:
        for info in graph.inputs:
            note(info.name, info.dtype)
        for node in graph.nodes:
            for body in node.graphs.values():
                visit_body(node, body)
            for at, name in enumerate(node.outputs):
                if operators[node].custom or node.op == "Gradient":
                    note(name, name)
                elif not node.graphs:
                    like = typed_like(node, operators[node], at)
                    note(name, _named_by_attribute(node) if like is None else types.get(node.inputs[like]))

    def visit_body(node: Node, body: Graph) -> None:
        ours = not operators[node].custom
        for info, name in zip(body.inputs[::-1], node.inputs[::-1]) if ours else ():
            note(info.name, types.get(name))
        visit(body)
        inner = {name for inner in body.all_nodes() for name in inner.outputs}
        for at, name in handed_out(node, body).items() if ours else ():
            declared = types.get(body.outputs[at].name)
            out_of_scope = isinstance(declared, str) and declared in inner
            note(name, body.outputs[at].dtype if declared is None or out_of_scope else declared)

    for name in graph.captured:
        note(name, weights[name].dtype if name in weights else None)
    visit(graph)
    return types if any(isinstance(declared, np.dtype) for declared in types.values()) else {}


def _named_by_attribute(node: Node) -> np.dtype | None:
    for key, value in node.attrs.items():
        if key in TYPE_ATTRIBUTES:
            return FLOAT16 if value == "FLOAT16" else BY_CODE.get(value)  # before opset 6, a type has a name
        if node.op in ("Constant", "ConstantOfShape") and isinstance(value, np.ndarray):
            return value.dtype
    return None
