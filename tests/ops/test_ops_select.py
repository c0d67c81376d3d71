"""Ops that pick elements by their values."""

import numpy as np
import pytest
from support import check, check_op, ints, make_model, node, normal
from tinygrad import Tensor, TinyJit

import onnxops


def ranked(row, k, largest):
    """Python's sort is stable, also in reverse."""
    return sorted(range(len(row)), key=lambda at: (row[at] != row[at], np.nan_to_num(row[at])), reverse=largest)[:k]


def tied(seed, shape, dtype):
    x = np.random.default_rng(seed).integers(0, 6, shape).astype(dtype)
    return np.where(x == 5, np.nan, x - 2) if x.dtype.kind == "f" else x + x.dtype.type(np.iinfo(dtype).max - 5)


@pytest.mark.parametrize("seed, dtype", list(enumerate(["f4", "f2", "u8", "i1", "f8", "f4"])))
@pytest.mark.thorough
def test_top_k_with_ties_and_nan(seed, dtype):
    x, k, axis, largest = tied(seed, (6, 7), dtype), 1 + seed, seed % 3 - 1, seed % 2
    indices = np.apply_along_axis(ranked, axis, x, k, bool(largest))
    check_op(
        "TopK",
        x,
        ints(k),
        outputs=2,
        axis=axis,
        largest=largest,
        oracle=[np.take_along_axis(x, indices, axis), indices],
    )


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_under_tinyjit(largest):
    model = make_model([node("TopK", "x k", "v i", largest=largest)], {"x": normal(2, 11)}, "i", {"k": ints(9)})
    run = onnxops.load(model, device="CPU")
    step = TinyJit(lambda x: run({"x": x})["i"].contiguous().realize())
    for seed in range(5):
        x = tied(seed, (2, 11), "f4")
        assert step(Tensor(x, device="CPU")).tolist() == [ranked(row, 9, bool(largest)) for row in x]


def test_top_k_keeps_gradients_through_buffers():
    nodes = [node("Concat", "x x", "c", axis=0), node("TopK", "c k", "y i")]
    run = onnxops.load(make_model(nodes, {"x": normal(3)}, weights={"k": ints(3)}), device="CPU")
    x = Tensor([1.0, 3.0, 2.0], device="CPU").realize()
    assert run({"x": x})["y"].sum().gradient(x)[0].tolist() == [0, 2, 1]


def test_top_k_edges():
    check_op("TopK", normal(2, 4), outputs=2, k=2, opset=9)
    check_op("TopK", normal(2, 4), ints(0), outputs=2)
    with pytest.raises(onnxops.NodeError, match="k is 5"):
        check_op("TopK", normal(4), ints(5), outputs=2, oracle=[])


@pytest.mark.parametrize(
    "x", [np.float32([[0, np.nan], [-0.0, 2]]), np.zeros((2, 3), bool), np.array(["", "a"], object)]
)
def test_non_zero(x):
    check_op("NonZero", x, oracle=[np.array(np.nonzero(x))])


@pytest.mark.parametrize("attrs", [{}, {"axis": -1}, {"axis": 0}])
def test_compress_with_a_short_condition(attrs):
    check_op("Compress", normal(3, 4), np.array([False, True, True]), **attrs)
    check_op("Compress", normal(3, 4), np.array([False]), **attrs)


@pytest.mark.parametrize("attrs", [{}, {"axis": 1}, {"axis": -3}])
@pytest.mark.parametrize("ordered", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.int64, str])
def test_unique(attrs, ordered, dtype):
    x = np.random.default_rng(1).integers(-1, 1, (2, 12, 1)).astype(dtype)
    check_op("Unique", x.astype(object) if dtype is str else x, outputs=4, sorted=ordered, place="host", **attrs)


@pytest.mark.parametrize("seed", range(6))
def test_non_max_suppression(seed):
    rng = np.random.default_rng(seed)
    boxes = rng.random((2, 500, 4), np.float32)
    boxes[:, :5, 2] = boxes[:, :5, 0] * (1 - seed % 2)
    feeds = {
        "b": boxes,
        "s": rng.random((2, 3, 500), np.float32).round(2),
        "n": ints([0, 3, 2**62][seed % 3]),
        "o": np.float32([seed / 8]),
        "t": np.float32([0.2]),
    }
    names = "b s n o t" if seed < 4 else "b s n o"
    check(make_model([node("NonMaxSuppression", names, center_point_box=seed % 2)], feeds), feeds)
