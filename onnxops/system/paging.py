"""Takes arrays out of memory, and leaves them readable through a mapped file."""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import weakref
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from . import forking

LARGE_MODEL = 750 * 10**6  # bytes of weights. For less, memory is cheaper than the time to write them out.
LARGE_WEIGHT = 1 << 16


def mapping_of(value: object) -> mmap.mmap | None:
    """The read-only mapping that an array lies in, if any."""
    while isinstance(value, np.ndarray | memoryview):
        value = value.obj if isinstance(value, memoryview) else value.base
    return value if isinstance(value, mmap.mmap) and memoryview(value).readonly else None


def drop_pages(value: object) -> None:
    """Frees an array's memory, if it is mapped from a file. Reading it brings that back."""
    if isinstance(value, np.ndarray) and value.flags.forc and (mapping := mapping_of(value)):
        start = value.ctypes.data - np.frombuffer(mapping, np.uint8).ctypes.data
        with suppress(AttributeError, OSError, ValueError):
            mapping.madvise(mmap.MADV_DONTNEED, start - start % mmap.PAGESIZE, value.nbytes + start % mmap.PAGESIZE)


def return_free_memory() -> None:
    """Has glibc release freed blocks. It would keep those of up to 32 MB for reuse."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


class Spill:
    """Moves a model's weights, one at a time, to a temporary file that has no name.

    The model's own file would not do: it may change once it is loaded.
    """

    def __init__(self, weights: MutableMapping[str, np.ndarray], folder: Path | None) -> None:
        self._weights, self._folder, self._lock = weights, folder, forking.Lock()
        # Each weight has its own place, so threads and forked processes cannot overwrite each other's.
        self._offsets, self.size = dict[str, int](), 0
        for name, array in weights.items():
            if array.nbytes >= LARGE_WEIGHT and array.flags.c_contiguous and not array.dtype.hasobject:
                self._offsets[name] = self.size
                self.size += array.nbytes + -array.nbytes % mmap.PAGESIZE
        self._mapping: weakref.ref[mmap.mmap] | None = None  # the arrays own it, so the file goes when they do
        self._descriptor = -1

    def release(self, name: str) -> None:
        """Frees a weight's memory. It keeps it if there is no disk to write to."""
        array = self._weights[name]
        if mapping_of(array):
            drop_pages(array)
        elif name in self._offsets and hasattr(os, "pwrite"):
            with suppress(OSError):
                (mapping, descriptor), offset = self._file(), self._offsets[name]
                data, written = array.reshape(-1).view(np.uint8), 0
                while written < len(data):
                    written += os.pwrite(descriptor, data[written:].data, offset + written)
                copy = np.frombuffer(mapping, np.uint8, len(data), offset)
                self._weights[name] = copy.view(array.dtype).reshape(array.shape)

    def _file(self) -> tuple[mmap.mmap, int]:
        import tempfile  # it would slow a warm start

        with self._lock:
            if not (mapping := self._mapping and self._mapping()):
                folder = self._folder if self._folder and self._folder.is_dir() else tempfile.gettempdir()
                if self.size >= shutil.disk_usage(folder).free // 2:
                    raise OSError("the disk is too full")
                with tempfile.TemporaryFile(dir=folder) as file:
                    file.truncate(self.size)
                    mapping = mmap.mmap(file.fileno(), self.size, access=mmap.ACCESS_READ)
                    self._mapping, self._descriptor = weakref.ref(mapping), os.dup(file.fileno())
                weakref.finalize(mapping, os.close, self._descriptor).atexit = False
            return mapping, self._descriptor
