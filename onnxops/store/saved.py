"""A whole model in one container, for `save` and for pickling.

Its `model` section holds only plain values, laid out as version 1 of the format fixes them, so that any release can
read it. Its `code` section is used only by the release that wrote it, on the same kind of CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, BinaryIO

from ..errors import ModelError, printable
from ..parse.graph import Definition, Graph, Node, ValueInfo
from ..runtime.engine import Engine
from ..runtime.shared import Shared
from . import codec
from .container import Damaged, Reader, Writer
from .identity import release


def pack(engine: Engine, with_constants: bool) -> Writer:
    shared, definition = engine.shared, engine.shared.definition
    writer = Writer()
    codec.encode(
        writer,
        "model",
        {
            "graph": _from_graph(definition.graph),
            "weights": engine.weights,
            "opsets": definition.opsets,
            "overridable": [*map(_from_info, definition.overridable)],
            "precision": shared.precision,
            "metadata": {**definition.metadata, "external_files": []},
        },
    )
    if _uses_custom_ops(shared):
        writer.section("build", None)
        return writer
    writer.section("build", _build(shared))
    with shared.lock:
        constants = engine.used_constants() if with_constants else {}
        codec.encode(writer, "code", (shared.code, dict(shared.binaries), constants))
    return writer


def unpack(file: BinaryIO, title: str, share: Callable[[Definition, str | None], Shared]) -> Engine:
    """An engine for the model, with its code if that runs here. `share` takes the model and its precision."""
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
        shared = share(definition, model["precision"])
        fits = reader.section("build") == _build(shared) and not _uses_custom_ops(shared)
        shared.code, binaries, constants = codec.decode(reader, "code") if fits else (shared.code, {}, {})
    except Damaged as error:
        raise ModelError(printable(f"{title} {error}")) from None
    except (OSError, MemoryError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise ModelError(printable(f"cannot read {title} as a compiled model: {error!r}")) from error
    if not fits:
        shared.operators.bind(definition.graph)
    dict.update(shared.binaries, binaries)  # without writing them to the cache
    engine = Engine(shared, definition.weights)
    engine.constants.values.update(constants)
    return engine


def _build(shared: Shared) -> list[str]:
    return [release(), shared.target.key]


def _uses_custom_ops(shared: Shared) -> bool:
    """A plan holds what such a function did when it was traced, and nothing tells whether it is still the same."""
    names = {key.rpartition(":")[2] for key in shared.custom_ops or ()}
    return bool(names) and any(node.op in names for node in shared.definition.graph.all_nodes())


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
