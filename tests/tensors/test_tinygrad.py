"""A model as part of the caller's own tinygrad program."""

import pickle
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, by_onnxruntime, ints, make_model, node, normal
from tinygrad import Tensor, TinyJit

import onnxops

WEIGHTS = {"table": normal(5, 3), "w": normal(3, 2), "scale": np.array(2, np.float32), "shape": ints(-1)}
MODEL = make_model(
    [
        node("Gather", "table ids", "rows"),
        node("Add", "rows x", "sum"),
        node("MatMul", "sum w", "product"),
        node("Mul", "product scale", "scaled"),
        node("Reshape", "scaled shape"),
    ],
    {"x": normal(2, 3), "ids": ints(0, 1)},
    weights=WEIGHTS,
)


def tensor(array):
    return Tensor(array, device="CPU").realize()


def expected(x, ids):
    return by_onnxruntime(MODEL, {"x": x, "ids": ids})[0]


def test_a_model_inside_tinyjit_is_pickled_and_runs_in_another_process(tmp_path):
    run = onnxops.load(MODEL, device="CPU")
    step = TinyJit(lambda x, ids: run({"x": x, "ids": ids})["y"] + 1)
    for seed in range(4):
        x, ids = normal(2, 3, seed=seed), ints(seed, -1)
        assert_same(step(tensor(x), tensor(ids)).numpy(), expected(x, ids) + 1)
    (tmp_path / "step").write_bytes(pickle.dumps((step, normal(2, 3, seed=9), ints(4, 2))))
    code = """if True:
        import pickle, onnxops, numpy, tinygrad
        onnxops.devices()
        step, *inputs = pickle.load(open("step", "rb"))
        numpy.save("y", step(*(tinygrad.Tensor(array, device="CPU") for array in inputs)).numpy())"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert_same(np.load(tmp_path / "y.npy"), expected(normal(2, 3, seed=9), ints(4, 2)) + 1)


@pytest.mark.parametrize("debug", [0, 4])
def test_gradients_reach_inputs_and_weights(debug):
    run, x, ids = onnxops.load(MODEL, device="CPU"), tensor(normal(2, 3)), ints(3, 3)
    run({"x": x, "ids": tensor(ids)}, debug=debug)["y"].sum().backward()
    total, row = WEIGHTS["table"][ids] + normal(2, 3), 2 * WEIGHTS["w"].sum(1)
    assert_same(x.grad.numpy(), np.stack([row, row]))
    assert_same(run.weights["table"].grad.numpy(), np.outer(np.float32([0, 0, 0, 2, 0]), row))
    assert_same(run.weights["w"].grad.numpy(), np.stack([2 * total.sum(0)] * 2, 1))
    assert_same(run.weights["scale"].grad.numpy(), (total @ WEIGHTS["w"]).sum())


def test_gradients_survive_a_long_chain_and_a_read_of_its_values():
    nodes = [node("Neg", f"v{i}", f"v{i + 1}") for i in range(40)] + [node("Peek", "v40", domain="mine")]

    def peek(x):
        stored = x.contiguous()
        return stored * stored.sum().item()

    run = onnxops.load(make_model(nodes, {"v0": normal(2)}), ops={"mine:Peek": peek})
    x = tensor(np.float32([1, 2]))
    assert run([x])["y"].sum().gradient(x)[0].tolist() == [3, 3]


def test_lazy_results_are_exact_and_may_be_read_on_any_thread():
    run = onnxops.load(make_model([node("Sub", "x x")], {"x": normal(1)}, dynamic=True))
    results = [run([tensor(np.float32([np.inf] + [1] * size))])["y"] for size in range(4)]
    assert not any(result.uop.is_realized for result in results)
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(Tensor.numpy, results)), [np.float32([np.nan] + [0] * size) for size in range(4)])


def test_a_shape_that_depends_on_data_is_an_error_under_tinyjit():
    run = onnxops.load(make_model([node("NonZero", "x")], {"x": normal(2)}))
    step = TinyJit(lambda x: run([x])["y"] + 1)
    step(tensor(normal(2)))
    with pytest.raises(onnxops.NodeError, match="NonZero.*TinyJit"):
        step(tensor(normal(2)))


def test_the_fine_tuning_example_lowers_the_loss_of_the_compiled_path(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "finetune.py"))
    before, first, *_, last, after = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert before == pytest.approx(first, rel=1e-3) and after == pytest.approx(last, rel=0.1) and after < before / 20
    assert example["run"].report().placement.get("compiled")
