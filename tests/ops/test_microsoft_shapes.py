"""A fused op refuses inputs whose shapes do not belong together, wherever onnxruntime does."""

from contextlib import suppress

import numpy as np
import pytest
from support import DEVICE, PATHS, by_onnxruntime, make_model, node, normal

import onnxops


def int32(*shape, value=1):
    return np.full(shape, value, np.int32)


def codes(*shape, dtype=np.uint8):
    return np.full(shape, 3, dtype)


def scales(*shape):
    return np.full(shape, 0.5, np.float32)


X, WIDE, NARROW, PAST, ANGLES = normal(2, 3, 8), normal(2, 3, 64), normal(2, 3, 32), normal(2, 2, 5, 16), normal(12, 8)
POSITIONS = np.ones((2, 3), np.int64)
TABLES = [(5, 8), (6, 8), (2, 8), (8,), (8,)]
PER_TENSOR = scales(), codes()
IMAGE = codes(2, 3, 4, 4), *PER_TENSOR
HEADS = {"num_heads": 4, "kv_num_heads": 2}
OUTPUTS = {
    "EmbedLayerNormalization": 2,
    "QEmbedLayerNormalization": 2,
    "Attention": 2,
    "QAttention": 2,
    "MultiHeadAttention": 3,
    "GroupQueryAttention": 3,
}  # that onnxruntime needs named
# Each is a call that works: a title that starts with the op, its inputs and its attributes.
CALLS = {
    "SkipLayerNormalization": ([X, X, normal(8), normal(8), normal(8)], {}),
    "SkipSimplifiedLayerNormalization": ([X, X, normal(8), normal(8)], {}),
    "EmbedLayerNormalization": ([*[int32(2, 3)] * 2, *(normal(*s) for s in TABLES), *[int32(2, 3)] * 2], {}),
    "QEmbedLayerNormalization": (
        [int32(2, 3), int32(2, 3), *(codes(*s) for s in TABLES), int32(2, 3), *[scales()] * 5, *[codes()] * 5],
        {},
    ),
    "BiasGelu": ([X, normal(8)], {}),
    "FastGelu": ([X, normal(8)], {}),
    "FusedMatMul": ([X, normal(2, 5, 8)], {"transB": 1}),
    "FusedMatMul by rows": ([normal(3, 2, 8), normal(2, 8, 5)], {"transBatchA": 1}),
    "FusedGemm": ([X[0], normal(8, 5), normal(3, 5)], {"activation": "Relu"}),
    "FusedConv": ([X, normal(4, 3, 3), normal(4), normal(2, 4, 6)], {"activation": "Relu"}),
    "MatMulNBits": (
        [NARROW, codes(5, 2, 8), scales(5, 2), codes(5, 1), int32(32), normal(5)],
        {"K": 32, "N": 5, "block_size": 16},
    ),
    "MatMulNBits plain": (
        [NARROW, codes(5, 2, 8), scales(5, 2), scales(5, 2), None, normal(5)],
        {"K": 32, "N": 5, "block_size": 16},
    ),
    "MatMulBnb4": ([X, codes(20), scales(3)], {"K": 8, "N": 5, "block_size": 16, "quant_type": 1}),
    "GatherBlockQuantized": ([codes(6, 32), POSITIONS, scales(6, 4), codes(6, 2)], {"block_size": 16}),
    "MatMulIntegerToFloat": ([codes(2, 3, 8), codes(8, 5), scales(1), scales(5), codes(1), codes(5), normal(5)], {}),
    "DynamicQuantizeMatMul": ([X, codes(8, 5), scales(5), codes(5), normal(5)], {}),
    "QGemm": ([codes(3, 8), *PER_TENSOR, codes(8, 5), scales(5), codes(5), int32(3, 5), *PER_TENSOR], {}),
    "DynamicQuantizeLSTM": (
        [
            X,
            codes(1, 8, 16),
            codes(1, 4, 16),
            normal(1, 32),
            int32(3),
            normal(1, 3, 4),
            normal(1, 3, 4),
            normal(1, 12),
            *[scales(1, 16), codes(1, 16)] * 2,
        ],
        {"hidden_size": 4},
    ),
    "QuantizeLinear": ([X, scales(3), codes(3)], {"axis": 1}),
    "DequantizeLinear": ([codes(2, 3, 8), scales(3), codes(3)], {"axis": 1}),
    "QLinearAdd": ([*IMAGE, *IMAGE, *PER_TENSOR], {}),
    "QLinearSigmoid": ([*IMAGE, *PER_TENSOR], {}),
    "QLinearGlobalAveragePool": ([*IMAGE, *PER_TENSOR], {}),
    "QLinearConcat": ([*PER_TENSOR, *IMAGE, *IMAGE], {"axis": 1}),
    "QLinearWhere": ([normal(4, 4) > 0, *IMAGE, *IMAGE, *PER_TENSOR], {}),
    "QLinearConv": ([*IMAGE, codes(5, 3, 2, 2), scales(5), codes(5), *PER_TENSOR, int32(5)], {}),
    "CDist": ([X[0], normal(5, 8)], {}),
    "RotaryEmbedding": ([WIDE, POSITIONS, ANGLES, ANGLES], {}),
    "RotaryEmbedding from one position": ([PAST, POSITIONS[0, :1], ANGLES, ANGLES], {}),
    "Attention": ([X, normal(8, 96), normal(96), int32(2, 8), np.stack([PAST, PAST])], {"num_heads": 2}),
    "Attention with ends and a bias": (
        [X, normal(8, 96), normal(96), int32(2), None, normal(2, 2, 3, 3)],
        {"num_heads": 2},
    ),
    "Attention with pairs": (
        [X, normal(8, 40), normal(40), int32(2, 3, 3)],
        {"num_heads": 2, "qkv_hidden_sizes": [16, 16, 8]},
    ),
    "QAttention": (
        [
            codes(2, 3, 8),
            codes(8, 96),
            normal(96),
            scales(),
            scales(96),
            int32(2, 8),
            codes(),
            codes(96),
            np.stack([PAST, PAST]),
        ],
        {"num_heads": 2},
    ),
    "MultiHeadAttention": (
        [NARROW, NARROW, NARROW, normal(96), int32(2, 8), normal(2, 2, 3, 8), PAST, PAST],
        {"num_heads": 2},
    ),
    "MultiHeadAttention over a cache": ([NARROW, PAST, PAST, None, int32(2, 3, 5)], {"num_heads": 2}),
    "GroupQueryAttention": (
        [
            WIDE,
            NARROW,
            NARROW,
            None,
            None,
            int32(2, value=2),
            int32(value=3),
            ANGLES,
            ANGLES,
            POSITIONS,
            normal(2, 4, 3, 3),
            normal(4),
        ],
        {**HEADS, "do_rotary": 1},
    ),
    "GroupQueryAttention step": (
        [
            WIDE[:, :1],
            NARROW[:, :1],
            NARROW[:, :1],
            PAST,
            PAST,
            int32(2, value=5),
            int32(value=6),
            ANGLES,
            ANGLES,
            POSITIONS[:, :1],
            normal(2, 4, 1, 6),
        ],
        {**HEADS, "do_rotary": 1},
    ),
}
STANDARD_CALLS = {
    "LayerNormalization": ([X, normal(3, 8), normal(3, 8)], {"axis": 1}),
    "RMSNormalization": ([X, normal(3, 8)], {"axis": 1}),
    "SimplifiedLayerNormalization": ([X, normal(3, 8)], {"axis": 1}),
    "Attention of ONNX": ([normal(2, 4, 3, 16), PAST, PAST, normal(2, 4, 3, 5)], {}),
    "RotaryEmbedding of ONNX": ([WIDE, ANGLES, ANGLES, POSITIONS], {"num_heads": 4}),
}
CALLS |= STANDARD_CALLS
# These have one meaning, which a standard op gives them too, though onnxruntime's kernel lacks it.
ANSWERED = {
    "FusedGemm": {("x0", (3, 3, 8))},  # a batch of matrices
    "MatMulIntegerToFloat": {("x4", (3, 1))},  # a zero point for each row
    "QLinearConv": {("x0", (2, 3, 1, 4)), ("x0", (2, 3, 4, 1))},  # no window fits, and the result is empty
    "MultiHeadAttention over a cache": {("x2", (2, 2, 5, size)) for size in (1, 17, 32)},  # values of another size
    "Attention of ONNX": {("x3", (2, 4, 1, 5)), ("x3", (2, 4, 3, 1))},  # a mask that broadcasts, or is padded
    "RotaryEmbedding of ONNX": {("x3", (1, 3))},  # one row of positions for the batch
}
# onnxruntime reads past a shape of too low a rank here, and may abort.
UNASKED = {"EmbedLayerNormalization": {("x0", (3,)), ("x8", (3,))}}


def other_shapes(shape):
    """Each dim as 1, one more and doubled; one axis less, and one more."""
    changed = [
        (*shape[:axis], size, *shape[axis + 1 :]) for axis, own in enumerate(shape) for size in (1, own + 1, 2 * own)
    ]
    return [other for other in dict.fromkeys([*changed, shape[1:], (3, *shape)]) if other != shape]


def build(title, changed):
    inputs, attrs = CALLS[title]
    op, names = title.split()[0], ["" if value is None else f"x{at}" for at, value in enumerate(inputs)]
    feeds = {name: value for name, value in zip(names, inputs) if name} | changed
    outputs = ["y", "a", "b"][: 1 if title in STANDARD_CALLS or "qkv_hidden_sizes" in attrs else OUTPUTS.get(op, 1)]
    domain = "" if title in STANDARD_CALLS else "com.microsoft"
    model = make_model([node(op, names, outputs, domain=domain, **attrs)], feeds, outputs[:1], opset=23)
    return model, feeds


def onnxruntime_answers(model, feeds):
    with suppress(Exception):  # its errors share no other base
        return bool(by_onnxruntime(model, feeds))
    return False


def answers(model, feeds, path):
    with suppress(onnxops.NodeError):
        return bool(onnxops.load(model, jit=PATHS[path], device=DEVICE).arrays(feeds))
    return False


@pytest.mark.parametrize("title", CALLS)
def test_shapes_that_onnxruntime_refuses(title):
    model, feeds = build(title, {})
    assert onnxruntime_answers(model, feeds) and answers(model, feeds, "compiled")
    refused, answered = 0, {path: set() for path in PATHS}
    for name, shape in ((name, shape) for name, value in feeds.items() for shape in other_shapes(value.shape)):
        call = build(title, {name: np.resize(feeds[name], shape)})
        if (name, shape) in UNASKED.get(title, ()) or not onnxruntime_answers(*call):
            refused += 1
            for path in PATHS:
                if (name, shape) not in ANSWERED.get(title, ()) and answers(*call, path):
                    answered[path].add((name, shape))
    assert refused and not any(answered.values()), answered


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("title", "name", "value"),
    [
        ("EmbedLayerNormalization", "x0", -1),
        ("EmbedLayerNormalization", "x1", -1),
        ("EmbedLayerNormalization", "x8", -1),
        ("QEmbedLayerNormalization", "x0", 5),
        ("RotaryEmbedding", "x1", -1),
        ("GroupQueryAttention step", "x5", 6),
        ("GroupQueryAttention step", "x9", -1),
    ],
)
def test_indices_that_onnxruntime_refuses(title, name, value, path):
    model, feeds = build(title, {})
    feeds[name] = np.full_like(feeds[name], value)
    assert not onnxruntime_answers(model, feeds)
    with pytest.raises(onnxops.NodeError, match="out of range"):
        onnxops.load(model, jit=PATHS[path], device=DEVICE).arrays(feeds)


@pytest.mark.parametrize("path", PATHS)
def test_a_mask_of_another_length_is_refused_after_a_call_that_fits(path):
    ids, weights = int32(2, 5), {"words": normal(5, 8), "places": normal(9, 8), "g": normal(8)}
    embedding = node(
        "EmbedLayerNormalization",
        ["ids", "", "words", "places", "", "g", "g", "mask"],
        "y lengths",
        domain="com.microsoft",
    )
    model = make_model([embedding], {"ids": ids, "mask": ids}, ["y", "lengths"], weights, dynamic=True)
    run = onnxops.load(model, jit=PATHS[path], device=DEVICE)
    assert run.arrays([ids, ids])["lengths"].tolist() == [5, 5]
    with pytest.raises(onnxops.NodeError, match=r"mask must have shape \[2, 5\], and has \[2, 3\]"):
        run.arrays([ids, int32(2, 3)])
