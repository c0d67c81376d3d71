import numpy as np
import pytest
from support import check_op, normal
from support.batches import NAN, SEEDS, case, check_cases, check_refused, draw, draw_shape, narrowed, pick


@pytest.mark.parametrize("seed", SEEDS)
def test_products_on_drawn_shapes(seed):
    rng, cases = np.random.default_rng(seed), []
    for dtype in (np.float32, np.float16, pick(rng, [np.float64, np.int32, np.int64])):
        batch, (m, k, n) = draw_shape(rng, 0, 2), draw_shape(rng, 3, 3)
        a = draw(rng, pick(rng, [(k,), (*narrowed(rng, batch), m, k), (*batch, m, k)]), dtype)
        b = draw(rng, pick(rng, [(k,), (*narrowed(rng, batch), k, n), (k, n)]), dtype)
        cases.append(case("MatMul", a, b, want=a @ b))
        a, b, c = (draw(rng, shape, dtype) for shape in [(*batch, m, k), (k, n), narrowed(rng, (m, n))])
        flip_a, flip_b = pick(rng, [0, 1]), pick(rng, [0, 1])
        cases.append(
            case(
                "Gemm",
                a.swapaxes(-1, -2) if flip_a else a,
                b.T if flip_b else b,
                c,
                alpha=0.5,
                beta=2.0,
                transA=flip_a,
                transB=flip_b,
                want=(a.astype(np.float64) @ b / 2 + 2 * c).astype(dtype),
            )
        )
    check_cases(cases, opset=29, atol=1e-3, place="generated")


@pytest.mark.thorough
def test_products_at_the_edges():
    a, b, big = normal(2, 3), normal(3, 2), np.int64([[2**31 + 1]])
    check_cases(
        [
            case("MatMul", normal(2, 0), normal(0, 3), want=np.zeros((2, 3), np.float32)),
            case("MatMul", big, big, want=big @ big),
            case("Gemm", a, b, np.float32([NAN]), beta=0.0, want=a @ b),
            case("MatMul", np.float16([300, 300]), np.float16([300, -299]), want=np.float16(300)),
        ],
        place="generated",
    )
    check_refused(case("MatMul", normal(2, 3), normal(1, 2)), "inner sizes")


def test_einsum_equations():
    shapes = {
        "bij, bjk -> bik": [(2, 3, 4), (1, 4, 2)],
        "...ii->...i": [(2, 3, 3)],
        "iji": [(3, 2, 3)],
        "ba,aB": [(2, 3), (3, 4)],
        "i...j,...j": [(2, 3, 1, 4), (5, 4)],
        ",i->i": [(), (3,)],
        "ij,jk,kl->li": [(2, 3), (3, 4), (4, 2)],
        "ij->": [(0, 2)],
    }
    operands = {equation: [normal(*shape) for shape in each] for equation, each in shapes.items()}
    check_cases(
        [case("Einsum", *xs, equation=equation, want=np.einsum(equation, *xs)) for equation, xs in operands.items()]
    )
    check_refused(case("Einsum", normal(2), equation="ij->i"), "rank")


def test_determinants_pivot_and_allow_singular_matrices():
    small = np.float32([[[0, 1, 2], [3, 0, 1], [1, 1, 0]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]]])
    check_cases([case("Det", x, want=np.linalg.det(x)) for x in (small, normal(12, 12))], place="host")


def test_grouped_matmul_selects_weights_and_biases():
    x, weights, groups, bias = normal(3, 4), normal(5, 2, 4), np.int32([[0, 4], [2, 2], [1, 3]]), normal(5, 2)
    want = np.einsum("mk,msnk->msn", x, weights[groups]) + bias[groups]
    check_cases([case("GroupedMatMul", x, weights, groups, bias, transB=1, want=want)], opset=29)
    check_refused(case("GroupedMatMul", x, weights, -groups, transB=1), "out of range", opset=29)


@pytest.mark.parametrize("constant", [(), (1, 2)])
@pytest.mark.thorough
def test_half_precision_does_not_round_the_factors_of_a_product(constant):
    a, c = normal(4, 64, dtype=np.float16) * 100, normal(4, dtype=np.float16) / 1e4
    product = a.astype(np.float64) @ a.T * 1e-7
    check_op(
        "Gemm",
        a,
        a,
        c,
        alpha=1e-7,
        beta=7e4,
        transB=1,
        constant=constant,
        oracle=[(product + 7e4 * c.astype(np.float64)).astype(np.float16)],
    )
    check_op("Gemm", a, a, alpha=1e-7, transB=1, constant=constant[:1], oracle=[product.astype(np.float16)])
    check_op(
        "FusedMatMul",
        a,
        a,
        alpha=1e-7,
        transB=1,
        domain="com.microsoft",
        constant=constant[:1],
        oracle=[product.astype(np.float16)],
    )
