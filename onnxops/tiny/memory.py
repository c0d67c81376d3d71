"""CPU buffers in numpy's memory."""

from __future__ import annotations

import numpy as np
from tinygrad import Device, GlobalCounters
from tinygrad.device import Buffer, BufferSpec
from tinygrad.helpers import getenv
from tinygrad.runtime.ops_cpu import CPUAllocator
from tinygrad.runtime.support.hcq import HCQBuffer, MMIOInterface

from ..system.memory import aligned

ALIGNMENT = 16  # bytes; what tinygrad's own CPU kernels assume


class _UnopenedCPU:
    """Stands for the CPU device until it is needed: opening it runs the compiler, and reading a result must not."""

    def synchronize(self) -> None:
        if getenv("HCQ2"):  # the only mode in which CPU kernels run behind the caller's back
            Device["CPU"].synchronize()

    def __getattr__(self, name: str) -> object:
        return getattr(Device["CPU"], name)


class _NumpyAllocator(CPUAllocator):
    def free(self, opaque: HCQBuffer, size: int, options: BufferSpec | None = None) -> None:
        """The array goes with its last reference."""


_ALLOCATOR = _NumpyAllocator(_UnopenedCPU())  # type: ignore[arg-type]


def give(buffer: Buffer, array: np.ndarray) -> None:
    """Makes `array` the memory of a CPU `buffer`, or a copy of it if a kernel could not take it."""
    if not (array.flags.c_contiguous and array.flags.writeable) or array.ctypes.data % ALIGNMENT:
        source, array = array, aligned(array.shape, array.dtype)
        array[...] = source
    address, size = array.ctypes.data, array.nbytes
    buffer.allocator = _ALLOCATOR
    buffer._bufs["CPU"] = HCQBuffer(address, size, meta=array, view=MMIOInterface(address, size), owner=_ALLOCATOR.dev)
    GlobalCounters.mem_used += size
    GlobalCounters.mem_used_per_device["CPU"] += size
