"""Reads handwritten digits that the model never saw. train_digits.py made the model, and credits the images."""

from pathlib import Path

import numpy as np

import onnxops

HERE = Path(__file__).parent
SHADES = " .:+#@"
SHOWN = 4


def draw(images: np.ndarray) -> None:
    """Prints images side by side."""
    for rows in (images[:, 0] * (len(SHADES) - 1)).round().astype(int).transpose(1, 0, 2):
        print("  ".join("".join(SHADES[level] * 2 for level in row) for row in rows))


def main() -> None:
    samples = np.load(HERE / "digits.npz")
    images, labels = samples["images"], samples["labels"]

    run = onnxops.load(HERE / "digits.onnx")
    probabilities = run({"images": images})["probabilities"].numpy()

    draw(images[:SHOWN])
    print("  ".join(f"a {row.argmax()} ({row.max():.1%})".center(16) for row in probabilities[:SHOWN]))
    print(f"\n{(probabilities.argmax(1) == labels).sum()} of {len(labels)} digits are right.")
    print("\nTo see each op, pass debug=1 or set DEBUGONNX=1. Levels 2 to 4 show more.\n")
    run({"images": images[:1]}, debug=1)


if __name__ == "__main__":
    main()
