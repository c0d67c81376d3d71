"""The com.microsoft ops, but for attention, against onnxruntime."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import by_onnxruntime, check, check_op, ints, make_model, node, normal

import onnxops

X = normal(2, 3, 8)


def check_ms(op, *inputs, **options):
    return check_op(op, *inputs, domain="com.microsoft", **options)


def integers(*shape, dtype=np.uint8, low=None, high=None, seed=0):
    limits = np.iinfo(dtype)
    low, high = limits.min if low is None else low, limits.max + 1 if high is None else high
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def scale(value):
    return np.array(value, np.float32)


@pytest.mark.parametrize(("op", "extra"), [("SkipLayerNormalization", 2), ("SkipSimplifiedLayerNormalization", 1)])
@pytest.mark.thorough
def test_skip_norms(op, extra):
    check_ms(op, X, normal(3, 8), *(normal(8, seed=i) for i in range(1 + extra)), outputs=4, epsilon=0.1)
    check_ms(op, *(value.astype(np.float16) for value in (X[0] * 300, X[1], normal(8))))


def test_simplified_layer_norm():
    check_op("SimplifiedLayerNormalization", X, normal(3, 8), axis=1, outputs=2, opset=14)


def test_embed_layer_norm():
    ids, mask = integers(2, 3, dtype=np.int32, low=0, high=5), np.array([[1, 1, 0], [1, 0, 0]], np.int32)
    words, places, norm = normal(5, 8), normal(6, 8), (normal(8), normal(8, seed=1))
    inputs = ids, ids % 2, words, places, normal(2, 8), *norm, mask
    check_ms("EmbedLayerNormalization", *inputs, outputs=3, second={0: ids.T, 1: ids.T % 2, 7: mask.T})
    inputs = ids, None, words, places, None, *norm, None, ids[:1]
    check_ms("EmbedLayerNormalization", *inputs, outputs=2, second={0: ids.T, 8: ids.T[:1]})


@pytest.mark.parametrize(
    ("op", "bias", "attrs"),
    [("Gelu", 0, {}), ("BiasGelu", 1, {}), ("FastGelu", 1, {}), ("QuickGelu", 0, {}), ("QuickGelu", 0, {"alpha": 1.0})],
)
def test_gelus(op, bias, attrs):
    check_ms(op, X, *[normal(8)] * bias, **attrs)


def test_fused_matmul():
    check_ms("FusedMatMul", X, normal(2, 3, 5), transA=1, alpha=0.5)
    check_ms("FusedMatMul", normal(3, 2, 8), normal(5, 2, 8), transBatchA=1, transBatchB=1, transB=1)
    check_ms("FusedMatMul", normal(8), normal(5, 8), transA=1, transB=1)


def test_fused_gemm():
    check_ms(
        "FusedGemm", X[0], normal(5, 8), normal(5), transB=1, beta=2.0, activation="LeakyRelu", activation_alpha=0.2
    )


@pytest.mark.parametrize(
    "attrs",
    [
        {"activation": "Relu"},
        {"activation": "Clip", "activation_params": [-1.0, 2.0]},
        {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]},
    ],
)
@pytest.mark.thorough
def test_fused_conv(attrs):
    check_ms("FusedConv", X, normal(4, 3, 3), normal(4), normal(2, 4, 8), pads=[1, 1], constant=[1, 2], **attrs)


@pytest.mark.parametrize(
    ("bits", "zeros", "grouped"),
    [
        (4, None, False),
        (4, "packed", False),
        (4, "float", False),
        (4, None, True),
        (2, "packed", False),
        (8, None, False),
        (8, "packed", False),
    ],
)
def test_matmul_n_bits(bits, zeros, grouped):
    zero_points = {None: None, "packed": integers(5, -(-3 * bits // 8)), "float": normal(5, 3) + 8}[zeros]
    depth = 48 if grouped else 40  # the last block may be short
    groups = np.random.default_rng(0).permutation(np.arange(depth, dtype=np.int32) // 16) if grouped else None
    check_ms(
        "MatMulNBits",
        normal(2, 3, depth),
        integers(5, 3, 2 * bits),
        normal(5, 3) / 2**bits,
        zero_points,
        groups,
        normal(5),
        K=depth,
        N=5,
        bits=bits,
        block_size=16,
        constant=range(1, 6),
    )


def test_matmul_n_bits_takes_zero_points_by_group():
    """onnxruntime 1.32 ignores packed zero points when there is a g_idx, so the oracle is the formula."""
    x, weight, scales, zeros = normal(2, 32), integers(5, 2, 8), normal(5, 2) / 16, integers(5, 1)
    groups = np.arange(32, dtype=np.int32) % 2
    steps, points = (np.stack([v & 15, v >> 4], -1).reshape(5, -1).astype(np.float32) for v in (weight, zeros))
    check_ms(
        "MatMulNBits",
        x,
        weight,
        scales,
        zeros,
        groups,
        K=32,
        N=5,
        block_size=16,
        constant=range(1, 5),
        oracle=[x @ ((steps - points[:, groups]) * scales[:, groups]).T],
    )


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, True), (2, True)])
def test_gather_packed_blocks(bits, zeros):
    zero_points = integers(6, -(-3 * bits // 8)) if zeros else None
    check_ms(
        "GatherBlockQuantized",
        integers(6, 6 * bits),
        ints(5, -2, 0, 1).reshape(2, 2),
        normal(6, 3),
        zero_points,
        bits=bits,
        block_size=16,
        constant=[0, 2, 3],
    )


@pytest.mark.parametrize(
    ("dtype", "gather_axis", "quantize_axis"),
    [(ml_dtypes.int4, 0, 1), (ml_dtypes.uint4, 1, 1), (ml_dtypes.int4, 1, 0), (ml_dtypes.float8_e4m3fn, 0, -1)],
)
def test_gather_narrow_blocks(dtype, gather_axis, quantize_axis):
    blocks = (2, 20) if quantize_axis == 0 else (20, 2)
    zeros = integers(*blocks, high=8).astype(dtype) if gather_axis else None
    check_ms(
        "GatherBlockQuantized",
        integers(20, 20, high=16).astype(dtype),
        ints(17, -5, 20, -21).reshape(2, 2),
        normal(*blocks),
        zeros,
        block_size=16,
        gather_axis=gather_axis,
        quantize_axis=quantize_axis,
        constant=[0, 2, 3],
    )


def test_integer_matmuls():
    weight, scales = integers(8, 5, dtype=np.int8, low=-64, high=64), np.abs(normal(5)) / 64
    zeros = integers(5, dtype=np.int8, low=-4, high=4)
    check_ms("DynamicQuantizeMatMul", X, weight, scales, zeros, normal(5), constant=[1, 2, 3, 4])
    check_ms("DynamicQuantizeMatMul", X, weight, scales[:1])
    check_ms(
        "MatMulIntegerToFloat", integers(2, 3, 8), weight, scale([0.02]), scales, np.uint8([120]), zeros, normal(5)
    )
    operands = integers(8, 3), scale(0.02), np.uint8(120), weight.T, scales, zeros, integers(5, dtype=np.int32) >> 20
    check_ms("QGemm", *operands, transA=1, transB=1, alpha=0.5)
    check_ms("QGemm", *operands, scale(0.05), np.uint8(128), transA=1, transB=1)


def test_dynamic_quantize_lstm():
    """onnxruntime rounds each step's inputs to 8 bits, so the exact oracle is a float LSTM on the same weights."""
    weight, recurrence = (integers(2, rows, 16, dtype=np.int8, low=-64, high=64) for rows in (8, 4))
    scales, zeros, bias = np.abs(normal(2, 16)) / 128, np.zeros((2, 16), np.int8), normal(2, 32)
    feeds = {
        "x": X,
        "w": (weight * scales[:, None]).transpose(0, 2, 1).copy(),
        "r": (recurrence * scales[:, None]).transpose(0, 2, 1).copy(),
        "b": bias,
    }
    attrs = {"hidden_size": 4, "direction": "bidirectional"}
    exact = by_onnxruntime(make_model([node("LSTM", "x w r b", "y h c", **attrs)], feeds, "yhc"), feeds)
    inputs = X, weight, recurrence, bias, *[None] * 4, scales, zeros, scales, zeros
    attrs["second"] = {0: normal(4, 2, 8)}
    check_ms("DynamicQuantizeLSTM", *inputs, outputs=3, oracle=exact, place="host", **attrs)
    check_ms("DynamicQuantizeLSTM", *inputs, outputs=3, atol=0.02, place="host", **attrs)


def test_quantize_and_back():
    check_ms("QuantizeLinear", X, scale([0.01, 0.02, 0.03]), np.int16([1, 2, 3]), axis=1)
    check_ms("QuantizeLinear", X, scale(0.01))
    check_ms("DequantizeLinear", integers(2, 3), scale([0.01]), np.uint8([7]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_qlinear_family(dtype):
    middle = np.iinfo(dtype).min + 128
    x = integers(2, 4, 4, 3, dtype=dtype), scale(0.0213), dtype(middle + 3)
    other = integers(2, 4, 4, 3, dtype=dtype, seed=1), scale(0.0171), dtype(middle - 9)
    out, unit = (scale(0.0317), dtype(middle + 1)), (scale(1 / 256), dtype(middle - 128))
    check_ms("QLinearAdd", *x, *other, *out)
    check_ms("QLinearMul", *x, other[0][0, 0, 0], *other[1:], *out)
    check_ms("QLinearSigmoid", *x, *unit)
    check_ms("QLinearLeakyRelu", *x, *out, alpha=0.2)
    check_ms("QLinearConcat", *out, *x, *other, axis=-1)
    check_ms("QLinearWhere", normal(4, 3) > 0, *x, *other, *out)
    check_ms("QLinearGlobalAveragePool", *x, *out, channels_last=1)
    check_ms("QLinearAveragePool", *x, *out, kernel_shape=[2, 2], pads=[1, 0, 0, 1])
    for opset in 11, 13:
        inputs = dict(zip("abcde", map(np.asarray, (*x, *unit))))
        softmax = node("QLinearSoftmax", "a b c d e", domain="com.microsoft", axis=2, opset=opset)
        feeds = {"a": inputs.pop("a")}
        check(make_model([softmax], feeds, weights=inputs), feeds)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("segmented", [True, False])
def test_quantized_embed_layer_norm(dtype, segmented):
    ids, mask = integers(2, 3, dtype=np.int32, low=0, high=5), np.array([[1, 1, 0], [1, 0, 0]], np.int32)
    tables = [integers(*shape, dtype=dtype, seed=i) for i, shape in enumerate([(5, 8), (6, 8), (2, 8), (8,), (8,)])]
    scales, zeros = [scale(0.01 * i) for i in range(1, 6)], list(integers(5, dtype=dtype))
    if not segmented:
        tables[2] = scales[2] = zeros[2] = None
    check_ms(
        "QEmbedLayerNormalization",
        ids,
        ids % 2 if segmented else None,
        *tables,
        mask if segmented else None,
        *scales,
        *zeros,
        outputs=2,
        epsilon=0.1,
        constant=[*range(2, 7), *range(8, 18)],
    )


def test_an_optimised_bert_after_quantize_dynamic(tmp_path):
    fused = {"domain": "com.microsoft"}
    nodes = [
        node("EmbedLayerNormalization", "ids types words places kinds g b mask", "e lengths", **fused),
        node("Attention", "e qkv qkv_bias lengths", "a", num_heads=2, **fused),
        node("MatMul", "a w", "p"),
        node("SkipLayerNormalization", "p e g b", **fused),
    ]
    shapes = {
        "words": (20, 16),
        "places": (9, 16),
        "kinds": (2, 16),
        "g": (16,),
        "b": (16,),
        "qkv": (16, 48),
        "qkv_bias": (48,),
        "w": (16, 16),
    }
    feeds = [
        {
            "ids": integers(*shape, dtype=np.int32, low=0, high=20),
            "mask": np.ones(shape, np.int32),
            "types": integers(*shape, dtype=np.int32, low=0, high=2),
        }
        for shape in [(2, 5), (3, 7)]
    ]
    weights = {name: normal(*shape, seed=i) / 4 for i, (name, shape) in enumerate(shapes.items())}
    quantization.quantize_dynamic(
        make_model(nodes, feeds[0], weights=weights, dynamic=True),
        tmp_path / "q.onnx",
        weight_type=quantization.QuantType.QUInt8,
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )
    model = onnx.load(tmp_path / "q.onnx")
    assert {"QEmbedLayerNormalization", "QAttention"} <= {step.op_type for step in model.graph.node}
    assert check(model, *feeds).report().placement.keys() == {"compiled"}


@pytest.mark.parametrize(("quant_type", "depth", "block_size"), [(0, 32, 16), (1, 32, 64), (1, 7, 16)])
def test_matmul_bnb4(quant_type, depth, block_size):
    """With a depth of 7, blocks span rows, the last is short, and the last byte is half used."""
    codes, scales = integers(-(-5 * depth // 2)), normal(-(-5 * depth // block_size))
    run = check_ms(
        "MatMulBnb4",
        normal(2, 3, depth),
        codes,
        scales,
        K=depth,
        N=5,
        block_size=block_size,
        quant_type=quant_type,
        constant=[1, 2],
    )
    assert len(run.report().kernels) == 1


def test_matmul_bnb4_backward_and_in_half_precision():
    """onnxruntime has these on GPUs only, so the oracle is the weight that it gives for an identity."""
    weights, attrs = {"w": integers(40), "s": scale([1, 2, 0.5, 1, 4])}, dict(K=16, N=5, block_size=16, quant_type=0)
    eye = {"x": np.eye(16, dtype=np.float32)}
    (weight,) = by_onnxruntime(
        make_model([node("MatMulBnb4", "x w s", domain="com.microsoft", **attrs)], eye, weights=weights), eye
    )
    check_ms("MatMulBnb4", normal(3, 5), *weights.values(), transB=0, oracle=[normal(3, 5) @ weight.T], **attrs)
    check_ms(
        "MatMulBnb4",
        np.float16(eye["x"]),
        weights["w"],
        np.float16(weights["s"]),
        constant=[1, 2],
        oracle=[np.float16(weight)],
        **attrs,
    )


GRID = normal(2, 2, 3, 2)
CONVOLVED = integers(2, 4, 5, 4), scale(0.02), np.uint8(120), integers(6, 2, 2, 2), np.abs(normal(6)) / 100
CONVOLVED += np.uint8(128), scale(0.05), np.uint8(100), integers(6, dtype=np.int32) >> 22


@pytest.mark.parametrize(
    ("op", "inputs", "options"),
    [
        ("TransposeMatMul", [X, normal(2, 5, 3)], {"transA": 1, "transB": 1, "alpha": 0.5}),
        ("MatMulInteger16", [integers(3, 4, dtype=np.int16) >> 2, integers(4, 2, dtype=np.int16) >> 2], {}),
        ("GridSample", [normal(2, 3, 4, 5), GRID], {}),
        ("GridSample", [normal(2, 3, 4, 5), GRID], {"mode": "bicubic", "padding_mode": "border", "align_corners": 1}),
        ("GridSample", [normal(2, 3, 4, 5), GRID], {"mode": "nearest", "padding_mode": "reflection"}),
        ("Trilu", [X], {}),
        ("Trilu", [X, np.int64(-1)], {"upper": 0}),
        ("GatherND", [X, np.int32([[1, -1], [0, 2]])], {}),
        ("ExpandDims", [X, np.int32(-2)], {}),
        ("ExpandDims", [np.array(["a", "b"], object), np.int32(0)], {"constant": [1]}),
        ("Pad", [X, ints(0, 1, 2, 0, 0, -1), scale([1.5])], {}),
        ("Pad", [X, ints(0, 1, 2, 0, 0, 1).reshape(1, 6)], {"mode": "reflect"}),
        (
            "ConvTransposeWithDynamicPads",
            [normal(1, 2, 3, 3), normal(2, 3, 3, 3), ints(1, 0, 1, 2), normal(3)],
            {"strides": [2, 2], "constant": [1, 3]},
        ),
        ("QLinearConv", CONVOLVED, {"group": 2, "pads": [1, 0, 0, 1], "constant": range(1, 9)}),
        ("QLinearConv", CONVOLVED, {"group": 2, "strides": [2, 1], "channels_last": 1, "constant": range(1, 9)}),
        ("NhwcMaxPool", [integers(2, 5, 4, 3)], {"kernel_shape": [2, 2], "strides": [2, 2], "ceil_mode": 1}),
        ("Range", [np.int32([2]), np.int32([7])], {}),
        ("Range", [scale(2), scale(-1), scale(-0.75)], {}),
        ("Unique", [scale([2, 1, 1, 3, 4, 3])], {"outputs": 3}),
        ("Inverse", [normal(2, 3, 3)], {}),
        ("Inverse", [np.float16([[2, 1], [1, 3]])], {}),
        ("CDist", [X[0], normal(5, 8)], {"metric": "sqeuclidean"}),
        ("CDist", [np.float64(X[0]), np.float64(normal(5, 8))], {"metric": "euclidean"}),
    ],
)
def test_twins_of_standard_ops(op, inputs, options):
    places = {"MatMulInteger16": "generated"} | dict.fromkeys(["Range", "Unique", "Inverse", "CDist"], "host")
    second = None
    if op == "Inverse":  # a matrix that grows by repeating a row is singular
        second = {0: (4 * np.eye(4) + normal(*inputs[0].shape[:-2], 4, 4)).astype(inputs[0].dtype)}
    check_ms(
        op,
        *inputs,
        place=places.get(op, "compiled"),
        second=second,
        one_size="its inputs are single numbers" if op == "Range" else None,
        **options,
    )


def test_the_distance_of_close_points_does_not_cancel():
    check_ms(
        "CDist",
        scale([[1e4, 1e4]]),
        scale([[1e4 + 3, 1e4 - 4], [1e4, 1e4]]),
        metric="euclidean",
        oracle=[scale([[5, 0]])],
        place="host",
    )


def test_a_file_optimised_for_one_cpu_asks_for_the_original():
    nodes = [
        node("ReorderInput", "x", "r", domain="com.microsoft.nchwc"),
        node("ReorderOutput", "r", domain="com.microsoft.nchwc", channels=3),
    ]
    with pytest.raises(onnxops.UnsupportedError, match="for one CPU: load the original"):
        onnxops.load(make_model(nodes, {"x": X}))


def test_blocks_are_gathered_from_a_table_of_open_size():
    feeds = {"table": integers(6, 16), "at": ints(5, 0), "scales": normal(6, 2)}
    gather = node("GatherBlockQuantized", list(feeds), domain="com.microsoft", block_size=16)
    check(make_model([gather], feeds, dynamic=True), feeds)


def test_one_scale_serves_every_row_of_a_float8_table():
    check_ms(
        "GatherBlockQuantized",
        integers(4, 20, high=16).astype(ml_dtypes.float8_e4m3fn),
        ints(3, 1),
        normal(1, 1),
        block_size=0,
        constant=[0, 2],
    )


def test_load_lists_the_variants_that_are_not_covered():
    variants = [
        ("FusedGemm", 2, {"activation": "Shape"}),
        ("Attention", 3, {"num_heads": 1, "do_rotary": 1}),
        ("RotaryEmbedding", 4, {"scale": 2.0}),
        ("MultiHeadAttention", 10, {"num_heads": 1}),
        ("GroupQueryAttention", 7, {"num_heads": 1, "kv_num_heads": 1, "k_quant_type": "PER_TENSOR"}),
        ("MatMulNBits", 3, {"K": 16, "N": 1, "block_size": 16, "weight_prepacked": 1}),
    ]
    nodes = [node(op, ["x"] * count, op, domain="com.microsoft", **attrs) for op, count, attrs in variants]
    model = make_model(nodes, {"x": X}, [op for op, _, _ in variants])
    with pytest.raises(
        onnxops.UnsupportedError,
        match=r"activation.*do_rotary.*scale.*cache_indirection.*k_quant_type.*weight_prepacked",
    ):
        onnxops.load(model)
    onnxops.load(model, ops={op: lambda *inputs, **attrs: inputs[0] for op, _, _ in variants})
