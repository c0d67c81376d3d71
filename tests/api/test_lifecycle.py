"""The life of a runner: submitted calls, new weights, clones, closing and pickling."""

import asyncio
import gc
import pickle
import sys
import threading

import numpy as np
import onnx
import pytest
from support import PATHS, assert_same, ints, make_model, node, normal
from support.serving import assert_answers, expected, layer, resident, weights

import onnxops
from onnxops import InputError, NodeError, OnnxError
from onnxops.store import folder
from onnxops.tensors import tiny

both_paths = pytest.mark.parametrize("jit", PATHS.values(), ids=PATHS)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def held_at_relu():
    """A model whose calls wait for an event, and the event."""
    release = threading.Event()

    def relu(x):
        assert release.wait(60)
        return x.relu()

    return onnxops.load(layer(), ops={"Relu": relu}, jit=False), release


def test_submit_uses_the_inputs_and_weights_as_they_were():
    (run, release), x, out = held_at_relu(), normal(3, 8), np.zeros((3, 8), np.float32)
    futures = [run.submit({"x": x}) for _ in range(40)] + [run.submit([x], out={"y": out})]
    x[:] = 0
    run.update_weights(weights(seed=1))
    assert not any(future.done() for future in futures)
    assert sum(thread.name.startswith("onnxops") for thread in threading.enumerate()) <= 32
    release.set()
    assert_same([future.result()["y"] for future in futures], [expected(normal(3, 8))] * 41)
    assert futures[-1].result()["y"] is out


def test_a_future_holds_any_error_and_can_be_awaited():
    run = onnxops.load(make_model([node("Gather", "table i")], {"i": ints(0)}, weights={"table": normal(4)}))
    assert isinstance(run.submit({"j": ints(0)}).exception(), InputError)
    assert isinstance(run.submit({"i": ints(9)}).exception(), NodeError)

    async def call():
        return await asyncio.wrap_future(run.submit({"i": ints(2)}))

    assert_same(asyncio.run(call())["y"], normal(4)[2:3])


def test_close_finishes_what_was_submitted():
    run, release = held_at_relu()
    futures = [run.submit([normal(3, 8)]) for _ in range(8)]
    threading.Timer(0.05, release.set).start()
    run.close()
    assert_same([future.result(0)["y"] for future in futures], [expected(normal(3, 8))] * 8)


@both_paths
def test_a_closed_model_refuses_and_reloads_as_it_last_was(jit, tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    with onnxops.load(tmp_path / "m.onnx", jit=jit) as run:
        run.update_weights({"b": weights(seed=1)["b"]})
        assert_answers(run, values := weights() | {"b": weights(seed=1)["b"]})
    compiles = run.report().compiles
    (tmp_path / "m.onnx").unlink()
    run.close()
    for use in (
        run,
        run.arrays,
        run.submit,
        run.compile,
        run.update_weights,
        lambda _: run.clone(),
        lambda _: run.weights,
        lambda _: run.save(tmp_path / "saved"),
    ):
        with pytest.raises(OnnxError, match="closed"):
            use({"x": normal(3, 8)})
    assert "closed" in repr(run) and run.reload() is run.reload() is run
    assert_answers(run, values)
    assert run.report().compiles == compiles


@linux_only
@pytest.mark.parametrize("cached", [True, False])
def test_close_frees_the_weights(cached, tmp_path):
    values = weights(3072)
    (path := tmp_path / "m.onnx").write_bytes(layer(values).SerializeToString())
    run = onnxops.load(path, cache=cached and tmp_path)
    for _ in range(3):
        assert_answers(run, values)
        folder.writes.wait()  # which gives pages back by itself, so it must not come after the last call
    gc.collect()
    before = sum(resident())
    run.close()
    assert before - sum(resident()) > (0.9 if cached else 1.8) * values["w"].nbytes
    assert_answers(run.reload(), values)


@both_paths
def test_new_weights_need_no_compile(jit):
    run, new = onnxops.load(layer(), jit=jit), weights(seed=1)
    for _ in range(3):
        assert_answers(run)
    compiles = run.report().compiles
    run.update_weights(new)
    new["w"][:] = 0
    assert_answers(run, weights(seed=1))
    assert_same(run.weights["w"].numpy(), weights(seed=1)["w"])
    assert run.report().compiles == compiles


def test_a_bad_update_changes_nothing():
    run = onnxops.load(layer(), precision="float16").compile()
    before = run.arrays([normal(3, 8)])["y"]
    for bad in ({"v": normal(8)}, {"w": normal(8, 9)}, {"w": np.full((8, 8), "a")}, {"w": np.full((8, 8), 1e9)}):
        with pytest.raises(OnnxError):
            run.update_weights({"b": normal(8, seed=1), **bad})
        assert_same(run.arrays([normal(3, 8)])["y"], before, 0, 0)


def test_edited_tensors_reach_the_compiled_path_and_stay_the_models_own():
    run = onnxops.load(layer())
    bias, doubled = run.weights["b"], weights() | {"b": 2 * weights()["b"]}
    with tiny.session():  # outside one, tinygrad would choose a device for the whole process
        bias.assign(bias * 2).realize()
    run.close()
    run.reload().update_weights(run.weights)
    assert_answers(run, doubled)
    assert run.weights["b"] is bias and list(run.weights.tensors) == ["b"]
    run.update_weights(weights())
    assert_same([bias.numpy(), run.weights["b"].numpy()], [weights()["b"]] * 2)


def test_an_update_to_equal_values_keeps_what_was_packed():
    run = onnxops.load(layer()).compile()
    engine = run._instance.engine
    run.update_weights(weights())
    assert run._instance.engine is engine


def test_a_weight_that_fixes_a_shape_gets_a_compile():
    x = normal(12)
    run = onnxops.load(make_model([node("Reshape", "x shape")], {"x": x}, weights={"shape": ints(3, 4)}), cache=False)
    for shape, compiles in (((3, 4), 1), ((2, 6), 2), ((3, 4), 2)):
        run.update_weights({"shape": shape})
        for _ in range(3):
            assert_same(run.arrays({"x": x})["y"], x.reshape(shape))
        assert run.report().compiles == compiles


def test_a_clone_shares_code_and_goes_its_own_way():
    run = onnxops.load(layer(), cache=False).compile()
    first, second = run.clone(), run.clone()
    first.update_weights(weights(seed=1))
    run.close()
    assert_answers(first, weights(seed=1))
    assert_answers(second)
    assert first.report().compiles == second.report().compiles == 0


@both_paths
def test_a_model_pickles_with_its_weights_and_options(jit):
    run = onnxops.load(layer(), jit=jit, threads=1)
    run.update_weights(weights(seed=1))
    assert_answers(run, weights(seed=1))
    copy = pickle.loads(pickle.dumps(run))
    assert_answers(copy, weights(seed=1))
    assert (copy.report().placement, copy.report().compiles) == (run.report().placement, 0)
