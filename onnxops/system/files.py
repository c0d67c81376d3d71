"""Writes files so that no reader ever sees half of one."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .platforms import HERE


@contextmanager
def draft_beside(path: Path) -> Iterator[Path]:
    """An unused name in the folder of `path`. A file that still has it when the block ends is removed."""
    draft = path.with_name(f"{os.urandom(16).hex()}.part")
    try:
        yield draft
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def replacing(path: Path, durable: bool = False) -> Iterator[BinaryIO]:
    """A file that becomes `path` if the block succeeds. A `durable` one is flushed, and keeps the old one's mode."""
    with draft_beside(path) as draft:
        with open(draft, "xb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
                with suppress(FileNotFoundError):
                    draft.chmod(path.stat().st_mode & 0o777)
        HERE.replace(draft, path)
