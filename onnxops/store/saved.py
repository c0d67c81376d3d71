"""A whole model in one container, for `save` and for pickling.

Its `model` section holds only plain values, laid out as version 1 of the format fixes them, so that any release can
read it. Its `code` section is used only by the release that wrote it, on the same kind of CPU.
"""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any, BinaryIO

from ..errors import InputError, ModelError, printable
from ..parse.graph import Definition, Graph, Node, ValueInfo
from ..runtime.engine import Engine
from ..runtime.shared import Shared
from . import codec
from .container import Damaged, Reader, Writer
from .identity import release

# The fields that format version 1 stores, in its order. A node's attributes follow its fields.
_INFO_FIELDS = "name", "dtype", "shape", "kind", "optional", "notation"
_NODE_FIELDS = "op", "domain", "version", "name", "place", "inputs", "outputs"


def check_name(path: str) -> None:
    if path.lower().endswith(".onnx"):
        raise InputError(
            f"a compiled model is not an ONNX file, so it cannot be saved as {printable(path)}: name it *.onnxops, "
            "or write ONNX with onnx.save(run.to_onnx(), path)"
        )


def pack(engine: Engine, unpad: str | None, with_constants: bool) -> Writer:
    shared, definition = engine.shared, engine.shared.definition
    model = {
        "graph": _from_graph(definition.graph),
        "original": definition.original and _from_graph(definition.original),
        "weights": engine.weights,
        "opsets": definition.opsets,
        "overridable": [*map(_from_info, definition.overridable)],
        "precision": shared.precision,
        "unpad": unpad,
        "metadata": {**definition.metadata, "external_files": []},
    }
    codec.encode(writer := Writer(), "model", model)
    if _uses_custom_ops(shared):
        writer.section("build", None)
        return writer
    writer.section("build", _build(shared))
    with shared.lock:
        constants = engine.used_constants() if with_constants else {}
        codec.encode(writer, "code", (shared.code, dict(shared.binaries), constants))
    return writer


def unpack(file: BinaryIO, title: str, share: Callable[[Definition, str | None], Shared]) -> tuple[Engine, str | None]:
    """An engine for the model, with its code if that runs here; and its `unpad`. `share` takes the model and its
    precision."""
    try:
        reader = Reader(file)
        model = codec.decode(reader, "model")
        graph, overridable = _to_graph(model["graph"]), tuple(map(_to_info, model["overridable"]))
        original = _to_graph(model["original"]) if model.get("original") else None  # older files lack it
        definition = Definition(graph, model["weights"], overridable, model["opsets"], model["metadata"], original)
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
    return engine, model.get("unpad")


def _build(shared: Shared) -> list[str]:
    return [release(), shared.target.key]


def _uses_custom_ops(shared: Shared) -> bool:
    """Plans that traced a user's op are not saved or loaded, since the function may have changed meanwhile."""
    names = {key.rpartition(":")[2] for key in shared.custom_ops or ()}
    return bool(names) and any(node.op in names for node in shared.definition.graph.all_nodes())


def _from_info(info: ValueInfo) -> tuple[object, ...]:
    return attrgetter(*_INFO_FIELDS)(info)


def _to_info(stored: tuple[Any, ...]) -> ValueInfo:
    return ValueInfo(**dict(zip(_INFO_FIELDS, stored, strict=True)))


def _from_graph(graph: Graph) -> dict[str, object]:
    fields = attrgetter(*_NODE_FIELDS)
    nodes = [(*fields(node), {key: _from_attribute(x) for key, x in node.attrs.items()}) for node in graph.nodes]
    return {"nodes": nodes, "inputs": [*map(_from_info, graph.inputs)], "outputs": [*map(_from_info, graph.outputs)]}


def _to_graph(stored: dict[str, Any]) -> Graph:
    nodes = tuple(
        Node(**dict(zip(_NODE_FIELDS, fields, strict=True)), attrs={key: _to_attribute(x) for key, x in attrs.items()})
        for *fields, attrs in stored["nodes"]
    )
    return Graph(nodes, tuple(map(_to_info, stored["inputs"])), tuple(map(_to_info, stored["outputs"])))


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
