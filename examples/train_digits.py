"""Trains the demo's classifier, and writes digits.onnx and digits.npz beside this file.

It needs torch and scikit-learn. The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits"
(E. Alpaydin and C. Kaynak, 1998, UCI Machine Learning Repository, CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

HERE = Path(__file__).parent
HELD_OUT = 300


def main() -> None:
    torch.manual_seed(0)
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = torch.tensor(digits.images[order, None] / 16, dtype=torch.float32)
    labels = torch.tensor(digits.target[order])
    network = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )
    optimizer = torch.optim.Adam(network.parameters(), 3e-3)
    for _ in range(20):
        for batch in (HELD_OUT + torch.randperm(len(labels) - HELD_OUT)).split(64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
    images, labels = images[:HELD_OUT], labels[:HELD_OUT]
    print(f"{(network(images).argmax(1) == labels).sum()} of {HELD_OUT} held-out digits are right")
    torch.onnx.export(
        network.append(nn.Softmax(1)).eval(),
        (images,),
        HERE / "digits.onnx",
        dynamo=False,
        input_names=["images"],
        output_names=["probabilities"],
        opset_version=17,
        dynamic_axes={"images": {0: "batch"}, "probabilities": {0: "batch"}},
    )
    np.savez_compressed(HERE / "digits.npz", images=images.numpy(), labels=labels.numpy())


if __name__ == "__main__":
    main()
