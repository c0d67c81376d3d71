"""A result that stays on its device."""

from __future__ import annotations

import numpy as np

from ..parse.graph import Value
from .on_demand import tiny


class Resident:
    def __init__(self, tensor: Value, shape: tuple[int, ...], dtype: np.dtype) -> None:
        """Nothing changes `tensor`. It is larger than `shape` if it is padded."""
        self.tensor, self.shape, self.dtype = tensor, shape, dtype

    def whole(self) -> Value:
        """Its Tensor, or an array if that is padded: to cut it on the device would take a kernel for each length."""
        return self.tensor if self.tensor.shape == self.shape else np.asarray(self)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        array = tiny().to_numpy(self.tensor)
        return array if array.shape == self.shape else array[tuple(map(slice, self.shape))].copy()


def on_host(value: Value) -> Value:
    return np.asarray(value) if isinstance(value, Resident) else value
