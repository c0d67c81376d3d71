"""Models for training, exported in eval mode with no folded or merged weights.

python zoo_trainable.py FOLDER [NAME...]
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn


class Pooled(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = hf.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        return self.encoder(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state.mean(1)


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layout = dict(layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000)
        self.net = hf.ResNetForImageClassification(hf.ResNetConfig(**layout))
        for tensor in self.net.state_dict().values():
            if tensor.ndim == 1:  # the exporter would merge the equal weights of new norms
                tensor += torch.rand_like(tensor) / 100

    def forward(self, images: Tensor) -> Tensor:
        return self.net(images).logits


def _tokens() -> dict[str, Tensor]:
    mask = (torch.arange(64) < torch.arange(57, 65)[:, None]).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape), "attention_mask": mask}


MODELS: dict[str, tuple[type[nn.Module], Callable[[], dict[str, Tensor]]]] = {
    "trainable_minilm": (Pooled, _tokens),
    "trainable_resnet18": (Classifier, lambda: {"images": torch.randn(8, 3, 224, 224)}),
}


def original(name: str) -> tuple[nn.Module, dict[str, Tensor]]:
    """torch's model and a batch of inputs, the same in every process."""
    torch.manual_seed(0)
    kind, make_inputs = MODELS[name]
    return kind().eval(), make_inputs()


def build(folder: Path, name: str) -> None:
    module, inputs = original(name)
    (partial := folder / f"{name}.partial").mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        partial / "model.onnx",
        dynamo=False,
        opset_version=17,
        do_constant_folding=False,
        training=torch.onnx.TrainingMode.PRESERVE,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_axes={name: {0: "batch"} for name in inputs},
    )
    partial.rename(folder / name)


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        build(Path(sys.argv[1]), name)
