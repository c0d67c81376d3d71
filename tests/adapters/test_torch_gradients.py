"""Gradients through `onnxops.torch.Module`: equal to torch's own, or refused, and never dropped without a word."""

import pickle

import numpy as np
import onnx.parser
import pytest
from support import normal

import onnxops

pytestmark = pytest.mark.embed
HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]> g '
LOOP = """y = Loop(three, "", x) <body = b (int64 i, bool go, float[2, 3] a) => (bool again, float[2, 3] c) {
    again = Identity(go)  %s }>"""


@pytest.fixture
def torch():
    import torch

    return torch


def module(body, signature="(float[2, 3] x, float[2, 3] k) => (float[] y)", gradients=True, **options):
    constants = """<float step = {0.1}, int64 three = {3}, int64[1] zero = {0}, int64[1] one = {1},
                    float[2, 3] w = {1, 2, 3, 4, 5, 6}>"""
    model = onnx.parser.parse_model(f"{HEADER} {signature} {constants} {{ {body} }}")
    return onnxops.torch.Module(model, gradients=gradients, **options)


def pair(torch):
    return [torch.tensor(normal(2, 3, seed=seed), requires_grad=True) for seed in (0, 1)]


RIGHT = {
    "y = Mul(x, x)": lambda x, k: x * x,
    "y = Identity(x)": lambda x, k: x,
    "y = Neg(w)": lambda x, k: -x.new_tensor([[1, 2, 3], [4, 5, 6]]),
    "s = Softmax(x)  y = Gemm<transB=1>(s, k)": lambda x, k: x.softmax(-1) @ k.T,
    "s = Shape(x)  e = Reshape(k, s)  f = Floor(x)  g = Sign(x)  y = Sum(e, f, g)": lambda x, k: (
        k + x.floor() + x.sign()
    ),
    "i = Cast<to=7>(x)  f = CastLike(i, k)  y = Mul(x, f)": lambda x, k: x * x.long(),
    "v, i = TopK(x, one)  g = GatherElements<axis=1>(k, i)  y = Mul(v, g)": lambda x, k: (
        x.amax(1, True) * k.gather(1, x.argmax(1, True))
    ),
    "q = QuantizeLinear(w, step)  d = DequantizeLinear(q, step)  y = Mul(x, d)": lambda x, k: (
        x * x.new_tensor([[1, 2, 3], [4, 5, 6]])
    ),
    "a = Less(x, k)  b = Less(k, w)  c = And(a, b)  f = Cast<to=1>(c)  y = Mul(x, f)": lambda x, k: (
        x * ((x < k) & (k < x.new_tensor([[1, 2, 3], [4, 5, 6]])))
    ),
    LOOP % "u = Unsqueeze(i, zero)  f = Cast<to=1>(u)  c = Add(a, f)": lambda x, k: x + 3,
    LOOP % "c = Mul(a, k)": lambda x, k: x * k**3,
    """e = Exp(x)  s = ReduceSum<keepdims=0>(e)  c = Greater(s, step)
       y = If(c) <then_branch = t () => (float[] a) { a = Mul(e, s) },
                  else_branch = f () => (float[] b) { b = Neg(k) }>""": lambda x, k: x.exp() * x.exp().sum(),
}


@pytest.mark.parametrize("body", RIGHT, ids=range(len(RIGHT)))
def test_gradients_equal_torchs(torch, body):
    def outcome(function):
        x, k = pair(torch)
        y = function(x, k)
        loss = (y * torch.tensor(normal(*y.shape, seed=2))).sum() + (x + k).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return y.detach(), x.grad, k.grad

    torch.testing.assert_close(outcome(module(body)), outcome(RIGHT[body]))


LOST = {
    "Cast": "e = Cast<to=17>(x)  y = Cast<to=1>(e)",
    "QuantizeLinear": "q = QuantizeLinear(x, step)  d = DequantizeLinear(q, step)  y = Add(d, x)",
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(x)  y = Cast<to=1>(q)",
    "DynamicQuantizeMatMul": """t = Transpose(w)  q = Cast<to=3>(t)
                                y = com.microsoft.DynamicQuantizeMatMul(x, q, step)""",
    "If": """s = ReduceSumSquare<keepdims=0>(x)  c = Greater(s, step)
        q = If(c) <then_branch = t () => (uint8[] a) { a = QuantizeLinear(x, step) },
                   else_branch = f () => (uint8[] b) { b = Cast<to=2>(w) }>  y = DequantizeLinear(q, step)""",
    "Det": "s = Gemm<transB=1>(x, x)  y = Det(s)",
    "Abs": LOOP % "b = Abs(a)  c = Add(a, b)",
    "Neg": "y = Neg(x)",
}
OPS = {
    "Abs": lambda x: (x.abs() + 0).contiguous().realize(),
    "Neg": lambda x: -x.detach(),
    "Det": lambda x: type(x)(np.linalg.det(x.numpy()).reshape(1)),
}


@pytest.mark.parametrize("op", LOST)
def test_a_lost_gradient_raises_in_backward(torch, op):
    x, k = pair(torch)
    y = module(LOST[op], ops=OPS)(x, k)
    with pytest.raises(onnxops.UnsupportedError, match=rf"no gradient through node .*\({op}\)"):
        y.sum().backward()


def test_only_a_gradient_that_is_needed_counts_as_lost(torch):
    both = module(
        "e = Cast<to=17>(x)  lost = Cast<to=1>(e)  y = Mul(lost, k)  z = Exp(x)  n = ArgMax(x)",
        "(float[2, 3] x, float[2, 3] k) => (float[] y, float[] z, int64[] n)",
    )
    x, k = pair(torch)
    both(x, k)[1].sum().backward()
    both(x.detach(), k)[0].sum().backward()
    torch.testing.assert_close((x.grad, k.grad), (x.exp(), x.to(torch.float8_e4m3fn).float()))


def test_backward_sees_the_draws_inputs_and_weights_of_its_call(torch):
    noisy, (x, k) = module("r = RandomNormalLike(x)  s = Mul(r, w)  t = Mul(s, k)  y = Mul(t, x)"), pair(torch)
    y = noisy(x, k := k.detach())
    noisy.model.update_weights({"w": np.zeros((2, 3), np.float32)})
    k.zero_()
    y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)


def test_sequences_and_other_dtypes_get_gradients(torch):
    joined = module(
        "c = ConcatFromSequence<axis=0>(xs)  d = Mul(c, c)  ys = SequenceConstruct(c, d)",
        "(seq(float[2, 3]) xs) => (seq(float[]) ys)",
    )
    xs = [torch.ones(2, 3, dtype=dtype, requires_grad=True) for dtype in (torch.float64, torch.bfloat16)]
    joined([*xs, torch.ones(2, 3)])[1].sum().backward()
    torch.testing.assert_close([x.grad for x in xs], [2 * x for x in xs])


def test_gradients_of_gradients(torch):
    cube, (x, k) = module("s = Mul(x, x)  y = Mul(s, x)"), pair(torch)
    (first,) = torch.autograd.grad(cube(x, k).square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 30 * x**4)


def test_a_function_on_tinygrad_tensors_passes_gradients(torch):
    x, k = pair(torch)
    module("e = Exp(x)  y = Mul(e, k)", ops={"Mul": lambda a, b: a * b * b})(x, k).sum().backward()
    torch.testing.assert_close((x.grad, k.grad), (x.exp() * k * k, 2 * x.exp() * k))


@pytest.mark.parametrize("compiled", [False, True])
def test_inner_values_have_gradients(torch, compiled):
    inner, (x, k) = module("e = Exp(x)  y = Mul(e, k)", outputs=["e", "y"]), pair(torch)
    inner = pickle.loads(pickle.dumps(inner))
    e, y = (torch.compile(inner, backend="aot_eager", fullgraph=True) if compiled else inner)(x, k)
    e.sum().backward()
    torch.testing.assert_close((e, y, x.grad), (x.exp(), x.exp() * k, x.exp()))


def test_forward_mode_is_refused(torch):
    square, (x, k) = module("y = Mul(x, x)"), pair(torch)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError):
        square(torch.autograd.forward_ad.make_dual(x.detach(), k.detach()), k.detach())
    with pytest.raises(onnxops.InputError):
        module("y = Mul(x, x)", gradients="yes")


def test_a_call_that_needs_no_gradient_stays_compiled(torch):
    square = pickle.loads(pickle.dumps(module("y = Mul(x, x)")))
    with torch.no_grad():
        square(*pair(torch))
    assert square.model.report().placement == {"compiled": 1}
    assert torch.compile(square, backend="eager")(*pair(torch)).requires_grad


@pytest.mark.parametrize("how", ["default", None, "pickled with None", "pickled before there were any", False])
@pytest.mark.parametrize("compiled", [False, True])
def test_only_gradients_false_detaches(torch, how, compiled):
    square, (x, k) = module("y = Mul(x, x)", gradients=how and None), pair(torch)
    if how == "default":
        square = onnxops.torch.Module(square.model)
    elif how:
        square.gradients = None
        if how == "pickled before there were any":
            del square.gradients
        square = pickle.loads(pickle.dumps(square))
    torch.compiler.reset()
    (x + (torch.compile(square, backend="aot_eager", fullgraph=True) if compiled else square)(x, k)).sum().backward()
    torch.testing.assert_close(x.grad, 1 + 2 * x * (how is not False))


def test_a_call_is_compiled_until_backward_which_has_its_weights(torch):
    scaled, (x, k) = module("y = Mul(x, w)"), pair(torch)
    scaled.model.weights["w"].assign(scaled.model.weights["w"] * 2).realize()
    y = scaled(x, k)
    assert scaled.model.report().placement == {"compiled": 1}
    scaled.model.update_weights({"w": np.zeros((2, 3), np.float32)})
    y.sum().backward()
    w = torch.tensor([[2.0, 4, 6], [8, 10, 12]])
    torch.testing.assert_close((y, x.grad), (x * w, w))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile_keeps_two_random_calls_apart(torch, backend):
    noise, gain = module("y = RandomNormalLike(x)", "(float[8] x) => (float[8] y)"), torch.ones(8, requires_grad=True)
    compiled = torch.compile(lambda x: (noise(x) - noise(x)) * gain, backend=backend, fullgraph=True)
    first, second = compiled(torch.ones(8)), compiled(torch.ones(8))
    assert first.all() and (first != second).all()


def test_a_gradient_under_torch_compile_has_the_draws_of_its_call(torch):
    noisy, (x, k) = module("r = RandomNormalLike(x)  y = Mul(r, x)"), pair(torch)
    y = torch.compile(noisy, backend="aot_eager")(x, k)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)


def test_an_output_that_is_float8_has_no_gradient(torch):
    x, k = pair(torch)
    with pytest.raises(onnxops.UnsupportedError, match=r"\(Cast\)"):
        module("y = Cast<to=17>(x)", "(float[2, 3] x, float[2, 3] k) => (float8e4m3fn[] y)")(
            x, k
        ).float().sum().backward()


def test_a_gradient_under_torch_compile_refuses_weights_that_have_changed(torch):
    scaled, (x, k) = module("y = Mul(x, w)"), pair(torch)
    y = torch.compile(scaled, backend="inductor", fullgraph=True)(x, k)
    scaled.model.update_weights({"w": np.zeros((2, 3), np.float32)})
    with pytest.raises(onnxops.OnnxError, match="weights have changed"):
        y.sum().backward()
