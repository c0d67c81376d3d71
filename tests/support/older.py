"""Lets the tests run on an older onnx than they were written for: see `make test-oldest`."""

import onnx
import pytest

OLD_ONNX = tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24)
needs_new_onnx = pytest.mark.skipif(OLD_ONNX, reason="it needs what a later onnx has")
# Cases of ONNX's suite whose expected outputs it has since corrected.
WRONG_CASES = {
    "test_maxunpool_export_with_output_shape",  # it read the indices in the default shape
    "test_qlinearmatmul_2D_int8_float32",  # it wrapped where it should saturate
}
