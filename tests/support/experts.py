"""MoE and QMoE models, with their weights in each format."""

import numpy as np

from support import DEVICE, check, make_model, node, normal

EXPERTS = 5
COMPILED = ["compiled"]
SWIGLU = dict(activation_type="swiglu", swiglu_fusion=1)


def tokens(*lead, hidden=32, dtype=np.float32):
    return {"x": normal(*lead, hidden, dtype=dtype), "scores": normal(int(np.prod(lead)), EXPERTS, dtype=dtype)}


def mixture(op, weights, feeds=None, **attrs):
    """`weights` has the op's inputs after the first two, with None for those left out."""
    names = ["" if w is None else f"w{at}" for at, w in enumerate(weights)]
    step = node(op, ["x", "scores", *names], domain="com.microsoft", **attrs)
    named = {name: w for name, w in zip(names, weights) if name}
    return make_model([step], feeds or tokens(1), weights=named, dynamic=True)


def floats(first=20, inner=20, hidden=32, dtype=np.float32):
    shapes = [(first, hidden), (first,), (hidden, inner), (hidden,)]
    return [normal(EXPERTS, *shape, dtype=dtype) / 4 for shape in shapes]


def packed(codes, bits):
    fields = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    return np.packbits(fields.astype(np.uint8), axis=-1, bitorder="little")


def quantized(columns, depth, bits, block, with_zeros):
    """Codes, scales, zero points, and the floats that they stand for."""
    rng, shape = np.random.default_rng([columns, depth]), (EXPERTS, columns, -(-depth // (block or depth)))
    codes = rng.integers(2**bits, size=(EXPERTS, columns, depth))
    scales = (rng.integers(8, 16, shape) / 2 ** (bits + 5)).astype(np.float32)
    zeros = rng.integers(2**bits, size=shape) if with_zeros else np.full(shape, 2 ** (bits - 1))
    at = np.arange(depth) // (block or depth)
    values = ((codes - zeros[..., at]) * scales[..., at]).astype(np.float32)
    scales, zeros = (x if block else x[..., 0] for x in (scales, zeros))
    return packed(codes, bits), scales, packed(zeros, bits) if with_zeros else None, values


def quantized_layers(bits=(4, 4), block=16, with_zeros=False, inner=48, hidden=32):
    """QMoE's weights for a fused SwiGLU, and MoE's for the same function."""
    w1, s1, z1, f1 = quantized(2 * inner, hidden, bits[0], block, with_zeros)
    w2, s2, z2, f2 = quantized(hidden, inner, bits[1], block, with_zeros)
    b1, b2 = normal(EXPERTS, 2 * inner), normal(EXPERTS, hidden)
    return [w1, s1, b1, w2, s2, b2, None, None, None, z1, z2], [f1, b1, f2, b2]


def check_in_one_plan(model, *feeds, **options):
    report = check(model, *feeds, paths=COMPILED, **options).report()
    assert DEVICE or (report.placement, report.compiles <= 1) == ({"compiled": 1}, True)
