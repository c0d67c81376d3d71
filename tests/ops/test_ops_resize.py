"""Resize, and the ops that sample an image."""

import copy

import numpy as np
import pytest
from support import assert_same, by_onnxruntime, by_reference, check_op, ints, make_model, node, normal
from support.older import OLD_ONNX

import onnxops
from onnxops.ops.interpolation import Resizing
from onnxops.ops.resize import resize

TRANSFORMS = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
]
BY_OUTPUT_SIZE = ("pytorch_half_pixel", "align_corners", "tf_crop_and_resize")  # an older reference did not round it


def draw_resize(seed):
    rng, mode = np.random.default_rng(seed), ("nearest", "linear", "cubic")[seed % 3]
    attrs = {
        "mode": mode,
        "coordinate_transformation_mode": str(rng.choice(TRANSFORMS)),
        "axes": [-1, 2],
        "nearest_mode": str(rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])),
        "antialias": int(mode != "nearest" and rng.integers(2)),
        "extrapolation_value": 7.0,
        "exclude_outside": int(mode == "cubic" and rng.integers(2)),
        "cubic_coeff_a": -0.5,
    }
    x, roi = normal(1, 2, *rng.choice([4, 8], 2)), np.float32([0.125, -0.25, 0.75, 1.25])
    if rng.integers(2):
        return [x, roi, np.float32(rng.choice([0.375, 0.5, 1.5, 2, 2.625], 2)), None], attrs
    attrs["keep_aspect_ratio_policy"] = str(rng.choice(["stretch", "not_larger", "not_smaller"]))
    return [x, roi, None, rng.choice([3, 5, 6, 11], 2)], attrs


def with_axes_from_the_front(model, feeds):
    """An older reference takes no others."""
    model = copy.deepcopy(model)
    (axes,) = (attribute.ints for attribute in model.graph.node[0].attribute if attribute.name == "axes")
    axes[:] = [axis % 4 for axis in axes]
    return by_reference(model, feeds)


@pytest.mark.parametrize("seed", range(3))
def test_resize(seed):
    inputs, attrs = draw_resize(seed)
    check_op("Resize", *inputs, oracle=with_axes_from_the_front, **attrs)


def test_resize_tables_in_many_settings():
    for seed in range(300):
        inputs, attrs = draw_resize(seed)
        rounded = attrs.get("keep_aspect_ratio_policy") != "stretch"
        if OLD_ONNX and rounded and attrs["coordinate_transformation_mode"] in BY_OUTPUT_SIZE:
            continue
        feeds = {f"x{i}": value for i, value in enumerate(inputs) if value is not None}
        model = make_model([node("Resize", [f"x{i}" * (f"x{i}" in feeds) for i in range(4)], **attrs)], feeds)
        got = resize(
            inputs[0], *(None if value is None else value.tolist() for value in inputs[1:]), attrs=Resizing(**attrs)
        )
        assert_same(got, with_axes_from_the_front(model, feeds)[0], what=f"seed {seed}")


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_versions(mode):
    x = normal(1, 1, 10, 5)
    check_op("Resize", x, np.float32([1, 1, 0.7, 1.2]), opset=10, mode=mode)
    model = make_model([node("Upsample", "x", mode=mode, scales=[1.0, 1.0, 2.0, 1.5])], {"x": x}, opset=7)
    want = by_onnxruntime(model, {"x": x})
    check_op("Upsample", x, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5], oracle=want)
    check_op(
        "Upsample", x, opset=1, mode=mode.replace("linear", "bilinear"), height_scale=2.0, width_scale=1.5, oracle=want
    )


def test_opset_11_takes_empty_inputs_for_omitted_ones():
    check_op(
        "Resize",
        normal(1, 1, 3, 4),
        normal(0),
        normal(0),
        ints(1, 1, 5, 2),
        opset=11,
        second={0: normal(1, 1, 4, 6)},
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )


@pytest.mark.parametrize(
    "x", [np.float32([np.inf, np.nan]), ints(2**60 + 1, -3), np.array([True, False]), np.array(["a", "b"], object)]
)
def test_nearest_copies_values_exactly(x):
    check_op("Resize", x, None, np.float32([2]), oracle=[x.repeat(2)])


@pytest.mark.thorough
def test_integers_round_and_saturate():
    def from_floats(model, feeds):
        floats = {name: np.float32(value) for name, value in feeds.items()}
        return [np.uint8(by_reference(make_model(model.graph.node, floats, ["y0"]), floats)[0].round().clip(0, 255))]

    x = np.uint8([0, 0, 255, 255, 0])
    check_op("Resize", x, None, np.float32([2]), mode="cubic", oracle=from_floats, place="generated")


def test_resize_of_an_empty_batch():
    check_op("Resize", normal(0, 3), None, np.float32([1, 2]), mode="linear", oracle=[normal(0, 6)])


@pytest.mark.parametrize("scales, cause", [([0, 1], "positive"), ([2], "axes"), ([1e15, 1], "memory|bytes")])
def test_bad_scales_are_named(scales, cause):
    with pytest.raises(onnxops.OnnxError, match=cause):
        check_op("Resize", normal(2, 3), None, np.float32(scales), oracle=[])


@pytest.mark.parametrize("seed", range(3))
def test_grid_sample(seed):
    rng, mode = np.random.default_rng(seed), ("linear", "nearest", "cubic")[seed % 3]
    rank = 2 if mode == "cubic" else int(rng.integers(2, 4))
    check_op(
        "GridSample",
        normal(2, 3, *rng.integers(2, 7, rank)),
        normal(2, *[3] * rank, rank) * 1.5,
        mode=mode,
        padding_mode=("reflection", "border", "zeros")[(seed + seed // 3) % 3],
        align_corners=int(rng.integers(2)),
    )


def test_grid_sample_reads_nothing_outside_the_image():
    check_op(
        "GridSample",
        np.float32([[[np.nan, np.inf]]]),
        np.float32([[[-9], [1e30], [-np.inf]]]),
        oracle=[np.zeros((1, 1, 3), np.float32)],
    )


@pytest.mark.parametrize(("mode", "want"), [("linear", np.nan), ("nearest", 0)])
def test_grid_sample_picks_no_pixel_for_a_nan(mode, want):
    """As in torch."""
    image, grid = np.float32([[[1, 2]]]), np.float32([[[np.nan]]])
    check_op("GridSample", image, grid, mode=mode, oracle=[np.float32([[[want]]])])


@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid(align_corners):
    check_op(
        "AffineGrid",
        normal(2, 3, 4),
        ints(2, 1, 2, 3, 4),
        align_corners=align_corners,
        second={0: normal(3, 3, 4), 1: ints(3, 1, 3, 2, 5)},
    )


def test_deform_conv():
    check_op(
        "DeformConv",
        normal(2, 4, 5, 6),
        normal(6, 2, 2, 3),
        normal(2, 24, 3, 3),
        normal(6),
        normal(2, 12, 3, 3),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
        oracle=by_reference,
    )
