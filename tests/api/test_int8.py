"""precision="int8": which products it rounds, and that it lasts. The oracle is onnxruntime in float32."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper
from support import DEVICE, assert_same, by_onnxruntime, make_model, node, normal
from support.experts import floats, mixture, tokens

import onnxops
import onnxops.ort
from onnxops.tools.cli import main

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="only the CPU's kernels round")
X, W, BIAS = normal(20, 128), normal(128, 128) / 11, normal(128)
IMAGE, FILTERS = normal(2, 128, 7, 8), W.reshape(128, 128, 1, 1)
MICROSOFT = dict(domain="com.microsoft")


def one(op, x, *weights, **attrs):
    named = {f"w{at}": w for at, w in enumerate(weights)}
    return make_model([node(op, ["x", *named], **attrs)], {"x": x}, weights=named, dynamic=True), {"x": x}


def assert_rounded(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    got, want = got.astype(np.float64), want.astype(np.float64)
    assert 0.002 < np.linalg.norm(got - want) / np.linalg.norm(want) < 0.03


def run_rounded(model, feeds):
    run = onnxops.load(model, precision="int8", cache=True)
    assert_rounded(run.arrays(feeds)["y"], by_onnxruntime(model, feeds)[0])
    return run


def body(nodes, inputs=(), outputs="r"):
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (inputs, outputs))
    return helper.make_graph(nodes, "body", inputs, outputs)


LAYERS = {
    "MatMul": one("MatMul", X.reshape(2, 10, 128), W),
    "vector": one("MatMul", X[0], W),
    "float16": one("MatMul", X.astype(np.float16), W.astype(np.float16)),
    "Gemm": one("Gemm", X.T, W, BIAS / 4, transA=1, transB=1, alpha=2.0),
    "Einsum": one("Einsum", X, W, equation="ik,jk->ij"),
    "Conv": one("Conv", IMAGE, FILTERS, BIAS),
    "strided": one("Conv", IMAGE, FILTERS, strides=[2, 3]),
    "FusedConv": one("FusedConv", IMAGE, FILTERS, activation="Relu", **MICROSOFT),
    "FusedMatMul": one("FusedMatMul", X, W, transB=1, alpha=0.5, **MICROSOFT),
    "FusedGemm": one("FusedGemm", X, W, BIAS, activation="Relu", **MICROSOFT),
    "Attention": one("Attention", X[None], normal(128, 192) / 11, normal(192) / 9, num_heads=2, **MICROSOFT),
    "LSTM": one("LSTM", X[:, None], W[None], normal(1, 128, 32) / 6, hidden_size=32),
    "MoE": (mixture("MoE", floats(100, 100, 96), tokens(1, hidden=96), k=2), tokens(30, hidden=96)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_are_rounded(name):
    run_rounded(*LAYERS[name])


FLOATS = {
    "shallow": one("MatMul", X[:, :32], normal(32, 512)),
    "narrow": one("MatMul", normal(20, 512), normal(512, 32)),
    "sparse": one("MatMul", X, np.triu(np.tril(W, 4))),
    "float64": one("MatMul", X.astype(np.float64), W.astype(np.float64)),
    "window": one("Conv", IMAGE, normal(128, 128, 2, 2) / 22, strides=[2, 2]),
    "padded": one("Conv", IMAGE, FILTERS, strides=[2, 2], pads=[1, 0, 0, 1]),
    "linear model": one(
        "LinearRegressor", X, coefficients=W.ravel().tolist(), intercepts=[0.0] * 128, targets=128, domain="ai.onnx.ml"
    ),
}


@pytest.mark.parametrize("name", FLOATS)
def test_other_products_stay_in_float(name):
    model, feeds = FLOATS[name]
    got = onnxops.load(model, precision="int8", cache=True).arrays(feeds)["y"]
    assert_same(got, by_onnxruntime(model, feeds)[0], atol=1e-4)


def test_the_walk_computes_in_float():
    model, feeds = LAYERS["MatMul"]
    assert_same(onnxops.load(model, precision="int8", jit=False).arrays(feeds)["y"], feeds["x"] @ W)


def test_both_branches_of_an_if_are_rounded():
    then, otherwise = body([node("MatMul", "x w", "r")]), body([node("Gemm", "x w", "r", transB=1)])
    feeds = {"x": X, "flag": np.array([True])}
    model = make_model([node("If", "flag", then_branch=then, else_branch=otherwise)], feeds, weights={"w": W})
    run = onnxops.load(model, precision="int8", cache=True)
    assert_rounded(run.arrays(feeds)["y"], X @ W)
    assert_rounded(run.arrays(feeds | {"flag": np.array([False])})["y"], X @ W.T)


def test_a_loop_is_rounded():
    trip = body([node("Identity", "c", "d"), node("MatMul", "s w", "r")], "ics", "dr")
    model = make_model([node("Loop", ["n", "", "x"], body=trip)], {"x": X}, weights={"w": W, "n": np.array(3)})
    assert_rounded(onnxops.load(model, precision="int8", cache=True).arrays([X])["y"], X @ W @ W @ W)


def test_independent_trips_are_one_product():
    scan = node("Scan", "x", body=body([node("Relu", "s", "p"), node("MatMul", "p w", "r")], "s"), num_scan_inputs=1)
    x = X.reshape(5, 4, 128)
    run = onnxops.load(make_model([scan], {"x": x}, weights={"w": W}), precision="int8", cache=True)
    assert_rounded(run.arrays([x])["y"], np.maximum(x, 0) @ W)
    assert "trips" in run.report().fusions


def test_a_stream_is_rounded():
    nodes = [node("MatMul", "x w", "y"), node("Concat", "past y", "present", axis=0)]
    model = make_model(nodes, {"x": X, "past": X}, ["y", "present"], {"w": W}, dynamic=True)
    run = onnxops.load(model, precision="int8", cache=True)
    stream = run.stream({"past": "present"}, initial={"past": X[:0]})
    steps = [stream({"x": part})["y"] for part in np.split(X, [15, 16, 17])]
    assert_rounded(np.concatenate(steps), X @ W)
    np.testing.assert_array_equal(np.concatenate(steps), run.arrays({"x": X, "past": X})["y"])


def test_new_weights_are_rounded_with_no_compile():
    run = run_rounded(*one("MatMul", X, W))
    compiles = run.report().compiles
    run.update_weights({"w0": W.T * 100})
    assert_rounded(run.arrays([X])["y"], X @ W.T * 100)
    assert run.report().compiles == compiles
    np.testing.assert_array_equal(run.weights["w0"].numpy(), W.T * 100)
    run.update_weights({"w0": np.eye(128, dtype=np.float32)})
    np.testing.assert_array_equal(run.arrays([X])["y"], X)


def test_it_lasts_in_the_cache_a_saved_file_and_a_pickle(tmp_path):
    model, feeds = one("MatMul", X, W)
    run = onnxops.load(model, precision="int8", cache=tmp_path / "cache")
    assert_rounded(want := run.arrays(feeds)["y"], X @ W)
    run.save(tmp_path / "m.onnxops")
    pickled = pickle.dumps(run)
    run.close()
    warm = onnxops.load(model, precision="int8", cache=tmp_path / "cache")
    for again in warm, onnxops.load_compiled(tmp_path / "m.onnxops"), pickle.loads(pickled), warm.clone():
        np.testing.assert_array_equal(again.arrays(feeds)["y"], want)
        assert again.report().compiles == 0
    assert_same(onnxops.load(model, cache=tmp_path / "cache").arrays(feeds)["y"], X @ W)


def test_the_stand_in_takes_it():
    options = onnxops.ort.SessionOptions()
    options.add_session_config_entry("onnxops.precision", "int8")
    options.add_session_config_entry("onnxops.cache", "1")
    model, feeds = one("MatMul", X, W)
    assert_rounded(onnxops.ort.InferenceSession(model.SerializeToString(), options).run(None, feeds)[0], X @ W)


def test_the_command_line_allows_for_the_rounding(tmp_path):
    source, saved = str(tmp_path / "m.onnx"), str(tmp_path / "m.onnxops")
    onnx.save(make_model([node("MatMul", "x w")], {"x": X}, weights={"w": W}), source)
    assert main(["compile", source, "--precision", "int8", "-o", saved, "--atol", "1e-3"]) == 1
    assert main(["compile", source, "--precision", "int8", "-o", saved]) == 0
    assert_rounded(onnxops.load_compiled(saved).arrays([X])["y"], X @ W)
    assert main(["bench", source, "--precision", "int8", "--iterations", "1"]) == 0
