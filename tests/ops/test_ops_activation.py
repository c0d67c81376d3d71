import math

import numpy as np
import pytest
from support import normal
from support.batches import INF, NAN, SEEDS, case, check_cases, check_refused, draw, draw_shape, floats, narrowed, pick

X = floats(0, 1e-6, -1e-6, 100, -100, *np.linspace(-6, 6, 31))


def test_activations_with_their_attributes():
    check_cases(
        [
            *(case(op, X) for op in ("Relu", "Sigmoid", "Softplus", "Softsign", "Mish", "HardSwish", "Selu", "Gelu")),
            *(case(op, X, alpha=0.7) for op in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
            case("HardSigmoid", X, alpha=0.3, beta=0.4),
            case("Gelu", X, approximate="tanh"),
            case("Shrink", X, bias=0.5, lambd=1.5),
            case("Shrink", np.int8([-5, 1, 5]), bias=1.5, lambd=1.5),
            case("PRelu", normal(2, 3, 3), normal(3)),
        ]
    )


def test_gated_activations_in_float64():
    gate = X.astype(np.float64)
    other = normal(len(X), dtype=np.float64)
    check_cases(
        [
            case("GeGLU", gate, other, want=gate * np.vectorize(math.erfc)(-gate / math.sqrt(2)) / 2 * other),
            case("SwiGLU", gate, other, alpha=0.5, want=gate / (1 + np.exp(-gate / 2)) * other),
        ],
        opset=29,
    )
    check_refused(case("SwiGLU", normal(2), normal(1)), "shape", opset=29)


def test_old_prelu_has_a_slope_for_each_channel():
    x, slope = normal(2, 3, 3), normal(3)
    check_cases([case("PRelu", x, slope, want=np.where(x < 0, x * slope[:, None], x))], opset=6)


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.thorough
def test_softmax_family_on_drawn_shapes(seed, opset):
    rng, cases = np.random.default_rng([seed, opset]), []
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        x = draw(rng, draw_shape(rng, 2), np.float32)
        cases.append(case(op, x * 20, **pick(rng, [{}, {"axis": int(rng.integers(-x.ndim, x.ndim))}])))
    check_cases([*cases, case("PRelu", x, draw(rng, narrowed(rng, x.shape), np.float32))], opset)


def test_softmax_of_masked_and_empty_rows():
    x = np.float32([[0, -INF, 0], [-INF] * 3, [1, NAN, 2]])
    check_cases(
        [
            case("Softmax", x, want=np.float32([[0.5, 0, 0.5], [NAN] * 3, [NAN] * 3])),
            case("Softmax", normal(2, 0), want=normal(2, 0)),
        ]
    )
