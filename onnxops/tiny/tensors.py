"""Moves values between numpy and tinygrad."""
from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from tinygrad import Device, Tensor, UOp
from tinygrad import dtypes as tiny_dtypes
from tinygrad.dtype import DType, strong_dtype
from tinygrad.uop.ops import Ops, shape_to_shape_arg

from .. import dtypes
from . import memory
from .locking import is_tracing, session

_TINY: dict[np.dtype, DType] = {dtype: getattr(tiny_dtypes, dtype.name) for dtype in dtypes.NATIVE}
_NUMPY = {tiny: dtype for dtype, tiny in _TINY.items()} | {
    getattr(tiny_dtypes, name.replace("float8_", "fp8").removesuffix("fn")): dtypes.BY_NAME[name]
    for name in ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")}


def tiny_dtype(dtype: Any) -> DType:
    if np.dtype(dtype) not in _TINY:
        raise TypeError(f"a Tensor cannot hold {np.dtype(dtype).name}")
    return _TINY[np.dtype(dtype)]


def numpy_dtype(dtype: DType) -> np.dtype:
    return _NUMPY[strong_dtype(dtype)]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor)


def to_tensor(value: Any, device: Any) -> Any:
    """A Tensor on `device`, with its own copy of an array. What no Tensor can hold is returned as it is."""
    if isinstance(value, Tensor):
        if device is None:
            return value
        return value.to(device) if value.device else value.clone(device)  # tinygrad would fold a constant inexactly
    if isinstance(value, list):
        return [to_tensor(item, device) for item in value]
    if not isinstance(value, np.ndarray | np.generic):
        return value
    dtype = value.dtype if value.dtype.isnative else value.dtype.newbyteorder("=")
    return adopt(np.array(value, dtype, order="C"), device) if dtype in _TINY else value


def adopt(array: Any, device: Any) -> Any:
    """As `to_tensor`, for a fresh array that nothing else will use: on the CPU, the Tensor takes over its memory."""
    if isinstance(array, list):
        return [adopt(item, device) for item in array]
    if not isinstance(array, np.ndarray) or array.dtype not in _TINY:
        return to_tensor(array, device)
    storage = UOp.new_buffer(Device.canonicalize(device), array.size, _TINY[array.dtype])
    if array.size:
        memory.give(storage.buffer, array)
    return Tensor(storage if array.ndim == 1 else UOp(Ops.RESHAPE, src=(storage, _shape(array.shape))))


_shape = functools.lru_cache(maxsize=256)(shape_to_shape_arg)  # `reshape` would take most of the time of `adopt`


def to_numpy(value: Any) -> Any:
    """A fresh array with a Tensor's elements. Other values are returned as they are."""
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    with session():
        array = np.empty(value.shape, numpy_dtype(value.dtype))  # type: ignore[arg-type]
        if array.size:
            memory.read(value.cast(strong_dtype(value.dtype))._buffer(), array)
        return array


def realize(values: Iterable[Any]) -> None:
    """Computes the Tensors among `values`, and in lists among them."""
    with session():
        if not is_tracing() and (pending := [t for t in tensors_in(values) if t.dtype in _NUMPY and t.numel()]):
            Tensor.realize(*pending)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, list):
            yield from tensors_in(value)
        elif isinstance(value, Tensor):
            yield value
