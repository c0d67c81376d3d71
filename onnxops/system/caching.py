"""What all writers of the cache share: its limit, and the warning when it cannot be used."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import printable
from .limits import setting
from .log import logger

DEFAULT_MEGABYTES = 10_000
_warned: dict[Path, object] = {}


def limit() -> int:
    megabytes = setting("ONNXOPS_CACHE_MB")
    return (DEFAULT_MEGABYTES if megabytes is None else megabytes) * 10**6


def make_room(root: Path, folder: Path, size: int) -> None:
    """Makes `folder` in the cache, for a file of `size` bytes. Raises OSError if there is to be no such file."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    if size >= limit() // 2:
        raise OSError(f"a file of {size:,} bytes would take over half of ONNXOPS_CACHE_MB, {limit() // 10**6:,} MB")
    if size >= (free := shutil.disk_usage(root).free) // 2:
        raise OSError(f"a file of {size:,} bytes would take over half of the free disk, {free:,} bytes")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)


@contextmanager
def writing(root: Path) -> Iterator[None]:
    """A write that fails costs only time, so it is a warning and no error."""
    try:
        yield
    except (OSError, MemoryError) as error:
        warn(root, getattr(error, "strerror", None) or str(error) or "out of memory")


def warn(root: Path, reason: object) -> None:
    """Once in a process for each folder."""
    first = object()
    if _warned.setdefault(root, first) is first:  # one step, as threads may race
        logger().warning(
            "onnxops cannot write to its cache in %s (%s), so later starts will repeat this one's work. "
            "Set ONNXOPS_CACHE to another folder, or to 0 for no cache.",
            printable(root),
            printable(reason),
        )
