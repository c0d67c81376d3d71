"""The kernels of NonMaxSuppression and TopK, against onnxruntime."""

import numpy as np
import pytest
from support import DEVICE, check, check_op, ints, make_model, node, normal

import onnxops


def detections(images, classes, count, limit=2**62, overlap=0.3):
    """Whole coordinates and coarse scores of both signs, so that overlaps and scores tie."""
    rng = np.random.default_rng(count)
    corners = rng.integers(0, 40, (images, count, 2))
    boxes = np.concatenate([corners, corners + rng.integers(-6, 7, corners.shape)], -1).astype(np.float32)
    return {
        "b": boxes,
        "s": normal(images, classes, count).round(1),
        "n": ints(limit),
        "o": np.float32([overlap]),
        "t": np.float32([-0.5]),
    }


@pytest.mark.parametrize("names", ["b s n o t", "b s n o", "b s n"])
def test_one_plan_serves_any_boxes_and_limits(names):
    feeds = [detections(2, 3, 700), detections(3, 2, 33, 5, 0.5), detections(2, 4, 90, 0), detections(2, 2, 64, 9, 1)]
    run = check(make_model([node("NonMaxSuppression", names)], feeds[0], dynamic=True), *feeds)
    assert DEVICE or (run.report().compiles <= 1 and run.report().placement == {"compiled": 1})


def test_no_boxes_and_nan_scores():
    none, some = detections(1, 2, 0), detections(1, 1, 2)
    model = make_model([node("NonMaxSuppression", "b s n o")], none, dynamic=True)
    check(model, none, oracle=[np.empty((0, 3), np.int64)])
    check(model, some | {"s": np.float32([[[np.nan, -np.inf]]])}, oracle=[ints(0, 0, 1)[None]])


@pytest.mark.parametrize("overlap", [-0.1, 1.5, np.nan])
def test_a_bad_threshold_is_an_error(overlap):
    feeds = detections(1, 1, 4, overlap=overlap)
    with pytest.raises(onnxops.NodeError, match="iou_threshold"):
        onnxops.load(make_model([node("NonMaxSuppression", "b s n o")], feeds), device=DEVICE).arrays(feeds)


@pytest.mark.parametrize("dtype, k, largest", [(np.float32, 300, 1), (np.float32, 70, 0), (np.int64, 200, 1)])
def test_a_top_k_that_keeps_much_of_each_row(dtype, k, largest):
    """Equal values keep their order."""
    x, longer = ((normal(*shape) * 20).round().astype(dtype) * dtype(2**31 + 7) for shape in [(3, 300), (20, 700)])
    check_op("TopK", x, ints(k), outputs=2, constant=[1], largest=largest, second={0: longer}, paths=["compiled"])
