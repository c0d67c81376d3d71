"""The compiled path's quantized kernels. Integer results are checked against numpy, as onnxruntime's may saturate."""

import itertools
import platform
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, by_onnxruntime, by_reference, check, make_model, node, normal

import onnxops
from onnxops.runtime import target

BYTES = (np.uint8, np.int8)
MICROSOFT = "com.microsoft"


class Cases:
    """Many nodes in one model, so that they share a compile."""

    def __init__(self):
        self.nodes, self.feeds, self.weights, self.outputs = [], {}, {}, []

    def feed(self, array):
        self.feeds[name := f"x{len(self.feeds)}"] = array
        return name

    def add(self, op, *inputs, outputs=1, keep=True, **attrs):
        """Arrays become initializers."""
        names = [one if isinstance(one, str) else f"w{len(self.nodes)}_{at}" for at, one in enumerate(inputs)]
        self.weights |= {name: np.asarray(one) for name, one in zip(names, inputs) if not isinstance(one, str)}
        results = [f"y{len(self.nodes)}_{at}" for at in range(outputs)]
        self.nodes.append(node(op, names, results, **attrs))
        self.outputs += results if keep else []
        return results[0] if outputs == 1 else results

    def model(self):
        return make_model(self.nodes, self.feeds, self.outputs, self.weights, {"": 21}, dynamic=True)

    def check(self, want=by_onnxruntime, run=None, **tolerances):
        """Also checks that our own kernels did all the work."""
        run = run or onnxops.load(self.model())
        want = want(self.model(), self.feeds) if callable(want) else want
        for (name, got), expected in zip(run.arrays(self.feeds).items(), want, strict=True):
            assert_same(got, expected, what=name, **tolerances)
        assert set(run.report().placement) == {"compiled"}
        assert not any(kernel.name.startswith("tinygrad") for kernel in run.report().kernels)
        return run


def integers(dtype, *shape, spread=None, seed=0):
    """Over the whole range, or if `spread` is given, bell-shaped around its middle."""
    rng, bounds = np.random.default_rng([seed, *shape]), np.iinfo(dtype)
    if spread is None:
        return rng.integers(bounds.min, bounds.max, shape, dtype, endpoint=True)
    return rng.normal((bounds.min + bounds.max) / 2, spread, shape).clip(bounds.min, bounds.max).astype(dtype)


def middle(dtype, *shape):
    return np.full(shape, 128 if dtype == np.uint8 else 0, dtype)


def scales(*shape, around=0.02, seed=0):
    return np.asarray(around * np.exp(0.3 * normal(*shape, seed=seed)), np.float32)


def powers(*shape, around=-5):
    """Scales that round nothing, so that the order of the arithmetic cannot move a tie."""
    return np.asarray(np.exp2(around + integers(np.uint8, *shape) % 2.0), np.float32)


@pytest.fixture(params=["host", "avx512-vnni", "neon-dot"])
def any_target(request, monkeypatch):
    """The packing and logic for dot-product instructions, with plain C in their place."""
    if request.param != "host":
        chosen = replace(target.PORTABLE, name=request.param)
        monkeypatch.setattr(target, "best", lambda: chosen)


def test_quantize_rounds_as_a_true_division_does_beside_every_tie():
    edges = np.float32([0, -0.3, 1e-44, 1e-39, 3e38, np.inf, np.nextafter(np.float32(2), np.float32(0))])
    scales = np.concatenate([edges, np.exp(20 * normal(40))])[:, None]
    with np.errstate(all="ignore"):
        ties = (scales * np.arange(-130.5, 130, dtype=np.float32)).view(np.int32)
        others = np.broadcast_to(np.float32([0, 1, -1, np.inf, -np.inf, np.nan]), (len(scales), 6))
        x = np.hstack([*((ties + step).view(np.float32) for step in (-1, 0, 1)), others])
        want = np.nan_to_num(np.rint(x / scales) + 3, nan=-128).clip(-128, 127).astype(np.int8)
    feeds = {"x": x, "scale": scales[:, 0], "zero": np.full(len(scales), 3, np.int8)}
    check(make_model([node("QuantizeLinear", "x scale zero", axis=0)], feeds), feeds, oracle=[want], paths=["compiled"])


def test_quantize_rounds_ties_to_even_and_saturates():
    cases, edges = Cases(), np.float32([0.5, 1.5, 2.5, -0.5, -1.5, 127.5, 254.5, 32766.5, 5e6, -5e6, -2e7, 1e30, -1e30])
    x = np.concatenate([edges, [np.inf, -np.inf, np.nan], normal(70) * 100], dtype=np.float32)
    want = []
    for dtype, scale in itertools.product((*BYTES, np.uint16, np.int16), np.float32([1, 0.3])):
        cases.add("QuantizeLinear", cases.feed(x), scale, dtype(3))
        bounds = np.iinfo(dtype)
        want.append(np.nan_to_num(np.rint(x / scale) + 3, nan=bounds.min).clip(bounds.min, bounds.max).astype(dtype))
    cases.check(want)


def test_scales_for_each_slice_and_block():
    cases = Cases()
    for shape, attrs in [
        ((), {}),
        ((10,), dict(axis=1)),
        ((37,), dict(axis=-1)),
        ((2, 3, 37), dict(axis=1, block_size=4)),
        ((2, 10, 5), dict(axis=2, block_size=8)),
    ]:
        for dtype in (np.uint8, np.int16):
            parameters = scales(*shape), integers(dtype, *shape, spread=9)
            quantized = cases.add("QuantizeLinear", cases.feed(normal(2, 10, 37)), *parameters, **attrs)
            cases.add("DequantizeLinear", quantized, *parameters, **attrs)
    cases.add("DequantizeLinear", cases.feed(integers(np.int32, 3, 5)), scales(5))
    cases.check(rtol=0, atol=0)


def test_dynamic_quantize():
    cases = Cases()
    for x in (normal(3, 7), normal(70001), np.abs(normal(9)), -np.abs(normal(9)), np.zeros(5, np.float32)):
        cases.add("DynamicQuantizeLinear", cases.feed(x), outputs=3)
    run = cases.check(rtol=0, atol=0)
    for poison in (np.nan, -np.nan):
        assert np.isnan(run.arrays(cases.feeds | {"x0": np.float32([[1, poison, -2]] * 2)})["y0_1"])


def test_integer_products_are_exact(any_target):
    cases, want = Cases(), []

    def add(a, b, a_zero, b_zero):
        cases.add("MatMulInteger", cases.feed(a), b, cases.feed(np.asarray(a_zero)), b_zero)
        want.append(((a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)).astype(np.int32))

    for left, right in itertools.product(BYTES, BYTES):
        for m, k, n in [(1, 1, 1), (13, 67, 35), (50, 256, 130)]:
            add(integers(left, m, k), integers(right, k, n), integers(left), integers(right, n))
        for a, b in itertools.product(("min", "max"), repeat=2):
            low, high = (getattr(np.iinfo(right), name) for name in (b, "min" if b == "max" else "max"))
            add(np.full((2, 70), getattr(np.iinfo(left), a), left), np.full((70, 3), low, right), left(0), right(high))
    for m, spread in enumerate((2, 6, 10, 15, 20, 25, 30, 40), 1):  # from the longest 16-bit runs to none
        largest = np.where(integers(np.uint8, m, 404) < 20, 0, 255).astype(np.uint8)
        add(largest, integers(np.int8, 404, 70, spread=spread), np.uint8(7), np.int8(0))
    for m in range(1, 7):
        add(integers(np.uint8, m, 90), integers(np.int8, 90, 200), np.uint8(7), np.int8(3))
    add(integers(np.uint8, 2, 3, 8), integers(np.int8, 8, 1100), np.uint8(1), np.int8(0))
    add(integers(np.uint8, 8), integers(np.int8, 8, 5), np.uint8(1), np.int8(0))
    add(integers(np.uint8, 0, 8), integers(np.int8, 8, 5), np.uint8(1), np.int8(0))
    cases.check(want)


def test_integer_products_of_two_inputs():
    cases, a, b = Cases(), np.full((2, 3, 258), 255, np.uint8), np.full((2, 258, 5), -128, np.int8)
    cases.add("MatMulInteger", cases.feed(a), cases.feed(b), np.uint8(0), np.int8(127))
    cases.add("MatMulInteger", cases.feed(integers(np.int8, 4, 9)), cases.feed(integers(np.int8, 9, 3)))
    a, b = integers(np.uint8, 2, 3870) | 240, integers(np.uint8, 3870, 3) % 9
    cases.add("MatMulInteger", cases.feed(a), cases.feed(b), np.uint8(0), np.uint8(255))
    cases.check(by_reference)


CONVOLUTIONS = [
    ((2, 3, 17, 19), (20, 3, 7, 7), dict(strides=[2, 2], pads=[3, 3, 3, 3])),
    ((1, 3, 9, 9), (5, 3, 3, 3), dict(auto_pad="SAME_UPPER", strides=[2, 2])),
    ((2, 16, 6, 7), (33, 16, 3, 3), dict(pads=[1, 0, 2, 1], dilations=[2, 1])),
    ((2, 16, 6, 7), (18, 8, 1, 1), dict(group=2)),
    ((2, 12, 6, 7), (7, 12, 1, 1), dict(strides=[2, 3])),
    ((1, 6, 4, 5), (6, 2, 1, 1), dict(group=3, pads=[1, 1, 1, 1])),
    ((2, 75, 9, 8), (75, 1, 3, 3), dict(group=75, pads=[1, 1, 1, 1])),
    ((1, 16, 12, 11), (16, 1, 5, 3), dict(group=16, pads=[2, 0, 1, 3], strides=[2, 2], dilations=[1, 2])),
    ((1, 3, 6, 6), (6, 1, 3, 3), dict(group=3)),
    ((3, 5, 40), (4, 5, 3), dict(pads=[4, 4], dilations=[3])),
    ((1, 4, 4, 5, 6), (3, 4, 2, 3, 2), dict(pads=[1, 1, 0, 0, 1, 1])),
    ((1, 3, 5, 130), (3, 1, 7, 2), dict(group=3, pads=[3, 0, 3, 1])),
    ((2, 24, 200), (24, 1, 3), dict(group=24, pads=[150, 0], dilations=[75])),
    ((1, 17, 3, 250), (17, 1, 2, 3), dict(group=17, pads=[0, 70, 4, 70], strides=[1, 61])),
    ((1, 300, 3, 4, 9), (300, 1, 2, 3, 2), dict(group=300, pads=[1, 1, 0, 0, 1, 1])),
    ((1, 4, 21, 23), (8, 4, 3, 3), dict(pads=[1, 1, 1, 1])),
]


def test_integer_convolutions_are_exact(any_target):
    cases, in_floats = Cases(), Cases()
    for at, ((x_shape, w_shape, attrs), left) in enumerate(itertools.product(CONVOLUTIONS, BYTES)):
        right = BYTES[at // 2 % 2]
        x, x_zero = integers(left, *x_shape), left(99)
        w, w_zero = integers(right, *w_shape), integers(right, w_shape[0])
        cases.add("ConvInteger", cases.feed(x), w, x_zero, w_zero, **attrs)
        in_floats.add("Conv", in_floats.feed(x - np.float32(x_zero)), (w.T - np.float32(w_zero)).T, **attrs)
    cases.check([sums.astype(np.int32) for sums in by_onnxruntime(in_floats.model(), in_floats.feeds)])


def test_depthwise_weights_may_lie_255_from_their_zero_point(any_target):
    cases, x = Cases(), np.full((1, 20, 3, 9), 255, np.uint8)
    for w, zero in (255, 0), (0, 255):
        cases.add("ConvInteger", cases.feed(x), np.full((20, 1, 3, 3), w, np.uint8), "", np.uint8(zero), group=20)
    cases.check([np.full((1, 20, 1, 7), sign * 9 * 255**2, np.int32) for sign in (1, -1)])


def to_bytes(x, step, zero):
    bounds = np.iinfo(zero.dtype)
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.rint(x / step) + zero, nan=bounds.min).clip(bounds.min, bounds.max).astype(zero.dtype)


def check_requantized(cases, want):
    """No generated code may take the place of requantize.c, but for that which fills tables."""
    report = cases.check(want).report()
    generated = [kernel for kernel in report.kernels if "EACH_" in kernel.units[-1].code]
    assert len(generated) == report.fusions.get("table", 0)


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-3)])
def test_floats_become_bytes_as_a_true_division_rounds_them(any_target, zero):
    cases, want = Cases(), []
    for step in np.float32([0, -0.3, 1e-44, 1e-39, 3e38, np.inf, 2 - 2**-23, *np.exp(10 * normal(20))]):
        with np.errstate(all="ignore"):
            ties = (step * np.arange(-140.5, 140, dtype=np.float32)).view(np.int32)
        others = np.float32([0, 1e-42, 1e9, -1e9, 3e38, -3e38, np.inf, -np.inf, np.nan])
        x = np.hstack([*((ties + shift).view(np.float32) for shift in (-1, 0, 1)), others])
        cases.add("QuantizeLinear", cases.feed(x), step, zero)
        want.append(to_bytes(x, step, zero))
    check_requantized(cases, want)


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-3)])
def test_sums_and_bytes_become_bytes_with_each_rounding_of_the_graph(any_target, zero):
    cases, want = Cases(), []
    step, low, high = np.float32([0.375, -20, 30])  # with small integers, this step makes many exact ties

    def inner(op, *inputs, **attrs):
        return cases.add(op, *inputs, keep=False, **attrs)

    def finish(name, values):
        cases.add("QuantizeLinear", name, step, zero)
        want.append(to_bytes(values, step, zero))

    for m, n in (1, 200), (7, 8), (50, 24), (33, 75), (17, 128):
        a, b, other = integers(np.int8, m, 4) // 8, integers(np.int8, 4, n) // 8, integers(zero.dtype, m, n)
        scale, bias = np.float32(3 / 16) if n == 24 else np.where(normal(n) < 0, 1 / 16, scales(n)), normal(n).round()
        y = inner("Cast", inner("MatMulInteger", cases.feed(a), b), to=1)
        y, values = inner("Add", inner("Mul", y, scale), bias), np.float32(np.int32(a) @ b) * scale + bias
        if n == 8:
            y, values = inner("Relu", y), values.clip(0)
        elif n == 75:
            y, values = inner("Clip", y, low, high), values.clip(low, high)
        y = inner("DequantizeLinear", inner("QuantizeLinear", y, step, zero), step, zero)
        values = (to_bytes(values, step, zero) - np.float32(zero)) * step
        if n == 128:
            finish(inner("Abs", inner("Mul", y, y)), values * values)
        else:
            op, function = ("Mul", np.multiply) if n == 24 else ("Add", np.add)
            second = inner("DequantizeLinear", cases.feed(other), step / 2)
            finish(inner(op, y, second), function(values, other * (step / 2)))
    for x in integers(zero.dtype, 2, 1111), integers(zero.dtype, 3, 1000):
        y, values = inner("DequantizeLinear", cases.feed(x), step, zero), (x - np.float32(zero)) * step
        finish(inner("Abs", inner("Sub", y, high)), abs(values - high))
    check_requantized(cases, want)


def test_qlinear_ops():
    cases = Cases()
    for dtype in BYTES:
        x, y = (powers(), middle(dtype) + dtype(3)), (powers(around=-2), middle(dtype))
        for x_shape, w_shape, attrs in CONVOLUTIONS[2], CONVOLUTIONS[6]:
            w = integers(np.int8, *w_shape, spread=15).clip(-63, 63), powers(w_shape[0]), middle(np.int8, w_shape[0])
            cases.add(
                "QLinearConv",
                cases.feed(integers(dtype, *x_shape)),
                *x,
                *w,
                *y,
                integers(np.int16, w_shape[0]).astype(np.int32),
                **attrs,
            )
        a, b = cases.feed(integers(dtype, 2, 5, 30)), integers(np.int8, 30, 21) // 2
        cases.add("QLinearMatMul", a, *x, b, powers(21), middle(np.int8, 21), *y)
        cases.add("QLinearMatMul", a, *x, cases.feed(b), powers(), middle(np.int8), *y)
    cases.check()


def qdq_network(dtype):
    cases = Cases()

    def step(op, *inputs, **attrs):
        return cases.add(op, *inputs, keep=False, **attrs)

    def rounded(x, around=-3):
        parameters = powers(around=around), middle(dtype) + dtype(5)
        return step("DequantizeLinear", step("QuantizeLinear", x, *parameters), *parameters)

    def weight(*shape, axis=0):
        return step(
            "DequantizeLinear",
            integers(np.int8, *shape, spread=30),
            powers(shape[axis], around=-8),
            middle(np.int8, shape[axis]),
            axis=axis,
        )

    x = rounded(cases.feed(normal(2, 3, 12, 13)), -5)
    bias = step("DequantizeLinear", integers(np.int8, 16).astype(np.int32), powers(16), axis=0)
    x = rounded(step("Relu", step("Conv", x, weight(16, 3, 3, 3), bias, pads=[1] * 4)))
    x = rounded(step("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2]))
    y = rounded(step("Conv", x, weight(16, 1, 3, 3), group=16, pads=[1] * 4))
    x = rounded(step("Add", x, rounded(step("Conv", y, weight(16, 16, 1, 1)))))
    rows = rounded(step("Reshape", step("Transpose", x, perm=[0, 2, 3, 1]), np.int64([-1, 16])))
    cases.add("Gemm", rows, weight(9, 16), powers(9), transB=1)
    cases.add("MatMul", rows, weight(16, 7, axis=1))
    cases.add("MatMul", rows, weight(16, 16, axis=0))  # scales along the depth cannot leave the sum
    table = step("DequantizeLinear", integers(dtype, 50, 9), powers(), middle(dtype))
    cases.add("Gather", table, cases.feed(np.int64([[3, -1], [0, 49]])))
    return cases


@pytest.mark.parametrize("dtype", BYTES)
def test_qdq_graphs_run_on_integers_and_follow_new_shapes_and_weights(dtype):
    cases = qdq_network(dtype)
    run = cases.check(rtol=0, atol=0)
    wanted = {"integer conv": 3, "integer product": 2, "integer max pool": 1, "gather before dequantize": 1}
    assert wanted.items() <= run.report().fusions.items()
    cases.feeds["x0"] = normal(3, 3, 9, 16)
    cases.check(run=run, rtol=0, atol=0)
    for name, old in cases.weights.items():  # negative scales also turn the pool's order round
        if old.dtype == np.float32 or old.itemsize == 1:
            cases.weights[name] = np.asarray(old * -2 if old.dtype == np.float32 else old ^ 21, old.dtype)
    run.update_weights(cases.weights)
    cases.check(run=run, rtol=0, atol=0)
    assert run.report().compiles == 1


def add_n_bits(cases, x, n, bits=4, block=32, zeros=None, bias=False, **attrs):
    """Adds a MatMulNBits, and returns its exact result."""
    k = x.shape[-1]
    blocks, shifts = -(-k // block), np.arange(0, 8, bits)
    codes, factors = integers(np.uint8, n, blocks, block * bits // 8), normal(n, blocks).astype(x.dtype) / 2**bits

    def fields(packed):
        return (packed[..., None] >> shifts & 2**bits - 1).reshape(*packed.shape[:-1], -1)

    stored, zero = "", 2 ** (bits - 1)
    if zeros:
        stored = integers(np.uint8, n, -(-blocks * bits // 8)) if zeros == "packed" else normal(n, blocks) + zero
        zero = (fields(stored)[:, :blocks] if zeros == "packed" else stored)[..., None]
    cases.add(
        "MatMulNBits",
        cases.feed(x),
        codes,
        factors,
        stored,
        "",
        normal(n) if bias else "",
        domain=MICROSOFT,
        K=k,
        N=n,
        bits=bits,
        block_size=block,
        **attrs,
    )
    w = ((fields(codes) - zero) * factors[..., None].astype(float)).reshape(n, -1)[:, :k]
    return (x @ w.T + (normal(n) if bias else 0)).astype(x.dtype)


@pytest.mark.parametrize(("bits", "zeros"), [(4, None), (4, "packed"), (8, "float"), (2, "packed")])
def test_n_bit_products(bits, zeros):
    cases = Cases()
    shapes = itertools.product((0, 1, 2, 3, 4, 5, 31), [(16, 1, 16), (75, 37, 32), (300, 130, 128)])
    cases.check(
        [add_n_bits(cases, normal(m, k), n, bits, block, zeros, bias=m % 2) for m, (k, n, block) in shapes], atol=1e-4
    )


def test_n_bit_products_follow_new_lengths_and_weights():
    cases = Cases()
    run = cases.check([add_n_bits(cases, normal(2, 7, 100), 70, zeros="packed")], atol=1e-4)
    cases.weights = {name: np.roll(old, 1) for name, old in cases.weights.items()}
    run.update_weights(cases.weights)
    for shape in [(1, 1), (1, 3), (3, 9)]:
        cases.feeds["x0"] = normal(*shape, 100)
        cases.check(run=run, atol=1e-4)


def test_accuracy_level_4_rounds_each_block_of_activations(any_target):
    cases, want = Cases(), []
    for m, (k, n, block) in itertools.product((0, 1, 2, 3, 4, 5, 11, 20), [(75, 37, 32), (300, 130, 128)]):
        x = integers(np.int8, m, k).clip(-127).astype(np.float32)
        x[:, ::32], x[1:2], x[2:3, :32] = 127, -127, 0  # these need no rounding, and reach the largest sums
        want.append(
            add_n_bits(
                cases,
                x * 2 ** (np.arange(k, dtype=np.float32) // block % 3) / 256,
                n,
                4,
                block,
                "packed",
                accuracy_level=4,
            )
        )
    run = cases.check(want, atol=1e-4)
    cases.feeds["x2"] = normal(1, 75)
    exact = add_n_bits(Cases(), cases.feeds["x2"], 37, zeros="packed")
    assert np.linalg.norm(run.arrays(cases.feeds)["y2_0"] - exact) < 0.01 * np.linalg.norm(exact)
    cases.feeds["x2"][0, 40] = np.nan
    assert np.isnan(run.arrays(cases.feeds)["y2_0"]).all()


@pytest.mark.parametrize("zeros", [None, "packed"])
def test_accuracy_level_4_with_8_bit_codes(zeros):
    cases, want = Cases(), []
    for m, (k, block) in itertools.product((1, 7, 20), [(75, 32), (300, 128)]):
        x = integers(np.int8, m, k).clip(-127).astype(np.float32)
        x[:, ::32] = 127  # so that rounding changes nothing
        want.append(add_n_bits(cases, x / 256, 37, 8, block, zeros, accuracy_level=4))
    cases.check(want, atol=1e-4)


def test_accuracy_level_4_breaks_ties_as_onnxruntime_does():
    """Rows of a 4-bit embedding often hold half their peak. A flip there can send a token to another expert."""
    cases = Cases()
    x = (integers(np.int8, 9, 256) // 16).astype(np.float32) * scales(9, 2).repeat(128, 1)
    for block in (32, 128):
        add_n_bits(cases, x, 24, block=block, accuracy_level=4)
    cases.check(atol=1e-4 if platform.machine().lower() in ("x86_64", "amd64") else 0.02)  # on ARM it rounds otherwise


def test_dequantized_weights_stay_small():
    cases = Cases()

    def codes(dtype, *shape):
        bounds = ml_dtypes.iinfo(dtype)
        return np.random.default_rng(shape).integers(bounds.min, bounds.max + 1, shape).astype(dtype)

    for dtype in (ml_dtypes.int4, ml_dtypes.uint4, *BYTES):
        for parameters, attrs in [
            ((scales(5, 21), codes(dtype, 5, 21)), dict(axis=0, block_size=32)),
            ((scales(21),), {}),
            ((scales(), codes(dtype)), {}),
        ]:
            w = cases.add("DequantizeLinear", codes(dtype, 150, 21), *parameters, keep=False, **attrs)
            cases.add("MatMul", cases.feed(normal(2, len(parameters) * 2 - 1, 150)), w)
    assert cases.check(by_reference, atol=1e-4).report().fusions["blocked product"] == 12


def test_block_quantized_tables():
    cases, indices = Cases(), np.int64([[5, -1], [0, 39]])
    cases.add(
        "GatherBlockQuantized",
        integers(np.uint8, 40, 32),
        cases.feed(indices),
        scales(40, 2),
        integers(np.uint8, 40, 1),
        domain=MICROSOFT,
        block_size=32,
    )
    cases.add(
        "GatherBlockQuantized",
        (integers(np.int8, 40, 64) // 16).astype(ml_dtypes.int4),
        cases.feed(indices),
        scales(40, 4),
        domain=MICROSOFT,
        block_size=16,
    )
    cases.check()
