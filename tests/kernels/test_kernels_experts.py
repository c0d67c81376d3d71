"""The kernel of MoE and QMoE in each format of weights, against onnxruntime."""

import numpy as np
import pytest
from support import DEVICE, by_onnxruntime, check
from support.experts import COMPILED, SWIGLU, check_in_one_plan, floats, mixture, quantized_layers, tokens

import onnxops


def test_a_prompt_a_step_and_no_tokens():
    model = mixture("MoE", floats(40), tokens(1, 1), k=2, activation_alpha=1.702, activation_beta=1.0, **SWIGLU)
    check_in_one_plan(model, tokens(2, 3), tokens(1, 1), tokens(3, 50), tokens(1, 7))
    check(model, tokens(1, 0), paths=COMPILED)


@pytest.mark.parametrize(
    ("bits", "block", "with_zeros", "inner"),
    [(4, 16, True, 48), (4, 0, True, 22), (4, 32, False, 48), (8, 0, False, 21), (2, 16, False, 48)],
)
def test_quantized_experts(bits, block, with_zeros, inner):
    weights, _ = quantized_layers((bits, bits), block, with_zeros, inner)
    model = mixture("QMoE", weights, k=2, expert_weight_bits=bits, **SWIGLU, **{"block_size": block} if block else {})
    check_in_one_plan(model, tokens(1), tokens(4), tokens(70))


def test_accuracy_level_4_may_round_the_rows():
    weights, feeds = quantized_layers(block=32, with_zeros=True, inner=64)[0], tokens(30)
    (want,) = by_onnxruntime(mixture("QMoE", weights, k=2, block_size=32, **SWIGLU), feeds)
    model = mixture("QMoE", weights, k=2, block_size=32, accuracy_level=4, **SWIGLU)
    got = onnxops.load(model, device=DEVICE).arrays(feeds)["y"]
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
