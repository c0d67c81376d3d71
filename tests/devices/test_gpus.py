"""What goes wrong on GPUs, shown without one: by their kernels' source, and on PYTHON, which runs blocks of threads."""

import shutil

import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, by_onnxruntime, ints, make_model, node, normal
from tinygrad import Device, Tensor, dtypes
from tinygrad.runtime.ops_python import PythonRenderer

import onnxops
from devtools.gpu_kernels import TARGETS, nvcc_errors, pretending
from onnxops.tensors.tiny import hardware, kernels
from onnxops.tensors.tiny.rows import put_rows


def one(op, *inputs, outputs="y", **attrs):
    feeds = {f"x{at}": np.asarray(value) for at, value in enumerate(inputs)}
    return make_model([node(op, list(feeds), outputs, **attrs)], feeds, outputs.split()), feeds


def places(limit, *shape):
    return np.random.default_rng(shape).integers(-limit, limit, shape)


def made_for(target, model, feeds):
    with pretending(target) as made:
        onnxops.load(model, device="NULL", cache=False).arrays(feeds)
    return made


WHOLE = np.int32([[1, 2], [3, 4]])
THROUGH_FLOAT64 = {
    "Mod": one("Mod", normal(5), normal(5, seed=1), fmod=1),
    "Pow": one("Pow", WHOLE, np.float32(2)),
    "ReduceL2": one("ReduceL2", WHOLE),
    "Gemm": one("Gemm", WHOLE, WHOLE, WHOLE, alpha=0.5),
}
BY_INDEX = {  # none fills its last block of threads
    "take_rows": one("Gather", normal(2, 5, 3), places(5, 23), axis=1),
    "put_rows_add": one(
        "ScatterElements", normal(2, 3, 70), places(3, 2, 4, 67), normal(2, 4, 67), axis=1, reduction="add"
    ),
    "put_rows_none": one("ScatterND", normal(3, 131), ints(2, 0, 2)[:, None], normal(3, 131, seed=1)),
    "sort_step": one("TopK", normal(19, 7), ints(3), outputs="y at"),
}


@pytest.mark.parametrize("target", ["METAL", "WGSL"])
@pytest.mark.parametrize("op", THROUGH_FLOAT64)
def test_a_node_that_passes_through_float64_leaves_a_device_without_it(op, target):
    assert made_for(target, *THROUGH_FLOAT64[op]).on_cpu


@pytest.mark.parametrize("jit", [True, False])
def test_the_nodes_around_one_that_fell_back_stay_and_agree(jit, monkeypatch):
    def render(self, uops, original=PythonRenderer.render):
        assert all(uop.dtype != dtypes.float64 for uop in uops)
        rendered.append(uops)
        return original(self, uops)

    monkeypatch.setattr(kernels, "programs", {})
    rendered, supported = [], Device["PYTHON"].renderer.supported_dtypes() - {dtypes.float64}
    monkeypatch.setattr(PythonRenderer, "supported_dtypes", lambda _: supported)
    monkeypatch.setattr(PythonRenderer, "render", render)
    nodes = [
        node("Neg", "x", "n"),
        node("Pow", "n two", "square"),
        node("Gemm", "square x x", "product", alpha=0.5),
        node("Cast", "product", "real", to=TensorProto.FLOAT),
        node("Add", "real two"),
    ]
    model = make_model(nodes, {"x": WHOLE}, weights={"two": np.float32(2)})
    run = onnxops.load(model, device="PYTHON", jit=jit, cache=False)
    for x in WHOLE * 2, WHOLE * 4:
        assert_same(run.arrays([x])["y"], np.float32(x**2 @ x / 2 + x + 2))
    assert rendered


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", BY_INDEX)
def test_gather_scatter_and_sort_use_blocks_of_threads(name, target):
    launches = [program.arg for program in made_for(target, *BY_INDEX[name]).programs if program.arg.name == name]
    assert launches and all(launch.local_size == (128, 1, 1) and launch.global_size[0] > 1 for launch in launches)


@pytest.mark.parametrize("name", BY_INDEX)
def test_the_threads_that_fill_up_a_block_write_nothing(name):
    model, feeds = BY_INDEX[name]
    assert_same(list(onnxops.load(model, device="PYTHON").arrays(feeds).values()), by_onnxruntime(model, feeds))


def test_a_scatter_takes_all_its_buffers_in_the_callers_own_graph():
    with pretending("WGSL") as made:
        x, index = Tensor.empty(1, 4, 2, device="NULL"), Tensor.empty(4, dtype="int32", device="NULL")
        put_rows(x, index, x + 1, "add").realize()
    assert len(made.programs[-1].arg.globals) == 4


@pytest.mark.parametrize("count", [65537, 65537 * 128])
def test_a_long_gather_fits_the_grid_of_webgpu(count):
    made = made_for("WGSL", *one("Gather", normal(3), np.zeros(count, np.int32)))
    assert "take_rows" in [program.arg.name for program in made.programs]
    assert all(max(program.arg.global_size) <= 65535 for program in made.programs)


@pytest.mark.parametrize("target", TARGETS)
def test_padded_kernels_are_made_for_each_gpu(target):
    assert (made := padded_for(target)).programs and not made.on_cpu


def padded_for(target):
    """A growing cache, a softmax along it, and a batch that is merged with a length."""
    nodes = [node("Concat", "x x", "both", axis=1), node("Softmax", "both", "shares", axis=1)]
    model = make_model([*nodes, node("Flatten", "shares", axis=2)], {"x": normal(2, 3, 4)}, dynamic=True)
    run = onnxops.load(model, device="NULL", cache=False)
    with pretending(target):
        run.arrays([normal(2, 3, 4)])
    with pretending(target) as made:
        run.arrays([normal(3, 5, 4)])
        run.arrays([normal(4, 6, 4)])
    assert run.report().compiles == 2
    return made


@pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no nvcc")
def test_nvcc_compiles_a_slice_of_the_kernels():
    """`make gpu-kernels` compiles those of every op."""
    short = [one("Div", *[WHOLE.astype(dtype)] * 2) for dtype in (np.float16, np.int8)]
    cases = [*BY_INDEX.values(), THROUGH_FLOAT64["Mod"], *short]
    sources = [source for case in cases for source in made_for("CUDA", *case).sources]
    assert len(sources) >= len(cases) and not list(nvcc_errors([*sources, *padded_for("CUDA").sources]))


@pytest.mark.parametrize("name, driver", [("NV", "NVKIface"), ("AMD", "KFDIface")])
def test_listing_devices_reaches_a_gpu_only_through_its_driver(name, driver, monkeypatch):
    """Each of tinygrad's ways to the GPU is replaced by a stub of the same name, so none is really tried."""

    def refuse(self, *_):
        tried.append(type(self).__name__)
        raise OSError("no such GPU")

    if name in Device._opened_devices:
        pytest.skip("it is open already")
    tried, backend = [], Device.get_class(name)
    stubs = [type(interface.__name__, (), {"__init__": refuse}) for interface in backend.ifaces]
    monkeypatch.setattr(backend, "ifaces", stubs)
    monkeypatch.setattr(hardware, "ALL_DEVICES", [name, "CPU"])
    assert onnxops.devices() == ["CPU"]
    assert tried == [driver] and backend.ifaces is stubs and "PCIIface" in [stub.__name__ for stub in stubs]
