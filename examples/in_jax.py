"""An ONNX model as a JAX function: a saliency map for each image, under jit, vmap and grad."""

from pathlib import Path

import jax
import numpy as np

import onnxops.jax

HERE = Path(__file__).parent
apply, params = onnxops.jax.convert(HERE / "digits.onnx")
images = np.load(HERE / "digits.npz")["images"][:15].reshape(-1, 1, 8, 8).astype(np.float32) / 16


def confidence(image: jax.Array) -> tuple[jax.Array, jax.Array]:
    probabilities = apply(params, [image[None]])["probabilities"]
    return probabilities.max(), probabilities.argmax()


saliency, digits = jax.jit(jax.vmap(jax.grad(confidence, has_aux=True)))(images)
print("the pixel that matters most in the first image:", abs(saliency[0]).argmax())

direct = onnxops.load(HERE / "digits.onnx").arrays([images])["probabilities"].argmax(-1)
print("the same digits as without JAX:", np.array_equal(digits, direct))
