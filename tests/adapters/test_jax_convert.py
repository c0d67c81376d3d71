"""`onnxops.jax.convert` gives a pure function for jit, grad and vmap."""

import pickle

import numpy as np
import pytest
from support import assert_same, by_onnxruntime, normal
from support.frameworks import in_jax
from support.texts import parsed

import onnxops

pytestmark = pytest.mark.embed
CONSTANTS = """int64 many = {40}, int64 endless = {9223372036854775807}, int64[1] zero = {0}, bool yes = {1},
    float limit = {50}, float[3] w = {1.1, 1.2, 1.05}"""
BODY = "<body = b (int64 i, bool go, float[3] a) => (bool again, float[3] c%s) { %s }>"
GROW = "c = Mul(a, w)  s = ReduceSumSquare<keepdims=0>(c)  again = Less(s, limit)"
COUNTED = "again = Identity(go)  f = Cast<to=1>(i)  p = Mul(a, w)  q = Add(p, f)  c = Sin(q)  e = Neg(c)"
CONTROL = {
    "if": """s = ReduceSum<keepdims=0>(x)  z = Sub(s, s)  c = Greater(s, z)
        y = If(c) <then_branch = t () => (float[] a) { a = Mul(x, w) },
                   else_branch = f () => (float[] b) { b = Exp(x) }>""",
    "while": "y = Loop(endless, yes, x) " + BODY % ("", GROW),
    "bounded while": "y = Loop(many, yes, x) " + BODY % ("", GROW),
    "for": 'l, y = Loop(many, "", x) ' + BODY % (", float[3] e", COUNTED),
    "growing": """y = Loop(many, "", x) <body = b (int64 i, bool go, float[N] a) => (bool again, float[M] c) {
        again = Identity(go)  c = Concat<axis=0>(a, w) }>""",
    "scan": """r = Constant<value_ints=[20, 3]>()  xs = Expand(x, r)  t = CumSum(xs, zero)
        l, y = Scan(w, t) <num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[3] a, float[3] item) => (float[3] c, float[3] e) {
            p = Add(a, item)  c = Sin(p)  e = Neg(c) }>""",
}


@pytest.fixture
def jax():
    import jax

    return jax


def model_of(body, signature="(float[3] x) => (float[] y)"):
    return parsed(signature, body, CONSTANTS)


@pytest.mark.parametrize("name", CONTROL)
def test_control_flow_under_jit_vmap_and_grad(jax, name):
    model, xs = model_of(CONTROL[name]), np.float32([[1, 2, -1], [-1, -2, 0.5]])
    apply, params = onnxops.jax.convert(model)
    want = [by_onnxruntime(model, {"x": x})[0] for x in xs]
    assert_same(list(np.asarray(jax.jit(jax.vmap(lambda x: apply(params, [x])["y"]))(xs))), want, atol=1e-4)
    if name != "while":  # JAX has no gradient for a loop with no bound
        gradient = jax.grad(lambda params, x: apply(params, {"x": x})["y"].sum())
        assert_same(np.asarray(jax.jit(gradient)(params, xs[0])["w"]), gradient(params, xs[0])["w"], 1e-3, 1e-3)


def test_long_loops_and_recurrences_are_not_unrolled(jax):
    weights = {"a": normal(1, 8, 3), "r": normal(1, 8, 2)}
    lstm = parsed("(float[50, 1, 3] x) => (float[] y)", "y = LSTM<hidden_size=2>(x, a, r)", weights=weights)
    for model, x in (model_of(CONTROL["for"]), normal(3)), (lstm, normal(50, 1, 3)):
        apply, params = onnxops.jax.convert(model)
        assert len(jax.make_jaxpr(apply)(params, [x]).eqns) < 40
        assert_same(in_jax(model, jax.jit, x64=False)([x]), by_onnxruntime(model, {"x": x}), atol=1e-4)


@pytest.mark.parametrize(
    ("op", "body"),
    [
        ("NonZero", "n = NonZero(x)  y = Cast<to=1>(n)"),
        ("Loop", "l, y = Loop(many, yes, x) " + BODY % (", float[3] e", GROW + "  e = Neg(c)")),
        ("If", CONTROL["if"].replace("Exp(x)", "Concat<axis=0>(x, x)")),
    ],
)
def test_what_cannot_be_traced_names_its_node(jax, op, body):
    model, x = model_of(body), np.float32([1, 0, 2])
    assert_same(in_jax(model)([x]), by_onnxruntime(model, {"x": x}))
    with pytest.raises(onnxops.UnsupportedError, match=rf"node '.' \({op}\)"):
        in_jax(model, jax.jit)([x])


LOOK_UP = "(int64[1] k) => (float[] y)"


@pytest.mark.parametrize(
    "body",
    [
        "y = Gather(w, k)",
        "y = Loop(many, yes, w) " + BODY % ("", "again = Identity(go)  g = Gather(w, k)  c = Max(a, g)"),
    ],
)
def test_a_bad_index_gives_nan_or_an_error(jax, body):
    apply, params = onnxops.jax.convert(model_of(body, LOOK_UP))
    with pytest.raises(onnxops.NodeError, match="index 3 is out of range"):
        apply(params, {"k": np.array([3])})
    good, bad = jax.jit(jax.vmap(lambda k: apply(params, [k])["y"]))(np.array([[-1], [3]]))
    assert np.isfinite(good).all() and np.isnan(bad).all()
    gradients = jax.jit(jax.grad(lambda params, k: apply(params, [k])["y"].sum()))(params, np.array([3]))
    assert np.isnan(gradients["w"]).any()


def test_a_bad_index_is_an_error_if_the_result_cannot_be_nan(jax):
    apply, params = onnxops.jax.convert(model_of("g = Gather(w, k)  y = ArgMax(g)", "(int64[2] k) => (int64[] y)"))
    run = jax.jit(jax.vmap(lambda k: apply(params, [k])["y"]))
    assert run(np.array([[0, 1], [1, 2]])).tolist() == [[1], [0]]
    with pytest.raises(Exception, match="index out of range"):
        run(np.array([[0, 1], [1, 3]])).tolist()


def test_integers_that_32_bits_cannot_hold_are_refused(jax):
    apply, params = onnxops.jax.convert(model_of("y = Min(k, endless)", "(int64[1] k) => (int64[] y)"))
    assert apply(params, [np.array([7])])["y"].tolist() == [7]
    for big in np.array([2**32 + 1]), [2**32 + 1]:
        with pytest.raises(onnxops.InputError, match="jax_enable_x64"):
            apply(params, [big])


def test_random_ops_need_a_key_and_follow_it(jax):
    body = "l, y = Loop(many, yes, x) " + BODY % (
        ", float[3] e",
        "again = Identity(go)  c = Abs(a)  e = RandomNormalLike(a)",
    )
    apply, params = onnxops.jax.convert(model_of(body))
    first, again, other = (jax.jit(apply)(params, [normal(3)], key=jax.random.key(seed))["y"] for seed in (0, 0, 1))
    assert (first == again).all() and (first != other).all() and len(np.unique(first)) == first.size
    with pytest.raises(onnxops.InputError, match=r"\(RandomNormalLike\).*key"):
        apply(params, [normal(3)])


def test_trained_parameters_go_back_into_the_model(jax):
    model, x = model_of("h = my.Twice(x)  y = Mul(h, w)"), normal(3)
    apply, params = onnxops.jax.convert(model, outputs=["y", "h"], ops={"Twice": lambda x: jax.numpy.multiply(x, 2)})
    gradients = jax.grad(lambda params: apply(params, [x])["y"].sum())(params)
    run = onnxops.load(model, ops={"Twice": lambda x: x * 2})
    run.update_weights(jax.tree.map(lambda old, gradient: old - gradient, params, gradients))
    assert_same(run.arrays([x])["y"], 2 * x * (np.float32([1.1, 1.2, 1.05]) - 2 * x))
    with pytest.raises(onnxops.UnsupportedError, match="Twice"):
        onnxops.jax.convert(run)
    for wrong in {}, params | {"w": normal(1)}:
        with pytest.raises(onnxops.InputError, match="'w'"):
            apply(wrong, [x])


def test_a_lost_gradient_is_an_error(jax):
    apply, params = onnxops.jax.convert(model_of("q = QuantizeLinear(x, limit)  d = Cast<to=1>(q)  y = Mul(d, w)"))
    total, x = jax.jit(lambda params, x: apply(params, [x])["y"].sum()), np.float32([50, 100, 150])
    assert jax.grad(total)(params, x)["w"].tolist() == [1, 2, 3]
    with pytest.raises(onnxops.UnsupportedError, match=r"\(QuantizeLinear\)"):
        jax.grad(total, 1)(params, x)


def test_a_gradient_that_is_lost_in_a_loop_is_an_error(jax):
    body = """first = Cast<to=2>(w)  q = Loop(many, "", first) <body = b (int64 i, bool go, uint8[3] a) =>
        (bool again, uint8[3] c) { again = Identity(go)  c = QuantizeLinear(x, limit) }>  y = Cast<to=1>(q)"""
    apply, params = onnxops.jax.convert(model_of(body))
    for wrap in jax.jit, lambda function: function:
        with pytest.raises(onnxops.UnsupportedError, match=r"\(Loop\)"):
            wrap(jax.grad(lambda x: apply(params, [x])["y"].sum()))(normal(3))


def test_the_model_follows_the_type_of_its_params(jax):
    model, x = model_of("c = Constant<value_float=2.0>()  h = Mul(x, c)  y = Add(h, w)"), normal(3)
    apply, params = pickle.loads(pickle.dumps(onnxops.jax.convert(model)))
    y = jax.jit(apply)(jax.tree.map(lambda value: value.astype("bfloat16"), params), [x])["y"]
    assert y.dtype.name == "bfloat16"
    assert_same(np.asarray(y, np.float32), by_onnxruntime(model, {"x": x})[0], 2e-2, 2e-2)


def test_the_debugger_works_under_jit(jax, monkeypatch, capsys):
    apply, params = onnxops.jax.convert(model_of("h = Neg(x)  y = Mul(h, w)"))
    monkeypatch.setenv("DEBUGONNX", "4")
    monkeypatch.setenv("ONNXLIMIT", "h")
    assert_same(np.asarray(jax.jit(apply)(params, [normal(3)])["h"]), -normal(3))
    assert "0: Neg 'h' (float32[3])" in capsys.readouterr().out
