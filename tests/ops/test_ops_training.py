"""Gradient and the optimisers."""

import numpy as np
import pytest
from support import by_reference, check, check_op, make_model, node, normal

TRAINING = "ai.onnx.preview.training"


def test_gradients_of_the_first_and_second_order_at_other_values():
    nodes = [
        node("Mul", "a a", "s"),
        node("Mul", "s b", "y"),
        node("Gradient", "a b", "da db", domain=TRAINING, xs=["a", "b"], y="y"),
        node("Gradient", "c b", "dda", domain=TRAINING, xs=["a"], zs=["b"], y="da"),
        node("Gradient", "c c", "ds dc", domain=TRAINING, xs=["s", "b"], y="y"),
    ]
    a, b, c = (feeds := {name: normal(3, seed=seed) for seed, name in enumerate("abc")}).values()
    check(make_model(nodes, feeds, ["da", "db", "dda", "ds", "dc"]), feeds, oracle=[2 * a * b, a * a, 2 * b, c, c])


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize(
    "op, states, attrs",
    [
        ("Momentum", 1, {"alpha": 0.9, "beta": 0.5, "mode": "nesterov"}),
        ("Adagrad", 1, {"decay_factor": 0.1, "epsilon": 0.01}),
        ("Adam", 2, {"alpha": 0.8, "beta": 0.999, "epsilon": 0.01, "norm_coefficient_post": 0.1}),
    ],
)
def test_optimisers(op, states, attrs, steps):
    tensors = [np.abs(normal(3, seed=seed)) for seed in range(2 * (2 + states))]
    check_op(
        op,
        np.float32(0.1),
        np.int64(steps),
        *tensors,
        outputs=2 * (1 + states),
        domain=TRAINING,
        norm_coefficient=0.01,
        oracle=lambda *args: [np.float32(y) for y in by_reference(*args)],
        **attrs,
    )
