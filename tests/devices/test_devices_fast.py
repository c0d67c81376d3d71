"""What makes other devices fast: rewrites, kept kernels, half precision, and values that stay there."""

import base64
import pickle

import ml_dtypes  # noqa: F401  # it gives numpy the name "bfloat16"
import numpy as np
import pytest
from support import assert_same, make_model, node, normal
from support.devices import agree
from tinygrad import Context, Device

import onnxops
from onnxops.tensors import tiny
from onnxops.tensors.tiny import kernels


def test_folded_weights_follow_an_update(device):
    def model(seed):
        weights = {"k": normal(16, 3, 3, 2, seed=seed), "scale": normal(16, 1, 1, seed=seed)}
        nodes = [node("Conv", "x k", "c", pads=[1, 0, 2, 1], strides=[2, 1], dilations=[1, 2]), node("Mul", "c scale")]
        return make_model(nodes, feeds, weights=weights), weights

    feeds = {"x": normal(2, 3, 5, 4)}
    run = onnxops.load(model(1)[0], device=device)
    agree(run, model(1)[0], feeds, atol=1e-5)
    run.update_weights(model(2)[1])
    agree(run, model(2)[0], feeds, atol=1e-5)
    assert run.report().fusions == {"conv + scale": 1} and run.report().compiles == 1


@pytest.mark.parametrize("tensor_cores", [False, True])
def test_half_precision_rounds_the_factors_and_sums_in_float32(tensor_cores):
    x, w = normal(17, 16), normal(16, 16, seed=1)
    model = make_model([node("MatMul", "x w")], {"x": x}, weights={"w": w})
    with Context(DEV="PYTHON::sm_80" if tensor_cores else "PYTHON"):
        run = onnxops.load(model, device="PYTHON", precision="float16")
        got = run.arrays([x])["y"]
    left = x.astype(np.float16).astype(np.float32) if tensor_cores else x
    assert_same(got, left @ w.astype(np.float16).astype(np.float32), atol=1e-5)
    assert any(uses_tensor_cores(kernel) for kernel in run.report().kernels) == tensor_cores


def uses_tensor_cores(kernel):
    """PYTHON's source is its pickled operations."""
    return any(uop.op.name == "WMMA" for uop in pickle.loads(base64.b64decode(kernel.source)))


@pytest.mark.parametrize("precision", [None, "float16", "bfloat16"])
def test_transposed_weights_in_any_precision(device, precision):
    x, w = normal(7, 3), normal(32, 3, seed=1)
    model = make_model([node("Gemm", "x w", transB=1)], {"x": x}, weights={"w": w})
    got = onnxops.load(model, device=device, precision=precision).arrays([x])["y"]
    assert_same(got, x @ w.astype(precision or "float32").astype(np.float32).T, atol=1e-5)


def test_kernels_outlive_the_process(device, tmp_path):
    def compiled():
        kernels.programs.clear()
        kernels.loaded.clear()
        before = tiny.kernels_compiled()
        agree(onnxops.load(model, device=device, cache=tmp_path), model, {"x": normal(7)})
        return tiny.kernels_compiled() - before

    model = make_model([node("Neg", "x")], {"x": normal(7)})
    assert compiled() > 0 and compiled() == 0


def test_results_and_state_stay_on_the_device(device, monkeypatch):
    x = normal(2, 3)
    nodes = [node("Add", "past x", "present"), node("Neg", "present")]
    run = onnxops.load(make_model(nodes, {"x": x, "past": x}, ["y", "present"]), device=device)
    allocator, reads = Device[device].allocator, []
    monkeypatch.setattr(allocator, "_copyout", lambda *args, read=allocator._copyout: reads.append(read(*args)))
    results = [run({"x": x, "past": n * x})["y"] for n in range(3)]
    assert not reads
    assert_same([y.numpy() for y in results], [-x, -2 * x, -3 * x])
    stream = run.stream()
    stream({"x": x})
    other = stream.clone()
    reads.clear()
    assert_same([stream({"x": x})["y"], stream({"x": x})["y"]], [-2 * x, -3 * x])
    assert len(reads) == 2
    assert_same([other.state["past"], other({"x": x})["y"]], [x, -2 * x])


def test_scales_that_are_weights_do_not_stop_a_recording():
    x = normal(1, 1, 2, 2)
    model = make_model([node("Upsample", "x scales")], {"x": x}, weights={"scales": np.float32([1, 1, 2, 3])}, opset=9)
    run = onnxops.load(model, device="PYTHON")
    agree(run, model, {"x": x})
    assert run.report().placement == {"compiled": 1}
