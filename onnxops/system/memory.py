"""Arrays whose memory suits the kernels."""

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
