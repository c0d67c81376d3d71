"""Gives memory back to the system."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..parse.graph import Value
from . import codec
from .container import MAPPED, Reader, Writer


def put_away(values: Mapping[str, Value], folder: Path | None, in_memory: bool = False) -> dict[str, Value]:
    """The same arrays, taking no memory until they are read. Those not mapped yet move to a temporary file.

    Reading the model's own file again would not do: it may be gone or changed by then. A model that was given
    `in_memory`, and has no cache `folder`, keeps its arrays there.
    """
    import tempfile

    if in_memory and not folder:
        return dict(values)
    result, mapped = dict(values), _mappings(values)
    with suppress(OSError, ValueError):  # if the disk is full, they stay in memory
        writer = Writer()
        codec.encode(writer, "arrays", {name: value for name, value in values.items() if name not in mapped})
        if writer.size >= MAPPED:
            with tempfile.TemporaryFile(dir=folder if folder and folder.is_dir() else None) as file:
                writer.write(file)
                result |= codec.decode(Reader(file, mapped=True), "arrays")
    drop_pages(values)
    return result


def _mappings(values: Mapping[str, Value]) -> dict[str, mmap.mmap]:
    """For each value that lies in a mapped file, that mapping."""
    found = {}
    for name, owner in values.items():
        while isinstance(owner, np.ndarray | memoryview):
            owner = owner.obj if isinstance(owner, memoryview) else owner.base
        if isinstance(owner, mmap.mmap):
            found[name] = owner
    return found


def drop_pages(values: Mapping[str, Value]) -> None:
    """Frees the memory of the values that are mapped from a file. Reading them brings it back."""
    for mapping in set(_mappings(values).values()):
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def return_free_memory() -> None:
    """Has glibc release freed blocks. It would keep those of up to 32 MB for reuse."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
