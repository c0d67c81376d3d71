"""The tuned kernels, at sizes that cross their tiles and blocks. One plan must serve all of a test's shapes."""

import math

import numpy as np
import pytest
from support import assert_same, by_onnxruntime, check, ints, make_model, node, normal

import onnxops

COMPILED = ["compiled"]


def one_plan(nodes, feeds, outputs=("y",), weights=None, opset=21, rtol=1e-4, atol=1e-4, **options):
    run = check(
        make_model(nodes, feeds[0], outputs, weights, opset, dynamic=True),
        *feeds,
        rtol=rtol,
        atol=atol,
        paths=COMPILED,
        **options,
    )
    report = run.report()
    assert report.compiles == 1 and not any(kernel.name.startswith("tinygrad") for kernel in report.kernels)
    return report


@pytest.mark.parametrize(("k", "n"), [(1, 2), (7, 5), (33, 70), (130, 300), (2100, 275)])
def test_weights_with_a_bias_a_residual_and_an_activation(k, n):
    nodes = [
        node("MatMul", "x w", "p"),
        node("Add", "p b", "q"),
        node("Add", "r q", "s"),
        node("Relu", "s", "t"),
        node("Erf", "t"),
    ]
    feeds = [{"x": normal(m, k), "r": normal(m, n, seed=1)} for m in (13, 1, 2, 3, 4, 5, 6, 7, 47, 260, 0)]
    report = one_plan(nodes, feeds, weights={"w": normal(k, n) / np.float32(math.sqrt(k)), "b": normal(n)})
    assert [kernel.name for kernel in report.kernels] == ["matmul"]


@pytest.mark.parametrize("precision", ["float16", "bfloat16"])
def test_half_precision_weights_are_the_rounded_weights(precision):
    w = normal(70, 300)
    run = onnxops.load(
        make_model([node("MatMul", "x w")], {"x": normal(1, 70)}, weights={"w": w}, dynamic=True), precision=precision
    )
    for x in (normal(m, 70) for m in (*range(1, 14), 20)):
        assert_same(run.arrays([x])["y"], x @ w.astype(precision).astype(np.float32), atol=1e-4)


@pytest.mark.parametrize(("k", "n"), [(1100, 150), (1101, 1930), (1001, 2100)])  # over 8 MB are read in another order
def test_floats_that_fit_16_bits_give_the_same_bits_for_any_number_of_rows(k, n):
    x, w = normal(20, k), normal(k, n)
    run = onnxops.load(make_model([node("MatMul", "x w")], {"x": x}, weights={"w": w}, dynamic=True))
    for stored in ("float16", "bfloat16"):
        narrow = w.astype(stored).astype(np.float32)
        wide = narrow.copy()
        wide[-1, -1] = 1 + 2**-20  # one weight that needs all 32
        run.update_weights({"w": wide})
        want = run.arrays([x])["y"]
        assert_same(want, x @ wide, atol=1e-3)
        assert np.abs(run.arrays([np.eye(1, k, k - 1, np.float32)])["y"][0] - wide[-1]).max() == 0
        run.update_weights({"w": narrow})
        for m in (*range(1, 14), 20):
            assert_same(run.arrays([x[:m]])["y"][:, :-1], want[:m, :-1], rtol=0, atol=0)
    assert run.report().compiles == 1


def test_float64_products_and_softmax_take_any_size():
    def doubles(*shape):
        return np.random.default_rng(shape).standard_normal(shape)

    nodes = [
        node("Gemm", "x w b", "h"),
        node("Tanh", "h", "t"),
        node("Softmax", "t", "y"),
        node("Transpose", "t", "columns"),
        node("MatMul", "t columns", "gram"),
        node("MatMul", "columns t", "z"),
    ]
    feeds = [{"x": doubles(m, 2100) / 50} for m in (13, 1, 2, 3, 5, 7, 50)]
    weights = {"w": doubles(2100, 75), "b": doubles(75)}
    one_plan(nodes, feeds, ["y", "gram", "z"], weights, rtol=1e-12, atol=1e-12)


def test_float64_activations_are_within_a_few_units_in_the_last_place():
    sizes = np.concatenate([np.geomspace(1e-300, 800, 3000), np.linspace(0, 750, 9001), [709.78, np.inf, np.nan]])
    x = np.concatenate([sizes, -sizes])
    with np.errstate(over="ignore"):
        wanted = {"Exp": np.exp(x), "Tanh": np.tanh(x), "Elu": np.where(x < 0, np.expm1(x), x)}
        wanted["Sigmoid"] = 1 / (1 + np.exp(-x))
    got = onnxops.load(make_model([node(op, "x", op) for op in wanted], {"x": x}, list(wanted))).arrays([x])
    for op, want in wanted.items():
        assert_same(got[op], want, rtol=1e-15, atol=1e-308, what=op)


@pytest.mark.parametrize("transposed", [False, True])
def test_batched_products(transposed):
    nodes = [node("Transpose", "b", "t", perm=[0, 1, 3, 2] if transposed else [0, 1, 2, 3]), node("MatMul", "a t")]
    feeds = [
        {"a": normal(2, heads, m, k), "b": normal(2, heads, *((n, k) if transposed else (k, n)))}
        for heads, m, k, n in [(3, 9, 10, 11), (1, 1, 67, 35), (5, 3, 8, 64), (2, 70, 1100, 90), (9, 4, 1, 1)]
    ]
    one_plan(nodes, feeds, atol=1e-3)


def test_attention_with_grouped_heads_and_rows_that_are_all_masked():
    def repeated(name):
        return [
            node("Unsqueeze", f"{name} two", f"{name}1"),
            node("Expand", f"{name}1 groups", f"{name}2"),
            node("Reshape", f"{name}2 heads", f"{name}3"),
        ]

    nodes = [
        *repeated("k"),
        *repeated("v"),
        node("Transpose", "k3", "kt", perm=[0, 1, 3, 2]),
        node("Transpose", "q", "qt", perm=[0, 2, 1, 3]),
        node("MatMul", "qt kt", "s"),
        node("Mul", "s scale", "s1"),
        node("Add", "s1 mask", "s2"),
        node("Softmax", "s2", "p"),
        node("IsNaN", "p", "nan"),
        node("Where", "nan zero p", "p1"),
        node("MatMul", "p1 v3", "o"),
        node("Transpose", "o", perm=[0, 2, 1, 3]),
    ]
    weights = {
        "two": ints(2),
        "groups": ints(1, 1, 3, 1, 1),
        "heads": ints(0, 6, -1, 20),
        "scale": np.array(0.2, np.float32),
        "zero": np.array(0, np.float32),
    }
    feeds = []
    for batch, new, old in [(2, 5, 9), (1, 1, 70), (1, 53, 53), (3, 2, 1), (1, 13, 700)]:
        mask = np.where(normal(batch, 1, new, old) > 1, -np.inf, 0).astype(np.float32)
        mask[-1, 0, -1] = -np.inf
        feeds.append(
            {
                "q": normal(batch, new, 6, 20),
                "k": normal(batch, 2, old, 20),
                "mask": mask,
                "v": normal(batch, 2, old, 20, seed=1),
            }
        )
    model = make_model(nodes, feeds[0], weights=weights)
    for info, names in zip(model.graph.input, ["bq..", "b.k.", "b.qk", "b.k."]):
        for dim, name in zip(info.type.tensor_type.shape.dim, names):
            if name != ".":
                dim.dim_param = name
    report = check(model, *feeds, paths=COMPILED).report()
    assert (report.compiles, [kernel.name for kernel in report.kernels]) == (1, ["attention"])


FUNCTIONS = {
    "Exp": np.exp,
    "Log": np.log,
    "Tanh": np.tanh,
    "Sin": np.sin,
    "Cos": np.cos,
    "Erf": np.vectorize(math.erf),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Softplus": lambda x: np.logaddexp(0, x),
}


def test_vector_functions_are_within_a_few_units_in_the_last_place():
    bits = np.random.default_rng(0).integers(2**32, size=40_000, dtype=np.uint32).view(np.float32)
    x = np.concatenate([bits, normal(40_000) * 5, [0, -0.0, np.inf, -np.inf, np.nan, 88.7, -103]], dtype=np.float32)
    got = onnxops.load(make_model([node(op, "x", op) for op in FUNCTIONS], {"x": x}, FUNCTIONS)).arrays([x])
    for op, function in FUNCTIONS.items():
        with np.errstate(all="ignore"):
            want = function(x.astype(np.float64)).astype(np.float32)
        assert_same(got[op], want, 5e-7, 1e-9 if op in ("Sin", "Cos") else 2e-38, op)


def test_every_float16_survives_a_round_trip_and_halves_round_to_even():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        between = np.concatenate([(halves[:-1].astype(np.float32) + halves[1:]) / 2, normal(999) * 1e5])
        want = [halves.astype(np.float32), between.astype(np.float16)]
    feeds = {"a": halves, "b": between}
    check(
        make_model([node("Cast", "a", "y", to=1), node("Cast", "b", "z", to=10)], feeds, "yz"),
        feeds,
        oracle=want,
        rtol=0,
        atol=0,
        paths=COMPILED,
    )


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_work_along_an_axis(axis):
    ops = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp"]
    nodes = [
        *(node(op, "x axes", op) for op in ops),
        node("CumSum", "x axis", "CumSum"),
        *(node(op, "x", op, axis=axis) for op in ["ArgMin", "Softmax", "LogSoftmax"]),
        node("TopK", "x k", "TopK places", axis=axis),
    ]
    feeds = [{"x": normal(*shape)} for shape in [(3, 4, 5), (2, 2, 2), (300, 2, 9), (2, 700, 3), (5, 3, 2500)]]
    one_plan(
        nodes,
        feeds,
        [name for made in nodes for name in made.output],
        atol=1e-3,
        weights={"axes": ints(axis), "axis": np.array(axis), "k": ints(2)},
    )


def test_norms_across_rows_and_along_them():
    nodes = [
        node("Transpose", "x", "t", perm=[0, 2, 1]),
        node("InstanceNormalization", "t s b", "y"),
        node("LayerNormalization", "x s b", "z"),
    ]
    feeds = [{"x": normal(batch, length, 300) + 50} for batch, length in [(2, 9), (1, 64), (3, 333)]]
    one_plan(nodes, feeds, "yz", {"s": normal(300), "b": normal(300, seed=1)}, atol=1e-3)


@pytest.mark.parametrize(
    ("op", "gates", "attrs"), [("LSTM", 4, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1})]
)
@pytest.mark.parametrize("hidden", [5, 260])
def test_recurrent_layers_whose_last_states_go_unused(op, gates, attrs, hidden):
    scale = np.float32(hidden**-0.5)
    weights = {
        "w": normal(2, gates * hidden, 7),
        "r": normal(2, gates * hidden, hidden) * scale,
        "b": normal(2, 2 * gates * hidden),
    }
    feeds = [
        {
            "x": normal(steps, batch, 7),
            "h": normal(2, batch, hidden),
            "lengths": np.random.default_rng(0).integers(1, steps + 1, batch, np.int32),
        }
        for steps, batch in [(4, 3), (9, 1), (1, 2), (3, 29)]
    ]
    one_plan(
        [node(op, "x w r b lengths h", hidden_size=hidden, direction="bidirectional", **attrs)], feeds, weights=weights
    )


def test_pads_gathers_and_scatters():
    nodes = [
        *(node("Pad", "x pads", mode, mode=mode) for mode in ["constant", "edge", "reflect", "wrap"]),
        node("Gather", "x at", "rows", axis=1),
        node("Unsqueeze", "at last", "tuples"),
        node("GatherND", "x tuples", "picked"),
        node("ScatterND", "x tuples picked", "summed", reduction="add"),
        node("Einsum", "x x", "gram", equation="ij,kj->ik"),
        node("Trilu", "x", "lower", upper=0),
    ]
    feeds = [
        {"x": normal(*shape), "at": ints(*at)}
        for shape, at in [((4, 5), [0, -1, 0]), ((70, 3), [2]), ((3, 90), [1, -3])]
    ]
    outputs = [made.output[0] for made in nodes]
    model = make_model(nodes, feeds[0], outputs, {"pads": ints(2, 1, 1, 2), "last": ints(1)}, dynamic=True)
    assert check(model, *feeds, atol=1e-4, paths=COMPILED).report().compiles == 1


def test_the_bits_do_not_depend_on_the_thread_count():
    nodes = [
        node("MatMul", "x w", "p"),
        node("Transpose", "p", "t", perm=[0, 2, 1]),
        node("MatMul", "p t", "s"),
        node("Softmax", "s", "a"),
        node("MatMul", "a p", "o"),
        node("Gelu", "o", "g"),
        node("ReduceSum", "g"),
    ]
    feeds = {"x": normal(3, 100, 1100) / 30}
    model = make_model(nodes, feeds, "gy", {"w": normal(1100, 200)}, dynamic=True)
    assert_same(list(onnxops.load(model).arrays(feeds).values()), by_onnxruntime(model, feeds), 1e-3, 1e-3)
    for x in (feeds["x"], feeds["x"][:1, :1]):
        first, *others = (list(onnxops.load(model, threads=threads).arrays([x]).values()) for threads in (1, 2, 5))
        for other in others:
            assert_same(other, first, 0, 0)
