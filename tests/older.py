"""Lets the tests run on an older onnx than they were written for: see `make test-oldest`."""

import traceback
from pathlib import Path

import onnx
import pytest

import onnxops

OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
needs_new_onnx = pytest.mark.skipif(OLD_ONNX, reason="it needs what a later onnx has")
# Cases of ONNX's suite whose expected outputs it has since corrected.
WRONG_CASES = {
    "test_maxunpool_export_with_output_shape",  # it read the indices in the default shape
    "test_qlinearmatmul_2D_int8_float32",  # it wrapped where it should saturate
}


def cannot_express(error):
    """Whether an old onnx refused to build the test's model or to be its oracle. No error counts that onnxops met."""
    if not OLD_ONNX or isinstance(error, AssertionError):
        return False
    files = [Path(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs, ours = (Path(package.__file__).parent for package in (onnx, onnxops))
    return files[-1].is_relative_to(theirs) and not any(file.is_relative_to(ours) for file in files)
