"""Allocates aligned arrays, reuses large blocks, and pauses the garbage collector."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

CACHE_LINE = 64  # bytes; also the widest vector


def aligned(shape: Sequence[int], dtype: DTypeLike = np.uint8, *, zeroed: bool = False) -> np.ndarray:
    """A new array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = (np.zeros if zeroed else np.empty)(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


class Recycler:
    """Makes arrays in the memory of earlier ones that nothing holds any more. malloc gives large blocks back to the
    system, and a fault for each page then takes longer than most kernels that fill it."""

    def __init__(self) -> None:
        self.spare: dict[str, np.ndarray] = {}  # at most one block for each name

    def empty(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size, block = math.prod(shape) * dtype.itemsize, self.spare.pop(name, None)
        if block is None or not size <= len(block) <= 2 * size:
            block = aligned([size + size // 16])  # a cache that is fed back grows at every call
        return np.asarray(_Loan(self.spare, name, block))[:size].view(dtype).reshape(shape)


class _Loan:
    """The base of an array and of all its views, so it ends when the last of them does."""

    def __init__(self, spare: dict[str, np.ndarray], name: str, block: np.ndarray) -> None:
        self._spare, self._name, self._block, self.__array_interface__ = spare, name, block, block.__array_interface__

    def __del__(self) -> None:
        self._spare[self._name] = self._block


@contextmanager
def uncollected() -> Iterator[None]:
    """Pauses the garbage collector. Importing and tracing make many lasting objects, which it would scan in vain."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
