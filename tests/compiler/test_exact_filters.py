"""A filter that was made by hand gives what plain sums of products give, whatever shortcuts trained ones take."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import DEVICE, make_model, node, normal

import onnxops
from onnxops.ops.filters import has_exact_filter

CLASSES = np.random.default_rng(0).integers(16, size=(8, 8)).repeat(8, 0).repeat(8, 1)
ONE_HOT = (np.arange(16)[:, None, None] == CLASSES)[None].astype(np.float32)
EACH_CLASS = np.eye(16, dtype=np.float32)[..., None, None]
BOX, TRAINED = EACH_CLASS * np.ones((3, 3), np.float32), normal(16, 16, 3, 3)
FILTERS = {
    "box": BOX,
    "sobel": EACH_CLASS * np.float32([[1, 0, -1], [2, 0, -2], [1, 0, -1]]) / 8,
    "whole": np.rint(TRAINED * 5000),
    "few bits": np.rint(TRAINED * 64) / 64,
}


def convolved(x, w):
    windows = sliding_window_view(x[0].astype(np.float64), w.shape[2:], range(1, x.ndim - 1))
    return np.tensordot(w, windows, [range(1, w.ndim), [0, *range(x.ndim - 1, windows.ndim)]])[None]


def layer(x, w, *after, **weights):
    nodes = [node("Conv", "x w", "c"), *(after or [node("Identity", "c")])]
    return onnxops.load(make_model(nodes, {"x": x}, weights={"w": w, **weights}), device=DEVICE)


def uses_winograd(run):
    return DEVICE or "winograd" in [kernel.name for kernel in run.report().kernels]


def test_a_convolution_that_counts_is_exact():
    run = layer(ONE_HOT, BOX, node("Cast", "c", to=6))
    np.testing.assert_array_equal(run.arrays([ONE_HOT])["y"], convolved(ONE_HOT, BOX))


def test_an_update_to_exact_weights_gives_exact_results():
    run = layer(ONE_HOT, TRAINED)
    run.arrays([ONE_HOT])
    assert uses_winograd(run)
    for name, w in FILTERS.items():
        run.update_weights({"w": w})
        np.testing.assert_array_equal(run.arrays([ONE_HOT])["y"], convolved(ONE_HOT, w), name)


def test_one_counting_filter_among_trained_ones_is_exact_on_a_signal():
    x, w = ONE_HOT.reshape(1, 16, -1), normal(16, 16, 7)
    w[5] = np.arange(16)[:, None] % 3
    np.testing.assert_array_equal(layer(x, w).arrays([x])["y"][:, 5], convolved(x, w)[:, 5])


def test_a_blur_of_each_channel_is_zero_where_that_is():
    w = EACH_CLASS * abs(normal(3, 3))
    np.testing.assert_array_equal(layer(ONE_HOT, w).arrays([ONE_HOT])["y"] != 0, convolved(ONE_HOT, w) != 0)


def test_a_scale_is_not_folded_into_a_count():
    scale = np.float32(1 / 9)
    run = layer(ONE_HOT, BOX, node("Mul", "c scale"), scale=scale)
    np.testing.assert_array_equal(run.arrays([ONE_HOT])["y"], convolved(ONE_HOT, BOX).astype(np.float32) * scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_trained_weights_keep_their_shortcuts(dtype):
    w = normal(64, 64, 3, 3) / 24
    w[0], w[1] = 0, 1e-30  # filters that have died
    assert not has_exact_filter(w.astype(dtype))
    assert not has_exact_filter(np.where(abs(w) < 0.05, 0, w).astype(np.float32))
