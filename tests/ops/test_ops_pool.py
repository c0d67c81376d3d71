"""Pooling over windows and regions."""

import numpy as np
import pytest
from support import PATHS, check, check_op, ints, make_model, node, normal

import onnxops


def draw_pool(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    kernel = rng.integers(2, 4, rank)
    attrs = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, kernel + 1).tolist()}
    if seed % 4 == 2:
        attrs["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
    else:
        attrs |= {
            "pads": rng.integers(0, np.tile(kernel, 2)).tolist(),
            "ceil_mode": int(rng.integers(2)),
            "dilations": rng.integers(1, 3, rank).tolist(),
        }
    return normal(2, 2, *rng.integers(5, 9, rank)), attrs


@pytest.mark.parametrize("seed", range(2))
def test_max_pool_and_its_indices(seed):
    x, attrs = draw_pool(seed)
    x = (x * 2 - 3).round().astype((np.float32, np.int8, np.float64)[seed % 3])  # ties, mostly below a zero pad
    check_op("MaxPool", x, outputs=2, opset=22, storage_order=seed % 2, **attrs)


@pytest.mark.parametrize("seed", range(2))
def test_average_and_lp_pool(seed):
    x, attrs = draw_pool(seed)
    check_op("AveragePool", x, opset=22, count_include_pad=seed % 2, **attrs)
    check_op("LpPool", x, opset=22, p=1 + seed % 3, **attrs)


def test_average_pool_leaves_out_the_overhang():
    check_op(
        "AveragePool",
        np.float32([[[3, 6, 9, 12]]]),
        kernel_shape=[3],
        strides=[2],
        pads=[1, 0],
        ceil_mode=1,
        count_include_pad=1,
        oracle=[np.float32([[[3, 9]]])],
        second={0: np.float32([[[3, 6, 9, 12, 15, 18]]])},
    )
    check_op(
        "AveragePool",
        np.float32([[[3, 6, 9, 12]]]),
        kernel_shape=[3],
        strides=[2],
        ceil_mode=1,
        count_include_pad=1,
        oracle=[np.float32([[[6, 10.5]]])],
    )


@pytest.mark.thorough
def test_max_pools_give_nan_wherever_it_stands():
    nan, inf = np.nan, np.inf
    x = np.float32([[[nan, 1, 3], [1, nan, 3], [1, 3, nan], [-inf, -inf, -inf]]])
    want = np.float32([[[nan], [nan], [nan], [-inf]]])
    check_op("GlobalMaxPool", x, oracle=[want])
    check_op("MaxPool", x, kernel_shape=[4], pads=[1, 0], outputs=2, oracle=[want, ints(0, 4, 8, 9).reshape(1, 4, 1)])


@pytest.mark.thorough
def test_half_precision_sums_do_not_overflow():
    x, want = np.full((1, 1, 4, 4), 6e4, np.float16), [np.float16([[[[6e4]]]])]
    check_op("GlobalAveragePool", x, oracle=want)
    check_op("AveragePool", x, kernel_shape=[4, 4], oracle=want)


def test_global_lp_pool_takes_a_fractional_p_in_opset_1():
    x = normal(2, 3, 4)
    check_op("GlobalLpPool", x, opset=1, p=1.5, oracle=[(abs(x) ** 1.5).sum(2, keepdims=True) ** (1 / 1.5)])


def test_empty_batch():
    check_op("MaxPool", normal(0, 2, 5), kernel_shape=[2], outputs=2, oracle=[normal(0, 2, 4), ints().reshape(0, 2, 4)])
    check_op("AveragePool", normal(0, 2, 5), kernel_shape=[2], oracle=[normal(0, 2, 4)])


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_an_image_that_is_smaller_than_the_window(op, channels):
    feeds = [{"x": normal(1, channels, height, 6)} for height in (3, 2, 7, 1)]
    model = make_model([node(op, "x", kernel_shape=[3, 2], strides=[3, 2])], feeds[0], dynamic=True)
    check(model, *feeds, paths=PATHS if channels == 3 else ["compiled"])  # only kernels are chosen by the channels


def test_max_unpool():
    x, places = normal(1, 2, 2), ints(1, 2, 4, 7).reshape(1, 2, 2)
    check_op("MaxUnpool", x, places, kernel_shape=[2], strides=[2])
    with pytest.raises(onnxops.NodeError, match="out of range"):
        check_op("MaxUnpool", x, places + 1, kernel_shape=[2], strides=[2], oracle=[])


def draw_regions(rng):
    corners = rng.uniform(-4, 14, (5, 2))
    return np.hstack([corners, corners + rng.uniform(0, 12, (5, 2))]).astype(np.float32)


@pytest.mark.parametrize("seed", range(6))
def test_roi_align(seed):
    rng = np.random.default_rng(seed)
    transform = {"coordinate_transformation_mode": str(rng.choice(["half_pixel", "output_half_pixel"]))}
    check_op(
        "RoiAlign",
        normal(2, 3, 7, 9),
        draw_regions(rng),
        rng.integers(0, 2, 5),
        output_height=2,
        output_width=3,
        mode=("avg", "max")[seed % 2],
        sampling_ratio=(0, 0, 2)[seed % 3],
        spatial_scale=0.5,
        **({"opset": 10} if seed % 4 == 1 else transform),
    )


def test_roi_align_with_no_regions():
    check_op(
        "RoiAlign",
        normal(1, 3, 7, 9),
        normal(0, 4),
        ints(),
        sampling_ratio=2,
        oracle=[normal(0, 3, 1, 1)],
        second={0: normal(2, 3, 7, 9)},
    )


@pytest.mark.parametrize("seed", range(3))
def test_max_roi_pool(seed):
    rng = np.random.default_rng(seed)
    rois = np.hstack([rng.integers(0, 2, (5, 1)), draw_regions(rng).round()]).astype(np.float32)
    check_op("MaxRoiPool", normal(2, 3, 7, 9), rois, pooled_shape=[2, 3], spatial_scale=0.5, place="host")
