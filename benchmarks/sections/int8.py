"""precision="int8": its time over our own float32, and its error over that of onnxruntime's `quantize_dynamic`."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
from catalog import ORT, OURS
from suite import Result, Suite, started, summaries

from onnxops.tools.validation.comparison import Tolerance

from .padding import ROUNDED

CASES = ["minilm", "dinov2", "whisper-tiny", "distilgpt2"]
FLOAT32 = "float32"


def int8(suite: Suite, model: str) -> Result:
    if (source := suite.models / model / "encoder_model.onnx").exists():
        feeds = {name: value for name, value in np.load(source.with_name("input.npz")).items() if name != "prompt"}
    else:
        source, feeds = source.with_name("model.onnx"), suite.data(model).inputs
    with started([oracle := suite.contestant(model, ORT, source=str(source))], feeds):
        expected = oracle.ask("prepare")
    contestants = {
        FLOAT32: suite.contestant(model, source=str(source)),
        OURS: suite.contestant(model, source=str(source), precision="int8"),
        ORT: suite.contestant(model, ORT, source=str(_quantized(source, suite.caches / "quantized.onnx"))),
    }
    bounds = {FLOAT32: 1e-4, OURS: ROUNDED.l2, ORT: None}  # onnxruntime's error is reported, not judged
    with started(contestants.values(), feeds):
        for label, contestant in contestants.items():
            contestant.check(expected, Tolerance(atol=1e30, l2=bounds[label]))
        suite.alternate(contestants.values())
    result = summaries(contestants, FLOAT32)
    if result[OURS]["status"] == result[ORT]["status"] == "ok":
        result[OURS]["error_ratio"] = result[OURS]["l2_error"] / result[ORT]["l2_error"]
    return result


def _quantized(source: Path, path: Path) -> Path:
    """Constants are folded first, or the tool would leave out a product by transposed weights, which we round."""
    import onnx
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options)
    folded = onnx.load(path)
    del folded.graph.value_info[:]  # the tool transposes Gemm's weights, and then trips over their declared shapes
    logging.disable(logging.WARNING)  # it advises the step above
    quantize_dynamic(folded, path, op_types_to_quantize=["MatMul", "Gemm"], per_channel=True, reduce_range=True)
    return path
