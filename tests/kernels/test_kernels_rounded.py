"""The kernels of precision="int8", against numpy in float64."""

from dataclasses import replace

import numpy as np
import pytest
from support import make_model, node, normal
from support.older import needs_new_onnx

import onnxops
from onnxops.runtime import target

ROWS = (*range(1, 13), 250)  # every height of a tile, with few rows and with many


def product(w, *after, threads=None, **weights):
    nodes = [node("MatMul", "x w", "p" if after else "y"), *after]
    model = make_model(nodes, {"x": normal(2, len(w))}, weights={"w": w, **weights}, dynamic=True)
    run = onnxops.load(model, precision="int8", threads=threads, cache=True)

    def multiply(x):
        y = run.arrays([x])["y"]
        assert [kernel.name for kernel in run.report().kernels] == ["rounded_matmul"]
        return y

    return multiply


def errors(got, want):
    """Of each row, in relative L2."""
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.mark.parametrize("k, n", [(64, 128), (96, 100), (128, 67), (131, 129), (576, 200), (1000, 1100)])
def test_every_shape_is_close_and_no_row_depends_on_its_batch(k, n):
    x, w = normal(max(ROWS), k), normal(k, n)
    multiply = product(w)
    whole = multiply(x)
    assert errors(whole, x.astype(np.float64) @ w).max() < 0.02
    for rows in 0, *ROWS:
        np.testing.assert_array_equal(multiply(x[len(x) - rows :]), whole[len(x) - rows :])
    np.testing.assert_array_equal(product(w, threads=1)(x), product(w, threads=3)(x))


@pytest.mark.parametrize("rows", [3, 20])
def test_the_work_after_the_product_is_fused(rows):
    x, w, bias = normal(rows, 100), normal(100, 100), normal(100)
    after = node("Add", "p bias", "q"), node("Add", "q x", "r"), node("Relu", "r", "s"), node("Neg", "s")
    np.testing.assert_array_equal(product(w, *after, bias=bias)(x), -np.maximum(product(w)(x) + bias + x, 0))


def test_the_largest_bytes_do_not_saturate_a_sum():
    rng = np.random.default_rng(0)
    w = rng.uniform(0.97, 1, (256, 128)).astype(np.float32)
    w[:, 32:64] *= -1
    w[:, 64:] *= rng.choice(np.float32([-1, 1]), (256, 64))
    x = np.float32([[1], [-1]] * 8) * np.ones(256, np.float32)
    for part in x, x[:2]:
        np.testing.assert_allclose(product(w)(part), part @ w, atol=0.02 * 256)


def test_arms_dot_products_take_signed_rows(monkeypatch):
    """With plain C in place of the instruction."""
    monkeypatch.setattr(target, "best", lambda: replace(target.PORTABLE, name="neon-dot"))
    x, w = normal(7, 200), normal(200, 70)
    x[0], x[1] = np.abs(x[0]), -np.abs(x[1])
    assert errors(product(w)(x), x.astype(np.float64) @ w).max() < 0.02


def test_an_outlier_spoils_only_its_own_block():
    x, w = normal(20, 1024), normal(1024, 64)
    x[:, 5], w[:128] = 1e6, 0
    x[:, 896:], w[900] = 0, 1e6
    assert errors(product(w)(x), x.astype(np.float64) @ w).max() < 0.02


def test_rows_and_columns_of_any_size_are_as_accurate():
    rows, columns = np.logspace(-20, 20, 20, dtype=np.float32)[:, None], np.logspace(-10, 10, 64, dtype=np.float32)
    x, w = normal(20, 200), normal(200, 64)
    assert errors(product(w * columns)(x * rows) / rows / columns, x @ w).max() < 0.02
    x[:, :2] = 3e38, -3e38  # their difference is not finite
    assert errors(product(w / 1e30)(x), x.astype(np.float64) @ w / 1e30).max() < 0.1


def test_zeros_are_exact():
    x, w = normal(20, 200), normal(200, 64)
    x[3], w[:, 5] = 0, 0
    x[4, :150], w[150:, 6] = 0, 0
    y = product(w)(x)
    assert not y[3].any() and not y[:, 5].any() and y[4, 6] == 0


@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf, -np.inf])
def test_what_is_not_finite_gives_nan_in_its_row_or_column(bad):
    x, w = normal(20, 200), normal(200, 70)
    multiply = product(w, node("Relu", "p"))
    want = multiply(x)
    x[0, 0] = x[2, 199] = bad
    want[[0, 2]] = np.nan
    for rows in 4, 20:
        np.testing.assert_array_equal(multiply(x[:rows]), want[:rows])
    w[130, 69], want[:, 69] = bad, np.nan
    np.testing.assert_array_equal(product(w, node("Relu", "p"))(x), want)


def attention(q, k, v, seen=True):
    k, v = (np.repeat(x.astype(np.float64), q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = np.where(seen, q @ k.swapaxes(2, 3) / np.sqrt(q.shape[3]), -np.inf)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True) @ v


def attend(q, k, v, opset=23, **attrs):
    feeds = {"q": q, "k": k, "v": v}
    run = onnxops.load(
        make_model([node("Attention", "q k v", **attrs)], feeds, opset=opset), precision="int8", cache=True
    )
    return run.arrays(feeds)["y"]


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(
    "queries, keys, depth, width", [(17, 128, 32, 16), (129, 129, 33, 80), (50, 513, 72, 48), (700, 1100, 64, 64)]
)
def test_long_attention_loses_little(queries, keys, depth, width, causal):
    q, k, v = normal(2, 2, queries, depth) * 2, normal(2, 1, keys, depth, seed=1), normal(2, 1, keys, width, seed=2)
    got = attend(q, k, v, is_causal=causal)
    assert errors(got, attention(q, k, v, np.tri(queries, keys) >= causal)).max() < 0.003
    np.testing.assert_array_equal(attend(q[1:], k[1:], v[1:], is_causal=causal), got[1:])


@needs_new_onnx
def test_attention_in_a_window_loses_little():
    q, k, v = normal(1, 2, 700, 32), normal(1, 1, 700, 32, seed=1), normal(1, 1, 700, 32, seed=2)
    got = attend(q, k, v, opset=25, is_causal=1, left_window_size=149)
    assert errors(got, attention(q, k, v, np.tri(700) > np.tri(700, k=-150))).max() < 0.003


def test_equal_terms_do_not_overflow_the_sums_of_attention():
    q, k, v = (np.full((1, 1, rows, 64), value, np.float32) for rows, value in [(20, 3), (512, -5), (512, 7)])
    np.testing.assert_allclose(attend(q, k, v), 7, rtol=0.003)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("operand, spoiled", [(0, np.s_[0, 0, 3]), (1, np.s_[0]), (2, np.s_[0, ..., 5])])
def test_what_is_not_finite_shows_in_attention(operand, spoiled, bad):
    operands = [np.abs(normal(2, 1, 130, 32, seed=seed)) for seed in range(3)]
    operands[operand][0, 0, 3, 5] = bad
    want = np.ones((2, 1, 130, 32), bool)
    want[spoiled] = False
    np.testing.assert_array_equal(np.isfinite(attend(*operands)), want)
