"""Silently wrong numbers that the compiled path is prone to: shortcuts that hold only for ordinary values."""

import logging

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from support import DEVICE, assert_same, by_onnxruntime, by_reference, check, normal
from support.older import needs_new_onnx

import onnxops

on_the_cpu = pytest.mark.skipif(bool(DEVICE), reason="plans are the CPU's")


def model(text, opset=21, **weights):
    made = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "com.microsoft" : 1]> g {text}')
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return made


@pytest.mark.parametrize("sizes", [(1, 2, 3), (3, 2, 1)])
@pytest.mark.parametrize(("kind", "factor"), [(np.int64, 6364136223846793005), (np.int32, 1664525000)])
def test_shape_arithmetic_wraps_whichever_call_came_first(kind, factor, sizes):
    name, code = kind.__name__, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(kind))
    made = model(f"""(float[n] x) => ({name}[1] y) {{ s = Shape(x)  n = Cast<to = {code}>(s)
        f = Constant<value = {name}[1] {{{factor}}}>()  p = Constant<value = {name}[1] {{1000}}>()
        h = Mul(n, f)  y = Mod(h, p) }}""")
    check(
        made,
        *({"x": normal(size)} for size in sizes),
        oracle=lambda _, feeds: [kind([feeds["x"].size]) * kind([factor]) % 1000],
    )


@pytest.mark.parametrize("odd", [-1e9, 1e4, np.inf, np.nan])
@pytest.mark.parametrize(
    ("shape", "kernel", "attrs"),
    [
        ((1, 64, 400), (5,), "pads=[4,0]"),
        ((2, 40, 500), (11,), "pads=[15,15], dilations=[3]"),
        ((1, 36, 30, 29), (3, 3), "pads=[1,1,1,1]"),
    ],
)
def test_a_convolution_ignores_the_values_that_it_does_not_read(shape, kernel, attrs, odd):
    w = normal(44, shape[1], *kernel) / np.float32(17)
    made = model(f"(float{list(shape)} x) => (y) {{ c = Conv<{attrs}>(x, w, b)  y = LeakyRelu(c) }}", w=w, b=normal(44))
    run, x = onnxops.load(made, device=DEVICE), normal(*shape)
    x[0, 3, ..., -8] = odd
    (want,) = by_onnxruntime(made, {"x": x})
    assert_same(run.arrays([x])["y"], want, 1e-3, 1e-4)
    assert DEVICE or "winograd" in [kernel.name for kernel in run.report().kernels]


@on_the_cpu
def test_an_update_to_an_infinite_factor_undoes_its_fold():
    text = "(float[1,3,5,5] x) => (float[1,4,4,4] y) { c = Conv(x, w)  y = Mul(c, k) }"
    w, feeds = normal(4, 3, 2, 2), {"x": normal(1, 3, 5, 5)}
    run = onnxops.load(model(text, w=w, k=normal(4, 1, 1)))
    run.arrays(feeds)
    for factor, compiles in ((3, 1), (np.inf, 2), (3e38, 2), (5, 2)):
        k = np.full((4, 1, 1), factor, np.float32)
        run.update_weights({"k": k})
        assert_same(run.arrays(feeds)["y"], by_onnxruntime(model(text, w=w, k=k), feeds)[0])
        assert run.report().compiles == compiles


def test_huge_scales_leave_a_product_of_zeros_at_zero():
    made = model(
        """(int8[2,4] x) => (float[2,3] y) {
        a = DequantizeLinear(x, s)  b = DequantizeLinear(w, s)  y = MatMul(a, b) }""",
        w=np.ones((4, 3), np.int8),
        s=np.float32(1e30),
    )
    check(made, {"x": np.zeros((2, 4), np.int8)})


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parametrize("zeros", [None, np.uint8, np.float32])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_huge_input_with_zero_weights_cancels_nothing(bits, zeros, rows):
    zero = 2 ** (bits - 1) if zeros is None else 5
    codes, x = np.random.default_rng(0).integers(0, 2**bits, (24, 64), np.uint8), normal(rows, 64)
    codes[:, 7], x[:, 7] = zero, 1e12
    weights = {
        "w": (codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4).reshape(24, 2, -1),
        "s": np.full((24, 2), 0.01, np.float32),
    }
    if zeros:
        weights["z"] = (
            np.full((24, 1), 0x55, zeros) if (zeros, bits) == (np.uint8, 4) else np.full((24, 2), zero, zeros)
        )
    made = model(
        f"""(float[m,64] x) => (float[m,24] y) {{
        y = com.microsoft.MatMulNBits<K=64, N=24, bits={bits}, block_size=32>(x, {", ".join(weights)}) }}""",
        **weights,
    )
    check(
        made, {"x": x}, oracle=[(x @ (codes.T - float(zero)) / 100).astype(np.float32)], atol=1e-4, paths=["compiled"]
    )


@pytest.mark.parametrize("rows", [1, 4, 9])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_huge_input_does_not_overflow_before_its_block_is_scaled(bits, rows):
    x = normal(rows, 64)
    x[-1, 40] = 3e38
    made = model(
        f"""(float[m,64] x) => (float[m,24] y) {{
        y = com.microsoft.MatMulNBits<K=64, N=24, bits={bits}, block_size=32>(x, w, s) }}""",
        w=np.zeros((24, 2, 4 * bits), np.uint8),
        s=np.full((24, 2), 2.0**-bits, np.float32),
    )
    check(made, {"x": x}, oracle=[x @ np.full((64, 24), -0.5, np.float32)], paths=["compiled"])


def test_gelu_of_minus_infinity_is_nan():
    made = model("(float[4] x) => (float[4] y) { y = Gelu(x) }")
    check(made, {"x": np.float32([-np.inf, np.inf, -3e38, 3e38])}, oracle=[np.float32([np.nan, np.inf, 0, 3e38])])


def test_antialiasing_spreads_a_nan_only_where_its_filter_reaches():
    made = model('(float[1,12] x) => (float[1,4] y) { y = Resize<mode="linear", antialias=1>(x, , , s) }', s=[1, 4])
    x = normal(1, 12)
    (want,) = by_reference(made, {"x": x})
    x[0, 4], want[0, 1] = np.nan, np.nan
    check(made, {"x": x}, oracle=[want])


@on_the_cpu
def test_a_stream_of_crop_boxes_stops_compiling(caplog):
    made = model(
        """(float[1,3,64,64] x, float[8] roi) => (float[1,3,32,32] y) {
        y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, , sizes) }""",
        sizes=[1, 3, 32, 32],
    )
    feeds = [{"x": normal(1, 3, 64, 64), "roi": np.float32([0, 0, step / 50, 0, 1, 1, 1, 1])} for step in range(12)]
    with caplog.at_level(logging.INFO, "onnxops"):
        assert check(made, *feeds, atol=1e-4, paths=["compiled"]).report().compiles <= 4
    assert "none of the 3 plans so far" in caplog.text
    assert "(Resize) has no kernel, and runs on the host: it would need a plan for each" in caplog.text


HALVES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


@pytest.mark.parametrize("kind", HALVES)
@pytest.mark.parametrize(
    "made",
    [
        "Softmax(x)",
        "MatMul(x, w)",
        "Gemm(x, w, b)",
        "LayerNormalization(x, b)",
        "CumSum(x, one)",
        "Gelu(x)",
        'Einsum<equation="ij,jk->ik">(x, w)',
        "LogSoftmax(x)",
    ],
)
@needs_new_onnx
def test_a_half_precision_value_is_one_number(made, kind):
    """As in a top-1 router, or a heat map's peaks."""
    dtype = HALVES[kind]
    text = f"""({kind}[n,8] x) => (top, gap, wide, picked) {{ c = {made}  m = ReduceMax(c, axes)  top = Equal(c, m)
        gap = Sub(c, m)  wide = Cast<to=1>(c)  i = ArgMax<axis=1>(c)  picked = GatherElements<axis=1>(gap, i) }}"""
    run = onnxops.load(
        model(text, axes=[1], one=1, w=normal(8, 8, dtype=dtype), b=normal(8, dtype=dtype)), device=DEVICE
    )
    top, gap, wide, picked = run.arrays([normal(100, 8, dtype=dtype)]).values()
    assert top.any(axis=1).all() and not picked.any()
    np.testing.assert_array_equal(top, gap == 0)
    np.testing.assert_array_equal(top, wide == wide.max(axis=1, keepdims=True))


def test_float16_max_pool_gives_valid_indices():
    made = model(
        """(float16[1,8,h,w] x) => (int64[1,2,?,?] y) {
        c = Conv(x, w)  m, y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c) }""",
        w=normal(2, 8, 3, 3, dtype=np.float16),
    )
    assert onnxops.load(made, device=DEVICE).arrays([normal(1, 8, 20, 20, dtype=np.float16)])["y"].min() >= 0


def test_a_float16_overflow_guard_works_after_a_product():
    made = model(
        "(float16[n,8] x) => (float16[n,8] y) { c = MatMul(x, w)  over = IsInf(c)  y = Where(over, most, c) }",
        w=np.full((8, 8), 200, np.float16),
        most=np.float16(64000),
    )
    check(made, {"x": np.full((2, 8), 100, np.float16)}, oracle=[np.full((2, 8), 64000, np.float16)])


@pytest.mark.parametrize("node", ["Gather(x, i)", "GatherElements(x, i)", "ScatterElements(x, i, x)"])
@pytest.mark.parametrize("jit", [False, True])
def test_an_index_out_of_range_is_told_with_its_bound(node, jit):
    run = onnxops.load(model(f"(float[n] x, int64[n] i) => (y) {{ y = {node} }}"), jit=jit, device=DEVICE)
    for size, index in ((5, 7), (40, -41)):
        with pytest.raises(onnxops.NodeError, match=rf"index {index} is out of range \[-{size}, {size - 1}\]"):
            run.arrays([normal(size), np.int64([0] * (size - 1) + [index])])


def test_folding_gives_the_answer_that_running_gives():
    x = np.float32([1e20, 1])
    check(
        model("() => (y) { y = ReduceL2(x) }", x=x),
        {},
        oracle=by_onnxruntime(model("(float[2] x) => (y) { y = ReduceL2(x) }"), {"x": x}),
    )
