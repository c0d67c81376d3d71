"""Models for other runtimes: one that shows its inner values, and one cut down to a test folder."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import numpy_helper

from ...parse.graph import Definition, Value
from ...parse.tensors import write_tensor
from ...parse.writer import write_model
from ...system.source import Source
from .datasets import check_empty
from .result import Case


def with_outputs(source: Source, names: Collection[str]) -> Source:
    """The model, with an extra output for each of `names` that a node of its main graph computes.

    It edits the file and does not use our writer, so that the oracle does not depend on our parser.
    """
    proto = onnx.load_from_string(source.read())
    declared = {info.name for info in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name)
        for node in proto.graph.node
        for name in node.output
        if name in names and name not in declared
    )
    return replace(source, path=None, content=proto.SerializeToString())


def save_test(definition: Definition, case: Case, folder: Path) -> None:
    """Writes model.onnx with the piece's nodes, test_data_set_0 and tolerance.json."""
    check_empty(folder)
    piece, outputs = case.piece, case.expected
    weights = {name: definition.weights[name] for name in piece.graph.captured if name in definition.weights}
    metadata = {**definition.metadata, "graph_name": "piece", "producer_name": "onnxops validate"}
    model = write_model(Definition(piece.graph, weights, (), definition.opsets, metadata))
    (data := folder / "test_data_set_0").mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    for role, given in ("input", piece.feeds), ("output", outputs):
        for number, (name, value) in enumerate(given.items()):
            (data / f"{role}_{number}.pb").write_bytes(_serialise(name, value).SerializeToString())
    (folder / "tolerance.json").write_text(
        json.dumps({name: bound for name, bound in vars(case.tolerance).items() if bound is not None}) + "\n"
    )


def _serialise(name: str, value: Value) -> Message:
    if isinstance(value, list):
        return numpy_helper.from_list(value, name)
    if isinstance(value, dict):
        return numpy_helper.from_dict(value, name)
    return numpy_helper.from_optional(None, name) if value is None else write_tensor(value, name)
