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
import onnx.parser
import pytest
from support import make_model, node, normal

import onnxops

pytestmark = pytest.mark.embed
ROOT = Path(__file__).parents[2]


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
    monkeypatch.setattr(run, "arrays", lambda *args, **options: made.update(arrays(*args, **options)) or made)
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


def strided_model():
    """Its output's length is a function of its input's, which the file does not declare."""
    nodes = [node("Conv", "x w", "c", strides=[2], pads=[1, 1]), node("Tanh", "c")]
    return make_model(nodes, {"x": normal(2, 3, 9)}, weights={"w": normal(4, 3, 3)}, dynamic=True)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compiles_a_module_into_one_graph_with_dynamic_sizes(torch, backend):
    module, graphs = onnxops.torch.Module(strided_model()), []

    def whole(x):
        y = module(x=x * 2)
        return (y + torch.arange(y.shape[2])).reshape(-1, y.shape[2] * 2)

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    compiled = torch.compile(whole, fullgraph=True, dynamic=True, backend=counting)
    for shape in (2, 3, 9), (5, 3, 20), (4, 3, 33):
        x = torch.from_numpy(normal(*shape))
        torch.testing.assert_close(compiled(x), whole(x))
    assert len(graphs) == 1


def test_torch_compiles_a_module_whose_sizes_depend_on_data(torch):
    module = onnxops.torch.Module(make_model([node("NonZero", "x")], {"x": normal(4)}, dynamic=True))
    compiled = torch.compile(lambda x: module(x).sum(), fullgraph=True, backend="aot_eager")
    assert [compiled(torch.tensor(x)).item() for x in ([0.0, 1, 1, 0], [0.0, 0, 0, 0], [1.0, 1, 1, 1])] == [3, 0, 6]


def test_gradients_pass_through_a_compiled_module(torch):
    x = torch.from_numpy(normal(2, 3, 9)).requires_grad_()
    module = onnxops.torch.Module(strided_model())
    compiled = torch.compile(lambda x: module(x).square().sum(), fullgraph=True, backend="aot_eager")
    plain = torch.nn.functional.conv1d(x, torch.from_numpy(normal(4, 3, 3)), stride=2, padding=1).tanh().square().sum()
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(plain, x), atol=1e-5, rtol=1e-4)


def test_a_module_with_a_sequence_breaks_the_graph_and_none_is_exported(torch):
    graph = "g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x, x) }"
    module, x = (
        onnxops.torch.Module(onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + graph)),
        torch.ones(2),
    )
    torch.testing.assert_close(torch.compile(module, backend="eager")(x), [x, x])
    with pytest.raises(onnxops.OnnxError, match="cannot export"):
        torch.export.export(onnxops.torch.Module(strided_model()), (torch.ones(2, 3, 9),))


def test_the_jax_example_runs_under_jit_and_vmap():
    done = subprocess.run([sys.executable, ROOT / "examples/in_jax.py"], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["True"], done.stderr
