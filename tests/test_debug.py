import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from support import assert_same, ints, make_model, node, normal
from tinygrad import GlobalCounters, Tensor

import onnxops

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
    run = onnxops.load(make_model(nodes, {"x": normal(64, 64)}), device="CPU")
    before = GlobalCounters.global_ops
    run([given(normal(64, 64))], debug=4)
    assert 1 <= (GlobalCounters.global_ops - before) / (2 * 64**3) < 1.5


def test_a_shape_that_is_read_from_the_device_is_a_cache_miss(capsys):
    feeds = {"x": X, "sizes": ints(4, 0)}
    model = make_model([node("Relu", "sizes", "shape"), node("Reshape", "x shape", allowzero=1)], feeds, dynamic=True)
    run = onnxops.load(model, ops={"Relu": lambda x: x + 0})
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
