"""When a plan is reused, when it is not, and how a graph is cut where Python must step in."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from support import check, ints, make_model, node, normal

import onnxops

COMPILED = ["compiled"]


def compiled(nodes, feeds, outputs=("y",), weights=None):
    return check(make_model(nodes, feeds[0], outputs, weights, dynamic=True), *feeds, paths=COMPILED).report()


def test_shape_arithmetic_launches_no_kernel():
    nodes = [
        node("Shape", "x", "s"),
        node("Gather", "s first", "n"),
        node("Mul", "n two", "twice"),
        node("Concat", "twice rest", "shape", axis=0),
        node("Relu", "x", "r"),
        node("Reshape", "r shape"),
    ]
    report = compiled(
        nodes,
        [{"x": normal(n, 4, m)} for n, m in [(1, 1), (3, 5), (2, 2)]],
        weights={"first": ints(0), "two": ints(2), "rest": ints(-1)},
    )
    assert (report.compiles, len(report.kernels)) == (1, 1)


def test_the_values_of_shape_like_inputs_are_variables():
    feeds = [
        {"x": normal(40, 3), "start": ints(start), "end": ints(start + size)}
        for start, size in [(1, 4), (7, 30), (2, 1)]
    ]
    assert compiled([node("Slice", "x start end", "s"), node("Exp", "s")], feeds).compiles == 1


def test_dims_that_were_equal_by_chance_are_guarded():
    shapes = [
        ((3, 3), (3, 3)),
        ((3, 1), (3, 3)),
        ((1, 1), (1, 1)),
        ((2, 5), (1, 5)),
        ((0, 5), (1, 1)),
        ((4, 4), (4, 4)),
    ]
    compiled([node("Add", "a b")], [{"a": normal(*a), "b": normal(*b, seed=1)} for a, b in shapes])


def test_a_size_that_depends_on_data_stays_in_the_one_plan():
    nodes = [
        node("Greater", "x zero", "positive"),
        node("NonZero", "positive", "places"),
        node("Transpose", "places", "at"),
        node("GatherND", "x at", "kept"),
        node("Sqrt", "kept"),
    ]
    report = compiled(nodes, [{"x": normal(n, 7)} for n in (5, 9, 30)], weights={"zero": np.zeros((), np.float32)})
    assert (report.compiles, report.placement) == (1, {"compiled": 5})


def test_a_branch_gets_the_same_fusions():
    def body(name, activation):
        nodes = [node("MatMul", "x w", f"{name}p"), node(activation, f"{name}p", name)]
        return helper.make_graph(nodes, name, [], [ValueInfoProto(name=name)])

    nodes = [
        node("Equal", "rate high", "fast"),
        node("If", "fast", then_branch=body("a", "Relu"), else_branch=body("b", "Tanh")),
    ]
    feeds = [{"x": normal(n, 8), "rate": np.array(rate)} for n, rate in [(2, 16), (3, 8), (5, 16), (1, 4)]]
    report = compiled(nodes, feeds, weights={"w": normal(8, 8), "high": np.array(16)})
    assert (report.compiles, [kernel.ops for kernel in report.kernels]) == (2, [("MatMul", "Tanh")])


def test_a_stream_of_shapes_stops_compiling_for_an_op_without_a_kernel():
    feeds = [{"x": np.eye(n, dtype=np.int64) + n} for n in range(2, 10)]
    assert compiled([node("MatMul", "x x")], feeds).compiles <= 4


def test_a_stream_of_shapes_stops_as_soon_for_a_series_of_such_ops():
    nodes = [node("MatMul", f"v{i} w", f"v{i + 1}") for i in range(6)]
    feeds = [{"v0": np.arange(3 * n).reshape(n, 3)} for n in range(2, 12)]
    assert compiled(nodes, feeds, ["v6"], {"w": np.arange(9).reshape(3, 3)}).compiles <= 4


@pytest.mark.parametrize(
    ("op", "opset", "mode"), [("Upsample", 9, "nearest"), ("Resize", 10, "linear"), ("Resize", 19, "cubic")]
)
def test_scales_that_are_computed_from_shapes_are_variables(op, opset, mode):
    nodes = [
        node("Shape", "x", "s"),
        node("Cast", "s", "size", to=1),
        node("Div", "goal size", "scales"),
        node(op, ["x", *[""] * (opset > 10), "scales"], mode=mode),
    ]
    feeds = [{"x": normal(1, 2, *sizes)} for sizes in [(3, 5), (7, 9), (11, 4), (13, 17), (19, 21), (10, 10), (5, 14)]]
    model = make_model(nodes, feeds[0], weights={"goal": np.float32([1, 2, 23, 41])}, opset=opset, dynamic=True)
    assert check(model, *feeds, paths=COMPILED, atol=1e-4).report().compiles == 1


def test_variable_scales_are_guarded():
    feeds = [
        {"x": normal(1, 1, 10, 10), "scales": np.float32([1, 1, *scales])}
        for scales in [(2, 2), (0.7, 1.3), (1, 3), (0.3, 1), (1.7, 0.9)]
    ]
    run = check(make_model([node("Resize", "x scales")], feeds[0], opset=10), *feeds, paths=COMPILED)
    for wrong in (np.nan, np.inf, 0, -1):
        with pytest.raises(onnxops.NodeError, match="scales"):
            run.arrays(feeds[0] | {"scales": np.float32([1, 1, 2, wrong])})


def test_a_stream_of_shapes_stops_compiling_for_a_resize_by_tables():
    feeds = [{"x": normal(1, 2, n, 9)} for n in range(5, 14)]
    resize = node("Resize", ["x", "", "", "sizes"], mode="linear", antialias=1)
    assert compiled([resize], feeds, weights={"sizes": ints(1, 2, 4, 4)}).compiles <= 4


def on_images(dtype=np.float32, channels=3):
    return lambda n: {"x": (normal(n - 2, channels, n, n + 3) * 2).round().astype(dtype)}  # with many ties


POOL = {"kernel_shape": [3, 2], "strides": [2, 2]}
STREAMS = {
    "celu": ([node("Celu", "x", alpha=0.7)], on_images()),
    "shrink": ([node("Shrink", "x", bias=0.3, lambd=1.0)], on_images()),
    "hardmax": ([node("Hardmax", "x", axis=2)], on_images()),
    "double softmax": ([node("Softmax", "x", "p", axis=2), node("LogSoftmax", "x")], on_images(np.float64)),
    "double norm": (
        [node("LayerNormalization", "x w", axis=1)],
        lambda n: {"x": normal(n, 3, dtype=np.float64), "w": normal(3, dtype=np.float64)},
    ),
    "statistics": (
        [node("LayerNormalization", "x w", "y mean inverse")],
        lambda n: {"x": normal(n, 3), "w": normal(3)},
    ),
    "broadcast einsum": (
        [node("Einsum", "x w", equation="bij,bjk->bik")],
        lambda n: {"x": normal(n, 2, n + 1), "w": normal(1, n + 1, 2)},
    ),
    "float one-hot": (
        [node("OneHot", "x depth values")],
        lambda n: {"x": np.float32([0, 2, -1] * n), "depth": np.float32([5]), "values": np.float32([2, 5])},
    ),
    "pool indices": ([node("MaxPool", "x", "y at", pads=[1, 1, 1, 0], ceil_mode=1, **POOL)], on_images(channels=16)),
    "pool columns": ([node("MaxPool", "x", "y at", storage_order=1, dilations=[1, 2], **POOL)], on_images(np.int8)),
    "unpool": (
        [node("MaxPool", "x", "p at", **POOL), node("MaxUnpool", "p at", **POOL)],
        lambda n: {"x": normal(n, 2, 2 * n + 1, 2 * n)},
    ),
    "col2im": (
        [node("Col2Im", "x image block", pads=[1, 0, 2, 1], strides=[1, 2], dilations=[2, 1])],
        lambda n: {"x": normal(n, 12, (n + 1) * n), "image": ints(n, 2 * n), "block": ints(2, 3)},
    ),
    **{
        f"grid {rank} {corners}": (
            [node("AffineGrid", "x size", align_corners=corners)],
            lambda n, rank=rank: {"x": normal(n, rank, rank + 1), "size": ints(n, 2, *range(n, n + rank))},
        )
        for rank, corners in [(2, 0), (3, 1)]
    },
    "features": (
        [node("ArrayFeatureExtractor", "x at", domain="ai.onnx.ml")],
        lambda n: {"x": normal(n + 4), "at": np.arange(n)[::-1, None].copy()},
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_one_plan_serves_a_stream_of_shapes(name):
    nodes, feed = STREAMS[name]
    feeds, outputs = [feed(n) for n in (4, 5, 6, 7, 9)], [name for one in nodes for name in one.output]
    model = make_model(nodes, feeds[0], outputs, opset={"": 21}, dynamic=True)
    assert check(model, *feeds, paths=COMPILED).report().compiles <= 2


def test_a_fault_in_a_fused_kernel_names_its_node_and_spares_the_model():
    nodes = [node("Gather", "table at", "rows", name="lookup"), node("Div", "rows by", name="ratio")]
    feeds = {"at": ints(0, -3), "by": ints(1, -1)}
    run = onnxops.load(make_model(nodes, feeds, weights={"table": ints(-(2**63), 5, 6)}))
    for wrong, name in [({"at": ints(0, 3)}, "lookup"), ({"at": ints(-4, 0)}, "lookup"), ({"by": ints(1, 0)}, "ratio")]:
        with pytest.raises(onnxops.NodeError, match=name):
            run.arrays(feeds | wrong)
    assert run.arrays(feeds)["y"].tolist() == [-(2**63), -(2**63)]


def test_a_spelled_out_log_softmax_keeps_a_small_probability():
    nodes = [
        node("ReduceMax", "x axes", "peak"),
        node("Sub", "x peak", "d"),
        node("Exp", "d", "e"),
        node("ReduceSum", "e axes", "sum"),
        node("Log", "sum", "log"),
        node("Sub", "d log"),
    ]
    feeds = {"x": np.array([[0, -30]], np.float32)}
    check(
        make_model(nodes, feeds, weights={"axes": ints(1)}),
        feeds,
        oracle=[np.array([[-np.exp(-30), -30]], np.float32)],
        rtol=1e-5,
        atol=0,
        paths=COMPILED,
    )


def test_a_long_run_of_host_nodes_takes_few_stages():
    words = np.array([["a", "b", "c"]], object)
    nodes = [node("Transpose", f"v{i}", f"v{i + 1}") for i in range(2001)]
    run = onnxops.load(make_model(nodes, {"v0": words}, ["v2001"]))
    assert run.arrays([words])["v2001"].tolist() == words.T.tolist()
    assert run.report().placement == {"host": 2001} and len(run._instance.shared.code.plans()) < 20


@pytest.mark.parametrize("reader", ["later stage", "loop body"])
def test_an_update_that_reshapes_a_folded_value_reaches_all_its_readers(reader):
    inner = [node("Shape", "part", "size"), node("Reshape", "part size", "same"), node("Add", "x same", "sum")]
    body = helper.make_graph(
        inner,
        "body",
        [ValueInfoProto(name=name) for name in ("i", "go")],
        [ValueInfoProto(name=name) for name in ("go", "sum")],
    )
    nodes = {
        "later stage": [node("Unique", "x", "u"), node("Add", "u part")],
        "loop body": [node("Loop", ["once", ""], body=body)],
    }[reader]
    feeds, weights = {"x": normal(1)}, {"w": normal(9), "start": ints(0), "end": ints(8), "once": np.array(1)}
    run = onnxops.load(make_model([node("Slice", "w start end", "part"), *nodes], feeds, weights=weights))
    for end in (8, 2, 9, 8):
        run.update_weights({"end": ints(end)})
        assert run.arrays(feeds)["y"].ravel().tolist() == (feeds["x"] + weights["w"][:end]).tolist()


def test_reading_the_shape_of_a_weight_does_not_bake_its_values():
    nodes, feeds = [node("Shape", "w", "s"), node("Reshape", "x s", "r"), node("Add", "r w")], {"x": normal(6)}
    run = onnxops.load(make_model(nodes, feeds, weights={"w": normal(2, 3)}))
    for w in (normal(2, 3), normal(2, 3, seed=1)):
        run.update_weights({"w": w})
        assert run.arrays(feeds)["y"].tolist() == (feeds["x"].reshape(2, 3) + w).tolist()
    assert run.report().compiles == 1


def test_the_longest_steps_take_one_element():
    feeds = [
        {"x": normal(4, 5), "end": ints(end), "step": ints(step)}
        for end, step in [(9, 2), (9, 2**63 - 1), (-9, -2), (-9, -(2**63))]
    ]
    model = make_model(
        [node("Slice", "x start end axis step")], feeds[0], weights={"start": ints(2), "axis": ints(0)}, dynamic=True
    )
    check(model, *feeds, oracle=lambda _, feed: [feed["x"][2 :: feed["step"].item()]], paths=COMPILED)


def test_a_concat_of_many_open_sizes_has_a_plan_of_linear_size():
    feeds = [{f"x{i}": normal((i + shift) % 5, 3, seed=i) for i in range(300)} for shift in (0, 1)]
    run = check(make_model([node("Concat", list(feeds[0]), axis=0)], feeds[0], dynamic=True), *feeds, paths=COMPILED)
    assert run.report().compiles == 1 and len(run._instance.shared.code.plans()[0].table.size_program) < 300 * 30


def test_a_long_chain():
    nodes = [node("Neg" if i % 2 else "Add", f"v{i}" if i % 2 else f"v{i} one", f"v{i + 1}") for i in range(4001)]
    compiled(nodes, [{"v0": normal(9)}], ["v4001"], {"one": np.ones((), np.float32)})
