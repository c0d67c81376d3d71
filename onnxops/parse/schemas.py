"""What the standard says of a node: its signature.

signatures.json holds the signatures of the opsets that we know, since importing onnx is slow: see protos.py. To bring
it up to date, run `python -m devtools.signatures > onnxops/parse/signatures.json`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ModelError, UnsupportedError
from .graph import Node
from .protos import AttributeProto, NodeProto

if TYPE_CHECKING:
    from onnx.defs import OpSchema


class Signature(NamedTuple):
    min_input: int
    max_input: int
    min_output: int
    max_output: int
    optional: list[int]  # the positions of the inputs that may be omitted
    types: dict[str, int]  # of its attributes
    required: list[str]


def refusals() -> tuple[type[Exception], ...]:
    """The exceptions that onnx's C++ code raises for a node that it rejects."""
    from onnx import checker, defs, shape_inference

    native = defs.SchemaError, checker.ValidationError, shape_inference.InferenceError
    return RuntimeError, ValueError, IndexError, TypeError, *native


def newest_installed(domain: str, default: int) -> int:
    from onnx import defs

    return {"": defs.onnx_opset_version(), defs.ONNX_ML_DOMAIN: defs.onnx_ml_opset_version()}.get(domain, default)


@lru_cache(maxsize=1024)
def find_schema(domain: str, op: str, version: int) -> OpSchema | None:
    import onnx

    if version > (newest := newest_installed(domain, version)):
        raise UnsupportedError(
            f"the model needs opset {version} of {domain or 'ai.onnx'}, and the newest known is {newest}: "
            f"upgrade onnx, which is at version {onnx.__version__}"
        )
    with suppress(*refusals()):
        return onnx.defs.get_schema(op, version, domain)
    return None


def signature_of(schema: Any) -> Signature:
    optional = [at for at, formal in enumerate(schema.inputs) if formal.option.name == "Optional"]
    attributes = sorted(schema.attributes.items())
    types = {key: attribute.type.value for key, attribute in attributes}
    required = [key for key, attribute in attributes if attribute.required]
    return Signature(
        schema.min_input, schema.max_input, schema.min_output, schema.max_output, optional, types, required
    )


@cache
def _table() -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("signatures.json").read_bytes())


@lru_cache(maxsize=1024)
def find_signature(domain: str, op: str, version: int) -> Signature | None:
    if version > _table()["newest"].get(domain, version):
        return signature_of(schema) if (schema := find_schema(domain, op, version)) else None
    versions = [Signature(*rest) for since, *rest in _table().get(f"{domain}:{op}", ()) if since <= version]
    return versions[-1] if versions else None


def check_node(node: Node, attributes: Mapping[str, AttributeProto], schema: Signature) -> None:
    """Refuses a node that does not fit its op. An unknown attribute is left for the registry to report."""
    for what, names, least, most in (
        ("inputs", node.inputs, schema.min_input, schema.max_input),
        ("outputs", node.outputs, schema.min_output, schema.max_output),
    ):
        if len(names) < least or any(names[most:]):
            bound = f"at least {least}" if len(names) < least else f"at most {most}"
            raise ModelError(f"{node} has {len(names)} {what}, and its op takes {bound}")
    for position, name in enumerate(node.inputs[: schema.max_input]):
        if not name and position not in schema.optional:
            raise ModelError(f"{node} omits input {position}, which is required")
    for key in schema.required:
        if key not in attributes:
            raise ModelError(f"{node} lacks the required attribute '{key}'")
    for key, attribute in attributes.items():
        got, want = attribute_type(attribute), schema.types.get(key)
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
