"""Time and memory grow in step with a model. The limit for a large model is lowered, so that these can be small."""

import os
import pickle
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, make_model, node, normal
from support.serving import in_new_process

import onnxops
from onnxops.system import paging

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def layers(count, width):
    """Each weight is packed as it is, transposed, or scaled first."""
    nodes, weights = [], {"half": np.float32(0.5)}
    matrix = normal(width, width) / np.float32(width**0.5)
    for at in range(count):
        weights[f"w{at}"] = np.roll(matrix, at)
        nodes += [
            [node("Identity", f"w{at}", f"v{at}"), node("Transpose", f"w{at}", f"v{at}")][at % 2]
            if at % 3
            else node("Mul", f"w{at} half", f"v{at}"),
            node("MatMul", f"x{at} v{at}", f"x{at + 1}"),
        ]
    feeds = {"x0": normal(2, width)}
    return make_model(nodes, feeds, [f"x{count}"], weights, dynamic=True), feeds, weights


def peak_of(function):
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@linux_only
@pytest.mark.parametrize("cached", [True, False])
def test_a_large_model_is_not_held_twice(cached, tmp_path):
    for name, count in ("small", 1), ("large", 24):
        onnx.save(layers(count, 1024)[0], tmp_path / name)
    growth = in_new_process(f"""
        import onnxops
        from onnxops.store import folder
        from onnxops.system import paging

        def peak_after(name):
            run = onnxops.load(os.path.join({str(tmp_path)!r}, name), cache={cached})
            run.arrays([np.ones((2, 1024), np.float32)])
            folder.writes.wait()
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

        paging.LARGE_MODEL = 50 << 20
        before = peak_after("small")
        print(peak_after("large") - before)
    """)
    assert int(growth) < 1.4 * (24 << 22)


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("disk", ["free", "full"])
def test_the_originals_outlast_packing_and_their_file(precision, disk, monkeypatch, tmp_path):
    def no_space(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(paging, "LARGE_MODEL", 0)
    if disk == "full":
        monkeypatch.setattr(os, "pwrite", no_space, raising=False)
    model, feeds, weights = layers(4, 256)
    onnx.save(model, path := tmp_path / "model.onnx")
    run, bound = onnxops.load(path, cache=False, precision=precision), 0.1 if precision else 1e-4
    path.write_bytes(bytes(path.stat().st_size))
    assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model, feeds), atol=bound)
    moved = disk == "free" and hasattr(os, "pwrite")
    assert [bool(paging.mapping_of(run.weights.arrays[f"w{at}"])) for at in range(4)] == [moved] * 4

    run.save(tmp_path / "saved")
    run.close()
    copies = onnxops.load_compiled(tmp_path / "saved"), pickle.loads(pickle.dumps(run.reload()))
    for other in run, onnxops.load(run.to_onnx()), *copies:
        assert all(np.array_equal(other.weights[name].numpy(), value) for name, value in weights.items())
    doubled = [2 * y for y in by_onnxruntime(model, feeds)]
    run.update_weights({"w1": 2 * weights["w1"]})
    assert_same(list(run.arrays(feeds).values()), doubled, atol=2 * bound)


def test_a_large_model_from_memory_stays_off_the_disk(monkeypatch):
    monkeypatch.setattr(paging, "LARGE_MODEL", 0)
    model, feeds, _ = layers(2, 256)
    (run := onnxops.load(model)).arrays(feeds)
    assert not any(map(paging.mapping_of, run.weights.arrays.values()))


@linux_only
def test_argmax_takes_little_more_memory_than_its_input(tmp_path):
    nodes = [node("ArgMax", "x", f"y{axis}", axis=axis) for axis in (0, 1)]
    onnx.save(make_model(nodes, {"x": np.ones((2, 2), np.uint8)}, ["y0", "y1"], dynamic=True), tmp_path / "model")
    growth = in_new_process(f"""
        import onnxops

        def peak_after(size):
            x = np.ones((size, size), np.uint8)
            x[3, 5] = 2
            assert [y.max() for y in run.arrays([x]).values()] == [3, 5]
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) << 10

        run = onnxops.load({str(tmp_path / "model")!r})
        before = peak_after(8)
        print(peak_after(6000) - before)
    """)
    assert int(growth) < 1.3 * 6000**2


@pytest.mark.parametrize("period, most_kernels, most_functions", [(500, 500, 6), (5, 100, 3)])
def test_many_small_nodes_are_fused_only_if_that_takes_little_code(period, most_kernels, most_functions):
    """Layers of five nodes, which are all alike or drawn at random."""
    ops, nodes = np.random.default_rng(0).choice(["Tanh", "Sigmoid", "Neg", "Abs"], period), []
    for at in range(500):
        inputs = f"x{at} x{at - 4}" if at % 5 == 4 else f"x{at}"
        nodes.append(node("Sub" if at % 5 == 4 else ops[at % period], inputs, f"x{at + 1}"))
    feeds = {"x0": normal(2, 8)}
    run = onnxops.load(model := make_model(nodes, feeds, ["x500"], dynamic=True), cache=True)
    assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model, feeds))
    kernels = run.report().kernels
    assert len(kernels) <= most_kernels and len({kernel.source for kernel in kernels}) <= most_functions


def test_a_long_sum_of_constants_takes_memory_in_step_and_follows_an_update():
    def first_call(count):
        nodes = [node("Add", f"s{at} c{at}", f"s{at + 1}") for at in range(count)] + [node("Add", f"x s{count}")]
        weights = {name: np.ones(4, np.float32) for name in ["s0", *(f"c{at}" for at in range(count))]}
        run = onnxops.load(make_model(nodes, feeds, weights=weights))
        return run, peak_of(lambda: run.arrays(feeds))[1]

    feeds = {"x": np.zeros(4, np.float32)}
    first_call(1)  # the imports
    (_, short), (run, long) = first_call(100), first_call(600)
    assert long < 1.2 * 6 * short
    run.update_weights({"c3": np.full(4, 11, np.float32)})
    assert run.arrays(feeds)["y"].tolist() == [611] * 4
