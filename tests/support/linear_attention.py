"""A LinearAttention model and its inputs."""

import numpy as np

from support import make_model, node, normal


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
