"""A model has one set of weights, however they were changed and whichever path reads them."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import DEVICE, assert_same, ints, make_model, node
from tinygrad import Context, Tensor, TinyJit
from tinygrad.nn.optim import SGD

import onnxops
from onnxops.tensors import tiny

ONES = np.ones(3, np.float32)
HERE = DEVICE or "CPU"


def tensor(array, device=HERE):
    return Tensor(np.asarray(array), device=device).realize()


def scaler(dtype=np.float32, device=HERE, **options):
    """y = x * -(-w), so that the weight is also folded."""
    nodes = [node("Neg", "w", "n"), node("Neg", "n", "m"), node("Mul", "x m")]
    model = make_model(nodes, {"x": ONES.astype(dtype)}, weights={"w": ONES.astype(dtype)})
    return onnxops.load(model, device=device, **options)


def recorded(function, x):
    step = TinyJit(lambda x: function({"x": x})["y"].realize())
    for _ in range(3):
        step(x)
    return step


def descent(run):
    """Each call adds 1 to every weight."""
    optimiser = SGD(list(run.weights.values()), lr=1.0)

    def step(x):
        with Context(TRAINING=1):
            optimiser.zero_grad()
            (-run({"x": x})["y"]).sum().backward()
            optimiser.step()

    return step


def assigned_into_a_view(w, value):
    w[:1].assign(value[:1]).realize()
    w[1:].assign(value[1:]).realize()


CHANGES = {
    "assign": lambda run, value: run.weights["w"].assign(value).realize(),
    "pending": lambda run, value: run.weights["w"].assign(value),
    "view": lambda run, value: assigned_into_a_view(run.weights["w"], value),
    "replace": lambda run, value: run.weights["w"].replace(value),
    "lazy replace": lambda run, value: run.weights["w"].replace((2 * value) / 2),
    "update": lambda run, value: run.update_weights({"w": value}),
}


def paths(run, x, folder):
    """Ways to compute y. Those that keep something have already been used."""

    def saved():
        run.save(folder / "saved")
        return onnxops.load_compiled(folder / "saved")

    def reloaded():
        run.close()
        return run.reload()

    given, stream = tensor(x), run.stream({})
    replays = recorded(run, given), recorded(run.frozen, given)
    for _ in range(3):
        run.arrays({"x": x})
    return {
        "arrays": lambda: run.arrays({"x": x})["y"],
        "call": lambda: run({"x": x})["y"].numpy(),
        "tensors": lambda: run({"x": given})["y"].numpy(),
        "submit": lambda: run.submit({"x": x}).result()["y"],
        "stream": lambda: stream({"x": x})["y"],
        "frozen": lambda: run.frozen({"x": given})["y"].numpy(),
        "replay": lambda: replays[0](given).numpy(),
        "frozen replay": lambda: replays[1](given).numpy(),
        "watch": lambda: run.arrays({"x": x}, watch=lambda event: None)["y"],
        "save": lambda: saved().arrays({"x": x})["y"],
        "clone": lambda: run.clone().arrays({"x": x})["y"],
        "pickle": lambda: pickle.loads(pickle.dumps(run)).arrays({"x": x})["y"],
        "reload": lambda: reloaded().arrays({"x": x})["y"],
    }


@pytest.mark.parametrize("change, dtype", [*((name, np.float32) for name in CHANGES), ("assign", np.int64)])
def test_each_path_is_the_first_to_see_a_change(change, dtype, tmp_path):
    run, x = scaler(dtype), ONES.astype(dtype)
    for value, (name, path) in enumerate(paths(run, x, tmp_path).items(), 2):
        CHANGES[change](run, tensor(value * x))
        assert_same(path(), value * x, what=name)


def test_each_path_is_the_first_to_see_a_replayed_optimiser_step(tmp_path):
    run, x = scaler(), tensor(ONES)
    step = TinyJit(descent(run))
    step(x), step(x)
    for value, (name, path) in enumerate(paths(run, ONES, tmp_path).items(), 4):
        step(x)
        assert_same(path(), value * ONES, what=name)
    assert step.cnt == value - 1  # it was never recorded again


@pytest.mark.parametrize("options", [{"jit": False}, {"device": "CPU:1"}], ids=["walk", "device"])
def test_the_other_paths_see_training_and_updates(options):
    run, x = scaler(**options), tensor(ONES, options.get("device", HERE))
    step = TinyJit(descent(run))
    for value in range(2, 6):
        step(x)
        assert_same(run.arrays({"x": ONES})["y"], value * ONES)
    run.update_weights({"w": 10 * ONES})
    step(x)
    assert_same(run.arrays({"x": ONES})["y"], 11 * ONES)


def test_an_update_changes_the_tensors_and_leaves_clones_and_other_tensors_alone():
    run, other = scaler(), tensor(2 * ONES)
    w, clone = run.weights["w"], run.clone()
    run.update_weights({"w": 7 * ONES})
    assert run.weights["w"] is w and w.tolist() == [7] * 3
    w.replace(other)
    run.update_weights({"w": 8 * ONES})
    assert (w.tolist(), other.tolist(), clone.weights["w"].tolist()) == ([8] * 3, [2] * 3, [1] * 3)
    clone.weights["w"].assign(other).realize()
    assert_same([run.arrays([ONES])["y"], clone.arrays([ONES])["y"]], [8 * ONES, 2 * ONES])


def test_a_call_leaves_an_assignment_pending_so_that_it_happens_once():
    run = scaler()
    (w := run.weights["w"]).assign(w + 1)
    for _ in range(2):
        assert_same(run.arrays([ONES])["y"], 2 * ONES)
    assert w.tolist() == [2] * 3


def test_an_assignment_that_is_pending_as_a_tinyjit_records_is_not_replayed():
    run, x = scaler(), tensor(ONES)
    step = TinyJit(lambda x: run([x])["y"].realize())
    step(x)
    (w := run.weights["w"]).assign(w + 1)
    assert [step(x).tolist() for _ in range(3)] == [[2] * 3] * 3


@pytest.mark.parametrize("change", ["assign", "update"])
def test_a_tinyjit_follows_a_weight_that_is_read_in_python(change):
    nodes = [node("Add", "w one", "shape"), node("Neg", "x", "n"), node("Reshape", "n shape")]
    x, weights = np.arange(12, dtype=np.float32), {"w": ints(2, 3), "one": ints(1)}
    run = onnxops.load(make_model(nodes, {"x": x}, weights=weights), device=HERE)
    step = recorded(run, tensor(x))
    CHANGES[change](run, tensor(ints(1, 5)))
    with pytest.raises(onnxops.OnnxError, match="weights have changed"):
        pickle.dumps(step)
    for scale in range(4):
        assert_same(step(tensor(scale * x)).numpy(), -scale * x.reshape(2, 6))
    assert step.cnt == 4


@pytest.mark.parametrize("realised", [False, True])
def test_a_tinyjit_cannot_assign_to_a_weight_that_it_reads_in_python(realised):
    run = onnxops.load(make_model([node("CumSum", "x axis")], {"x": ONES}, weights={"axis": np.int64(0)}), device=HERE)

    @TinyJit
    def step(x):
        (axis := run.weights["axis"]).assign(-1 - axis)
        if realised:
            axis.realize()
        return run([x])["y"].realize(axis)

    step(tensor(ONES))
    with pytest.raises(onnxops.UnsupportedError, match="'axis' is needed in Python"):
        step(tensor(ONES))


def test_a_frozen_call_sees_the_optimiser_step_of_its_own_replay():
    run, x = scaler(), tensor(ONES)
    train = descent(run)
    step = TinyJit(lambda x: train(x) or run.frozen([x])["y"].realize())
    assert [step(x).tolist() for _ in range(4)] == [[value] * 3 for value in range(2, 6)]


def test_weights_that_cannot_be_packed_are_an_error_and_are_kept():
    x, w = np.ones((1, 8), np.float32), np.ones((8, 8), np.float32)
    run = onnxops.load(make_model([node("MatMul", "x w")], {"x": x}, weights={"w": w}), precision="float16").compile()
    run.weights["w"].assign(tensor(1e9 * w, run.weights.device)).realize()
    for _ in range(2):
        with pytest.raises(onnxops.OnnxError):
            run.arrays([x])
    run.close()
    assert_same(run.reload().weights["w"].numpy(), 1e9 * w)
    run.update_weights({"w": 2 * w})
    assert_same(run.arrays([x])["y"], 16 * x)


def test_a_call_reads_no_tensor_unless_one_has_changed():
    run, x = scaler(device="CPU"), tensor(ONES, "CPU")
    w, step = run.weights["w"], recorded(run, x)
    with mock.patch.object(tiny, "to_numpy", wraps=tiny.to_numpy) as read:
        step(x), (w + 1).realize(), run.arrays([ONES])
        assert read.call_count == 0
        w.assign(w + 1).realize(), run.arrays([ONES]), run.arrays([ONES])
        assert read.call_count == 1


def test_close_frees_a_tensor_that_nothing_else_holds():
    run = scaler()
    w = weakref.ref(run.weights["w"].assign(tensor(3 * ONES)).realize())
    run.close()
    gc.collect()
    assert w() is None and run.reload().weights["w"].tolist() == [3] * 3


def test_a_call_sees_whole_steps_of_a_tinyjit_on_another_thread():
    names = [f"w{at}" for at in range(6)]
    nodes = [node("Concat", names, "w", axis=0), node("Mul", "x w")]
    model = make_model(nodes, {"x": ONES[:1]}, weights={name: ONES[: 1 + at % 3] for at, name in enumerate(names)})
    run, x, done = onnxops.load(model, device="CPU"), tensor(ONES[:1], "CPU"), threading.Event()
    step = TinyJit(descent(run))
    step(x), step(x), run.arrays([ONES[:1]])

    def serve():
        seen = set()
        while not done.is_set():
            seen.add(tuple(run.arrays([ONES[:1]])["y"].tolist()))
        return seen

    with ThreadPoolExecutor(1) as pool:
        served = pool.submit(serve)
        try:
            for _ in range(100):
                step(x)
        finally:
            done.set()
    assert all(len(set(y)) == 1 for y in served.result())
    assert set(run.arrays([ONES[:1]])["y"].tolist()) == {103}


def test_an_update_reaches_a_weight_that_shares_its_memory():
    run, tied = scaler(), scaler()
    tied.weights["w"].replace(run.weights["w"])
    assert_same(tied.arrays([ONES])["y"], ONES)
    run.update_weights({"w": 3 * ONES})
    assert_same(tied.arrays([ONES])["y"], 3 * ONES)
