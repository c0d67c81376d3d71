"""Product, softmax and product, which the scheduler fuses into the attention kernel."""

import numpy as np
import pytest
from support import check, make_model, node, normal

# Queries and keys on both sides of the kernel's limits: few rows, a block of rows, a chunk of keys, and no key.
SIZES = [(1, 5), (16, 300), (17, 257), (50, 513), (101, 1100), (3, 0), (20, 0)]


def kernels_of(nodes, feeds, oracle):
    model = make_model(nodes, feeds[0], dynamic=True)
    run = check(model, *feeds, oracle=lambda _, one: [oracle(**one)], rtol=1e-4, atol=1e-5, paths=["compiled"])
    return [kernel.name for kernel in run.report().kernels]


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True, initial=-np.inf))
    return powers / powers.sum(-1, keepdims=True)


def operands(queries, keys, batch=(2, 3)):
    return {
        "q": normal(*batch, queries, 7),
        "k": normal(*batch, keys, 7, seed=1),
        "v": normal(*batch, keys, 70, seed=2),
    }


def spelled_out(*, scores=(), weights=()):
    return [
        node("Transpose", "k", "kt", perm=[0, 1, 3, 2]),
        node("MatMul", "q kt", "s"),
        *(scores or [node("Identity", "s", "masked")]),
        node("Softmax", "masked", "p"),
        *(weights or [node("Identity", "p", "w")]),
        node("MatMul", "w v"),
    ]


@pytest.mark.parametrize("queries, keys", SIZES)
def test_a_mask_may_hide_whole_chunks_of_keys(queries, keys):
    mask = np.where(np.arange(keys) < keys - 3, -np.inf, normal(queries, keys)).astype(np.float32)
    names = kernels_of(
        spelled_out(scores=[node("Add", "s mask", "masked")]),
        [operands(queries, keys) | {"mask": mask}],
        lambda q, k, v, mask: softmax(q @ k.swapaxes(2, 3) + mask) @ v,
    )
    assert names == ["attention"]


@pytest.mark.parametrize("queries, keys", SIZES)
def test_work_after_the_softmax_sees_the_final_weights(queries, keys):
    names = kernels_of(
        spelled_out(weights=[node("Sqrt", "p", "root"), node("Mul", "root gate", "w")]),
        [operands(queries, keys) | {"gate": normal(3, queries, keys) / 8}],
        lambda q, k, v, gate: np.sqrt(softmax(q @ k.swapaxes(2, 3))) * gate @ v,
    )
    assert names == ["attention"]


@pytest.mark.parametrize("queries, keys", [(2, 5), (50, 513)])
def test_keys_and_values_may_be_stored_transposed(queries, keys):
    feeds = operands(queries, keys)
    feeds |= {name: np.ascontiguousarray(feeds[name].swapaxes(2, 3)) for name in "kv"}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("Transpose", "v", "vt", perm=[0, 1, 3, 2])]
    names = kernels_of([*nodes, node("MatMul", "p vt")], [feeds], lambda q, k, v: softmax(q @ k) @ v.swapaxes(2, 3))
    assert names == ["attention"]


def test_four_batch_axes_with_no_shared_keys_are_left_unfused():
    nodes = [node("Transpose", "k", "kt", perm=[0, 1, 2, 3, 5, 4]), *spelled_out()[1:]]
    names = kernels_of(nodes, [operands(5, 6, (2, 3, 2, 2))], lambda q, k, v: softmax(q @ k.swapaxes(4, 5)) @ v)
    assert names == ["batched_matmul", "softmax", "batched_matmul"]
