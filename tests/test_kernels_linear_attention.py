"""LinearAttention, against onnxruntime."""

import numpy as np
import pytest
from support import DEVICE, check, make_model, node, normal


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
