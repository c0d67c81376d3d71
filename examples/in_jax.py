"""An ONNX model inside a jitted JAX function."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import onnxops

run = onnxops.load(Path(__file__).with_name("digits.onnx"))
(name,) = run.inputs


def classify(images: jax.Array) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(images), 10), jnp.float32)
    return jax.pure_callback(lambda x: run.arrays({name: x})["probabilities"], result, images, vmap_method="sequential")


@jax.jit
def best(batches: jax.Array) -> jax.Array:
    return jax.vmap(classify)(batches / 16).argmax(-1)


pixels = np.random.default_rng(0).uniform(0, 16, (3, 5, 1, 8, 8)).astype(np.float32)
direct = run.arrays({name: pixels.reshape(15, 1, 8, 8) / 16})["probabilities"].argmax(-1)
print("the same digits as without JAX:", np.array_equal(best(pixels).ravel(), direct))
