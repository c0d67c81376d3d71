"""Finds the function body that stands for a node: the model's own, or the standard's."""
from __future__ import annotations

from collections.abc import Callable, Mapping

from onnx import AttributeProto, FunctionProto, defs

from ..graph import Node
from .schemas import REFUSALS, Types, as_proto

HasOp = Callable[[str, str, int], bool]


def standard_body(node: Node, attributes: Mapping[str, AttributeProto], schema: defs.OpSchema,
                  types: Types) -> FunctionProto | None:
    """None where the op has no body, or none for these attributes and types."""
    if attributes.keys() - schema.attributes.keys():
        return None  # a body would ignore the unknown attribute
    defaults = {key: attribute.default_value for key, attribute in schema.attributes.items()
                if attribute.default_value.type}
    try:
        if version := _nearest(schema.function_opset_versions, node.version):
            data = schema.get_function_with_opset_version(version)
        elif version := _nearest(schema.context_dependent_function_opset_versions, node.version):
            data = schema.get_context_dependent_function_with_opset_version(
                version, as_proto(node, {**defaults, **attributes}).SerializeToString(),
                [kind.SerializeToString() for kind in types.of_inputs(node)])
        else:
            return None
    except REFUSALS:
        return None
    body = FunctionProto.FromString(data)
    body.attribute_proto.extend(defaults.values())
    return body if body.node else None


def _nearest(versions: list[int], wanted: int) -> int:
    """The newest at or below `wanted`. Some bodies are written only in a later opset than their op."""
    return max((version for version in versions if version <= wanted), default=min(versions, default=0))
