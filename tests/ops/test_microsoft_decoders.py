"""The smaller ops of today's language models, and windowed caches, against onnxruntime."""

import numpy as np
import pytest
from support import DEVICE, PATHS, assert_same, by_onnxruntime, check, check_op, experts, make_model, node, normal
from support import linear_attention as linear

import onnxops

HALF = np.float16


def check_ms(op, *inputs, **options):
    return check_op(op, *inputs, domain="com.microsoft", **options)


def halves(*arrays):
    return [array.astype(HALF) for array in arrays]


def assert_one_plan(run):
    assert DEVICE or (set(run.report().placement), run.report().compiles <= 1) == ({"compiled"}, True)


@pytest.mark.parametrize(("taps", "attrs"), [(4, dict(activation="silu")), (3, dict(dilation=2)), (1, {}), (20, {})])
def test_causal_conv(taps, attrs):
    history = (taps - 1) * attrs.get("dilation", 1)
    calls = [
        {"x": normal(n, 19, length), "past": normal(n, 19, history)} for n, length in [(2, 9), (1, 1), (1, 40), (2, 0)]
    ]
    step = node("CausalConvWithState", "x w bias past", "y present", domain="com.microsoft", **attrs)
    model = make_model([step], calls[0], ["y", "present"], {"w": normal(19, 1, taps), "bias": normal(19)}, dynamic=True)
    assert_one_plan(check(model, *calls[:3], paths=["compiled"]))
    check(model, calls[3], paths=["compiled"])
    if attrs:
        check(model, calls[0], paths=["walk"])


@pytest.mark.thorough
def test_causal_conv_with_channels_last():
    check_ms(
        "CausalConvWithState", normal(2, 5, 2, 3), normal(6, 1, 3), None, normal(2, 2, 2, 3), outputs=2, channels_last=1
    )
    check_ms("CausalConvWithState", *halves(normal(2, 1, 6), normal(6, 1, 3)), outputs=2, channels_last=1)


def test_linear_attention_gate():
    check_ms("LinearAttentionGate", normal(2, 3, 4) * 50, normal(4), -(normal(4, seed=1) ** 2))
    x, rate = halves(normal(2, 3, 4), normal(2, 3, 4, seed=1))
    check_ms("LinearAttentionGate", x, normal(4), normal(4, seed=1), rate, outputs=2)


def test_gated_rms_norm():
    check_ms("GatedRMSNorm", normal(2, 3, 12), normal(4), normal(2, 3, 12, seed=1), epsilon=0.1)
    check_ms("GatedRMSNorm", *halves(normal(3, 8) * 300, normal(8), normal(3, 8, seed=1)), activation="sigmoid")
    check_ms("GatedRMSNorm", normal(1, 0, 8), normal(4), normal(1, 0, 8), activation="swish")


def test_gated_add_rounds_its_product():
    inputs = normal(2, 3, 40), normal(2, 3, 40, seed=1), normal(2, 3, 1)
    check_ms("GatedAdd", *inputs)
    check_ms("GatedAdd", *halves(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("x", "attrs"),
    [
        (normal(2, 5, 32), dict(num_heads=2, rotary_embedding_dim=16, mrope_section=[2, 3, 3])),
        (normal(2, 3, 5, 16), dict(mrope_section=[1, 4, 3], mrope_layout=1, interleaved=1, scale=0.5)),
        (
            normal(2, 5, 48, dtype=HALF),
            dict(num_heads=2, rotary_embedding_dim=16, mrope_section=[5, 2, 1], mrope_layout=1),
        ),
        (normal(2, 1, 5, 16), dict(mrope_section=[8, 0, 0], is_packed_batching=1)),
    ],
)
def test_multimodal_rotary(x, attrs):
    positions = np.random.default_rng(0).integers(9, size=(3, 2, 5))
    angles = normal(9, 8, dtype=x.dtype)
    run = check_ms("MRotaryEmbedding", x, positions, np.cos(angles), np.sin(angles), constant=[2, 3], **attrs)
    for wrong in -1, 9:
        positions[2, 1, 3] = wrong
        with pytest.raises(onnxops.NodeError, match=f"position {wrong} is out of range"):
            run.arrays([x, positions])


def test_experts_on_the_walk():
    """A step gathers its experts' weights, and a prompt goes expert by expert."""
    weights = experts.quantized_layers(block=32, with_zeros=True)[0]
    check(experts.mixture("QMoE", weights, k=2, block_size=32, **experts.SWIGLU), experts.tokens(1), paths=["walk"])
    check(experts.mixture("MoE", experts.floats(), k=2), experts.tokens(3), experts.tokens(0), paths=["walk"])


@pytest.mark.parametrize(("rule", "heads", "decays"), [("gated_delta", (2, 2, 4), 1), ("gated", (4, 1, 2), 5)])
def test_linear_attention_on_the_walk(rule, heads, decays):
    calls = [linear.feeds(length, heads, decays=decays) for length in (3, 0)]
    check(linear.attention(calls[0], heads, update_rule=rule), *calls, paths=["walk"])


WINDOW = 3


def resident(count, capacity):
    """The schema's L(T). The rows after these are unspecified."""
    group = capacity - WINDOW + 1
    return count if count <= capacity else count - group * -(-(count - capacity) // group)


def check_conversation(turns, capacity, path, extras=(), dtype=np.float32):
    """Each turn has a count of new tokens for each batch entry."""
    batch, counts, run = len(turns[0]), 0, None
    caches = [np.full((batch, 2, capacity, 16), np.nan, dtype)] * 2
    for news in map(np.int32, turns):
        counts, length = counts + news, max(news)
        optional = {"bias": normal(1, 4, length, max(counts), dtype=dtype), "sink": normal(4, dtype=dtype), "new": news}
        feeds = {
            "qkv": normal(batch, length, 8 * 16, seed=max(counts), dtype=dtype),
            **dict(zip(["keys", "values"], caches)),
            "last": counts - 1,
            "total": np.array(max(counts), np.int32),
            **{name: optional[name] for name in extras},
        }
        if not run:
            tail = [name * (name in extras) for name in ("", "bias", "sink", "", "", "", "", "new")]
            names = ["qkv", "", "", "keys", "values", "last", "total", "cos", "sin", *tail]
            attrs = dict(num_heads=4, kv_num_heads=2, do_rotary=1, local_window_size=WINDOW, sliding_window_cache=1)
            step = node("GroupQueryAttention", names, "y k v", domain="com.microsoft", **attrs)
            tables = {"cos": np.cos(normal(40, 8, dtype=dtype)), "sin": np.sin(normal(40, 8, dtype=dtype))}
            model = make_model([step], feeds, "ykv", tables, dynamic=True)
            run = onnxops.load(model, jit=PATHS[path], device=DEVICE)
        got, want = list(run.arrays(feeds).values()), by_onnxruntime(model, feeds)
        for entry, (new, count) in enumerate(zip(news, counts)):
            assert_same(got[0][entry, :new], want[0][entry, :new], atol=4e-3 if dtype == HALF else None)
            for ours, theirs in zip(got[1:], want[1:]):
                assert ours.shape == theirs.shape
                assert_same(*(cache[entry, :, : resident(count, capacity)] for cache in (ours, theirs)))
        caches = got[1:]
    return run


@pytest.mark.parametrize("capacity", [3, 4, 7])
def test_a_windowed_cache_through_a_conversation(capacity):
    assert_one_plan(check_conversation([[2], *[[1]] * 8, [9], [1], [3]], capacity, "compiled"))
    check_conversation([[9, 2, 5], *[[1, 1, 1]] * 6], capacity, "compiled", ["bias", "sink", "new"])


def test_a_windowed_cache_with_padded_chunks_and_in_halves():
    check_conversation([[4, 2], [1, 4], [4, 0], [0, 1], [4, 3]], 5, "compiled", ["new"])
    check_conversation([[5], [1], [1]], 4, "compiled", dtype=HALF)


def test_a_windowed_cache_on_the_walk():
    check_conversation([[6], [1]], 4, "walk", ["bias"])


def test_a_cache_smaller_than_its_window_is_refused():
    with pytest.raises(onnxops.NodeError, match="at least local_window_size rows"):
        check_conversation([[1]], 2, "compiled")


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "message"),
    [
        *(
            (op, 1, {}, "export the decoder alone.*run.stream")
            for op in ["BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch"]
        ),
        ("CausalConvWithState", 2, dict(ndim=2), "ndim"),
        ("LinearAttention", 3, dict(q_num_heads=1, kv_num_heads=1, state_window=2), "state_window"),
        ("GatedAdd", 4, {}, "gate_weight"),
    ],
)
def test_what_is_missing_is_named_at_load(op, inputs, attrs, message):
    with pytest.raises(onnxops.UnsupportedError, match=message):
        onnxops.load(make_model([node(op, ["x"] * inputs, domain="com.microsoft", **attrs)], {"x": normal(2)}))
