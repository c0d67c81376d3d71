"""Our CPU buffers are numpy's memory. tinygrad's own stay shared with a forked child, and are kept once freed."""
from __future__ import annotations

from typing import Any

import numpy as np
from tinygrad import Device, GlobalCounters
from tinygrad.device import BufferSpec
from tinygrad.helpers import getenv
from tinygrad.runtime.ops_cpu import CPUAllocator
from tinygrad.runtime.support.hcq import HCQBuffer, MMIOInterface

from ..errors import InputError
from .hardware import is_null
from .locking import IN_SESSION, session

_ALIGNMENT = 16  # bytes; what kernels from the host's own compile workers assume


class _UnopenedCPU:
    """Stands for the CPU device until it is needed: opening it runs the compiler, and reading a result must not."""

    def synchronize(self) -> None:
        if getenv("HCQ2"):  # the only mode in which CPU kernels run behind the caller's back
            Device["CPU"].synchronize()

    def __getattr__(self, name: str) -> Any:
        return getattr(Device["CPU"], name)


_ALLOCATOR = CPUAllocator(_UnopenedCPU())  # type: ignore[arg-type]


def give(buffer: Any, array: np.ndarray) -> None:
    """Allocates `buffer` with the contents of `array`, which it may keep. On the CPU this waits for no session."""
    if not (array.flags.c_contiguous and array.flags.writeable) or array.ctypes.data % _ALIGNMENT:
        source, array = array, _empty(array.nbytes).view(array.dtype).reshape(array.shape)
        array[...] = source
    if buffer.device == "CPU":
        buffer.allocator, buffer._bufs["CPU"] = _ALLOCATOR, _wrap(array, _ALLOCATOR)
        GlobalCounters.mem_used += array.nbytes
        GlobalCounters.mem_used_per_device["CPU"] += array.nbytes
        return
    with session():
        buffer.allocate().allocator._copyin(buffer._buf, _bytes(array))


def read(buffer: Any, array: np.ndarray) -> None:
    """Fills a contiguous `array` from `buffer`."""
    if is_null(buffer.device):
        raise InputError("the NULL device computes nothing, so it has no values to read")
    buffer.allocator._copyout(_bytes(array), buffer._buf)


def _bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


def _empty(size: int) -> np.ndarray:
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64:][:size]


def _wrap(array: np.ndarray, allocator: CPUAllocator) -> HCQBuffer:
    address, size = array.ctypes.data, array.nbytes
    return HCQBuffer(address, size, meta=array, view=MMIOInterface(address, size), owner=allocator.dev)


def _alloc(allocator: CPUAllocator, size: int, options: BufferSpec | None = None) -> HCQBuffer:
    return _wrap(_empty(size), allocator) if options is None else _hosts_alloc(allocator, size, options)


def _free(allocator: CPUAllocator, memory: HCQBuffer, size: int, options: BufferSpec | None = None) -> None:
    if not isinstance(memory.meta, np.ndarray):
        _hosts_free(allocator, memory, size, options)


_hosts_alloc, _hosts_free = CPUAllocator.alloc, CPUAllocator.free
IN_SESSION.append((CPUAllocator, "alloc", _alloc))
CPUAllocator.free = _free  # type: ignore[method-assign, assignment]  # a result may be freed after its session
