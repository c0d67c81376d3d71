"""Gradients through ops that read their inputs' values in Python, against finite differences."""

import numpy as np
import pytest
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node, normal
from tinygrad import Tensor

import onnxops

STEP = 1 / 64
IMAGE = (1, 2, 5, 6)
BOXES = {"boxes": np.float32([[0.3, 0.6, 4.2, 3.7], [1.5, 0, 5, 2.4]]), "images": ints(0, 0)}
ROI_ALIGN = {"inputs": "x boxes images", "output_height": 2, "output_width": 2}


def distinct(*shape):
    """Values that are further apart than `STEP`, so that no step changes their order."""
    count = np.prod(shape)
    return np.float32(np.random.default_rng(0).permutation(count).reshape(shape) - count / 2) / 8


CASES = {
    "RoiAlign": (node("RoiAlign", **ROI_ALIGN), distinct(*IMAGE), BOXES),
    "RoiAlign with a sampling ratio": (node("RoiAlign", **ROI_ALIGN, sampling_ratio=2), distinct(*IMAGE), BOXES),
    "MaxRoiPool": (
        node("MaxRoiPool", "x boxes", pooled_shape=[2, 2]),
        distinct(*IMAGE),
        {"boxes": np.float32([[0, 0, 0, 4, 3], [0, 1, 2, 5, 4]])},
    ),
    "Compress": (node("Compress", "x keep"), distinct(2, 3), {"keep": np.array([True, False, True, True])}),
    "Compress along an axis": (node("Compress", "x keep", axis=1), distinct(2, 3), {"keep": np.array([False, True])}),
    "Unique": (node("Unique", "x"), distinct(2, 3), {}),
    "Unique along an axis": (node("Unique", "x", axis=0), distinct(3, 2), {}),
    "Det": (node("Det", "x"), np.eye(9, dtype=np.float32)[::-1] + normal(9, 9) / 4, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_a_gradient_equals_finite_differences(name):
    """Near `x` each op is linear in any one element, so a large step is exact but for rounding."""
    one, x, weights = CASES[name]
    model = make_model([one], {"x": x}, weights=weights)
    factors = normal(*by_onnxruntime(model, {"x": x})[0].shape, seed=1)

    def loss(x):
        return np.sum(by_onnxruntime(model, {"x": x})[0] * factors.astype(np.float64))

    steps = STEP * np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    want = np.float32([(loss(x + step) - loss(x - step)) / (2 * STEP) for step in steps]).reshape(x.shape)
    tensor = Tensor(x, device=DEVICE or "CPU")
    y = onnxops.load(model, device=DEVICE)({"x": tensor})["y"]
    (got,) = (y * Tensor(factors, device=y.device)).sum().gradient(tensor)
    assert want.any()
    assert_same(got.numpy(), want, rtol=1e-3, atol=1e-4)
