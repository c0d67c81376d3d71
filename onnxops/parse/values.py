"""The small parts of a model: text, opset imports and declared types."""

from __future__ import annotations

from dataclasses import replace

from ..errors import ModelError, printable
from ..system import limits
from . import dtypes
from .graph import ValueInfo
from .protos import FunctionProto, ModelProto, TensorShapeProto, TypeProto


def text(value: str | bytes) -> str:
    """Protobuf hands out bytes for a string field that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def read_domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(owner: ModelProto | FunctionProto) -> dict[str, int]:
    """Of several imports of one domain, the highest counts."""
    return {read_domain(entry.domain): entry.version for entry in sorted(owner.opset_import, key=lambda e: e.version)}


def read_type(name: str, proto: TypeProto) -> ValueInfo:
    match kind := proto.WhichOneof("value"):
        case "tensor_type" | "sparse_tensor_type":
            tensor = getattr(proto, kind)
            element = _element_name(name, tensor.elem_type)
            shape = _read_shape(name, tensor.shape) if tensor.HasField("shape") else None
            return ValueInfo(
                name, dtypes.BY_CODE.get(tensor.elem_type), shape, notation=f"{kind.removesuffix('_type')}({element})"
            )
        case "sequence_type":
            inner = read_type(name, proto.sequence_type.elem_type)
            return replace(inner, kind="sequence", optional=False, notation=f"seq({inner.notation})")
        case "map_type":
            inner = read_type(name, proto.map_type.value_type)
            key = _element_name(name, proto.map_type.key_type)
            return replace(inner, kind="map", optional=False, notation=f"map({key},{inner.notation})")
        case "optional_type":
            inner = read_type(name, proto.optional_type.elem_type)
            return replace(inner, optional=True, notation=f"optional({inner.notation})")
    return ValueInfo(name)


def _element_name(name: str, code: int) -> str:
    if code and code not in dtypes.BY_CODE:
        raise ModelError(f"'{printable(name)}' is declared with {code}, which is not an ONNX element type")
    return dtypes.onnx_name(dtypes.BY_CODE[code]) if code else "undefined"


def _read_shape(name: str, shape: TensorShapeProto) -> tuple[int | str | None, ...]:
    if len(shape.dim) > limits.MAX_RANK:
        raise ModelError(f"'{printable(name)}' has rank {len(shape.dim)}, and the limit is {limits.MAX_RANK}")
    # Exporters write -1, 0 and "?" for a dim that they don't know.
    return tuple(
        dim.dim_value if dim.dim_value > 0 else None if dim.dim_param in ("", "?") else text(dim.dim_param)
        for dim in shape.dim
    )
