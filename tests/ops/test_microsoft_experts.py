"""MoE and QMoE, against onnxruntime. What it runs only on a GPU is checked against the schema's formulas."""

import numpy as np
import pytest
from support import DEVICE, assert_same, by_onnxruntime, check, make_model, node, normal
from support.experts import COMPILED, EXPERTS, SWIGLU, check_in_one_plan, floats, mixture, quantized_layers, tokens

import onnxops


@pytest.mark.parametrize(
    "attrs",
    [
        dict(k=1),
        dict(k=3, activation_type="gelu", normalize_routing_weights=1),
        dict(k=5, activation_type="silu", activation_alpha=2.0),
        dict(k=2, activation_type="identity"),
        dict(k=2, swiglu_limit=0.5, **SWIGLU),
    ],
    ids=str,
)
def test_activations_and_routing(attrs):
    w1, _, w2, _ = floats(40 if "swiglu_fusion" in attrs else 20)
    feeds = tokens(9)
    feeds["scores"][:3] = [[1, 1, 1, 1, 1], [0, 2, 1, 1, 1], [-np.inf, -np.inf, 1, -np.inf, 0]]
    check(mixture("MoE", [w1, None, w2], **attrs), feeds, paths=COMPILED)


def test_halves_and_the_transposed_shapes_of_old_exports():
    w1, b1, w2, b2 = floats(dtype=np.float16)
    feeds = tokens(2, dtype=np.float16)
    check_in_one_plan(mixture("MoE", [w1.reshape(-1, 32, 20), b1, w2.reshape(-1, 20, 32), b2], feeds, k=2), feeds)


def test_weights_that_are_inputs():
    feeds = tokens(9) | dict(zip(["w1", "b1", "w2", "b2"], floats()))
    check(make_model([node("MoE", list(feeds), domain="com.microsoft", k=2)], feeds), feeds, paths=COMPILED)


def test_experts_that_no_token_chooses_are_not_computed():
    weights, feeds = floats(), tokens(6)
    feeds["scores"][:, 2] = -9
    want = by_onnxruntime(mixture("MoE", weights), feeds)
    for part in weights:
        part[2] = np.nan
    check(mixture("MoE", weights), feeds, oracle=want, paths=COMPILED)


def test_every_layout_of_a_gate_gives_the_same():
    (w1, b1, w2, b2), feeds, attrs = floats(40), tokens(9), dict(activation_type="swiglu", k=2, swiglu_limit=0.7)
    want = by_onnxruntime(mixture("MoE", [w1, b1, w2, b2], swiglu_fusion=1, **attrs), feeds)
    gate, up = [w1[:, ::2], b1[:, ::2]], [w1[:, 1::2], b1[:, 1::2]]
    joined = [np.concatenate(pair, 1) for pair in zip(gate, up)]
    check(mixture("MoE", [*joined, w2, b2], swiglu_fusion=2, **attrs), feeds, oracle=want, paths=COMPILED)
    check(mixture("MoE", [*gate, w2, b2, *up], **attrs), feeds, oracle=want, paths=COMPILED)
    want = by_onnxruntime(mixture("MoE", [w1, b1, w2, b2], **SWIGLU), feeds)
    check(mixture("MoE", [*gate, w2, b2, *up], activation_type="silu"), feeds, oracle=want, paths=COMPILED)


@pytest.mark.parametrize(
    ("attrs", "formula"),
    [
        (dict(activation_type="relu2"), lambda g: np.maximum(g, 0) ** 2),
        (
            dict(activation_type="geglu", swiglu_fusion=2),
            lambda g, up: g / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (g + 0.044715 * g**3))) * up,
        ),
        (
            dict(activation_type="swiglu", swiglu_fusion=2, swiglu_limit=0.5, swiglu_limit_after_activation=1),
            lambda g, up: np.minimum(g / (1 + np.exp(-g)), 0.5) * up.clip(-0.5, 0.5),
        ),
    ],
)
def test_the_activations_that_only_gpus_have(attrs, formula):
    parts = 1 + ("swiglu_fusion" in attrs)
    (w1, b1, w2, b2), feeds = floats(20 * parts), tokens(9)
    best = feeds["scores"].argmax(1)
    want = [w2[e] @ formula(*np.split(w1[e] @ x + b1[e], parts)) + b2[e] for x, e in zip(feeds["x"], best)]
    model = mixture("MoE", [w1, b1, w2, b2], normalize_routing_weights=1, **attrs)
    check(model, feeds, oracle=[np.array(want, np.float32)], paths=COMPILED)


@pytest.mark.parametrize("bits", [(8, 8), (3, 2)])
def test_widths_for_which_onnxruntime_rounds_or_refuses(bits):
    weights, same = quantized_layers(bits, 32, with_zeros=3 not in bits, inner=64)
    plain = mixture("MoE", same, k=2, normalize_routing_weights=1, **SWIGLU)
    model = mixture(
        "QMoE", weights, k=2, block_size=32, expert_weight_bits=bits[0], fc2_expert_weight_bits=bits[1], **SWIGLU
    )
    check_in_one_plan(model, tokens(30), oracle=lambda _, feeds: by_onnxruntime(plain, feeds))


def test_quantized_halves():
    weights = [w.astype(np.float16) if w is not None and w.dtype.kind == "f" else w for w in quantized_layers()[0]]
    feeds = tokens(30, dtype=np.float16)
    check_in_one_plan(mixture("QMoE", weights, feeds, k=2, block_size=16, **SWIGLU), feeds, atol=4e-3)


@pytest.mark.parametrize("normalize", [0, 1])
def test_router_weights_give_the_shares(normalize):
    shares = normal(12, EXPERTS, seed=1) + 1
    shares[0] = 0
    weights = [*quantized_layers()[0], None, shares]
    model = mixture("QMoE", weights, k=2, block_size=16, normalize_routing_weights=normalize, **SWIGLU)
    check(model, tokens(12), paths=COMPILED)


def test_new_weights_are_packed_again():
    weights, feeds = floats(), tokens(9)
    run = onnxops.load(mixture("MoE", weights), device=DEVICE).compile(feeds)
    weights[2] = -weights[2]
    run.update_weights({"w2": weights[2]})
    assert_same([run.arrays(feeds)["y"]], by_onnxruntime(mixture("MoE", weights), feeds))


@pytest.mark.parametrize(
    ("weights", "attrs", "message"),
    [
        (floats(), dict(k=6), "there are 5 experts"),
        (floats(21), {}, "the weights must have shape"),
        (floats(40), dict(activation_type="swiglu"), "swiglu_fusion of 1 or 2"),
        ([*floats()[:3], normal(1, 32)], {}, "the bias must have shape"),
    ],
)
def test_what_does_not_fit_is_refused(weights, attrs, message):
    with pytest.raises(onnxops.NodeError, match=message):
        onnxops.load(mixture("MoE", weights, **attrs), device=DEVICE).arrays(tokens(2))


@pytest.mark.parametrize("attrs", [dict(use_sparse_mixer=1), dict(quant_type="fp4"), dict(weights_prepacked=1)])
def test_what_is_missing_is_named_at_load(attrs):
    with pytest.raises(onnxops.UnsupportedError, match=next(iter(attrs))):
        onnxops.load(mixture("QMoE", quantized_layers()[0], **attrs))
