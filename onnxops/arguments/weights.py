"""A model's initializers, as arrays and as the Tensors that the walk uses."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import InputError
from ..parse.graph import Value
from ..tensors.on_demand import tiny
from .inputs import check_array


class Weights:
    """Arrays by name, and their Tensors, made on demand. Neither ever changes: an update makes a new `Weights`."""

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str, tensors: Mapping[str, Value] | None = None):
        self.arrays, self.device = arrays, device
        self.tensors = dict(tensors or {})

    def tensor(self, name: str) -> Value:
        """For a walk to compute with."""
        if name not in self.tensors:
            self.tensors.setdefault(name, tiny().to_tensor(self.arrays[name], self.device))
        return self.tensors[name]

    def array(self, name: str) -> np.ndarray:
        """For a walk to read in Python."""
        return self.arrays[name]

    def changes(self, mapping: Any) -> dict[str, np.ndarray]:
        """Checked, private copies of the values in `mapping` that differ from the arrays."""
        if not isinstance(mapping, Mapping):
            raise InputError(f"weights must be a mapping by name, got {type(mapping).__name__}")
        if unknown := [name for name in mapping if name not in self.arrays]:
            raise InputError(f"the model has no initializer {', '.join(map(repr, unknown))}")
        # Reading `run.weights` as a mapping would make all its Tensors, and one that was never made was never edited.
        given = {**mapping.arrays, **mapping.tensors} if isinstance(mapping, Weights) else mapping
        changed = {}
        for name, value in given.items():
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


def same_bits(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether they are equal bit for bit. The first elements are compared first, as a change mostly shows there."""
    if old is new:
        return True
    if old.dtype.hasobject:
        return np.array_equal(old, new)
    a, b = (array.ravel().view(f"u{min(array.itemsize, 8)}") for array in (old, new))
    return np.array_equal(a[:256], b[:256]) and np.array_equal(a, b)
