"""Under a caller's TinyJit, a bad index, length or divisor never gives a plausible value."""

import pickle

import numpy as np
import pytest
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node, normal
from support.serving import in_new_process
from tinygrad import Context, Tensor, TinyJit
from tinygrad.nn.optim import SGD

import onnxops

TABLE = np.float32([10, 20, 30])
CASES = {  # the node, its weight, and two good inputs and a bad one
    "float": (node("Gather", "w x"), TABLE, ints(0, 1), ints(-1, 2), ints(1, 7)),
    "uint8": (node("Gather", "w x"), TABLE.astype(np.uint8), ints(0, 1), ints(-1, 2), ints(1, -4)),
    "bool": (node("GatherElements", "w x"), TABLE > 15, ints(0, 1), ints(2, 0), ints(3, 0)),
    "division": (node("Div", "w x"), ints(7, -8), ints(1, 2), ints(-1, 3), ints(1, 0)),
    "length": (node("ReverseSequence", "w x"), normal(3, 2), ints(1, 2), ints(3, 1), ints(1, 4)),
}


def tensor(array):
    return Tensor(array, device=DEVICE or "CPU").realize()


def recorded(case, frozen=False):
    one, weight, first, *_ = CASES[case]
    model = make_model([one], {"x": first}, weights={"w": weight})
    run = onnxops.load(model, device=DEVICE)
    step = TinyJit(lambda x: (run.frozen if frozen else run)([x])["y"].realize())
    for _ in range(3):
        step(tensor(first))
    return step, model


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_replay_raises_and_then_goes_on(case, frozen):
    (step, model), (one, *_, good, bad) = recorded(case, frozen), CASES[case]
    with pytest.raises(onnxops.NodeError, match=one.op_type):
        step(tensor(bad))
    assert_same(step(tensor(good)).numpy(), by_onnxruntime(model, {"x": good})[0])


def test_a_pickled_tinyjit_keeps_its_checks(tmp_path):
    (tmp_path / "steps").write_bytes(pickle.dumps([recorded(case)[0] for case in ("float", "uint8")]))
    in_new_process(
        """
        import pickle, pytest, onnxops, tinygrad
        onnxops.devices()
        floats, whole = pickle.load(open(os.environ["STEPS"], "rb"))
        good, bad = (tinygrad.Tensor(np.int64([1, at]), device=os.environ["DEV"]) for at in (2, 7))
        assert np.isnan(floats(bad).numpy()).all()
        with pytest.raises(onnxops.NodeError, match="Gather"):
            whole(bad)
        assert floats(good).tolist() == whole(good).tolist() == [20, 30]
        """,
        STEPS=str(tmp_path / "steps"),
        DEV=DEVICE or "CPU",
    )


def test_a_bad_index_is_refused_while_recording_and_spoils_no_weight():
    run = onnxops.load(make_model([node("Gather", "w x")], {"x": ints(0, 1)}, weights={"w": TABLE}), device=DEVICE)
    optimiser = SGD([run.weights["w"]], lr=1.0, weight_decay=0.5)

    @TinyJit
    def step(x):
        with Context(TRAINING=1):
            optimiser.zero_grad()
            run([x])["y"].sum().backward()
            optimiser.step()

    expected = TABLE
    for _ in range(3):
        with pytest.raises(onnxops.NodeError, match="Gather"):
            step(tensor(ints(0, 3)))
        step(tensor(ints(0, 1)))
        assert_same(run.weights["w"].numpy(), expected := expected / 2 - np.float32([1, 1, 0]))


@pytest.mark.parametrize("frozen", [False, True])
def test_each_replay_draws_new_numbers(frozen):
    run = onnxops.load(
        make_model([node("RandomUniformLike", "x", "r"), node("Add", "x r")], {"x": TABLE}), device=DEVICE
    )
    step = TinyJit(lambda x: (run.frozen if frozen else run)([x])["y"].realize())
    assert len({tuple(step(tensor(TABLE)).tolist()) for _ in range(5)}) == 5


@pytest.mark.parametrize("frozen", [False, True])
def test_another_array_or_another_length_of_a_vector_is_recorded_again(frozen):
    model = make_model([node("Neg", "x", "n"), node("Reshape", "n s")], {"x": TABLE, "s": ints(-1, 2)}, dynamic=True)
    run = onnxops.load(model, device=DEVICE)
    step = TinyJit(lambda x, shape: (run.frozen if frozen else run)([x, shape])["y"].realize())
    for size, columns in (6, 2), (6, 3), (9, 3):
        for seed in range(3):
            x = normal(size, seed=seed)
            assert_same(step(tensor(x), ints(-1, columns)).numpy(), -x.reshape(-1, columns))
        assert step.cnt == 3
