"""A whole model in one container, for `save` and for pickling.

Its `model` section holds only plain values, laid out as version 1 of the format fixes them, so that any release can
read it. Its `code` section is used only by the release that wrote it, on the same kind of CPU.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, BinaryIO

from ..errors import ModelError, printable
from ..parse.graph import Definition, Graph, Node, Value, ValueInfo
from ..runtime.plan import Code
from ..runtime.shared import Shared
from ..runtime.target import Target
from . import codec
from .container import Damaged, Reader, Writer
from .identity import release


@dataclass(frozen=True)
class Compiled:
    code: Code
    binaries: dict[str, bytes]
    constants: dict[str, Value]


def pack(definition: Definition, shared: Shared, constants: Mapping[str, Value] | None) -> Writer:
    """With no `constants`, not even an empty mapping, the code is left out."""
    writer = Writer()
    codec.encode(
        writer,
        "model",
        {
            "graph": _from_graph(definition.graph),
            "weights": definition.weights,
            "opsets": definition.opsets,
            "overridable": [*map(_from_info, definition.overridable)],
            "precision": shared.precision,
            "metadata": {**definition.metadata, "external_files": []},
        },
    )
    writer.section("build", None if constants is None else _build(shared.target))
    if constants is not None:
        codec.encode(writer, "code", (shared.code, dict(shared.binaries), constants))
    return writer


def unpack(file: BinaryIO, title: str, target: Target) -> tuple[Definition, str | None, Compiled | None]:
    """The model, its precision, and its code if that runs here."""
    try:
        reader = Reader(file)
        model = codec.decode(reader, "model")
        definition = Definition(
            _to_graph(model["graph"]),
            model["weights"],
            tuple(map(_to_info, model["overridable"])),
            model["opsets"],
            model["metadata"],
        )
        fits = reader.section("build") == _build(target)
        return definition, model["precision"], Compiled(*codec.decode(reader, "code")) if fits else None
    except Damaged as error:
        raise ModelError(printable(f"{title} {error}")) from None
    except (OSError, MemoryError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ModelError(printable(f"cannot read {title} as a compiled model: {error!r}")) from error


def _build(target: Target) -> list[str]:
    return [release(), target.key]


def _from_info(info: ValueInfo) -> tuple[object, ...]:
    return info.name, info.dtype, info.shape, info.kind, info.optional, info.notation


def _to_info(stored: tuple[Any, ...]) -> ValueInfo:
    name, dtype, shape, kind, optional, notation = stored
    return ValueInfo(name=name, dtype=dtype, shape=shape, kind=kind, optional=optional, notation=notation)


def _from_graph(graph: Graph) -> dict[str, object]:
    nodes = [
        (
            node.op,
            node.domain,
            node.version,
            node.name,
            node.place,
            node.inputs,
            node.outputs,
            {key: _from_attribute(value) for key, value in node.attrs.items()},
        )
        for node in graph.nodes
    ]
    return {"nodes": nodes, "inputs": [*map(_from_info, graph.inputs)], "outputs": [*map(_from_info, graph.outputs)]}


def _to_graph(stored: dict[str, Any]) -> Graph:
    nodes = [
        Node(
            op=op,
            domain=domain,
            version=version,
            name=name,
            place=place,
            inputs=inputs,
            outputs=outputs,
            attrs={key: _to_attribute(value) for key, value in attrs.items()},
        )
        for op, domain, version, name, place, inputs, outputs, attrs in stored["nodes"]
    ]
    return Graph(tuple(nodes), tuple(map(_to_info, stored["inputs"])), tuple(map(_to_info, stored["outputs"])))


def _from_attribute(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], Graph | ValueInfo):
        return [*map(_from_attribute, value)]
    if isinstance(value, ValueInfo):
        return {"type": _from_info(value)}
    return _from_graph(value) if isinstance(value, Graph) else value


def _to_attribute(value: object) -> object:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [*map(_to_attribute, value)]
    if isinstance(value, dict):
        return _to_info(value["type"]) if "type" in value else _to_graph(value)
    return value
