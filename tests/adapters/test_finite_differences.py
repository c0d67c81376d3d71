"""For each family of ops, the gradients in torch, JAX and tinygrad agree with finite differences, in float64."""

import numpy as np
import pytest
from support import ints, make_model, node, normal

import onnxops

pytestmark = [pytest.mark.embed, pytest.mark.unoptimised]
STEP = 1e-6
MATRIX, IMAGE, SERIES, HEADS = (3, 4), (2, 4, 5, 5), (2, 1, 3), (1, 2, 3, 4)


def recurrence(name, gates, **attrs):
    inputs = [SERIES, (1, 2 * gates, 3), (1, 2 * gates, 2), (1, 4 * gates)]
    return name, inputs, dict(hidden_size=2, **attrs)


# A shape stands for a random input, whose gradient is checked. An array is a constant.
CASES = [
    *((name, [MATRIX], {}) for name in "Tanh Erf Sigmoid Softplus Gelu Elu HardSwish Relu Softmax LogSoftmax".split()),
    *((name, [MATRIX, (4,)], {}) for name in "Mul Div Max PRelu".split()),
    ("Where", [normal(*MATRIX) > 0, MATRIX, (4,)], {}),
    *((name, [MATRIX, ints(1)], {}) for name in "ReduceMean ReduceMax ReduceProd ReduceL2 ReduceLogSumExp".split()),
    ("CumSum", [MATRIX, np.array(1)], dict(reverse=1, exclusive=1)),
    ("MatMul", [(2, 3, 4), (4, 2)], {}),
    ("Gemm", [MATRIX, (2, 4), (2,)], dict(transB=1, alpha=0.5)),
    ("Einsum", [MATRIX, (2, 4)], dict(equation="ij,kj->ki")),
    ("Det", [(3, 3)], {}),
    ("Conv", [IMAGE, (4, 2, 3, 2), (4,)], dict(group=2, strides=[2, 1], pads=[1, 0, 1, 1])),
    ("ConvTranspose", [IMAGE, (4, 2, 3, 3), (2,)], dict(strides=[2, 2], pads=[1, 1, 1, 1])),
    ("MaxPool", [IMAGE], dict(kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])),
    ("AveragePool", [IMAGE], dict(kernel_shape=[2, 2], pads=[1, 0, 0, 1])),
    ("BatchNormalization", [IMAGE, (4,), (4,), np.ones(4), np.ones(4)], {}),
    ("LayerNormalization", [MATRIX, (4,), (4,)], {}),
    ("RMSNormalization", [MATRIX, (4,)], {}),
    ("GroupNormalization", [IMAGE, (4,), (4,)], dict(num_groups=2)),
    ("Attention", [HEADS, HEADS, HEADS], dict(is_causal=1)),
    ("Attention", [HEADS, HEADS, HEADS, np.tri(3, k=-1, dtype=bool)], {}),
    ("RotaryEmbedding", [HEADS, (1, 3, 2), (1, 3, 2)], {}),
    recurrence("RNN", 1),
    recurrence("GRU", 3, linear_before_reset=1),
    recurrence("LSTM", 4),
    ("Resize", [IMAGE, None, None, ints(2, 4, 3, 8)], dict(mode="linear")),
    ("GridSample", [IMAGE, (2, 2, 3, 2)], {}),
    ("RoiAlign", [IMAGE, np.float64([[0.3, 1, 3.5, 4]]), ints(1)], dict(sampling_ratio=2, output_height=2)),
    ("Pad", [MATRIX, ints(1, 2, 2, 0)], dict(mode="reflect")),
    ("Slice", [MATRIX, ints(-1), ints(-9), ints(1), ints(-2)], {}),
    ("Concat", [MATRIX, (1, 4)], dict(axis=0)),
    ("Gather", [MATRIX, ints(2, -1, 0)], {}),
    ("GatherElements", [MATRIX, ints([1, 1], [0, 3])], dict(axis=1)),
    ("ScatterND", [MATRIX, ints([1], [1]), (2, 4)], dict(reduction="add")),
    ("ScatterElements", [MATRIX, ints([1, 2], [0, 3]), (2, 2)], dict(axis=1)),
    ("DFT", [(1, 6, 2)], {}),
    ("SoftmaxCrossEntropyLoss", [MATRIX, ints(1, 0, 3)], {}),
]


def by_torch(model, inputs, seed):
    import torch

    tensors = [torch.tensor(x, requires_grad=True) for x in inputs]
    return torch.autograd.grad(onnxops.torch.convert(model)(*tensors), tensors, torch.tensor(seed))


def by_jax(model, inputs, seed):
    import jax

    with jax.enable_x64():
        apply, params = onnxops.jax.convert(model)
        return jax.jit(jax.grad(lambda inputs: (apply(params, inputs)["y"] * seed).sum()))(inputs)


def by_tinygrad(model, inputs, seed):
    from tinygrad import Tensor

    tensors = list(map(Tensor, inputs))
    return [x.numpy() for x in (onnxops.load(model)(tensors)["y"] * Tensor(seed)).sum().gradient(*tensors)]


@pytest.mark.parametrize("gradients", [by_torch, by_jax, by_tinygrad])
@pytest.mark.parametrize(
    ("op", "attrs", "slope"),
    [("ReduceL2", {}, 0), ("LpNormalization", {}, 1), ("GlobalLpPool", {"p": 3}, 0), ("Pow", {}, 0)],
)
def test_zeros_have_a_gradient(op, attrs, slope, gradients):
    x, weights = np.zeros((1, 1, 2)), {"exponent": np.array(0.0)} if op == "Pow" else {}
    model = make_model([node(op, ["x", *weights], **attrs)], {"x": x}, weights=weights)
    (gradient,) = gradients(model, [x], np.ones(onnxops.run_onnx(model, [x])["y"].shape))
    np.testing.assert_array_equal(gradient, np.full(x.shape, slope))


@pytest.mark.parametrize("gradients", [by_torch, by_jax, by_tinygrad])
@pytest.mark.parametrize(("op", "given", "attrs"), CASES, ids=[case[0] for case in CASES])
def test_gradients_agree_with_finite_differences(op, given, attrs, gradients):
    names = ["" if x is None else f"input{at}" for at, x in enumerate(given)]
    feeds = {names[at]: normal(*x, dtype=np.float64, seed=at) for at, x in enumerate(given) if isinstance(x, tuple)}
    weights = {name: x for name, x in zip(names, given) if isinstance(x, np.ndarray)}
    model = make_model([node(op, names, **attrs)], feeds, weights=weights, opset=23)
    forward = onnxops.torch.convert(model).requires_grad_(False)
    seed = normal(*forward(**feeds).shape, dtype=np.float64, seed=9)
    for (name, x), gradient in zip(feeds.items(), gradients(model, list(feeds.values()), seed), strict=True):
        direction = normal(*x.shape, dtype=np.float64, seed=8)
        above, below = (forward(**feeds | {name: x + step * direction}).numpy() for step in (STEP, -STEP))
        want = ((above - below) * seed).sum() / (2 * STEP)
        assert abs(want) > 1e-4
        np.testing.assert_allclose((np.asarray(gradient) * direction).sum(), want, rtol=1e-5, err_msg=name)
