"""The least time that a model could take here: its arithmetic and its weights, against what the cores can do."""

from __future__ import annotations

import ctypes
import json
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from onnxops.compiler.build import build
from onnxops.runtime import native, target
from onnxops.runtime.units import Unit

STEPS = 10_000_000  # about 20 ms
STREAMED_FLOATS = 2**28  # 1 GiB, which no cache holds
TRIES = 40


def measure_machine(threads: int) -> dict[str, float]:
    """The best rates that `threads` threads reach together."""
    unit = Unit(code=Path(__file__).with_name("probe.c").read_text())
    probe = native.Library(build(unit, target.best()))
    cells = [np.zeros(4096, np.float32) for _ in range(threads)]
    parts = [np.ones(STREAMED_FLOATS // threads // 64 * 64, np.float32) for _ in range(threads)]
    return {
        "flops": _best_rate(probe.handle.multiply_add, cells, STEPS),
        "bandwidth": _best_rate(probe.handle.stream, parts, len(parts[0])),
    }


def _best_rate(function: Any, buffers: list[np.ndarray], count: int) -> float:
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_int64), ctypes.c_int64
    rates = []
    with ThreadPoolExecutor(len(buffers)) as pool:
        for _ in range(TRIES):
            began = time.perf_counter()
            done = sum(pool.map(lambda buffer: function(buffer.ctypes.data, count), buffers))
            rates.append(done / (time.perf_counter() - began))
    return max(rates)


Shapes = list[list[int]]
# The multiply-adds of an op, from the shapes of its inputs and of its first output. Other ops count for nothing.
PRODUCTS: dict[str, Callable[[Shapes, list[int]], int]] = {
    "MatMul": lambda x, y: prod(y) * x[0][-1],
    "Gemm": lambda x, y: prod(x[0]) * y[1],
    "Conv": lambda x, y: prod(y) * prod(x[1][1:]),
    "ConvTranspose": lambda x, y: prod(x[0]) * prod(x[1][1:]),
    "Attention": lambda x, y: prod(y[:-1]) * prod(x[1]) + 2 * prod(y) * y[1],  # com.microsoft's
    **dict.fromkeys(["LSTM", "GRU"], lambda x, y: prod(x[0][:2]) * (prod(x[1]) + prod(x[2]))),
}


def count_work(path: Path, feeds: Mapping[str, Any]) -> dict[str, int]:
    """The operations and the bytes of weights in one call, from onnxruntime's trace of the graph as it is written."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with tempfile.TemporaryDirectory() as folder:
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")  # the trace omits packed weights
        options.enable_profiling, options.profile_file_prefix, options.log_severity_level = True, f"{folder}/trace", 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    flops = nbytes = 0
    for node in (event["args"] for event in events if event["name"].endswith("_kernel_time")):
        if node["op_name"] != "Gather":  # which reads only a few rows of its table
            nbytes += int(node["parameter_size"])
        if products := PRODUCTS.get(node["op_name"]):
            inputs, outputs = (
                [shape for typed in node[side] for shape in typed.values()]
                for side in ("input_type_shape", "output_type_shape")
            )
            flops += 2 * products(inputs, outputs[0])
    return {"flops": flops, "bytes": nbytes}
