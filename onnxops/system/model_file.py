"""A model's file, once it is on this machine or in memory."""

from __future__ import annotations

import io
import stat
from collections.abc import Callable
from contextlib import suppress
from dataclasses import field
from pathlib import Path
from typing import BinaryIO

from ..errors import ModelError, printable, without_secrets
from .records import record


class Changed(ModelError):
    """A server replaced a model while its files were being downloaded."""


@record()
class Source:
    """A file on this machine, or its content."""

    path: Path | None = None
    content: bytes = field(default=b"", repr=False)  # where there is no path
    folder: Path | None = None  # where a local model's external data lies
    fetch: Callable[[str], Source] | None = None  # gets a remote model's external data, by its relative path
    downloaded: bool = False  # `path` is our copy of a URL
    fetched: tuple[Path, ...] = ()  # for a download, our copies of the external data that are known to be current
    confirm: Callable[[], None] = field(default=lambda: None, compare=False)  # called once all its files are read
    in_memory: bool = False  # the user gave it so, perhaps decrypted, and it must stay off the disk

    def open(self) -> BinaryIO:
        if not self.path:
            return io.BytesIO(self.content)
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):  # a pipe or a device could block, or never end
                raise ValueError("it is a folder" if self.path.is_dir() else "it is not a regular file")
            return self.path.open("rb")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            shown = without_secrets(str(self.path))  # it may be a URL, given where only a path will do
            if isinstance(error, OSError):
                error.filename = shown
            raise ModelError(printable(f"cannot read {shown}: {reason}")) from error

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def discard(self) -> None:
        """Drops a download that proved bad, so that the next load asks the server again."""
        if self.downloaded and self.path:
            with suppress(OSError):
                self.path.unlink()
