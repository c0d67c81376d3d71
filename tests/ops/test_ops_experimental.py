"""The experimental ops from before opset 10, against onnxruntime."""

import numpy as np
import pytest
from support import PATHS, check, check_op, ints, make_model, node, normal

import onnxops

IMAGE = normal(2, 3, 5, 6)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("Affine", {"alpha": 2.0, "beta": -0.5}),
        ("Affine", {}),
        ("Scale", {"scale": -3.0}),
        ("ScaledTanh", {"alpha": 1.7, "beta": 0.6}),
        ("ParametricSoftplus", {"alpha": 0.2, "beta": 80.0}),
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, -2.0, 3.0]}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [2, 1, 9, 9], "scale": [2, 3]}),
        ("MeanVarianceNormalization", {}),
        ("MeanVarianceNormalization", {"across_channels": 1}),
        ("MeanVarianceNormalization", {"normalize_variance": 0}),
    ],
)
def test_against_onnxruntime(op, attrs):
    check_op(op, IMAGE, opset=7, **attrs)


def test_dynamic_slice():
    check_op("DynamicSlice", IMAGE, np.int32([1, -2]), np.int32([2, 1000]), opset=9)
    feeds = [{"x": IMAGE, "from": ints(start), "to": ints(end), "axes": ints(2)} for start, end in [(0, 2), (1, -1)]]
    check(make_model([node("DynamicSlice", list(feeds[0]))], feeds[0], opset=9), *feeds)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Crop", {"border": [3, 0, 4, 0]}, "within the image"),
        ("Crop", {"border": [0, 0]}, "4 entries"),
        ("Crop", {"border": [0, 1, 0, 0], "scale": [5, 5]}, "within the image"),
        ("ImageScaler", {"bias": [1.0]}, "shape"),
    ],
)
def test_attributes_that_do_not_fit_the_image(op, attrs, message, path):
    with pytest.raises(onnxops.NodeError, match=message):
        check_op(op, IMAGE, opset=7, oracle=[], paths=[path], **attrs)
