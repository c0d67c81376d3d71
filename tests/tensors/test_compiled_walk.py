"""Large ops of a call on Tensors run on our own kernels. Differences of onnxruntime's results judge their gradients."""

import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
from onnx import numpy_helper
from support import DEVICE, assert_same, by_onnxruntime, make_model, node, normal
from tinygrad import Context, Tensor, TinyJit
from tinygrad.nn.optim import SGD

import onnxops
from onnxops.system import progress

pytestmark = [pytest.mark.skipif(bool(DEVICE), reason="they are the CPU's kernels"), pytest.mark.unoptimised]
ROWS = (3, 40, 70)


def tensor(array):
    return Tensor(array, device="CPU").realize()


def number(name, value):
    return node("Constant", "", name, value=numpy_helper.from_array(np.float32(value)))


def assert_gradient(loss, feeds, name, gradient, step=1e-2):
    """Along a random direction, the slope's spread is the gradient's norm, so this bounds its relative error."""
    assert gradient.shape == feeds[name].shape
    for seed in 1, 2:
        direction = normal(*gradient.shape, seed=seed)
        up, down = (loss(feeds | {name: feeds[name] + np.float32(h) * direction}) for h in (step, -step))
        slope = np.vdot(gradient.astype(np.float64), direction)
        assert abs((up - down) / (2 * step) - slope) < 2e-3 * np.linalg.norm(gradient), name


def check_gradients(nodes, shapes, placement=None):
    feeds = {name: normal(*shape, seed=3 + at) for at, (name, shape) in enumerate(zip("abc", shapes))}
    model = make_model(nodes, feeds)
    run, given = onnxops.load(model, cache=True), {name: tensor(x) for name, x in feeds.items()}
    (want,), y = by_onnxruntime(model, feeds), run(given)["y"]
    assert run.report().placement == (placement or {"compiled": len(nodes)})
    seed = normal(*want.shape, seed=9)
    gradients = y.gradient(*given.values(), gradient=tensor(seed))
    for name, gradient in zip(feeds, gradients):
        loss = lambda feeds: np.vdot(by_onnxruntime(model, feeds)[0].astype(np.float64), seed)  # noqa: E731
        assert_gradient(loss, feeds, name, gradient.numpy())
    assert_same(y.numpy(), want, atol=1e-5 * np.abs(want).max())


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("MatMul", [ROWS, (70, 33)], {}),
        ("MatMul", [(2, 1, 65, 70), (3, 70, 9)], {}),
        ("MatMul", [(40,), ROWS], {}),
        ("MatMul", [ROWS, (70,)], {}),
        ("Gemm", [(130, 70), (33, 70), (33,)], dict(transB=1)),
        ("Gemm", [(70, 130), (70, 33), (130, 1)], dict(transA=1, alpha=0.5, beta=-2.0)),
        ("Conv", [(2, 18, 17, 16), (20, 18, 3, 3), (20,)], dict(pads=[1, 0, 2, 1], strides=[2, 1])),
        ("Conv", [(2, 6, 700), (4, 3, 4)], dict(group=2, dilations=[2], strides=[3], auto_pad="VALID")),
        ("Conv", [(2, 16, 17, 18), (16, 1, 3, 3)], dict(group=16, strides=[2, 2], auto_pad="SAME_LOWER")),
        ("ConvTranspose", [(2, 6, 700), (6, 2, 3), (4,)], dict(group=2, strides=[2], pads=[1, 0], output_padding=[1])),
        ("Softmax", [ROWS], dict(axis=1)),
        ("LogSoftmax", [ROWS], {}),
        ("Gelu", [ROWS], {}),
        ("Gelu", [ROWS], dict(approximate="tanh")),
        ("Erf", [ROWS], {}),
        ("Tanh", [ROWS], {}),
        ("Sigmoid", [ROWS], {}),
    ],
)
def test_an_op_and_its_gradients(op, shapes, attrs):
    check_gradients([node(op, list("abc"[: len(shapes)]), **attrs)], shapes)


@pytest.mark.parametrize("center", [True, False])
def test_a_norm_that_is_spelled_out(center):
    x, last = "d" if center else "a", node("Constant", "", "last", value_ints=[-1])
    nodes = [node("ReduceMean", "a last", "mean"), node("Sub", "a mean", "d")] * center
    nodes += [node("Pow", f"{x} two", "square"), node("ReduceMean", "square last", "variance")]
    nodes += [node("Add", "variance epsilon", "sum"), node("Sqrt", "sum", "root"), node("Div", f"{x} root")]
    check_gradients([last, number("two", 2), number("epsilon", 0.1), *nodes], [ROWS], {"compiled": len(nodes)})


def test_a_product_reads_through_transposes_and_reshapes():
    nodes = [
        node("Transpose", "a", "t", perm=[1, 2, 0]),
        node("Flatten", "t", "f", axis=2),
        node("Transpose", "f", "u"),
    ]
    nodes += [node("Transpose", "b", "v"), node("MatMul", "u v")]
    check_gradients(nodes, [ROWS, (5, 2800)], {"walk": 4, "compiled": 1})


def test_a_transpose_that_the_caller_holds_gets_its_gradient():
    a, b = normal(130, 70), normal(33, 70)
    model = make_model([node("Transpose", "b", "t"), node("MatMul", "a t")], {"a": a, "b": b}, ["y", "t"])
    left = tensor(a.T.copy()).T
    results = onnxops.load(model, cache=True)({"a": left, "b": tensor(b)})
    for_left, for_right = results["y"].sum().gradient(left, results["t"])
    assert_same(for_left.numpy(), np.tile(b.sum(0), (130, 1)), atol=1e-4)
    assert_same(for_right.numpy(), np.tile(a.sum(0)[:, None], 33), atol=1e-4)


W, X = normal(70, 33) / 8, normal(130, 70)
LAYER = make_model([node("MatMul", "x w", "p"), node("Tanh", "p")], {"x": X}, weights={"w": W})
WIDE = make_model([node("MatMul", "x w", "p"), node("Tanh", "p")], {"x": X}, weights={"w": np.tile(W, 2)})


def test_second_derivatives():
    run, x = onnxops.load(WIDE, cache=True), tensor(X)
    (slope,) = run({"x": x})["y"].sum().gradient(x)
    assert run.report().placement == {"compiled": 2}

    def penalty(feeds):
        w = feeds["w"].astype(np.float64)
        return np.sum(((1 - np.tanh(feeds["x"] @ w) ** 2) @ w.T) ** 2)

    for name, gradient in zip("xw", slope.square().sum().gradient(x, run.weights["w"])):
        assert_gradient(penalty, {"x": X, "w": np.tile(W, 2)}, name, gradient.numpy(), step=1e-3)


def test_training_under_tinyjit_follows_numpy_and_shows_its_progress(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})()
    monkeypatch.setattr(progress, "DELAY", 0)
    run, w = onnxops.load(LAYER, cache=True), W
    with Context(DEV="CPU", TRAINING=1):
        optimiser = SGD([run.weights["w"]], lr=0.01)

        @TinyJit
        def step(x):
            optimiser.zero_grad()
            run({"x": x})["y"].sum().backward()
            with monkeypatch.context() as patch:
                patch.setattr(sys, "stderr", terminal)
                optimiser.step()

        for seed in range(4):
            step(tensor(x := normal(130, 70, seed=seed)))
            w = w - 0.01 * x.T @ (1 - np.tanh(x @ w) ** 2)
    assert_same(run.arrays({"x": X})["y"], np.tanh(X @ w), atol=1e-4)
    assert "Compiling the model" in terminal.getvalue()


def test_a_pickled_tinyjit_runs_without_our_kernels(tmp_path):
    run = onnxops.load(WIDE, cache=True)
    step = TinyJit(lambda x: run({"x": x})["y"] + 1)
    for _ in range(2):
        step(tensor(normal(130, 70, seed=1)))
    (tmp_path / "step").write_bytes(content := pickle.dumps((step, X)))
    assert b"onnxops" not in content
    code = """if True:
        import pickle, onnxops, numpy, tinygrad
        onnxops.devices()
        step, x = pickle.load(open("step", "rb"))
        numpy.save("y", step(tinygrad.Tensor(x, device="CPU")).numpy())"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    for got in np.load(tmp_path / "y.npy"), step(tensor(X)).numpy():
        assert_same(got, by_onnxruntime(WIDE, {"x": X})[0] + 1)


def test_a_lazy_result_pickles_without_our_kernels():
    run, x = onnxops.load(WIDE, cache=True), tensor(X) * 2
    y = run({"x": x})["y"]
    x.realize()  # tinygrad now builds the graph of `y` anew
    assert run.report().placement == {"compiled": 2} and b"onnxops" not in (content := pickle.dumps(y))
    for got in pickle.loads(content), y:
        assert_same(got.numpy(), by_onnxruntime(WIDE, {"x": X * 2})[0], atol=1e-4)


def test_half_precision_and_jit_false():
    model = make_model([node("MatMul", "x w")], {"x": (x := X.astype(np.float16))}, weights={"w": W.astype(np.float16)})
    for jit, place in (True, "compiled"), (False, "walk"):
        run = onnxops.load(model, jit=jit, cache=True)
        assert_same(run({"x": tensor(x)})["y"].numpy(), by_onnxruntime(model, {"x": x})[0])
        assert run.report().placement == {place: 1}


def test_inputs_that_do_not_fit_name_the_node():
    run = onnxops.load(make_model([node("MatMul", "x w", name="mine")], {"x": X}, weights={"w": W}, dynamic=True))
    with pytest.raises(onnxops.NodeError, match=r"'mine'.*inner sizes 130 and 70"):
        run({"x": tensor(X.T.copy())})
