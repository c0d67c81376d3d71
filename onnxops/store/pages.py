"""Gives memory back to the system."""

from __future__ import annotations

import mmap
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..parse.graph import Value
from ..system.paging import mapping_of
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
    result = dict(values)
    with suppress(OSError, ValueError):  # if the disk is full, they stay in memory
        writer = Writer()
        codec.encode(writer, "arrays", {name: value for name, value in values.items() if not mapping_of(value)})
        if writer.size >= MAPPED:
            with tempfile.TemporaryFile(dir=folder if folder and folder.is_dir() else None) as file:
                writer.write(file)
                result |= codec.decode(Reader(file, mapped=True), "arrays")
    drop_pages(values)
    return result


def drop_pages(values: Mapping[str, Value]) -> None:
    """Frees the memory of the files that these values are mapped from. Reading them brings it back."""
    for mapping in set(filter(None, map(mapping_of, values.values()))):
        with suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_DONTNEED)
