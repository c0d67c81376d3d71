"""Runs code that was written for onnxruntime, which need not be installed."""

from pathlib import Path

import numpy as np

import onnxops.ort

HERE = Path(__file__).parent


def classify(images: np.ndarray) -> np.ndarray:
    """This could be in a library that you don't own."""
    import onnxruntime

    print(onnxruntime.get_build_info())
    session = onnxruntime.InferenceSession(HERE / "digits.onnx", providers=["CPUExecutionProvider"])
    return session.run(None, {session.get_inputs()[0].name: images})[0].argmax(1)


onnxops.ort.install()
samples = np.load(HERE / "digits.npz")
print(f"{(classify(samples['images']) == samples['labels']).sum()} of {len(samples['labels'])} digits are right.")
