"""Classifies photographs with ResNet-50.

    pip install -e ".[zoo]" matplotlib
    python benchmarks/zoo.py benchmarks/models resnet50      # exports microsoft/resnet-50
    python examples/classify.py benchmarks/models/resnet50/model.onnx [PHOTO...]

With no photograph, it takes matplotlib's sample: the US Navy's portrait of Grace Hopper, in uniform.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

import onnxops

SIDE, MARGIN = 224, 16
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sample_photo() -> Path:
    import matplotlib

    return Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")


def prepare(photo: Path) -> np.ndarray:
    """The middle of the picture, scaled as the model's training images were: float32[1, 3, 224, 224]."""
    upright = ImageOps.exif_transpose(Image.open(photo)).convert("RGB")
    middle = ImageOps.crop(ImageOps.fit(upright, (SIDE + 2 * MARGIN,) * 2), MARGIN)
    return ((np.asarray(middle) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)[None].astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("photos", nargs="*", type=Path)
    args = parser.parse_args()
    labels = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())["id2label"]

    run = onnxops.load(args.model)
    for photo in args.photos or [sample_photo()]:
        logits = run.arrays({"pixel_values": prepare(photo)})["logits"][0]
        probabilities = np.exp(logits - np.logaddexp.reduce(logits))
        print(photo.name)
        for index in np.argsort(-probabilities)[:3]:
            print(f"{probabilities[index]:8.1%}  {labels[str(index)]}")


if __name__ == "__main__":
    main()
