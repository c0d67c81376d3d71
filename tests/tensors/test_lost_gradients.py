"""A gradient through a call on Tensors is right, or an error that names the node."""

import numpy as np
import onnx.parser
import pytest
from support import DEVICE, assert_same, normal
from tinygrad import Tensor, TinyJit

import onnxops

X, W = normal(2, 3), np.float32([[1, 2, 3], [4, 5, 6]])
FLOAT8 = "e = Cast<to=17>(%s)  %s = Cast<to=1>(e)"
LOOP = """y = Loop(two, "", x) <body = b (int64 i, bool go, float[2, 3] a) => (bool again, float[2, 3] c) {
    again = Identity(go)  %s }>"""
TREE = """%s = ai.onnx.ml.TreeEnsembleRegressor<n_targets = 1, nodes_treeids = [0, 0, 0], nodes_nodeids = [0, 1, 2],
    nodes_featureids = [0, 0, 0], nodes_modes = ["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values = [0.0, 0.0, 0.0],
    nodes_truenodeids = [1, 0, 0], nodes_falsenodeids = [2, 0, 0], target_treeids = [0, 0], target_nodeids = [1, 2],
    target_ids = [0, 0], target_weights = [1.0, 2.0]>(x)"""


def load(body, **options):
    text = f"""<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]>
        g (float[2, 3] x) => (float[] y)
        <float step = {{0.1}}, int64 two = {{2}}, float[2] scales = {{1, 2}}, float[2, 3] w = {{1, 2, 3, 4, 5, 6}}>
        {{ {body} }}"""
    return onnxops.load(onnx.parser.parse_model(text), device=DEVICE, **options)


def tensor(array=X):
    return Tensor(array, device=DEVICE or "CPU")


LOST = [
    ("Cast", FLOAT8 % ("x", "y")),
    ("Cast", "a = Exp(x)" + FLOAT8 % ("a", "f") + "g = Neg(f)  y = Add(g, x)"),
    ("Cast", FLOAT8 % ("x", "f") + "s = SequenceConstruct(f, x)  y = ConcatFromSequence<axis=0>(s)"),
    ("Cast", LOOP % (FLOAT8 % ("a", "c"))),
    ("Cast", "s = Cast<to=8>(x)  y = Cast<to=1>(s)"),
    ("TreeEnsembleRegressor", TREE % "y"),
    ("QuantizeLinear", "q = QuantizeLinear(x, step)  t = Transpose(q)  y = DequantizeLinear(t, step)"),
    ("Range", "a = ReduceMin<keepdims=0>(x)  b = ReduceMax<keepdims=0>(x)  y = Range(a, b, step)"),
]


@pytest.mark.parametrize("op, body", LOST, ids=range(len(LOST)))
def test_a_lost_gradient_is_an_error_that_names_the_node(op, body):
    run, x = load(body), tensor()
    loss = run([x])["y"].sum()
    x.realize()  # tinygrad now rebuilds every graph that holds it
    for differentiate in loss.backward, lambda: loss.gradient(x):
        with pytest.raises(onnxops.UnsupportedError, match=rf"no gradient through node .*\({op}\)"):
            differentiate()
    assert_same(run([x])["y"].numpy(), run.arrays([X])["y"])


def test_a_gradient_is_lost_through_a_frozen_model_and_through_two_models():
    x, host = tensor(), load(FLOAT8 % ("x", "y"))
    for y in host.frozen([x])["y"], load("y = Neg(x)")([host([x * 2])["y"]])["y"]:
        with pytest.raises(onnxops.UnsupportedError, match=r"\(Cast\)"):
            y.sum().gradient(x)


RIGHT = {
    "i = Cast<to=7>(x)  f = Cast<to=1>(i)  y = Mul(x, f)": np.trunc(X),
    FLOAT8 % ("x", "f") + "c = Greater(f, step)  g = Cast<to=1>(c)  y = Mul(x, g)": np.float32(X > 0.1),
    FLOAT8 % ("x", "f") + "g = Floor(f)  y = Add(x, g)": np.ones_like(X),
    "a = Less(x, w)  b = Less(step, x)  c = And(a, b)  f = Cast<to=1>(c)  y = Mul(x, f)": np.float32(
        (X < W) & (X > 0.1)
    ),
    FLOAT8 % ("w", "f") + "y = Mul(x, f)": W,
    "q = QuantizeLinear(w, step)  d = DequantizeLinear(q, step)  y = Mul(x, d)": W,
    'y = Resize(x, "", scales)': np.full_like(X, 2),
}


@pytest.mark.parametrize("body", RIGHT, ids=range(len(RIGHT)))
def test_a_gap_that_the_gradient_does_not_need_is_no_error(body):
    run, x = load(body), tensor()
    run([x])["y"].sum().backward()
    assert_same(x.grad.numpy(), RIGHT[body])
    assert "Less" in body or run.weights["w"].grad is None


def test_a_weight_after_a_host_op_is_trained():
    run, x = load(FLOAT8 % ("x", "f") + "y = Mul(f, w)"), tensor(W)
    assert_same(run([x])["y"].sum().gradient(w := run.weights["w"])[0].numpy(), W)
    run([x.detach()])["y"].sum().backward()
    run([x.is_param_(False)])["y"].sum().backward()
    assert_same(w.grad.numpy(), 2 * W)
    assert x.grad is None


def test_a_weight_before_a_host_op_is_refused():
    run = load(FLOAT8 % ("w", "f") + "y = Mul(f, x)")
    assert run.weights["w"].is_param
    with pytest.raises(onnxops.UnsupportedError, match=r"\(Cast\)"):
        run([tensor()])["y"].sum().backward()


def test_a_weight_that_is_a_setting_has_no_gradient_and_stops_no_training():
    run = load('p = Mul(x, w)  y = Resize(p, "", scales)')
    weights = dict(run.weights)
    with pytest.raises(onnxops.UnsupportedError, match=r"\(Resize\)"):
        run([tensor()])["y"].sum().gradient(weights["scales"])

    @TinyJit
    def step(x):
        weights["w"].grad = None
        run([x])["y"].sum().backward()
        return weights["w"].grad.realize()

    for scale in range(4):
        assert_same(step(tensor(scale * X).realize()).numpy(), 2 * scale * X)
    assert weights["scales"].grad is None


def test_a_weight_that_a_condition_is_computed_from_gets_its_gradient():
    run = load("""p = Mul(x, w)  s = ReduceSum<keepdims=0>(p)  c = Greater(s, step)
        y = If(c) <then_branch = t () => (float[] a) { a = Identity(p) },
                   else_branch = f () => (float[] b) { b = Neg(p) }>""")
    run([tensor(W)])["y"].sum().backward()
    assert_same(run.weights["w"].grad.numpy(), W)


@pytest.mark.parametrize(
    "function", [lambda x: (x + 1).contiguous().realize(), Tensor.detach, lambda x: tensor(x.numpy())]
)
def test_a_custom_op_that_cuts_the_graph_is_refused(function):
    x = tensor()
    with pytest.raises(onnxops.UnsupportedError, match=r"\(Abs\)"):
        load("e = Exp(x)  y = Abs(e)", ops={"Abs": function})([x])["y"].sum().gradient(x)


def test_the_result_of_a_call_on_arrays_is_a_constant_only_beside_a_call_on_tensors():
    run = load("y = Mul(x, w)")
    teacher = run([X])["y"]
    with pytest.raises(onnxops.UnsupportedError, match="call on arrays"):
        teacher.sum().gradient(run.weights["w"])
    assert_same((run([tensor()])["y"] * teacher).sum().gradient(run.weights["w"])[0].numpy(), X * X * W)
