"""Other runtimes, as oracles for `validate` and as rivals for `bench`. Nothing else runs a model through them."""
from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from . import limits
from .errors import InputError, OnnxError, printable
from .graph import Value
from .source import Source, resolve

Peer = Callable[[Mapping[str, Value]], dict[str, Value]]
PACKAGES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "torch": "onnx2torch"}


class PeerError(OnnxError):
    """The other runtime is missing, or cannot run this model."""


def installed(name: str) -> bool:
    if name not in PACKAGES:
        raise InputError(f"the runtimes to compare with are {', '.join(PACKAGES)}, got {name!r}")
    return find_spec(PACKAGES[name]) is not None


def open_peer(name: str, source: Any, threads: int | None = None, as_written: bool = False) -> Peer:
    """The model on the CPU of another runtime. `as_written` keeps onnxruntime from rewriting the graph."""
    if not installed(name):
        raise PeerError(f"comparing with {name} needs `pip install {PACKAGES[name]}`")
    local, threads = resolve(source), threads or limits.cpu_count()
    with _blaming(name, "load"):
        call = (_onnxruntime(local, threads, as_written) if name == "onnxruntime" else
                _openvino(local, threads) if name == "openvino" else _torch(local, threads))

    def run(feeds: Mapping[str, Value]) -> dict[str, Value]:
        try:  # a `with` would add to the time of a small model
            return call(feeds)
        except Exception as error:
            raise _failure(name, "run", error) from error
    return run


def _failure(name: str, action: str, error: Exception) -> PeerError:
    return PeerError(printable(f"{name} cannot {action} the model: {' '.join(str(error).split())[:500]}"))


@contextmanager
def _blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _failure(name, action, error) from error


@contextmanager
def _default(mapping: Any, key: str, value: Any) -> Iterator[None]:
    """Sets an entry for a while, unless it is set already."""
    added = key not in mapping
    mapping.setdefault(key, value)
    try:
        yield
    finally:
        if added:
            mapping.pop(key, None)


def _onnxruntime(source: Source, threads: int, as_written: bool) -> Peer:
    with _default(os.environ, "ORT_DISABLE_TELEMETRY", "1"):
        import onnxruntime
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if source.folder and not source.path:
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(source.folder))
        session = onnxruntime.InferenceSession(source.path or source.content, options, ["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: dict(zip(names, session.run(names, feeds)))


def _openvino(source: Source, threads: int) -> Peer:
    with _default(sys.modules, "openvino.tools.ovc", None):  # its converter sends telemetry when it is imported
        import openvino
    core = openvino.Core()
    model = core.read_model(source.path or source.content)
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    names = [output.get_names() for output in model.outputs]  # with those of any values that it merged into each

    def call(feeds: Mapping[str, Value]) -> dict[str, Value]:
        results = request.infer(dict(feeds), share_inputs=True).to_tuple()
        return {name: result for aliases, result in zip(names, results) for name in aliases}
    return call


def _torch(source: Source, threads: int) -> Peer:
    import onnx
    import onnx2torch
    import torch
    torch.set_num_threads(threads)
    proto = onnx.load_from_string(source.read())
    if source.folder:
        onnx.load_external_data_for_model(proto, str(source.folder))
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [info.name for info in proto.graph.input if info.name not in weights]
    outputs = [info.name for info in proto.graph.output]
    module = onnx2torch.convert(proto).eval()

    def call(feeds: Mapping[str, Value]) -> dict[str, Value]:
        with torch.inference_mode():
            results = module(*(torch.from_numpy(np.array(feeds[name])) for name in inputs))
        return {name: result.numpy() for name, result in zip(outputs, results if len(outputs) > 1 else [results])}
    return call
