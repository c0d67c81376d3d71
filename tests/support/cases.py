"""Reads the models in tests/cases, and saves some for the tests on another system."""

from pathlib import Path

import onnx

import onnxops

CASES = Path(__file__).parents[1] / "cases"
KINDS = sorted(path.parent for path in CASES.glob("*/model.onnx"))
TOLERANCES = {"float32": (1e-3, 1e-5)}
SAVED = ("conv_scale", "loop_state")


def read_tensors(folder, pattern):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in map(onnx.load_tensor, folder.glob(pattern))}


def save_models(folder):
    """With their machine code, which the other system must leave alone."""
    for name in SAVED:
        run = onnxops.load(CASES / name / "model.onnx", cache=False)
        run.arrays(read_tensors(CASES / name, "test_data_set_0/input_*.pb"))
        run.save(folder / name)
