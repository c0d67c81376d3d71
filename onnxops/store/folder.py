"""The cache folder: how large it is, and what leaves it. Any failure in it costs only time."""

from __future__ import annotations

import os
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..system import caching
from ..system.parallel import Backlog
from ..system.source import CacheChoice, cache_root
from . import codec
from .container import Reader, Writer

_SWEEP_EVERY = 600  # seconds between scans of the whole cache
_SWEEP_SHARE = 64  # it is scanned sooner once this process has written 1/64 of the limit
_SMALL_LIMIT = 10**9  # bytes; a cache with a lower limit is scanned at every write
_ABANDONED = 3600  # seconds after which a partial file's writer is taken to be dead
# The user may name a folder that holds other things, so only files with these names are ever counted or removed.
_OURS = {
    "compiled": r"[0-9a-f]{32}\.(files|model|code|pack|unit|part)|swept",
    "tinygrad": r"[0-9a-f]{4}|[0-9a-f]{32}\.part|tmp\w{8}",
    "downloads/" + "[0-9a-f]" * 32: r"(\d+-)?[0-9a-f]{8,32}\.(bin|part)|version\.json",
}
# Each write starts at once. The interpreter waits for them at its exit, so a short script leaves a whole cache.
writes = Backlog(sys.maxsize, daemon=False)
_unswept: Counter[Path] = Counter()  # bytes that this process has written


def size(cache: CacheChoice = None) -> int:
    """The bytes in the cache."""
    root = cache_root(cache)
    return sum(status.st_size for _, status in _files(root)) if root else 0


def clear(cache: CacheChoice = None) -> int:
    """Removes our files and no others, and returns their bytes. Models that are running are not affected."""
    if not (root := cache_root(cache)):
        return 0
    freed = sum(status.st_size for path, status in list(_files(root)) if _remove(path))
    for pattern in (*_OURS, "downloads"):
        for path in root.glob(pattern):
            with suppress(OSError):
                path.rmdir()
    return freed


def _files(root: Path) -> Iterator[tuple[str, os.stat_result]]:
    for pattern, names in _OURS.items():
        with suppress(OSError):
            for entry in (entry for inner in root.glob(pattern) for entry in os.scandir(inner)):
                with suppress(OSError):
                    if re.fullmatch(names, entry.name) and entry.is_file(follow_symlinks=False):
                        yield entry.path, entry.stat()


def _remove(path: str) -> bool:
    with suppress(OSError):
        os.unlink(path)
        return True
    return False


def read(root: Path, name: str) -> Any:
    """What was written under `name`, or None if it is absent or damaged."""
    path = root / "compiled" / name
    with suppress(OSError, ValueError, KeyError, MemoryError):
        with caching.open_file(root, path) as file:
            value = codec.decode(Reader(file, mapped=True), name)  # a file that was renamed has no such section
        with suppress(OSError):
            os.utime(path)
        return value
    return None


def write(root: Path, name: str, value: object, quiet: bool = False) -> int:
    """Returns about how many bytes it wrote: none if it could not, which is a warning unless `quiet`."""
    with suppress(OSError, MemoryError) if quiet else caching.writing(root):
        writer = Writer()
        try:
            codec.encode(writer, name, value)
        except TypeError as error:
            raise OSError(f"this model has no stored form: {error}") from error
        with caching.new_file(root, root / "compiled" / name, writer.size) as file:
            writer.write(file)
        _unswept[root] += writer.size
        tidy(root)
        return writer.size
    return 0


def tidy(root: Path) -> None:
    """Removes what was used longest ago, until the cache fits its limit. Scanning is slow, so most calls skip it."""
    marker, budget, now = root / "compiled" / "swept", caching.limit(), time.time()
    with suppress(OSError):
        swept_lately = abs(now - marker.stat().st_mtime) < _SWEEP_EVERY
        if swept_lately and _unswept[root] < budget // _SWEEP_SHARE and budget >= _SMALL_LIMIT:
            return
    del _unswept[root]
    try:
        caching.trusted(root, root)
    except OSError:  # there is no cache, or none that we use
        return
    with suppress(OSError):
        (caching.make_folder(root, marker.parent) / marker.name).touch(0o600)
    for path, status in sorted(_files(root), key=lambda file: -max(file[1].st_mtime, file[1].st_atime)):
        if status.st_size > budget or path.endswith(".part") and now - status.st_mtime > _ABANDONED:
            _remove(path)
        budget -= status.st_size
