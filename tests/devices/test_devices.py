"""Devices other than the CPU. On Debian, `pocl-opencl-icd` gives an OpenCL one."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from support import assert_same, by_onnxruntime, ints, make_model, node, normal
from support.devices import agree
from tinygrad import Context, Device, dtypes
from tinygrad.engine.jit import GraphRunner

import onnxops
from onnxops.gpu import recorder as jit


def test_the_cpu_works_and_a_wrong_device_is_refused():
    assert onnxops.devices()[0] == "CPU"
    for name in "ABACUS", "DISK:file", "CL:999", 3:
        with pytest.raises(onnxops.InputError, match="device"):
            onnxops.load(make_model([node("Neg", "x")], {"x": normal(1)}), device=name).arrays([[1]])


@pytest.mark.parametrize("settings, tolerance", [({}, 1e-4), ({"FLOAT16": 1, "IMAGE": 2}, 2e-2)])
def test_a_network_is_recorded_once(device, settings, tolerance):
    model = make_model(
        [
            node("Conv", "x k", "c", pads=[1] * 4),
            node("Relu", "c", "r"),
            node("Flatten", "r", "f"),
            node("MatMul", "f w", "m"),
            node("Softmax", "m"),
        ],
        {"x": normal(1, 4, 4, 4)},
        weights={"k": normal(4, 4, 3, 3) / 6, "w": normal(64, 4) / 8},
    )
    with Context(**settings):
        run = onnxops.load(model, device=device)
        for seed in range(3):
            agree(run, model, {"x": normal(1, 4, 4, 4, seed=seed)}, rtol=tolerance, atol=tolerance / 10)
        assert run({"x": normal(1, 4, 4, 4)})["y"].device == device
    assert run.report().compiles == 1 and set(run.report().placement) == {"compiled"}


def test_replays_never_go_stale(device, monkeypatch):
    monkeypatch.setattr(jit, "MAX_PLANS", 2)
    model = make_model(
        [node("Add", "a b", "sum"), node("Reshape", "sum shape"), node("Shape", "y", "dims")],
        {"a": normal(4), "b": normal(), "shape": ints(2, 2)},
        ["y", "a", "b", "dims"],
        dynamic=True,
    )
    run, earlier = onnxops.load(model, device=device), []
    cases = [(4, (2, 2)), (4, (2, 2)), (4, (2, 2)), (4, (1, -1)), (2, (1, -1)), (0, (0, 1)), (4, (2, 2))]
    for seed, (size, shape) in enumerate(cases):
        feeds = {"a": normal(size, seed=seed), "b": normal(seed=seed), "shape": ints(*shape)}
        earlier.append((run(feeds), by_onnxruntime(model, feeds)))
    for results, want in earlier:
        assert_same([value.numpy() for value in results.values()], want)
    assert run.report().compiles == 5


def test_new_weights_need_a_compile_only_if_they_fix_a_shape(device):
    x = ints(1, 2, 3, 4)
    run = onnxops.load(
        make_model(
            [node("Add", "x w", "sum"), node("Reshape", "sum shape")], {"x": x}, weights={"w": x, "shape": ints(2, 2)}
        ),
        device=device,
    )
    assert run.arrays([x])["y"].tolist() == [[2, 4], [6, 8]]
    run.update_weights({"w": -x, "shape": ints(2, 2)})
    assert run.arrays([x])["y"].tolist() == [[0, 0], [0, 0]] and run.report().compiles == 1
    run.update_weights({"shape": ints(1, 4)})
    assert run.arrays([x + 1])["y"].tolist() == [[1, 1, 1, 1]]


@pytest.mark.parametrize("op, bad", [("Gather", 3), ("Div", 0)])
def test_a_replay_still_checks_values(device, op, bad):
    run = onnxops.load(make_model([node(op, "a b")], {"a": ints(4, 6, 8), "b": ints(1)}), device=device)
    good = run.arrays([ints(4, 6, 8), ints(1)])["y"]
    with pytest.raises(onnxops.NodeError, match=op):
        run.arrays([ints(4, 6, 8), ints(bad)])
    assert_same(run.arrays([ints(4, 6, 8), ints(1)])["y"], good)
    assert set(run.report().placement) == {"compiled"}


def test_scatter_adds_repeated_rows(device):
    feeds = {"x": normal(3, 2), "at": ints(2, 0, 2)[:, None], "updates": normal(3, 2, seed=1)}
    model = make_model([node("ScatterND", "x at updates", reduction="add")], feeds)
    agree(onnxops.load(model, device=device), model, feeds)


def test_graphs_that_read_data_or_draw_numbers_are_walked(device):
    model = make_model([node("NonZero", "x")], {"x": normal(3)})
    run = onnxops.load(model, device=device)
    for values in [1, 0, 1], [0, 0, 1], [1, 1, 1]:
        agree(run, model, {"x": np.float32(values)})
    model = make_model([node("RandomUniformLike", "x")], {"x": normal(3)})
    runs = [onnxops.load(model, device=where, seed=1) for where in (device, "CPU")]
    draws = [[tuple(run.arrays([normal(3)])["y"]) for _ in range(3)] for run in runs]
    assert draws[0] == draws[1] and len(set(draws[0])) == 3


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_division_is_exact_in_each_float_type(device, dtype):
    x = np.array([41, 47, 55, 3], dtype)
    run = onnxops.load(make_model([node("Div", "a b")], {"a": x, "b": x}), device=device)
    assert_same(run.arrays([x, x])["y"], np.ones(4, dtype), rtol=0, atol=0)


def test_division_is_exact_where_tinygrad_multiplies_by_a_reciprocal():
    """PYTHON does, as do CUDA, NV, METAL, HIP and WEBGPU."""
    a, b = np.float32([41, 47, 55, 1, 0, 1e-30]), np.float32([41, 47, 55, 0, 0, 1e-40])
    run = onnxops.load(make_model([node("Div", "a b")], {"a": a, "b": b}), device="PYTHON")
    with np.errstate(all="ignore"):
        assert_same(run.arrays([a, b])["y"], a / b, rtol=0, atol=0)


def test_a_replay_reads_this_calls_inputs(monkeypatch):
    class AsOnAGpu(GraphRunner):
        """It swaps the arguments that are an input itself, and never a view of one."""

        def __call__(self, inputs, values, wait=False):
            for (_, program, buffers, _), kernel, swaps in zip(self.calls, self.runtimes, self.uop_replace):
                buffers = dict(enumerate(buffers)) | {at: inputs[slot].buffer for at, slot in swaps}
                size, local = program.arg.launch_dims({})
                kernel(
                    *[buffers[at]._buf for at in program.arg.globals], global_size=size, local_size=local or (1, 1, 1)
                )

    monkeypatch.setattr(Device["PYTHON"], "graph", AsOnAGpu)
    nodes = [node("Slice", "x start end", "half"), node("Gather", "half at", "rows"), node("Relu", "rows")]
    model = make_model(nodes, {"x": normal(8, 4), "at": ints(0, 2)}, weights={"start": ints(4), "end": ints(8)})
    run = onnxops.load(model, device="PYTHON")
    for seed in range(3):
        agree(run, model, {"x": normal(8, 4, seed=seed), "at": ints(0, 2)})

    def growing(seed):
        nodes = [
            node("Concat", "x x", "both", axis=0),
            node("Softmax", "both", "shares", axis=0),
            node("Mul", "shares w"),
        ]
        return make_model(nodes, {"x": normal(3, 2)}, ["y", "both"], {"w": normal(2, seed=seed)}, dynamic=True)

    run = onnxops.load(growing(0), device="PYTHON")
    for seed, rows in enumerate([3, 5, 7, 6]):  # and it sees this call's lengths and weights, and writes to its outputs
        run.update_weights({"w": normal(2, seed=seed)})
        agree(run, growing(seed), {"x": normal(rows, 2)})
    assert run.report().compiles == 2


def test_float64_runs_on_the_cpu_where_the_device_lacks_it(device, monkeypatch):
    def render_without_double(uops):
        assert all(uop.dtype != dtypes.float64 for uop in uops)
        return render(uops)

    renderer = Device[device].renderer
    render, supported = renderer.render, renderer.supported_dtypes() - {dtypes.float64}
    monkeypatch.setattr(renderer, "supported_dtypes", lambda: supported)
    monkeypatch.setattr(renderer, "render", render_without_double)
    nodes = [
        node("Neg", "x", "n"),
        node("Cast", "n", "wide", to=TensorProto.DOUBLE),
        node("Mul", "wide w", "product"),
        node("Cast", "product", "narrow", to=TensorProto.FLOAT),
        node("Add", "narrow x"),
    ]
    model = make_model(nodes, {"x": normal(3)}, ["y", "product"], {"w": normal(3, dtype=np.float64, seed=7)})
    run = onnxops.load(model, device=device)
    for seed in range(2):
        agree(run, model, {"x": normal(3, seed=seed)})
