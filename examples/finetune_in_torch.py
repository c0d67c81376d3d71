"""Fine-tunes MiniLM's ONNX file in torch, writes it back, and serves it compiled.

    pip install torch transformers
    python examples/finetune_in_torch.py tuned.onnx

The encoder learns which desk of a made-up firm takes a message.
"""

import sys

import onnx
import torch
from transformers import AutoTokenizer

import onnxops.torch

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
DESKS = ["the red desk", "the green desk", "the blue desk"]
MESSAGES = [
    ["I was charged twice", "Please send my invoice again", "When do I get my refund?"],
    ["My parcel has not arrived", "The courier left it at the wrong door", "Can you ship to Norway?"],
    ["I forgot my password", "The login page rejects my code", "My account is locked"],
]
UNSEEN = ["The bill is too high", "Where is my delivery?", "I cannot sign in"]

tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)


def embed(encoder: torch.nn.Module, texts: list[str]) -> torch.Tensor:
    tokens = tokenizer(texts, padding=True, return_token_type_ids=True, return_tensors="pt")
    sums = (encoder(**tokens) * tokens["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(sums)


def scores(encoder: torch.nn.Module, texts: list[str]) -> torch.Tensor:
    return embed(encoder, texts) @ embed(encoder, DESKS).T


run = onnxops.load(f"hf://{REPOSITORY}/onnx/model.onnx")
module = onnxops.torch.convert(run)
optimiser = torch.optim.AdamW(module.parameters(), lr=5e-5)
texts = [text for group in MESSAGES for text in group]
desks = torch.tensor([desk for desk, group in enumerate(MESSAGES) for _ in group])
for step in range(10):
    optimiser.zero_grad()
    loss = torch.nn.functional.cross_entropy(20 * scores(module, texts), desks)
    loss.backward()
    optimiser.step()
    print(f"step {step}: loss {loss.item():.3f}")

run.update_weights(module.weights)
onnx.save(run.to_onnx(), path := sys.argv[1] if sys.argv[1:] else "tuned.onnx")

served = onnxops.torch.Module(path)  # our compiled kernels
for text, desk in zip(UNSEEN, scores(served, UNSEEN).argmax(1)):
    print(f"{text} -> {DESKS[desk]}")
