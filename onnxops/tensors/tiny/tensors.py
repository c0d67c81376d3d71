"""Moves values between numpy and tinygrad, and computes Tensors."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
from tinygrad import Tensor, UOp
from tinygrad import dtypes as tiny_dtypes
from tinygrad.device import Buffer, canonicalize_device
from tinygrad.dtype import DType, strong_dtype
from tinygrad.uop.ops import Ops, shape_to_shape_arg

from ...errors import InputError
from ...parse import dtypes
from ...parse.graph import Value, leaves
from . import cpu_buffers, patches
from .hardware import Place, is_null
from .patches import session
from .state import Cache, changed_state, state

_NAMES = {  # of the types that a caller's Tensor may have
    getattr(tiny_dtypes, name.replace("float8_", "fp8").removesuffix("fn"), None): name for name in dtypes.BY_NAME
}


@functools.cache
def tiny_dtype(dtype: np.dtype) -> DType:
    if np.dtype(dtype) not in dtypes.NATIVE:
        raise TypeError(f"a Tensor cannot hold {np.dtype(dtype).name}")
    return getattr(tiny_dtypes, np.dtype(dtype).name)


def numpy_dtype(dtype: DType) -> np.dtype:
    return dtypes.BY_NAME[_NAMES[strong_dtype(dtype)]]


def to_tensor(value: Value, device: Place) -> Value:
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
    return adopt(np.array(value, dtype, order="C"), device) if dtype in dtypes.NATIVE else value


def adopt(array: Value, device: Place) -> Value:
    """As `to_tensor`, for a fresh array that nothing else will use: on the CPU, the Tensor takes over its memory."""
    if isinstance(array, list):
        return [adopt(item, device) for item in array]
    if not isinstance(array, np.ndarray) or array.dtype not in dtypes.NATIVE:
        return to_tensor(array, device)
    patches.lend_compiler()
    storage = UOp.new_buffer(canonicalize_device(device), array.size, tiny_dtype(array.dtype))
    buffer = cast(Buffer, storage.buffer)
    if array.size and buffer.device == "CPU":
        cpu_buffers.give(buffer, array)
        patches.repair_when_needed(storage)
    elif array.size:
        with session():
            buffer.allocate().allocator._copyin(buffer._buf, _bytes(np.require(array, requirements=["C", "W"])))
    return over(storage, array.shape)


def over(storage: UOp, shape: tuple[int, ...]) -> Tensor:
    """A Tensor of a whole buffer. `reshape` would take ten times as long."""
    return Tensor(storage if len(shape) == 1 else UOp(Ops.RESHAPE, src=(storage, _shape(shape))))


def storage_of(tensor: Tensor) -> UOp:
    """Its buffer, even under views and pending assignments; for a lazy Tensor, the last step of its graph."""
    storage = tensor.uop.base
    while storage.op is Ops.AFTER:
        storage = storage.src[0].base
    return storage


def overwrite(tensor: Tensor, array: np.ndarray) -> None:
    """In place, for a Tensor from `to_tensor`, so that what a TinyJit has recorded sees it."""
    if array.size:
        with session():
            buffer = cast(Buffer, tensor.uop.base.buffer)
            buffer.allocator._copyin(buffer._buf, _bytes(np.array(array, order="C")))


_shape = functools.lru_cache(maxsize=256)(shape_to_shape_arg)


def to_numpy(value: Value) -> Value:
    """A fresh array with a Tensor's elements. Other values are returned as they are."""
    if isinstance(value, list):
        return [to_numpy(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    with session():
        array = np.empty(value.shape, numpy_dtype(value.dtype))  # type: ignore[arg-type]
        if array.size:
            buffer = value.cast(strong_dtype(value.dtype))._buffer()
            if is_null(buffer.device):
                raise InputError("the NULL device computes nothing, so it has no values to read")
            buffer.allocator._copyout(_bytes(array), buffer._buf)
        return array


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def realize(values: Iterable[object]) -> None:
    """Computes the Tensors among `values`, and in lists among them."""
    if not state.rendering and (pending := [t for t in tensors_in(values) if t.dtype in _NAMES and t.numel()]):
        with session():
            Tensor.realize(*pending)


@contextlib.contextmanager
def keeping_gradients(cache: Cache = None) -> Iterator[None]:
    """A session in which reading a Tensor leaves it, and all that it is computed from, lazy."""
    with session(cache), changed_state(copies=weakref.WeakKeyDictionary()):
        yield


def tensors_in(values: Iterable[Value]) -> list[Tensor]:
    return [leaf for leaf in leaves(list(values)) if isinstance(leaf, Tensor)]
