"""Scales and zero points of the wrong sizes are refused. Broadcasting them would give a result of another shape."""

import numpy as np
import pytest
from support import DEVICE, PATHS, check_op, make_model, node

import onnxops

ONE, ZERO, MS = np.float32(1), np.uint8(0), "com.microsoft"
X, W = np.ones((1, 3), np.uint8), np.ones((3, 1), np.uint8)
IMAGE, FILTER = np.ones((1, 1, 3, 3), np.uint8), np.ones((1, 1, 1, 1), np.uint8)
NODES = {
    "MatMulInteger": ("", [X, W, ZERO, ZERO]),
    "QLinearMatMul": ("", [X, ONE, ZERO, W, ONE, ZERO, ONE, ZERO]),
    "ConvInteger": ("", [IMAGE, FILTER, ZERO, ZERO]),
    "QLinearConv": ("", [IMAGE, ONE, ZERO, FILTER, ONE, ZERO, ONE, ZERO]),
    "MatMulIntegerToFloat": (MS, [X, W, ONE, ONE, ZERO, ZERO]),
    "DynamicQuantizeMatMul": (MS, [X.astype(np.float32), W, ONE, ZERO]),
    "QGemm": (MS, [X, ONE, ZERO, W, ONE, ZERO, None, ONE, ZERO]),
    "QLinearAdd": (MS, [X, ONE, ZERO, X, ONE, ZERO, ONE, ZERO]),
}


def run_node(op, domain, inputs, path, **attrs):
    names = ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    weights = {name: np.asarray(value) for name, value in zip(names[1:], inputs[1:]) if name}
    made = make_model([node(op, names, domain=domain, **attrs)], {"x0": inputs[0]}, weights=weights, opset={"": 21})
    return onnxops.load(made, jit=PATHS[path], device=DEVICE).arrays(inputs[:1])["y"]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("op", NODES)
def test_three_values_for_one_row_or_column_are_refused(op, path):
    domain, inputs = NODES[op]
    assert run_node(op, domain, inputs, path).shape[0] == 1
    for at in (at for at, value in enumerate(inputs) if isinstance(value, np.generic)):
        for shape in (3,), (3, 1), (1, 3), (3, 1, 1), (0,):
            with pytest.raises(onnxops.NodeError):
                run_node(op, domain, [*inputs[:at], np.full(shape, inputs[at]), *inputs[at + 1 :]], path)


def test_a_zero_point_for_each_row_and_column_is_taken():
    x, w = (np.arange(24, dtype=np.uint8).reshape(shape) for shape in [(2, 3, 4), (2, 4, 3)])
    rows, columns = x[..., :1], w[:, :1]
    want = (x.astype(np.int32) - rows) @ (w.astype(np.int32) - columns)
    check_op("MatMulInteger", x, w, rows, columns, oracle=[want])


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("bias", [None, np.float32([1, 2, 3, 4])])
def test_matmul_n_bits_takes_an_omitted_projection(bias, path):
    inputs = [np.ones((2, 32), np.float32), np.zeros((0, 1, 16), np.uint8), np.zeros((0, 1), np.float32), None, None]
    y = run_node("MatMulNBits", MS, [*inputs, bias], path, K=32, N=4, block_size=32)
    assert y.tolist() == [[0] * 4 if bias is None else bias.tolist()] * 2
