"""Turns a model file into a `Definition`. Nothing after this layer sees protobuf."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from ..errors import ModelError
from ..system.source import resolve
from .files import Files
from .functions import HasOp
from .graph import Definition
from .graphs import GraphReader
from .inference import Shapes
from .values import read_opsets, text


def parse(
    source: object, has_op: HasOp, read_weights: bool = True, shapes: Callable[[Definition], Shapes] = lambda _: {}
) -> Definition:
    """Reads a `Source`, or anything that `resolve` takes.

    An op for which `has_op(domain, op, version)` is false is replaced by its function body, if it has one. A model's
    own function gives way only to an op that exists at version 0, as the user's do and ours don't.
    Without `read_weights`, no external data is read, and initializers are placeholders that take no memory, but for
    those as small as a shape. `shapes` gives those that are known of the outputs of loops' bodies.
    """
    try:
        with Files(local := resolve(source)) as files:
            model = files.read_model()
            reader = GraphReader(model, has_op, files, read_weights)
            graph, overridable = reader.build()
            files.wait()
        local.confirm()
    except MemoryError as error:
        raise ModelError(f"the model does not fit in memory: {error}") from None
    metadata = {
        "ir_version": model.ir_version,
        "producer_name": text(model.producer_name),
        "producer_version": text(model.producer_version),
        "domain": text(model.domain),
        "model_version": model.model_version,
        "description": text(model.doc_string),
        "graph_name": text(model.graph.name),
        "graph_description": text(model.graph.doc_string),
        "properties": {text(entry.key): text(entry.value) for entry in model.metadata_props},
        "external_files": files.external_paths,
    }
    if reader.replaced_functions:
        metadata["functions"] = [function.SerializeToString() for function in model.functions]
    definition = Definition(graph, reader.weights, overridable, read_opsets(model), metadata)
    return replace(definition, graph=reader.types.with_scan_outputs(graph, cache(partial(shapes, definition))))
