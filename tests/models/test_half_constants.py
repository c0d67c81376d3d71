"""A half-precision value that an attribute makes can meet values that are held in float32."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import assert_same, check, make_model, node

import onnxops

HALVES = [np.float16, ml_dtypes.bfloat16]


def masked(value, dtype, reader):
    """As exporters build an attention mask: a constant of the scores' shape, and then arithmetic with them."""
    fill = onnx.numpy_helper.from_array(np.array([value], dtype))
    nodes = [
        node("Shape", ["x"], "shape"),
        node("ConstantOfShape", ["shape"], "mask", value=fill),
        node("Add", ["x", "x"], "scores"),
        node("Less", ["x", "scores"], "positive"),
        reader,
    ]
    feeds = {"x": np.array([[1, -2, 3], [-4, 5, 6]], dtype)}
    return make_model(nodes, feeds, dynamic=True), feeds


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "reader, want",
    [
        (node("Add", ["mask", "scores"]), [[-6, -12, -2], [-16, 2, 4]]),
        (node("Add", ["x", "mask"]), [[-7, -10, -5], [-12, -3, -2]]),
        (node("Where", ["positive", "scores", "mask"]), [[2, -8, 6], [-8, 10, 12]]),
    ],
)
def test_constant_of_shape_meets_other_values(dtype, reader, want):
    check(*masked(-8, dtype, reader), oracle=[np.array(want, dtype)], rtol=0, atol=0)


@pytest.mark.parametrize("jit", [True, False])
def test_arithmetic_on_constant_of_shape_does_not_overflow(jit):
    fill = onnx.numpy_helper.from_array(np.float16([300]))
    nodes = [
        node("ConstantOfShape", ["shape"], "filled", value=fill),
        node("Mul", ["filled", "filled"], "square"),
        node("Sqrt", ["square"]),
    ]
    feeds = {"shape": np.array([2])}
    results = onnxops.load(make_model(nodes, feeds), device="CPU", jit=jit).arrays(feeds)
    assert_same([results["y"]], [np.float16([300, 300])], 0, 0)
