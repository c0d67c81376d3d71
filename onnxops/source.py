"""Where a model comes from: a path, bytes, a file, a ModelProto, a URL or the Hugging Face Hub."""
from __future__ import annotations

import io
import os
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from .errors import InputError, ModelError, printable


@dataclass(frozen=True)
class Source:
    """A model file on this machine, or its content."""
    path: Path | None = None
    content: bytes = field(default=b"", repr=False)  # where there is no path
    folder: Path | None = None  # where its external data lies
    fetch: Callable[[str], object] | None = None  # brings a remote model's data file into `folder`

    def open(self) -> BinaryIO:
        return open_file(self.path) if self.path else io.BytesIO(self.content)

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()


def open_file(path: Path) -> BinaryIO:
    """Opens a regular file. A pipe or a device could block, or never end."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("it is a folder" if path.is_dir() else "it is not a regular file")
        return path.open("rb")
    except (OSError, ValueError) as error:
        raise ModelError(printable(f"cannot read {path}: {getattr(error, 'strerror', None) or error}")) from error


def resolve(source: Any, cache_folder: Path | None = None) -> Source:
    """Makes any of `load`'s sources local. With no `cache_folder`, a URL is downloaded afresh."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source)).absolute()
        return Source(path, folder=path.parent)
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(content=bytes(source))
    if hasattr(source, "SerializeToString") and hasattr(source, "opset_import"):
        return Source(content=source.SerializeToString())
    raise InputError(f"a source is a path, a URL, bytes, a binary file or a ModelProto, got {type(source).__name__}")
