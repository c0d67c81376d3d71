"""Writes files so that no reader ever sees half of one."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from .platforms import HERE


@contextmanager
def draft_beside(path: Path, private: bool = False) -> Iterator[BinaryIO]:
    """A new file in the folder of `path`. It is removed if it still has its name when the block ends.

    A `private` file is this user's alone. Any other has, from its first byte, the access that `path` has.
    """
    draft, inherits = path.with_name(f"{os.urandom(16).hex()}.part"), not private and path.exists()
    try:
        with open(draft, "xb", opener=functools.partial(os.open, mode=0o600 if private or inherits else 0o666)) as file:
            if inherits:
                with suppress(OSError):  # the draft then stays private
                    HERE.copy_access(path, file.fileno())
            yield file
    finally:
        with suppress(OSError):
            draft.unlink()


@contextmanager
def replacing(path: Path, durable: bool = False, private: bool = False) -> Iterator[BinaryIO]:
    """A draft that becomes `path` if the block succeeds. A `durable` one is flushed to the disk."""
    with draft_beside(path, private) as file:
        yield file
        if durable:
            file.flush()
            os.fsync(file.fileno())
        file.close()
        HERE.replace(Path(file.name), path)
