"""Puts an ONNX model between torch's own modules, and scores it on a DataLoader."""

from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import onnxops.torch

HERE = Path(__file__).parent

samples = np.load(HERE / "digits.npz")
dataset = TensorDataset(torch.from_numpy(samples["images"]).flatten(1), torch.from_numpy(samples["labels"]))
network = torch.nn.Sequential(torch.nn.Unflatten(1, (1, 8, 8)), onnxops.torch.Module(HERE / "digits.onnx"))

right = sum(int((network(pixels).argmax(1) == labels).sum()) for pixels, labels in DataLoader(dataset, batch_size=32))
print(f"{right} of {len(dataset)} digits are right.")
