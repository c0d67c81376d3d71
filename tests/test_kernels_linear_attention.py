"""LinearAttention, against onnxruntime."""

import numpy as np
import pytest
from support import DEVICE, by_reference, check, make_model, node, normal

import onnxops


def feeds(length, heads=(2, 2, 2), size=5, width=19, decays=1, rates=None, batch=2, dtype=np.float32):
    """`heads` counts those of the queries, the keys and the values."""
    q, k, v = heads
    arrays = {
        "q": normal(batch, length, q * size),
        "k": normal(batch, length, k * size, seed=1) / size,
        "v": normal(batch, length, v * width),
        "past": normal(batch, v, size, width),
        "decay": -np.abs(normal(batch, length, v * decays)) / 4,
        "beta": np.abs(np.tanh(normal(batch, length, rates or v, seed=2))),
    }
    return {name: array.astype(dtype) for name, array in arrays.items()}


def attention(given, heads=(2, 2, 2), domain="com.microsoft", **attrs):
    names = [name if name in given else "" for name in feeds(0)]
    step = node(
        "LinearAttention", names, "y present", domain=domain, q_num_heads=heads[0], kv_num_heads=heads[2], **attrs
    )
    return make_model([step], given, ["y", "present"], opset=21 if domain else 27, dynamic=True)


@pytest.mark.parametrize(
    ("rule", "heads", "sizes"),
    [
        ("gated_delta", (2, 2, 4), {}),
        ("gated_delta", (4, 1, 2), dict(decays=5, rates=1)),
        ("gated", (1, 2, 4), dict(size=33, width=128, decays=33)),
        ("delta", (3, 3, 3), dict(size=16, width=3)),
        ("linear", (6, 2, 2), dict(size=1, width=70)),
    ],
)
def test_rules_and_heads(rule, heads, sizes):
    calls = [feeds(length, heads, batch=batch, **sizes) for length, batch in [(3, 2), (1, 1), (70, 3), (0, 2)]]
    model = attention(calls[0], heads, update_rule=rule)
    report = check(model, *calls, paths=["compiled"], atol=5e-5).report()
    assert DEVICE or (report.placement, report.compiles <= 1) == ({"compiled": 1}, True)


def test_no_past_a_scale_and_halves():
    given = {name: feeds(3, dtype=np.float16)[name] for name in "qkv"}
    check(attention(given, update_rule="linear", scale=0.5, chunk_size=2), given, paths=["compiled"])


def test_the_standard_op_has_the_kernel_and_keeps_a_wider_state():
    given = feeds(9, dtype=np.float16) | {"past": feeds(9)["past"]}
    report = check(attention(given, domain=""), given, oracle=by_reference, paths=["compiled"]).report()
    assert DEVICE or report.placement == {"compiled": 1}


def test_value_heads_and_the_state_after_each_token():
    given, outputs = feeds(3, (2, 2, 4)), ["y", "present", "states"]
    step = node("LinearAttention", list(given), outputs, q_num_heads=2, kv_num_heads=2, v_num_heads=4)
    check(make_model([step], given, outputs, opset=29), given, oracle=by_reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"past": normal(1, 2, 5, 19)}, "past_state must"),
        ({"decay": normal(2, 3, 4)}, "decay must"),
        ({"k": normal(2, 3, 15)}, "cannot match the heads"),
        ({"v": normal(2, 4, 38)}, "value must"),
        ({"beta": None}, "lacks its decay or beta"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    given = {name: array for name, array in (feeds(3) | change).items() if array is not None}
    with pytest.raises(onnxops.NodeError, match=message):
        onnxops.load(attention(given), device=DEVICE).arrays(given)
