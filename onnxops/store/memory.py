"""Gives memory back to the system."""
from __future__ import annotations

import ctypes
import mmap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import codec
from .container import MAPPED, Reader, Writer, mappings


def put_away(values: Mapping[str, Any], folder: Path | None) -> dict[str, Any]:
    """The same arrays, taking no memory until they are read. Those that are in no file go to one that has no name.

    Reading the model's own file again would not do: it may be gone or changed by then.
    """
    import tempfile

    result, mapped = dict(values), mappings(values)
    with suppress(OSError, ValueError):  # with no room on disk, they stay in memory
        writer = Writer()
        codec.encode(writer, "arrays", {name: value for name, value in values.items() if name not in mapped})
        if writer.size >= MAPPED:
            with tempfile.TemporaryFile(dir=folder if folder and folder.is_dir() else None) as file:
                writer.write(file)
                result |= codec.decode(Reader(file, mapped=True), "arrays")
    drop_pages(values)
    return result


def drop_pages(values: Mapping[str, Any]) -> None:
    for mapping in set(mappings(values).values()):
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_DONTNEED)


def return_free_memory() -> None:
    """glibc keeps freed blocks of up to 32 MB for itself."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
