"""How files enter and leave the cache: whom it trusts, its limit, and the warning when it cannot be used."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO

from ..errors import printable
from . import forking
from .files import replacing
from .limits import setting
from .platforms import HERE

DEFAULT_MEGABYTES = 10_000
_warned: dict[Path, object] = {}


def limit() -> int:
    megabytes = setting("ONNXOPS_CACHE_MB")
    return (DEFAULT_MEGABYTES if megabytes is None else megabytes) * 10**6


def trusted(root: Path, path: Path) -> Path:
    """The real place of a file or folder in the cache. It may hold machine code, so this raises OSError if another
    user can change it, or a folder or link on the way to it."""
    real, parents = Path(os.path.realpath(path)), {*root.parents, *Path(os.path.realpath(root)).parents}
    for part in dict.fromkeys([*reversed(path.parents), path, *reversed(real.parents), real]):
        if HERE.others_can_change(part, is_parent=part in parents):
            raise PermissionError(f"another user can write to {part}")
    return real


def open_file(root: Path, path: Path) -> BinaryIO:
    """For reading. Raises OSError if there is no such file that can be trusted."""
    if not (path := trusted(root, path)).is_file():  # a pipe would block
        raise FileNotFoundError(f"{path} is not a file")
    return HERE.open_replaceable(path)


def make_folder(root: Path, folder: Path) -> Path:
    """Makes a folder in the cache, and its parents, private whatever the umask. Returns its real place."""
    missing = [part for part in (folder, *folder.parents) if not os.path.lexists(part)]
    for part in reversed(missing):
        trusted(root, part.parent)
        part.mkdir(mode=0o700, exist_ok=True)
    return trusted(root, folder)


def new_file(root: Path, path: Path, size: int) -> AbstractContextManager[BinaryIO]:
    """For writing about `size` bytes. Raises OSError if there is to be no such file."""
    folder = make_folder(root, path.parent)
    if size >= limit() // 2:
        raise OSError(f"a file of {size:,} bytes would take over half of ONNXOPS_CACHE_MB, {limit() // 10**6:,} MB")
    if size >= (free := shutil.disk_usage(folder).free) // 2:
        raise OSError(f"a file of {size:,} bytes would take over half of the free disk, {free:,} bytes")
    return replacing(folder / path.name, private=True)


@contextmanager
def writing(root: Path) -> Iterator[None]:
    """A write that fails costs only time, so it is a warning and no error."""
    try:
        yield
    except (OSError, MemoryError) as error:
        warn(root, getattr(error, "strerror", None) or str(error) or "out of memory")


def warn(root: Path, reason: object) -> None:
    """Warns that the cache cannot be written, once in a process for each folder."""
    first = object()
    if _warned.setdefault(root, first) is first:  # atomic, as threads may race
        with forking.postponed():
            import logging  # not at the top, as it would slow a warm start
        logging.getLogger("onnxops").warning(
            "onnxops cannot write to its cache in %s (%s), so later starts will repeat this one's work. "
            "Set ONNXOPS_CACHE to another folder, or to 0 for no cache.",
            printable(root),
            printable(reason),
        )
