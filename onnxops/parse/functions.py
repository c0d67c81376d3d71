"""Finds the function body that stands for a node: the model's own, or the standard's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from ..system import limits
from .graph import Node
from .inference import Types
from .order import subgraphs
from .protos import AttributeProto, FunctionProto, NodeProto
from .schemas import as_proto, find_schema, refusals
from .values import read_domain, text

HasOp = Callable[[str, str, int], bool]
Key = tuple[str, str, str]  # domain, name and overload


def key_of(node: NodeProto) -> Key:
    return read_domain(node.domain), text(node.op_type), text(node.overload)


class OwnFunctions:
    """The model's functions, less those that the user's ops replace."""

    def __init__(self, protos: Iterable[FunctionProto], has_op: HasOp) -> None:
        keyed = {(read_domain(proto.domain), text(proto.name), text(proto.overload)): proto for proto in protos}
        self._protos = {key: proto for key, proto in keyed.items() if not has_op(key[0], key[1], 0)}
        self.replaced = keyed.keys() - self._protos.keys()
        self._sizes: dict[Key, int] = {}

    def get(self, key: Key) -> FunctionProto | None:
        return self._protos.get(key)

    def count_nodes(self, nodes: Sequence[NodeProto], depth: int = 0) -> int:
        """How many nodes inlining would meet. A function that calls itself, or lies too deep, is refused then."""
        count = len(nodes)
        for node in nodes if self._protos and depth < limits.MAX_DEPTH else ():
            count += sum(self.count_nodes(graph.node, depth + 1) for graph in subgraphs(node))
            if function := self.get(key := key_of(node)):
                if key not in self._sizes:
                    self._sizes[key] = 0
                    self._sizes[key] = self.count_nodes(function.node, depth + 1)
                count += self._sizes[key]
        return count


def standard_body(node: Node, attributes: Mapping[str, AttributeProto], types: Types) -> FunctionProto | None:
    """None where the op has no body, or none for these attributes and types. `OpSchema`'s stubs lack these calls."""
    schema: Any = find_schema(node.domain, node.op, node.version)
    if not schema or attributes.keys() - schema.attributes.keys():
        return None  # a body would ignore the unknown attribute
    defaults = {
        key: attribute.default_value for key, attribute in schema.attributes.items() if attribute.default_value.type
    }
    try:
        if version := _nearest(schema.function_opset_versions, node.version):
            data = schema.get_function_with_opset_version(version)
        elif version := _nearest(schema.context_dependent_function_opset_versions, node.version):
            data = schema.get_context_dependent_function_with_opset_version(
                version,
                as_proto(node, {**defaults, **attributes}).SerializeToString(),
                [kind.SerializeToString() for kind in types.of_inputs(node)],
            )
        else:
            return None
    except refusals():
        return None
    body = FunctionProto.FromString(data)
    body.attribute_proto.extend(defaults.values())
    return body if body.node else None


def _nearest(versions: list[int], wanted: int) -> int:
    """The newest at or below `wanted`. Some bodies are written only in a later opset than their op."""
    return max((version for version in versions if version <= wanted), default=min(versions, default=0))
