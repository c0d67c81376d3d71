import json

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, parser, save
from support import DEVICE, PATHS, assert_same, by_onnxruntime, ints, make_model, node, normal
from tinygrad import GlobalCounters, Tensor

import onnxops
from onnxops.tools.cli import main

X = np.float32([1, -3, np.inf, np.nan])
FEEDS = {"x": X, "shape": ints(2, 2)}
MODEL = make_model(
    [
        node("Add", "x bias", "sum", name="add\x1b[2J"),
        node("Reshape", "sum shape", "square"),
        node("Transpose", "square", perm=[1, 0]),
    ],
    FEEDS,
    weights={"bias": np.float32([1])},
    dynamic=True,
)


def printed(capsys, level, model=MODEL, feeds=FEEDS):
    onnxops.load(model).arrays(feeds, debug=level)
    return capsys.readouterr().out.splitlines()


def test_level_1_is_the_inputs_and_a_line_a_node(capsys):
    assert printed(capsys, 0) == []
    assert printed(capsys, 1) == [
        "input x: float32[4]",
        "input shape: int64[2]",
        "0: Add 'add\\x1b[2J' (float32[4], float32[1])",
        "1: Reshape 'square' (float32[4], int64[2])",
        "2: Transpose 'y' (float32[2, 2]) perm=[1, 0]",
    ]


@pytest.mark.parametrize(
    "level, lines",
    [
        (2, ["input x: float32[4], declared float32[?]", "    out square: float32[2, 2]"]),
        (
            3,
            [
                "initializer bias: float32[1]",
                "    in sum: float32[4]",
                "    in shape: int64[2], read as a Python constant",
            ],
        ),
        (4, ["    out sum: float32[4], min -2, max 2, mean 0, NaN 1, Inf 1"]),
    ],
)
def test_each_level_adds_to_the_one_before(capsys, level, lines):
    before, after = printed(capsys, level - 1), printed(capsys, level)
    assert set(lines) <= set(after) - set(before)
    assert all(any(line.startswith(old) for line in after) for old in before)
    assert sum(line.startswith("    time: ") for line in after) == (3 if level == 4 else 0)


@pytest.mark.parametrize("given", [np.asarray, lambda x: Tensor(x, device="CPU")], ids=["arrays", "tensors"])
def test_level_4_computes_each_node_once(given):
    nodes = [node("MatMul", "x x", "a"), node("Relu", "a", "b"), node("Neg", "b", "c"), node("Abs", "c")]
    run = onnxops.load(make_model(nodes, {"x": normal(64, 64)}), device="CPU", jit=False)
    before = GlobalCounters.global_ops
    run([given(normal(64, 64))], debug=4)
    assert 1 <= (GlobalCounters.global_ops - before) / (2 * 64**3) < 1.5


def test_a_shape_that_is_read_from_the_device_is_a_cache_miss(capsys):
    feeds = {"x": X, "sizes": ints(4, 0)}
    model = make_model([node("Relu", "sizes", "shape"), node("Reshape", "x shape", allowzero=1)], feeds, dynamic=True)
    run = onnxops.load(model, ops={"Relu": lambda x: x + 0}, jit=False)
    run.arrays({"x": X, "sizes": ints(2, 2)}, debug=3)
    assert capsys.readouterr().out.count("constant cache misses: 1") == 1


def test_big_attributes_are_shortened(capsys):
    model = make_model([node("Constant", [], value_ints=range(1000))], {})
    assert printed(capsys, 1, model, {}) == ["0: Constant 'y' () value_ints=[0, 1, 2, 3, 4, 5, 6, 7, ... 992 more]"]


def branching():
    def branch(op):
        return helper.make_graph([node(op, "x", f"{op}1"), node(op, f"{op}1", op)], op, [], [ValueInfoProto(name=op)])

    feeds = {"x": X, "flag": np.array(True)}
    nodes = [node("If", "flag", "chosen", then_branch=branch("Neg"), else_branch=branch("Abs")), node("Neg", "chosen")]
    return make_model(nodes, feeds), feeds


def test_subgraph_nodes_are_indented(capsys):
    lines = printed(capsys, 1, *branching())[2:]
    assert [line.split(" '")[0] for line in lines] == ["0: If", "    0: Neg", "    1: Neg", "1: Neg"]


def test_the_environment_is_read_at_each_call(capsys, monkeypatch):
    run = onnxops.load(MODEL)
    monkeypatch.setenv("DEBUGONNX", "1")
    run.arrays(FEEDS)
    assert len(capsys.readouterr().out.splitlines()) == 5
    monkeypatch.delenv("DEBUGONNX")
    for limit, name in [(0, "sum"), (1, "square"), (2, "y"), (99, "y")]:
        monkeypatch.setenv("ONNXLIMIT", str(limit))
        assert list(run.arrays(FEEDS)) == [name]
    assert capsys.readouterr().out == ""


def test_the_limit_does_not_count_subgraph_nodes(monkeypatch):
    model, feeds = branching()
    monkeypatch.setenv("ONNXLIMIT", "0")
    assert_same(onnxops.run_onnx(model, feeds)["chosen"].numpy(), X)


def test_the_limit_takes_a_name_and_digits_are_always_an_index(monkeypatch):
    names = ["first", "0", "twice", "twice"]
    model = make_model(
        [node("Neg", f"v{at}", f"v{at + 1}", name=name) for at, name in enumerate(names)], {"v0": X}, ["v4"]
    )
    run = onnxops.load(model)
    for limit, last in ("first", "v1"), ("0", "v1"), ("1", "v2"):
        monkeypatch.setenv("ONNXLIMIT", limit)
        assert list(run.arrays([X])) == [last]
    for limit, why in ("twice", "nodes 2, 3"), ("third", "no node"), ("-1", "no node"):
        monkeypatch.setenv("ONNXLIMIT", limit)
        with pytest.raises(onnxops.InputError, match=why):
            run.arrays([X])


DOUBLING = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[n] x, int64 trips) => (float[n] y) {
        last = Loop(trips, , x) <body = b (int64 i, bool go, float[n] old) => (bool more, float[n] new) {
            more = Identity(go)
            new = Add(old, old) }>
        y = Sqrt(last) }""")
DOUBLING.graph.node[0].name, DOUBLING.graph.node[1].name = "loop", "root"
DOUBLING.graph.node[0].attribute[0].g.node[1].name = "double"


@pytest.mark.parametrize("how", [*PATHS, "tensors"])
def test_a_watcher_gets_every_node_with_values_that_it_may_keep_or_change(how):
    run, steps, x = onnxops.load(DOUBLING, jit=how != "walk", device=DEVICE), [], np.float32([1, 4])

    def watch(step):
        steps.append((step, {name: value.copy() for name, value in step.outputs.items()}))
        for value in step.inputs.values():
            value[...] = 0

    results = run([Tensor(x, device=DEVICE or "CPU") if how == "tensors" else x, np.array(2)], watch=watch)
    assert_same([results["y"].numpy(), x], [np.float32([2, 4]), np.float32([1, 4])])
    assert [(s.index, s.name, s.op, s.path) for s, _ in steps if s.op != "Identity"] == [
        (1, "double", "Add", (("loop", 0),)),
        (1, "double", "Add", (("loop", 1),)),
        (0, "loop", "Loop", ()),
        (1, "root", "Sqrt", ()),
    ]
    assert [s.outputs["new"].tolist() for s, _ in steps if s.op == "Add"] == [[2, 8], [4, 16]]
    assert all(s.seconds > 0 and np.array_equal(s.outputs[name], kept[name]) for s, kept in steps for name in kept)
    assert list(steps[-2][0].inputs) == ["trips", "x"]


@pytest.mark.parametrize(
    "error", [ValueError("mine"), MemoryError(), StopIteration(), onnxops.NodeError("mine")], ids=repr
)
def test_what_a_watcher_raises_reaches_the_caller_as_it_is(error):
    def watch(step):
        raise error

    with pytest.raises(type(error)) as caught:
        onnxops.load(DOUBLING, device=DEVICE).arrays([X, np.array(3)], watch=watch)
    assert caught.value is error


@pytest.mark.skipif(bool(DEVICE), reason="other devices stay on the walk")
def test_on_the_cpu_each_node_runs_by_itself_on_the_engine():
    x, weights = (
        normal(2, 8, 6, 6, dtype=np.float16),
        {"w": normal(8, 8, 3, 3, dtype=np.float16), "big": np.float16([2048])},
    )
    nodes = [
        node("Conv", "x w", "c"),
        node("Add", "c big", "s"),
        node("Sub", "s big", "d"),
        node("Transpose", "d", "t"),
        node("Relu", "t"),
    ]
    run, seen, before = (
        onnxops.load(make_model(nodes, {"x": x}, weights=weights, dynamic=True)),
        {},
        GlobalCounters.kernel_count,
    )
    y = run.arrays([x], watch=lambda step: seen.update(step.outputs))["y"]
    assert GlobalCounters.kernel_count == before and run.report().placement == {"compiled": 4, "host": 1}
    want = by_onnxruntime(make_model(nodes[:1], {"x": x}, ["c"], weights), {"x": x})[0]
    assert seen["c"].dtype == np.float32
    assert_same(seen["c"].astype(np.float16), want, atol=1e-2)
    assert np.array_equal(y, np.maximum(seen["c"] + weights["big"] - weights["big"], 0).T.astype(np.float16))
    run.update_weights({"big": np.float16([0])})
    assert np.array_equal(run.arrays([x], watch=id)["y"], np.maximum(seen["c"], 0).T.astype(np.float16))


def test_dump_saves_the_values_inside_a_loop_and_loses_nothing(tmp_path, capsys):
    save(DOUBLING, model := tmp_path / "m.onnx")
    np.savez(data := tmp_path / "in.npz", x=np.float32([1, 4]), trips=np.array(2))
    command = ["run", str(model), "-i", str(data), "--dump"]
    for folder, only, names in (
        ("all", [], ["x", "trips", "more", "new", "more", "new", "last", "y"]),
        ("some", ["--only", "Add", "--only", "ro*"], ["new", "new", "y"]),
    ):
        assert main([*command, str(tmp_path / folder), *only]) == 0
        index = json.loads((tmp_path / folder / "index.json").read_text())
        assert [entry["name"] for entry in index] == names
        trips = [entry for entry in index if entry["name"] == "new"]
        assert [(entry["path"], np.load(tmp_path / folder / entry["file"]).tolist()) for entry in trips] == [
            ([["loop", 0]], [2, 8]),
            ([["loop", 1]], [4, 16]),
        ]
    assert main([*command, str(tmp_path / "all")]) == 2 and "new or empty folder" in capsys.readouterr().err
    assert main([*command, str(tmp_path / "none"), "--only", "Conv"]) == 2
