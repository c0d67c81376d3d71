"""Turns a `Definition` back into a `ModelProto`.

Every message is filled in place. Protobuf copies one by serialising it, which it cannot do past 2 GB.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from . import dtypes
from .graph import NEWEST, Definition, Graph, Node, ValueInfo
from .protos import AttributeProto, GraphProto, ModelProto, NodeProto, TypeProto, ValueInfoProto
from .schemas import ATTRIBUTE_FIELDS, find_schema, find_signature
from .tensors import element_type, write_tensor

# The attribute types of a Python value, and of a list of such values
_ATTRIBUTE_TYPES: dict[type, tuple[int, int]] = {
    int: (AttributeProto.INT, AttributeProto.INTS),
    float: (AttributeProto.FLOAT, AttributeProto.FLOATS),
    str: (AttributeProto.STRING, AttributeProto.STRINGS),
    np.ndarray: (AttributeProto.TENSOR, AttributeProto.TENSORS),
    ValueInfo: (AttributeProto.TYPE_PROTO, AttributeProto.TYPE_PROTOS),
    Graph: (AttributeProto.GRAPH, AttributeProto.GRAPH),  # the parser refuses a list of graphs
}


def write_model(definition: Definition) -> ModelProto:
    """Functions stay inlined, and the initializers of subgraphs go to the main graph, as the parser left them."""
    graph, facts = definition.original or definition.graph, defaultdict[str, Any](lambda: None, definition.metadata)
    all_are_inputs = definition.weights.keys() <= {info.name for info in definition.overridable}
    model = ModelProto(
        ir_version=max(facts["ir_version"] or 0, 3 if all_are_inputs else 4),  # before 4, every initializer is an input
        producer_name=facts["producer_name"] or None,
        producer_version=facts["producer_version"] or None,
        domain=facts["domain"] or None,
        model_version=facts["model_version"] or None,
        doc_string=facts["description"] or None,
    )
    for key, value in (facts["properties"] or {}).items():
        model.metadata_props.add(key=key, value=value)
    for function in facts["functions"] or ():
        model.functions.add().ParseFromString(function)
    by_domain: dict[str, list[Node]] = {domain: [] for domain in definition.opsets}
    for node in graph.all_nodes():
        by_domain.setdefault(node.domain, []).append(node)
    for domain, nodes in by_domain.items():
        model.opset_import.add(domain=domain, version=_opset(domain, definition.opsets.get(domain), nodes))
    graph = replace(graph, inputs=(*graph.inputs, *definition.overridable))
    _write_graph(model.graph, graph, facts["graph_name"] or "main")
    if facts["graph_description"]:
        model.graph.doc_string = facts["graph_description"]
    for name, array in definition.weights.items():
        write_tensor(array, name, model.graph.initializer.add())
    return model


def _opset(domain: str, declared: int | None, nodes: Sequence[Node]) -> int:
    """A version under which every node keeps its meaning. An inlined function may have imported another one."""

    def meaning(op: str, version: int) -> int | None:
        return schema.since_version if (schema := find_schema(domain, op, version)) else None

    used = {(node.op, node.version) for node in nodes if node.version != NEWEST}
    versions = sorted({version for _, version in used}, reverse=True)
    for candidate in [declared, *versions] if declared is not None else versions or [1]:
        if all(version == candidate or meaning(op, version) == meaning(op, candidate) for op, version in used):
            return candidate
    raise UnsupportedError(
        f"the model and its functions import the opsets {versions} of {domain or 'ai.onnx'}, whose ops differ: "
        "no one opset can hold the graph"
    )


def _write_graph(proto: GraphProto, graph: Graph, name: str) -> None:
    proto.name = name
    # Each call of a function repeats its nodes' names, which onnxruntime refuses. The least nested node keeps its name.
    owners = {node.name: node for node in sorted(graph.nodes, key=lambda node: len(node.place), reverse=True)}
    for node in graph.nodes:
        _write_node(proto.node.add(name=node.name if node.name and owners[node.name] is node else None), node)
    _declare(proto.input, graph.inputs)
    _declare(proto.output, graph.outputs)


def _write_node(proto: NodeProto, node: Node) -> None:
    proto.op_type = node.op
    if node.domain:
        proto.domain = node.domain
    proto.input.extend(node.inputs)
    proto.output.extend(node.outputs)
    signature = None if node.version == NEWEST else find_signature(node.domain, node.op, node.version)
    for key, value in node.attrs.items():
        if (node.domain, node.op, key) == ("", "Constant", "sparse_value"):  # it was made dense
            key = "value"
        if isinstance(value, Graph):
            value = _with_own_outputs(value, f"{next(filter(None, node.outputs), node.label)}/{key}")
        _write_attribute(proto.attribute.add(name=key), value, signature.types.get(key) if signature else None)


def _with_own_outputs(graph: Graph, prefix: str) -> Graph:
    """A subgraph may return its own initializer, but no outer value, which that initializer has now become."""
    nodes, outputs = list(graph.nodes), list(graph.outputs)
    for at, info in enumerate(graph.outputs):
        if info.name in graph.captured:
            outputs[at] = replace(info, name=f"{prefix}/output_{at}")
            nodes.append(Node("Identity", (info.name,), (outputs[at].name,), version=NEWEST))
    return Graph(tuple(nodes), graph.inputs, tuple(outputs))


def _write_attribute(proto: AttributeProto, value: Any, standard: int | None) -> None:
    """`standard` is the type that the op's schema gives. It decides for an empty list, and for an int as a float."""
    is_list = isinstance(value, list)
    items = value if is_list else [value]
    sample = items[0] if items else 0
    kind = next(types[is_list] for cls, types in _ATTRIBUTE_TYPES.items() if isinstance(sample, cls))
    if standard and (not items or isinstance(sample, int) and standard == _ATTRIBUTE_TYPES[float][is_list]):
        kind = standard
    proto.type, field = kind, ATTRIBUTE_FIELDS[kind]  # type: ignore[assignment]
    target = getattr(proto, field)
    if isinstance(sample, Graph):
        _write_graph(target, value, proto.name)
    elif isinstance(sample, np.ndarray):
        for item in items:
            write_tensor(item, "", target.add() if is_list else target)
    elif isinstance(sample, ValueInfo):
        for item in items:
            _write_type(target.add() if is_list else target, item)
    elif is_list:
        target.extend([item.encode() for item in items] if isinstance(sample, str) else items)
    else:
        setattr(proto, field, value.encode() if isinstance(value, str) else value)


def _declare(protos: Any, infos: Iterable[ValueInfo]) -> None:
    for info in infos:
        proto: ValueInfoProto = protos.add(name=info.name)
        _write_type(proto.type, info)


def _write_type(proto: TypeProto, info: ValueInfo) -> None:
    for layer, key in re.findall(r"(seq|optional|map)\((?:(\w+),)?", info.notation):
        if layer == "map":
            codes = (code for code in dtypes.BY_CODE if dtypes.onnx_name(dtypes.BY_CODE[code]) == key)
            proto.map_type.key_type = next(codes, 0)
            proto = proto.map_type.value_type
        else:
            proto = (proto.sequence_type if layer == "seq" else proto.optional_type).elem_type
        proto.SetInParent()
    tensor = proto.sparse_tensor_type if "sparse_tensor(" in info.notation else proto.tensor_type
    if info.dtype is not None:
        tensor.elem_type = element_type(info.dtype)
    if info.shape is not None:
        tensor.shape.SetInParent()
        for size in info.shape:
            tensor.shape.dim.add(**{"dim_param" if isinstance(size, str) else "dim_value": size})  # type: ignore[arg-type]
