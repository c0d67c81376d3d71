"""A model's initializers, as arrays and as the Tensors that the walk uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from ..parse.graph import Value
from ..tensors.on_demand import tiny
from .inputs import check_array


class Weights(Mapping[str, Value]):
    """Name -> Tensor, made on demand. Neither ever changes: an update makes a new `Weights`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str, tensors: Mapping[str, Value] | None = None):
        self.arrays, self.device = arrays, device
        self.tensors = dict(tensors or {})

    def __getitem__(self, name: str) -> Value:
        if name not in self.tensors:
            self.tensors.setdefault(name, tiny().to_tensor(self.arrays[name], self.device))
        return self.tensors[name]

    def tensor(self, name: str) -> Value:
        """For a walk to compute with."""
        return self[name]

    def array(self, name: str) -> np.ndarray:
        """For a walk to read in Python."""
        return self.arrays[name]

    def __contains__(self, name: object) -> bool:
        return name in self.arrays

    def __iter__(self) -> Iterator[str]:
        return iter(self.arrays)

    def __len__(self) -> int:
        return len(self.arrays)

    def __repr__(self) -> str:
        return f"<{len(self)} weights on {self.device}>"

    def changes(self, mapping: Any) -> dict[str, np.ndarray]:
        """Checked, private copies of the values in `mapping` that differ from the arrays."""
        if not isinstance(mapping, Mapping):
            raise InputError(f"weights must be a mapping by name, got {type(mapping).__name__}")
        if unknown := [name for name in mapping if name not in self.arrays]:
            raise InputError(f"the model has no initializer {', '.join(map(repr, unknown))}")
        changed = {}
        for name, value in _given(mapping).items():
            old = self.arrays[name]
            if value is not old and not same_bits(old, new := check_array(name, value, old.dtype, old.shape)):
                changed[name] = new.copy()
                changed[name].flags.writeable = False
        return changed

    def updated(self, arrays: Mapping[str, np.ndarray]) -> Weights:
        """It shares the Tensors of the arrays that are the same."""
        if arrays is self.arrays:
            return self
        kept = {name: tensor for name, tensor in self.tensors.copy().items() if arrays[name] is self.arrays[name]}
        return Weights(arrays, self.device, kept)


def _given(mapping: Mapping[str, Any]) -> Mapping[str, Any]:
    """A Tensor that was never made cannot have been edited."""
    return {**mapping.arrays, **mapping.tensors} if isinstance(mapping, Weights) else mapping


def same_bits(old: np.ndarray, new: np.ndarray) -> bool:
    """Bit for bit, and quick to say no."""
    if old.dtype.hasobject:
        return np.array_equal(old, new)
    a, b = (array.reshape(-1).view(f"u{min(array.itemsize, 8)}") for array in (old, new))
    return np.array_equal(a[:256], b[:256]) and np.array_equal(a, b)
