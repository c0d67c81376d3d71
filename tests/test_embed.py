"""onnxops inside PyTorch, Ray and published clients of onnxruntime."""

import copy
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import make_model, node, normal

import onnxops

pytestmark = pytest.mark.embed
ROOT = Path(__file__).parents[1]


@pytest.fixture
def torch():
    import torch

    return torch


def sum_and_difference(dtype=np.float32):
    x = normal(2, 3, dtype=dtype)
    return make_model([node("Add", "a b.0", "s"), node("Sub", "a b.0", "d")], {"a": x, "b.0": x}, ["s", "d"])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int64])
def test_a_module_takes_tensors_by_position_or_name(torch, dtype):
    module = onnxops.torch.Module(sum_and_difference(dtype))
    a = torch.arange(6).reshape(2, 3).to(getattr(torch, np.dtype(dtype).name))
    b = a.reshape(3, 2).T
    for results in module(a, b), module(a, **{"b.0": b}), module(**{"b.0": b, "a": a}):
        torch.testing.assert_close(results, (a + b, a - b), rtol=0, atol=0)
    for args, kwargs in ((a, b, b), {}), ((a, b), {"a": a}), ((a,), {}):
        with pytest.raises(onnxops.InputError):
            module(*args, **kwargs)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_results_are_not_copied(torch, dtype, monkeypatch):
    run, made = onnxops.load(sum_and_difference(dtype)), {}
    arrays = run.arrays
    monkeypatch.setattr(run, "arrays", lambda inputs: made.update(arrays(inputs)) or made)
    results = onnxops.torch.Module(run)(torch.ones(2, 3), torch.ones(2, 3))
    assert [result.data_ptr() for result in results] == [array.ctypes.data for array in made.values()]


def test_a_module_behaves_like_torchs_own(torch):
    module = onnxops.torch.Module(make_model([node("Neg", "x")], {"x": normal(3)}), threads=1, gradients=False)
    x = torch.arange(3.0, requires_grad=True)
    assert not module(x).requires_grad and not list(module.parameters())
    for other in copy.deepcopy(module), pickle.loads(pickle.dumps(module)), torch.compile(module, backend="eager"):
        torch.testing.assert_close(other(x), -x)
    with pytest.raises(onnxops.OnnxError):  # either would hold the results as constants
        getattr(torch.jit, "trace", torch.export.export)(module, (x,))


def test_optimums_type_helper_gives_the_same_types(torch):
    from onnxruntime.transformers.io_binding_helper import TypeHelper as Theirs

    from onnxops.ort.transformers.io_binding_helper import TypeHelper as Ours

    for text in (f"tensor({name})" for name in ("float", "float16", "int64", "int32", "uint8", "bool")):
        assert np.dtype(Ours.ort_type_to_numpy_type(text)) == np.dtype(Theirs.ort_type_to_numpy_type(text))
        assert Ours.ort_type_to_torch_type(text) == Theirs.ort_type_to_torch_type(text)


def test_scalars_sequences_and_float8_come_back_as_tensors(torch):
    nodes = [
        node("ReduceSum", "x", "s", keepdims=0),
        node("SequenceConstruct", "x x", "q"),
        node("Cast", "x", "e", to=onnx.TensorProto.FLOAT8E5M2),
        node("Cast", "s", "h", to=onnx.TensorProto.BFLOAT16),
    ]
    x = torch.arange(3.0)
    results = onnxops.torch.Module(make_model(nodes, {"x": normal(3)}, "sqeh"))(x)
    torch.testing.assert_close(results, (x.sum(), [x, x], x.to(torch.float8_e5m2), x.sum().bfloat16()), rtol=0, atol=0)


def test_the_pytorch_example_reads_the_digits():
    example = runpy.run_path(str(ROOT / "examples" / "pytorch.py"))
    assert example["right"] > 0.9 * len(example["dataset"])


def test_the_ray_example_equals_one_process():
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "ray_data.py"], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    words = next(line for line in done.stdout.splitlines() if line.startswith("Ray scored")).split()
    assert int(words[2]) == len(np.load(ROOT / "examples" / "digits.npz")["images"]) and float(words[-1]) < 1e-6


@pytest.mark.parametrize("client", ["magika", "silero-vad"])
def test_a_published_client_gives_onnxruntimes_answers(client, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import clients

    error, _ = clients.compare(client, rounds=0)
    assert error <= clients.CLIENTS[client][1]
