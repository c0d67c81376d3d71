"""The scatter ops, against the spec written as loops."""

import numpy as np
import pytest
from support import by_reference, check, check_op, ints, make_model, node, normal
from support.older import needs_new_onnx
from tinygrad import GlobalCounters, Tensor, TinyJit

import onnxops

REDUCTIONS = {
    "none": lambda group: group[-1],
    "add": sum,
    "mul": np.prod,
    "max": np.max,
    "min": np.min,
    "mean": lambda group: sum(group) // len(group) if isinstance(group[0], int) else np.mean(group),
}


def by_loops(x, places, updates, reduction):
    groups = {}
    for place, value in zip(places, updates.ravel().tolist()):
        place = tuple(np.mod(place, x.shape))
        groups.setdefault(place, [x[place].item()]).append(value)
    result = x.copy()
    for place, group in groups.items():
        result[place] = REDUCTIONS[reduction](group)
    return result


@pytest.mark.parametrize("reduction, dtype", [*zip(REDUCTIONS, ["f4", "f2", "i4", "f8", "f4", "i8"]), ("mean", "f4")])
def test_scatters_with_repeated_and_negative_indices(reduction, dtype):
    rng = np.random.default_rng(len(reduction))
    x, u = ((normal(*shape) * 9).astype(dtype) for shape in [(3, 4), (2, 4)])
    if reduction in ("max", "min"):
        u[0, 0] = x[1, 1] = np.nan
    feeds = {"x": x, "u": u, "e": rng.integers(-4, 4, u.shape), "n": ints(-2, 1).reshape(2, 1)}
    nodes = [
        node("ScatterElements", "x e u", "a", axis=-1, reduction=reduction),
        node("ScatterND", "x n u", "b", reduction=reduction),
    ]
    want = [
        by_loops(x, [(i, feeds["e"][i, j]) for i, j in np.ndindex(u.shape)], u, reduction),
        by_loops(x, [(feeds["n"][i, 0], j) for i, j in np.ndindex(u.shape)], u, reduction),
    ]
    check(make_model(nodes, feeds, "ab", opset=29), feeds, oracle=want)


@pytest.mark.thorough
def test_an_integer_mean_does_not_overflow():
    check_op(
        "ScatterElements",
        ints(2**62 + 1),
        ints(0, 0),
        ints(2**62, 2**62 + 5),
        reduction="mean",
        opset=29,
        oracle=[ints(2**62 + 2)],
        place="generated",
    )


@pytest.mark.parametrize("x", [np.array([True, False, False]), np.array(["a", "b", "c"], object)])
def test_old_scatter_on_bools_and_strings(x):
    check_op("Scatter", x, ints(2), x[:1], opset=9, oracle=[x[[0, 1, 0]]])


def test_scatter_with_no_updates_or_empty_tuples():
    check_op("ScatterElements", normal(3), ints(), normal(0), oracle=[normal(3)])
    check_op("ScatterND", normal(3), ints().reshape(1, 0), normal(1, 3), oracle=[normal(1, 3)[0]])


def test_an_index_out_of_range_is_an_error():
    with pytest.raises(onnxops.NodeError, match="index 3 is out of range"):
        check_op("ScatterElements", normal(3), ints(3), normal(1), oracle=[])


@pytest.mark.parametrize(
    "reduction, for_x, for_updates",
    [("none", [0, 1, 0], [1, 1]), ("add", [1, 1, 1], [1, 1]), ("mul", [0, 1, 5], [2, 4]), ("max", [1, 1, 0], [0, 1])],
)
def test_gradients(reduction, for_x, for_updates):
    feeds = {"x": np.float32([2, 3, 4]), "i": ints(0, 2), "u": np.float32([0, 5])}
    run = onnxops.load(make_model([node("ScatterElements", "x i u", reduction=reduction)], feeds), device="CPU")
    given = {name: Tensor(value, device="CPU").realize() for name, value in feeds.items()}
    grads = run(given)["y"].sum().gradient(given["x"], given["u"])
    assert [grad.tolist() for grad in grads] == [for_x, for_updates]


def test_a_large_scatter_under_tinyjit_costs_linear_work():
    feeds = {"x": normal(100_000), "i": np.arange(10_000) * 7, "u": normal(10_000)}
    weights = {name: feeds[name] for name in "xu"}
    run = onnxops.load(make_model([node("ScatterElements", "x i u")], {"i": feeds["i"]}, weights=weights), device="CPU")
    step = TinyJit(lambda i: run({"i": i})["y"].realize())
    for call in range(4):
        want = feeds["x"].copy()
        want[feeds["i"] + call] = feeds["u"]
        GlobalCounters.reset()
        np.testing.assert_array_equal(step(Tensor(feeds["i"] + call, device="CPU")).numpy(), want)
        assert GlobalCounters.global_ops < 1_000_000


@pytest.mark.parametrize("mode, starts", [("linear", ints(0, 2)), ("circular", ints(3, 6)), ("linear", None)])
@needs_new_onnx
def test_tensor_scatter(mode, starts):
    check_op("TensorScatter", normal(2, 2, 4, 3), normal(2, 2, 2, 3), starts, mode=mode, opset=24, oracle=by_reference)
