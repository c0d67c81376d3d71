"""Off the CPU, one recording serves a range of lengths. Its padding must never reach a result.

TEST_FULL=1 takes all of ONNX's node cases, and TEST_GRAPHS more random graphs.
"""

import os
import random

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper
from support import DEVICE, FULL, assert_same, by_onnxruntime, ints, make_model, node, normal
from support.devices import agree
from support.random_graphs import RandomGraph

import onnxops
from devtools import conformance
from onnxops.gpu import lengths
from onnxops.gpu import recorder as recorder
from onnxops.tensors import tiny

pytestmark = pytest.mark.unoptimised
ANY_DEVICE = DEVICE or "CPU:1"  # tinygrad's own CPU, which onnxops takes for another device
SAMPLED_CASES = 30  # of ONNX's node cases, unless FULL


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Zeros in the padding would hide most faults."""

    def in_room(value, shape, device, original=recorder._padded_to):
        if not isinstance(value, np.ndarray):
            return original(value, shape, device)
        array = np.full(shape, {"b": True, "i": 99, "u": 99}.get(value.dtype.kind, np.nan), value.dtype)
        array[tuple(map(slice, value.shape))] = value
        return tiny.to_tensor(array, device)

    monkeypatch.setattr(recorder, "_padded_to", in_room)


def padded_from_the_start(monkeypatch, axes):
    """`axes(name, shape)` are taken to have varied."""

    def choices(self, feeds, shapes, original=recorder.Recorder._choices):
        self._varying.update((name, axis) for name, shape in shapes.items() for axis in axes(name, shape))
        return original(self, feeds, shapes)

    monkeypatch.setattr(recorder.Recorder, "_choices", choices)


def branch(op):
    return helper.make_graph([node(op, "x", op)], op, [], [ValueInfoProto(name=op)])


LENGTH = [node("Shape", "x", "dims"), node("Gather", "dims one", "length"), node("Unsqueeze", "length first", "end")]
ACROSS = node("Transpose", "x", "across", perm=[0, 2, 1])
WEIGHTS = {
    "table": normal(20, 2),
    "short": normal(8, 2),
    "k": normal(16, 2, 3),
    "lstm_w": normal(2, 8, 2),
    "lstm_r": normal(2, 8, 2, seed=1),
    "one": np.array(1),
    "last": np.array(-1),
    "first": ints(0),
    "second": ints(1),
    "scales": np.float32([1, 1, 2]),
    "two": ints(2),
    "far": ints(-(2**62)),
    "three": ints(3),
    "rows": ints(-1, 2),
    "flat": ints(-1),
    "borders": ints(2, 1),
}
PADDED = {
    "attention": [
        ACROSS,
        node("MatMul", "x across", "scores"),
        node("Softmax", "scores", "shares"),
        node("MatMul", "shares x"),
    ],
    "mean": [node("ReduceMean", "x second")],
    "the length as a number": [*LENGTH, node("Cast", "length", "n", to=TensorProto.FLOAT), node("Div", "x n")],
    "the shape as a result": [node("Shape", "x")],
    "positions": [*LENGTH, node("Slice", "table first end", "places"), node("Add", "x places")],
    "a table that is shorter than the room": [*LENGTH, node("Slice", "short first end")],
    "the last row": [node("Gather", "x last", axis=1)],
    "no columns": [node("Slice", "x first first two")],
    "backwards": [node("Slice", "x flat far second flat")],
    "merged with the batch": [node("Reshape", "x rows")],
    "joined along the length": [node("Concat", "x x", axis=1)],
    "a sum from the end": [node("CumSum", "x one", reverse=1)],
    "the smallest": [node("TopK", "x three", "y at", axis=1, largest=0)],
    "a mirrored border": [node("Pad", ["x", "borders", "", "second"], mode="reflect")],
    "a strided convolution": [ACROSS, node("Conv", "across k", pads=[1, 1], strides=[2])],
    "a border that depends on the length": [ACROSS, node("Conv", "across k", auto_pad="SAME_LOWER", strides=[2])],
    "a resize of another axis": [node("Resize", ["x", "", "scales"], mode="linear")],
    "a resize to sizes": [
        *LENGTH,
        node("Concat", "two end three", "sizes", axis=0),
        node("Resize", ["x", "", "", "sizes"]),
    ],
    "a pool": [ACROSS, node("AveragePool", "across", kernel_shape=[3], pads=[1, 1])],
    "an LSTM both ways": [
        node("Transpose", "x", "steps", perm=[1, 0, 2]),
        node("LSTM", "steps lstm_w lstm_r", ["", "y"], hidden_size=2, direction="bidirectional"),
    ],
    "a branch by the length": [
        *LENGTH,
        node("Greater", "length one", "long"),
        node("If", "long", then_branch=branch("Neg"), else_branch=branch("Abs")),
    ],
}
EXACT = {
    "a sequence of rows": [node("SplitToSequence", "x", "list", axis=1), node("SequenceAt", "list last")],
    "a resize along the length": [
        node("Concat", "two three three", "sizes", axis=0),
        node("Resize", ["x", "", "", "sizes"]),
    ],
}


@pytest.mark.parametrize("name", [*PADDED, *EXACT])
def test_padding_never_changes_a_result(name, monkeypatch):
    monkeypatch.setattr(lengths, "_SHORTEST", 8 if "LSTM" in name else 16)
    padded_from_the_start(monkeypatch, lambda name, shape: [1])
    model = make_model((PADDED | EXACT)[name], {"x": normal(2, 3, 2)}, weights=WEIGHTS, dynamic=True)
    run = onnxops.load(model, device=ANY_DEVICE)
    for length in 6, 5, 8:
        agree(run, model, {"x": normal(2, length, 2, seed=length)})
    assert run.report().compiles == (1 if name in PADDED else 3) and set(run.report().placement) == {"compiled"}


def test_what_is_wrong_for_the_true_length_fails_though_it_fits_the_room():
    feeds = {"a": normal(1, 3), "b": normal(1, 3), "at": ints(0)}
    model = make_model([node("Add", "a b", "sum"), node("Gather", "sum at", axis=1)], feeds, dynamic=True)
    run = onnxops.load(model, device=ANY_DEVICE)
    for length in 3, 5:
        agree(run, model, {"a": normal(1, length), "b": normal(1, length), "at": ints(-length)})
    with pytest.raises(onnxops.NodeError, match="broadcast"):
        run.arrays([normal(1, 5), normal(1, 6), ints(0)])
    with pytest.raises(onnxops.NodeError, match="index 6 is out of range"):
        run.arrays([normal(1, 6), normal(1, 6), ints(6)])
    before = run.report().compiles
    agree(run, model, {"a": normal(1, 7), "b": normal(1, 7), "at": ints(6)})
    assert run.report().compiles == before


@pytest.mark.parametrize("wrong", ["x", "h"])
def test_a_recurrent_op_refuses_a_width_whose_room_fits_its_weights(wrong):
    feeds = {"x": normal(1, 1, 16), "h": normal(1, 1, 16)}
    nodes = [node("RNN", ["x", "w", "w", "", "", "h"], hidden_size=16)]
    run = onnxops.load(make_model(nodes, feeds, weights={"w": normal(1, 16, 16)}, dynamic=True), device=ANY_DEVICE)
    run.arrays(feeds)
    with pytest.raises(onnxops.NodeError, match="has shape"):
        run.arrays(feeds | {wrong: normal(1, 1, 12)})


def test_a_shape_that_stays_loses_its_padding(monkeypatch):
    monkeypatch.setattr(recorder, "SETTLED", 2)
    model = make_model([node("Neg", "x")], {"x": normal(1, 3)}, dynamic=True)
    run, compiles = onnxops.load(model, device=ANY_DEVICE), []
    for length in 3, 5, 5, 5, 6, 5:
        agree(run, model, {"x": normal(1, length)})
        compiles.append(run.report().compiles)
    assert compiles == [1, 2, 2, 3, 3, 3]


DECODERS = {
    "spelled out": [
        node("Concat", "past x", "present", axis=2),
        node("Transpose", "present", "keys", perm=[0, 1, 3, 2]),
        node("MatMul", "x keys", "scores"),
        node("Cast", "mask", "bias", to=TensorProto.FLOAT),
        node("Add", "scores bias", "biased"),
        node("Softmax", "biased", "shares"),
        node("MatMul", "shares present"),
    ],
    "fused": [
        node("Reshape", "x row", "q"),
        node("ReduceSum", "mask", "count", keepdims=0),
        node("Sub", "count one", "before"),
        node("Cast", "before", "lasts", to=TensorProto.INT32),
        node("Size", "mask", "size"),
        node("Cast", "size", "total", to=TensorProto.INT32),
        node(
            "GroupQueryAttention",
            "q q q past past lasts total",
            "y present values",
            domain="com.microsoft",
            num_heads=2,
            kv_num_heads=2,
        ),
    ],
}


@pytest.mark.parametrize("name", DECODERS)
def test_a_growing_cache_stays_on_the_device_and_records_once_for_each_room(name, monkeypatch):
    def step(count):
        return {"x": normal(1, 2, 1, 8, seed=count), "mask": np.ones((1, count + 1), np.int64)}

    past, weights = normal(1, 2, 0, 8), {"row": ints(1, 1, 16), "one": ints(1)}
    model = make_model(DECODERS[name], step(1) | {"past": past}, ["y", "present"], weights, dynamic=True)
    run, reads = onnxops.load(model, device=ANY_DEVICE), []
    stream = run.stream(initial={"past": past})
    monkeypatch.setattr(
        tiny, "to_numpy", lambda x, read=tiny.to_numpy: reads.append(getattr(x, "shape", ())) or read(x)
    )
    for count in range(24):
        want, past = by_onnxruntime(model, step(count) | {"past": past})
        assert_same(stream(step(count))["y"], want)
    assert run.report().compiles == 4  # for 0 rows, 1, up to 16 and up to 32
    assert [shape[2] for shape in reads if len(shape) == 4 and shape[2] > 2] == [16]  # as it outgrew that room
    assert_same(stream.state["past"], past)


@pytest.mark.parametrize("rows", [0, 40])
def test_a_total_length_that_is_an_input_is_padded_too(rows):
    def step(count):
        lengths = {"last": np.int32([count]), "total": np.array(count + 1, np.int32)}
        return {"x": normal(1, 1, 8, seed=count), **lengths}

    attrs = dict(domain="com.microsoft", num_heads=1, kv_num_heads=1)
    attention = node("GroupQueryAttention", "x x x past past last total", "y present v", **attrs)
    past = np.zeros((1, 1, rows, 8), np.float32)
    model = make_model([attention], step(0) | {"past": past}, ["y", "present"], dynamic=True)
    run = onnxops.load(model, device=ANY_DEVICE)
    stream = run.stream(initial={"past": past})
    for count in range(20):
        want, past = by_onnxruntime(model, step(count) | {"past": past})
        assert_same(stream(step(count))["y"], want)
    assert run.report().compiles <= 4
    assert_same(stream.state["past"], past)
    with pytest.raises(onnxops.NodeError, match="out of range"):
        stream(step(20) | {"last": np.int32([21])})


def test_a_count_that_cannot_be_padded_leaves_the_arrays_padded():
    def feeds(length, k):
        return {"x": normal(2, length), "k": ints(k)}

    model = make_model([node("TopK", "x k", "y at")], feeds(3, 2), dynamic=True)
    run = onnxops.load(model, device=ANY_DEVICE)
    for one in feeds(4, 3), *(feeds(length, 2) for length in range(5, 10)):
        assert_same(list(run.arrays(one).values()), by_onnxruntime(model, one))
    assert run.report().compiles == 2


@pytest.mark.parametrize("seed", range(*map(int, os.environ.get("TEST_GRAPHS", "2").split(":"))))
def test_a_random_graph(seed, monkeypatch):
    graph = RandomGraph(seed)
    monkeypatch.setattr(lengths, "_SHORTEST", 8)
    padded_from_the_start(
        monkeypatch, lambda name, _: [at for at, n in enumerate(graph.inputs[name]) if n in ("n", "m")]
    )
    feeds = [graph.feeds(dict(n=n, m=m)) for n, m in [(3, 6), (4, 5), (3, 8), (3, 7)]]
    model = make_model(graph.nodes, feeds[0], graph.outputs, graph.weights, dynamic=True)
    run = onnxops.load(model, device=ANY_DEVICE)
    for one in feeds:
        agree(run, model, one, rtol=1e-3, atol=1e-4)


def node_cases():
    failing = {name for name, _ in conformance.known_failures()}
    names = sorted(name for name in conformance.load_suite("node") if name not in failing and "_expanded" not in name)
    return names if FULL else random.Random(0).sample(names, SAMPLED_CASES)


@pytest.mark.parametrize("part", range(PARTS := 40 if FULL else 1))
def test_onnx_node_cases_with_every_axis_padded(part, monkeypatch):
    monkeypatch.setattr(lengths, "bucket_for", lambda size, axis=0: size + 2)
    monkeypatch.setattr(conformance, "DEVICE", ANY_DEVICE)
    padded_from_the_start(monkeypatch, lambda name, shape: range(len(shape)))
    cases = conformance.load_suite("node")
    problems = {name: conformance.run_case(cases[name], "compiled")[0] for name in node_cases()[part::PARTS]}
    assert problems and not {name: problem for name, problem in problems.items() if problem}
