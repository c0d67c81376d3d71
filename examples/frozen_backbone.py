"""Trains a new head on a frozen ONNX backbone, with the whole step under TinyJit."""

from pathlib import Path

import numpy as np
from tinygrad import Context, Tensor, TinyJit, nn

import onnxops

FEATURES = "/5/Flatten_output_0"  # the last value before its own head
backbone = onnxops.load(Path(__file__).with_name("digits.onnx"), device="CPU")
pixels = np.random.default_rng(0).uniform(0, 16, (256, 1, 8, 8)).astype(np.float32)
is_odd = backbone.arrays([pixels / 16])["probabilities"].argmax(1) % 2  # something to learn


@TinyJit
def step(x: Tensor, labels: Tensor) -> Tensor:
    # Without detach, backward() would also walk the backbone, for a gradient of x that nothing uses.
    features = backbone.frozen([x / 16], outputs=[FEATURES])[FEATURES].detach()
    optimiser.zero_grad()
    loss = head(features).sparse_categorical_crossentropy(labels).backward()
    return loss.realize(*optimiser.schedule_step())


with Context(DEV="CPU", TRAINING=1):
    head = nn.Linear(512, 2)
    optimiser = nn.optim.Adam(nn.state.get_parameters(head), lr=0.03)
    x, labels = Tensor(pixels), Tensor(is_odd)
    for number in range(301):
        loss = step(x, labels).item()
        if number % 100 == 0:
            print(f"step {number}: loss {loss:.4f}")
