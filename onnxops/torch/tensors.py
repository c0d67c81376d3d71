"""Between torch's tensors and arrays."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from ..parse.graph import Value


def torch_dtype(dtype: np.dtype) -> torch.dtype | None:
    """None for strings, and for the types that torch cannot compute in."""
    known = dtype.type.__module__ == "numpy" or dtype.name.startswith(("bfloat16", "float8"))
    return getattr(torch, dtype.name, None) if known and not dtype.hasobject else None


def to_torch(value: Value, device: Any) -> Value:
    """A tensor on the array's own memory. What has no `torch_dtype` stays an array."""
    if isinstance(value, list):
        return [to_torch(item, device) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return value
    if value.dtype.isbuiltin == 1:
        tensor = torch.from_numpy(value)
    elif dtype := torch_dtype(value.dtype):
        tensor = torch.from_numpy(value.view(f"i{value.itemsize}")).view(dtype)
    else:
        return value
    return tensor if device is None else tensor.to(device)


def as_array(value: Value) -> Value:
    """A plain CPU tensor as an array, which a model checks more quickly. Any other value is left for the model."""
    try:
        return value.numpy() if type(value) is torch.Tensor else value
    except (RuntimeError, TypeError):
        return value


def device_of(values: Iterable[Value]) -> torch.device | None:
    """That of the first tensor; None for the CPU."""
    for value in values:
        if isinstance(value, torch.Tensor):
            return None if value.is_cpu else value.device
    return None
