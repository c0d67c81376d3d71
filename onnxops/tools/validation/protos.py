"""Edits of the model's own file: one that shows an oracle's inner values, and one cut down to a test folder."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import Message
from onnx import helper, numpy_helper

from ...parse.graph import Value
from ...parse.order import defined_names
from ...parse.tensors import element_type, write_tensor
from ...system.source import Source
from .blame import Case
from .datasets import check_empty
from .pieces import Values


def with_outputs(source: Source, names: Collection[str]) -> Source:
    """The model, with an extra output for each of `names` that a node of its main graph computes."""
    proto = onnx.load_from_string(source.read())
    declared = {info.name for info in proto.graph.output}
    proto.graph.output.extend(
        onnx.ValueInfoProto(name=name)
        for node in proto.graph.node
        for name in node.output
        if name in names and name not in declared
    )
    return replace(source, path=None, content=proto.SerializeToString())


def save_test(source: Source, weights: Values, case: Case, folder: Path) -> None:
    """Writes model.onnx with the piece's nodes as the file has them, test_data_set_0 and tolerance.json."""
    check_empty(folder)
    piece, outputs, whole = case.piece, case.expected, onnx.load_from_string(source.read())
    made = {name for node in piece.graph.nodes for name in node.outputs if name}
    outer = set(defined_names(whole.graph))  # a subgraph or a function brings its own initializers
    graph = helper.make_graph(
        [node for node in whole.graph.node if not made.isdisjoint(node.output)],
        "piece",
        [_declare(*item) for item in piece.feeds.items()],
        [_declare(*item) for item in outputs.items()],
        [write_tensor(weights[name], name) for name in piece.graph.captured if name in outer],
    )
    model = helper.make_model(
        graph,
        ir_version=max(whole.ir_version, 4),
        opset_imports=whole.opset_import,
        functions=whole.functions,
        producer_name="onnxops validate",
    )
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


def _declare(name: str, value: Value) -> onnx.ValueInfoProto:
    return helper.make_value_info(name, _type(value, with_shape=True))


def _type(value: Value, with_shape: bool = False) -> onnx.TypeProto:
    if value is None:
        return helper.make_optional_type_proto(_type(np.float32(0)))
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_type(value[0] if value else np.float32(0)))
    if isinstance(value, dict):
        key, item = next(iter(value.items()), (0, 0.0))
        return helper.make_map_type_proto(
            onnx.TensorProto.STRING if isinstance(key, str) else onnx.TensorProto.INT64,
            _type(np.float32(item) if type(item) is float else item),
        )
    array = np.asarray(value)
    return helper.make_tensor_type_proto(element_type(array.dtype), array.shape if with_shape else None)
