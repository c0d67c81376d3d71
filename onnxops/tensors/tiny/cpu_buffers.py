"""Backs tinygrad's CPU buffers with numpy arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from tinygrad import Device, GlobalCounters
from tinygrad.device import Allocator, Buffer
from tinygrad.helpers import getenv, to_mv

from ...system.allocation import aligned

if TYPE_CHECKING:
    from tinygrad.runtime.support.hcq import HCQBuffer

ALIGNMENT = 16  # bytes; what tinygrad's own CPU kernels assume


class _UnopenedCPU:
    """Stands for the CPU device until it is needed: opening it runs the compiler, and reading a result must not."""

    def synchronize(self) -> None:
        if getenv("HCQ2"):  # the only mode in which CPU kernels run behind the caller's back
            Device["CPU"].synchronize()

    def __getattr__(self, name: str) -> object:
        return getattr(Device["CPU"], name)


class _NumpyAllocator(Allocator):
    """As much of the CPU's allocator as a buffer needs once it has memory. That one takes 0.2 s to import."""

    def _as_buffer(self, buffer: HCQBuffer) -> memoryview:
        return to_mv(buffer.va_addr, buffer.size)  # type: ignore[arg-type]

    def _copyin(self, buffer: HCQBuffer, source: memoryview) -> None:
        self.dev.synchronize()
        self._as_buffer(buffer)[: source.nbytes] = source.cast("B")

    def _copyout(self, destination: memoryview, buffer: HCQBuffer) -> None:
        self.dev.synchronize()
        destination.cast("B")[:] = self._as_buffer(buffer)[: destination.nbytes]

    def _offset(self, buffer: HCQBuffer, size: int, offset: int) -> HCQBuffer:
        return buffer.offset(offset=offset, size=size)


_ALLOCATOR = _NumpyAllocator(_UnopenedCPU(), supports_copy_from_disk=False, supports_transfer=False)  # type: ignore[arg-type]


def give(buffer: Buffer, array: np.ndarray) -> None:
    """Makes `array` the memory of a CPU `buffer`, or a copy of it if a kernel could not take it."""
    from tinygrad.runtime.support.hcq import HCQBuffer, MMIOInterface

    if not (array.flags.c_contiguous and array.flags.writeable) or array.ctypes.data % ALIGNMENT:
        source, array = array, aligned(array.shape, array.dtype)
        array[...] = source
    address, size = array.ctypes.data, array.nbytes
    buffer.allocator = _ALLOCATOR
    buffer._bufs["CPU"] = HCQBuffer(address, size, meta=array, view=MMIOInterface(address, size), owner=_ALLOCATOR.dev)
    GlobalCounters.mem_used += size
    GlobalCounters.mem_used_per_device["CPU"] += size
