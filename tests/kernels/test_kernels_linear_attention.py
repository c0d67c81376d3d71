"""LinearAttention, against onnxruntime."""

import pytest
from support import DEVICE, check
from support.linear_attention import attention, feeds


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
