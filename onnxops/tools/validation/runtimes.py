"""Opens a model in another runtime. It imports nothing of onnxops, whose start-up `bench` must not charge to a peer."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

Peer = Callable[[Mapping[str, Any]], dict[str, Any]]


def open_runtime(name: str, model: Path | bytes, folder: Path | None, threads: int, as_written: bool = False) -> Peer:
    """`folder` holds the model's external data."""
    if name == "onnxruntime":
        return _onnxruntime(model, folder, threads, as_written)
    return _openvino(model, threads) if name == "openvino" else _torch(model, folder, threads)


@contextmanager
def _default(mapping: MutableMapping[str, Any], key: str, value: object) -> Iterator[None]:
    """Sets an entry for a while, unless it is set already."""
    added = key not in mapping
    mapping.setdefault(key, value)
    try:
        yield
    finally:
        if added:
            mapping.pop(key, None)


def _onnxruntime(model: Path | bytes, folder: Path | None, threads: int, as_written: bool) -> Peer:
    with _default(os.environ, "ORT_DISABLE_TELEMETRY", "1"):
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if folder and isinstance(model, bytes):
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
        session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


def _openvino(file: Path | bytes, threads: int) -> Peer:
    with _default(sys.modules, "openvino.tools.ovc", None):  # its converter sends telemetry when it is imported
        import openvino
    core = openvino.Core()
    model = core.read_model(file)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    names = [output.get_names() for output in model.outputs]  # with those of any values that it merged into each

    def call(feeds: Mapping[str, Any]) -> dict[str, Any]:
        results = request.infer(dict(feeds), share_inputs=True).to_tuple()
        return {name: result for aliases, result in zip(names, results) for name in aliases}

    return call


def _torch(model: Path | bytes, folder: Path | None, threads: int) -> Peer:
    import onnx
    import onnx2torch
    import torch

    torch.set_num_threads(threads)
    proto = onnx.load_from_string(model if isinstance(model, bytes) else model.read_bytes())
    if folder:
        onnx.load_external_data_for_model(proto, str(folder))
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [info.name for info in proto.graph.input if info.name not in weights]
    outputs = [info.name for info in proto.graph.output]
    module = onnx2torch.convert(proto).eval()

    def call(feeds: Mapping[str, Any]) -> dict[str, Any]:
        with torch.inference_mode():
            results = module(*(torch.from_numpy(np.array(feeds[name])) for name in inputs))
        return {name: result.numpy() for name, result in zip(outputs, results if len(outputs) > 1 else [results])}

    return call
