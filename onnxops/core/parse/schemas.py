"""What the standard says of a node: its signature."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from onnx import AttributeProto, NodeProto, checker, defs, shape_inference

from ...errors import ModelError, UnsupportedError
from ..graph import Node

# The errors of onnx's native code.
REFUSALS = (RuntimeError, ValueError, IndexError, TypeError, checker.ValidationError, shape_inference.InferenceError)
_NEWEST = {"": defs.onnx_opset_version(), defs.ONNX_ML_DOMAIN: defs.onnx_ml_opset_version()}


@lru_cache(maxsize=1024)
def find_schema(domain: str, op: str, version: int) -> defs.OpSchema | None:
    if version > _NEWEST.get(domain, version):
        raise UnsupportedError(
            f"the model needs opset {version} of {domain or 'ai.onnx'}, and the newest known is {_NEWEST[domain]}"
        )
    try:
        return defs.get_schema(op, version, domain)
    except (defs.SchemaError, *REFUSALS):
        return None


@lru_cache(maxsize=1024)
def _signature(schema: Any) -> tuple[list[bool], dict[str, int], list[str]]:
    """Whether each input is optional, each attribute's type, and the required attributes."""
    return (
        [formal.option == defs.OpSchema.FormalParameterOption.Optional for formal in schema.inputs],
        {key: attribute.type.value for key, attribute in schema.attributes.items()},
        [key for key, attribute in schema.attributes.items() if attribute.required],
    )


def check_node(node: Node, attributes: Mapping[str, AttributeProto], schema: defs.OpSchema) -> None:
    """Refuses a node that does not fit its op. An unknown attribute is left for the registry to report."""
    for what, names, least, most in (
        ("inputs", node.inputs, schema.min_input, schema.max_input),
        ("outputs", node.outputs, schema.min_output, schema.max_output),
    ):
        if len(names) < least or any(names[most:]):
            bound = f"at least {least}" if len(names) < least else f"at most {most}"
            raise ModelError(f"{node} has {len(names)} {what}, and its op takes {bound}")
    optional, types, required = _signature(schema)
    for position, name in enumerate(node.inputs[: schema.max_input]):
        if not name and not optional[min(position, len(optional) - 1)]:
            raise ModelError(f"{node} omits input {position}, which is required")
    for key in required:
        if key not in attributes:
            raise ModelError(f"{node} lacks the required attribute '{key}'")
    for key, attribute in attributes.items():
        got, want = attribute_type(attribute), types.get(key)
        if want is not None and got != want and not _serves_as(attribute, want):
            kind = AttributeProto.AttributeType.Name
            raise ModelError(f"attribute '{key}' of {node} must be of type {kind(want)}, got {kind(got)}")


ATTRIBUTE_FIELDS: dict[int, str] = {
    AttributeProto.FLOAT: "f",
    AttributeProto.INT: "i",
    AttributeProto.STRING: "s",
    AttributeProto.TENSOR: "t",
    AttributeProto.GRAPH: "g",
    AttributeProto.SPARSE_TENSOR: "sparse_tensor",
    AttributeProto.TYPE_PROTO: "tp",
    AttributeProto.FLOATS: "floats",
    AttributeProto.INTS: "ints",
    AttributeProto.STRINGS: "strings",
    AttributeProto.TENSORS: "tensors",
    AttributeProto.SPARSE_TENSORS: "sparse_tensors",
    AttributeProto.TYPE_PROTOS: "type_protos",
}


def attribute_type(attribute: AttributeProto) -> int:
    """The oldest files state no type, and only set a field."""
    if attribute.type:
        return attribute.type
    present = {field.name for field, _ in attribute.ListFields()}
    return next((kind for kind, field in ATTRIBUTE_FIELDS.items() if field in present), AttributeProto.UNDEFINED)


def _serves_as(attribute: AttributeProto, want: int) -> bool:
    """Hand-built models write `alpha=1` for a float."""
    return (attribute.type, want) in [
        (AttributeProto.INT, AttributeProto.FLOAT),
        (AttributeProto.INTS, AttributeProto.FLOATS),
    ]


def as_proto(node: Node, attributes: Mapping[str, AttributeProto]) -> NodeProto:
    proto = NodeProto(op_type=node.op, domain=node.domain, input=node.inputs, output=node.outputs)
    for key, attribute in attributes.items():
        proto.attribute.append(attribute)
        proto.attribute[-1].name = key
    return proto
