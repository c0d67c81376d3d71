"""A model's initializers, as arrays and as the Tensors that the walk uses."""
from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from .graph import Value


class Weights(Mapping[str, Value]):
    """Name -> Tensor, made on demand. The arrays never change: an update makes a new `Weights`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str, tensors: Mapping[str, Value] | None = None):
        self.arrays, self.device = arrays, device
        self.tensors = dict(tensors or {})

    def __getitem__(self, name: str) -> Value:
        if name not in self.tensors:
            from . import tiny  # a warm start never imports tinygrad
            self.tensors.setdefault(name, tiny.to_tensor(self.arrays[name], self.device))
        return self.tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)
