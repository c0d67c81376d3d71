"""Between torch's tensors and arrays."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..errors import InputError
from ..parse import dtypes
from ..parse.graph import Value
from ..tensors.arrays import without_repeats

# The types that all of torch's ops take. It stores a few more, such as uint32 and float8.
DTYPES = {dtype: getattr(torch, dtype.name) for dtype in dtypes.NATIVE if dtype.kind != "u" or dtype.itemsize == 1}


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """A type that ONNX lacks is `object`, which no tensor holds."""
    return dtypes.BY_NAME.get(str(dtype).removeprefix("torch."), dtypes.STRING)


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


def copied(value: Value, device: Any) -> Value:
    """As `to_torch`, in memory of its own. What an array only repeats, such as a fill, is not copied."""
    if isinstance(value, list):
        return [copied(item, device) for item in value]
    if not isinstance(value, np.ndarray | np.generic) or not torch_dtype(value.dtype):
        return value
    if not value.size or all(value.strides):
        return to_torch(np.array(value, order="C"), device)
    distinct = without_repeats(np.asarray(value))
    return to_torch(np.array(distinct, order="C"), device).expand(value.shape)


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


def by_name(names: Iterable[str], args: Sequence[Value], kwargs: Mapping[str, Value]) -> dict[str, Value]:
    inputs = dict(zip(names, args))
    if len(inputs) < len(args):
        raise InputError(f"got {len(args)} inputs, and the model takes {list(names)}")
    if twice := [name for name in kwargs if name in inputs]:
        raise InputError(f"got input {', '.join(map(repr, twice))} both by position and by name")
    return {**inputs, **kwargs}


def regrouped(like: Value, items: Iterator[Value]) -> Value:
    """Undoes `leaves`: the next items, in sequences as in `like`."""
    return [regrouped(item, items) for item in like] if isinstance(like, list | tuple) else next(items)
