"""Attention and rotary embedding, standard and com.microsoft."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_same, by_onnxruntime, by_reference, check, check_op, ints, make_model, node, normal
from support.older import needs_new_onnx
from tinygrad import Tensor

import onnxops

# Two entries, four query heads over two key heads, of size 16.
Q, K, V = normal(2, 3, 64), normal(2, 3, 32), normal(2, 3, 32, seed=1)
PAST = normal(2, 2, 5, 16), normal(2, 2, 5, 16, seed=1)
ANGLES = np.cos(normal(12, 8)), np.sin(normal(12, 8))
AGAIN = [0, 1, 0]  # makes a batch of three


def check_ms(op, *inputs, **options):
    return check_op(op, *inputs, domain="com.microsoft", **options)


def int32(values):
    return np.array(values, np.int32)


@needs_new_onnx
def test_standard_attention():
    options = {"opset": 25, "oracle": by_reference, "q_num_heads": 4, "kv_num_heads": 2}
    mask = normal(4, 3, 6) > 0
    mask[1, 2] = False  # a query with no key, and a mask that is shorter than the keys
    check_op("Attention", Q, K, V, mask, *PAST, outputs=4, qk_matmul_output_mode=3, is_causal=1, softcap=2.0, **options)
    check_op("Attention", Q, K, V, None, None, None, ints(2, 3), is_causal=1, left_window_size=1, scale=0.5, **options)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.thorough
def test_rotary_embedding(interleaved):
    positions = ints(3, 0, 7, 1, 2, 11).reshape(2, 3)
    check_op(
        "RotaryEmbedding",
        Q,
        *ANGLES,
        positions,
        num_heads=2,
        rotary_embedding_dim=16,
        interleaved=interleaved,
        opset=23,
    )
    check_ms("RotaryEmbedding", Q, positions, *ANGLES, interleaved=interleaved)
    check_ms("RotaryEmbedding", PAST[0], ints(4), *ANGLES, interleaved=interleaved)


@pytest.mark.parametrize(
    "mask",
    [int32([8, 6]), int32([8, 6, 1, 2]), int32(normal(2, 8) > -0.5), int32(normal(2, 3, 8) > -0.5)],
    ids=["ends", "ends and starts", "keys", "pairs"],
)
def test_projected_attention_with_each_mask(mask):
    three_rows = mask.reshape(2, 2)[:, AGAIN].ravel() if mask.shape == (4,) else mask[AGAIN]
    check_ms(
        "Attention",
        Q,
        normal(64, 96) / 8,
        normal(96),
        mask,
        np.stack(PAST),
        num_heads=2,
        unidirectional=1,
        mask_filter_value=-5.0,
        outputs=2,
        constant=[1, 2],
        second={0: Q[AGAIN], 3: three_rows, 4: np.stack(PAST)[:, AGAIN]},
    )


def test_projected_attention_with_narrow_values():
    check_ms(
        "Attention",
        Q,
        normal(64, 40) / 8,
        normal(40),
        None,
        None,
        normal(1, 2, 3, 3),
        num_heads=2,
        scale=0.1,
        qkv_hidden_sizes=[16, 16, 8],
    )


def test_quantized_attention():
    x, weights = (Q * 30 + 128).astype(np.uint8), (normal(64, 96) * 15).astype(np.int8)
    check_ms(
        "QAttention",
        x,
        weights,
        normal(96),
        np.float32(0.03),
        np.abs(normal(96)) / 200,
        int32([8, 6]),
        np.uint8(128),
        np.zeros(96, np.int8),
        np.stack(PAST),
        num_heads=2,
        unidirectional=1,
        outputs=2,
        second={0: x[AGAIN], 5: int32([8, 6, 7]), 8: np.stack(PAST)[:, AGAIN]},
    )


def with_float_outputs(model, feeds):
    """onnxruntime cannot infer the type of MultiHeadAttention's scores."""
    for output in model.graph.output:
        output.type.tensor_type.elem_type = TensorProto.FLOAT
    return by_onnxruntime(model, feeds)


def test_multi_head_attention():
    q = Q[..., :32]
    check_ms(
        "MultiHeadAttention",
        q,
        K,
        V,
        normal(96),
        int32(normal(2, 8) > -0.5),
        normal(2, 1, 3, 8),
        *PAST,
        num_heads=2,
        outputs=4,
        oracle=with_float_outputs,
    )
    check_ms("MultiHeadAttention", q, K, V, None, None, None, *PAST, num_heads=2, unidirectional=1, outputs=3)
    check_ms("MultiHeadAttention", q, *PAST, normal(96), int32([5, 2]), num_heads=2)
    check_ms("MultiHeadAttention", q[:, :1], *PAST, num_heads=2, unidirectional=1)


def test_multi_head_attention_with_packed_inputs():
    """onnxruntime has these on GPUs only, so its result for the same inputs, unpacked, is the oracle."""
    feeds = {"q": Q[..., :32].copy(), "k": K, "v": V}
    model = make_model([node("MultiHeadAttention", "q k v", domain="com.microsoft", num_heads=2)], feeds)
    want = by_onnxruntime(model, feeds)
    packed = np.stack([value.reshape(2, 3, 2, 16) for value in feeds.values()], axis=3)
    check_ms("MultiHeadAttention", packed, num_heads=2, oracle=want)
    check_ms("MultiHeadAttention", feeds["q"], packed[:, :, :, 1:], num_heads=2, oracle=want)


def test_multi_head_attention_with_a_shared_buffer():
    feeds = {"q": Q[:, :1, :32].copy(), "k": K[:, :1].copy(), "v": V[:, :1].copy()}
    cut = feeds | {"pk": PAST[0][:, :, :2].copy(), "pv": PAST[1][:, :, :2].copy()}
    attention = node(
        "MultiHeadAttention", [*"qkv", "", "", "", "pk", "pv"], "y a b", domain="com.microsoft", num_heads=2
    )
    y, *presents = by_onnxruntime(make_model([attention], cut, "yab"), cut)
    buffers = [np.concatenate([present, past[:, :, 3:]], axis=2) for present, past in zip(presents, PAST)]
    check_ms(
        "MultiHeadAttention",
        *feeds.values(),
        None,
        None,
        None,
        *PAST,
        int32(2),
        num_heads=2,
        outputs=3,
        oracle=[y, *buffers],
    )


def check_gqa(*inputs, outputs=3, **options):
    check_ms("GroupQueryAttention", *inputs, num_heads=4, kv_num_heads=2, outputs=outputs, **options)


def test_group_query_attention_prompt():
    lengths = int32([2, 2]), int32(3)
    check_gqa(Q, K, V, None, None, *lengths, softcap=1.5, local_window_size=2)
    check_gqa(
        np.concatenate([Q, K, V], axis=2),
        None,
        None,
        *PAST,
        *lengths,
        *ANGLES,
        do_rotary=1,
        rotary_interleaved=1,
        smooth_softmax=1,
    )
    check_gqa(Q, K, V, None, None, *lengths, causal=0, scale=0.1)


@pytest.mark.thorough
def test_group_query_attention_step():
    step = Q[:, :1], K[:, :1], V[:, :1], *PAST
    check_gqa(
        *step, int32([5, 2]), int32(6), *ANGLES, ints(9, 4).reshape(2, 1), normal(2, 1, 1, 6), normal(4), do_rotary=1
    )
    check_gqa(*step, int32([3, 1]), int32(4), *ANGLES, do_rotary=1, local_window_size=2)  # a buffer with spare rows


def step_feeds(past, length):
    return {
        "q": Q[:1, :length],
        "k": K[:1, :length],
        "v": V[:1, :length],
        "pk": PAST[0][:1, :, :past].copy(),
        "pv": PAST[1][:1, :, :past].copy(),
        "last": int32([past + length - 1]),
        "total": int32(past + length),
    }


def test_only_a_first_prompt_counts_up_from_its_first_position():
    def feeds(past, length):
        return step_feeds(past, length) | {"cos": ANGLES[0], "sin": ANGLES[1], "places": ints(4, 9, 2)[None, :length]}

    attention = node(
        "GroupQueryAttention",
        list(feeds(0, 1)),
        "y a b",
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
        do_rotary=1,
    )
    check(make_model([attention], feeds(0, 1), "yab", dynamic=True), feeds(0, 3), feeds(2, 3), feeds(0, 2))


def test_a_padded_chunk_is_never_a_first_prompt():
    check_gqa(
        Q,
        K,
        V,
        *(past[:, :, :3] for past in PAST),
        int32([2, 2]),
        int32(3),
        *ANGLES,
        ints(4, 9, 2, 1, 0, 7).reshape(2, 3),
        *[None] * 6,
        int32([3, 3]),
        do_rotary=1,
    )


@pytest.mark.parametrize("qk_output", [1, 2])
def test_group_query_attention_scores(qk_output):
    inputs = Q[:1], K[:1], V[:1], PAST[0][:1], PAST[1][:1], int32([7]), int32(8)
    shorter = {0: Q[:1, :2], 1: K[:1, :2], 2: V[:1, :2], 5: int32([6]), 6: int32(7)}
    check_gqa(*inputs, outputs=4, qk_output=qk_output, second=shorter)


def test_group_query_attention_decodes_from_an_empty_cache():
    attention = node(
        "GroupQueryAttention", list(step_feeds(0, 1)), "y a b", domain="com.microsoft", num_heads=4, kv_num_heads=2
    )
    check(make_model([attention], step_feeds(0, 1), "yab", dynamic=True), step_feeds(0, 3), step_feeds(3, 1))


@needs_new_onnx
def test_linear_attention():
    check_op(
        "LinearAttention",
        Q / 4,
        K / 4,
        V,
        normal(2, 2, 16, 16),
        -np.abs(normal(2, 3, 2)),
        normal(2, 3, 1) ** 2,
        outputs=2,
        opset=27,
        oracle=by_reference,
        q_num_heads=4,
        kv_num_heads=2,
    )


@needs_new_onnx
def test_flex_attention():
    scores, capped = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in "sc")
    feeds = {"q": normal(2, 4, 3, 16), "k": PAST[0], "v": PAST[1]}
    attention = node(
        "FlexAttention",
        "q k v",
        domain="ai.onnx.preview",
        score_mod=helper.make_graph([node("Tanh", "s", "c")], "cap", [scores], [capped]),
    )
    check(make_model([attention], feeds, opset=26), feeds, oracle=by_reference)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_product_with_repeated_heads(dtype):
    nodes = [node("Expand", "v repeats", "all"), node("Reshape", "all merged", "heads"), node("MatMul", "w heads")]
    feeds = {"w": normal(2, 6, 5, 7, dtype=dtype), "v": normal(2, 2, 1, 7, 8, dtype=dtype)}
    shapes = {"repeats": np.array([1, 1, 3, 1, 1]), "merged": np.array([2, 6, 7, 8])}
    want = feeds["w"].astype(np.float64) @ np.repeat(feeds["v"][:, :, 0], 3, axis=1)
    check(make_model(nodes, feeds, weights=shapes), feeds, oracle=[want.astype(dtype)], paths=["compiled"])


def test_a_query_that_sees_no_key_adds_nothing_to_the_gradients():
    def gradients(rows):
        feeds = {"q": normal(1, 1, 2, 4)[:, :, :rows], "k": normal(1, 1, 3, 4), "mask": mask[:rows]}
        run = onnxops.load(make_model([node("Attention", "q k k mask")], feeds, opset=23))
        q, k = Tensor(feeds["q"], device="CPU"), Tensor(feeds["k"], device="CPU")
        return [grad.numpy() for grad in run(feeds | {"q": q, "k": k})["y"].sum().gradient(q, k)]

    mask = np.array([[True, False, True], [False] * 3])
    (for_q, for_k), alone = gradients(2), gradients(1)
    assert_same([for_q[:, :, :1], for_k], alone)
    assert np.isfinite(for_k).all() and not for_q[:, :, 1].any()
