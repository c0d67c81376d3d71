"""The parts of the cache's keys: digests of a model's files and of this release."""

from __future__ import annotations

import functools
import hashlib
import math
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from ..errors import ModelError
from ..system.platforms import HERE
from ..system.source import Source

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = ("numpy", "onnx", "tinygrad")
_PIECE = 8 << 20  # bytes to hash at a time: a thread in the background waits for the interpreter after each
_MILLISECOND = 10**6  # in nanoseconds


def name_of(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


@functools.cache
def release() -> str:
    """A digest of our own sources. A version number would let an edited checkout meet stale plans."""
    digest = hashlib.sha256()
    for parent, folders, names in os.walk(_PACKAGE):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".pyc", ".c", ".h")):
                with suppress(OSError), open(os.path.join(parent, name), "rb", buffering=0) as file:
                    digest.update(name.encode() + file.read())
    return digest.hexdigest()[:32]


@functools.cache
def library_versions() -> list[str]:
    """From the names of their metadata folders: importing them, or importlib.metadata, would slow a warm start."""
    specs = filter(None, map(PathFinder.find_spec, _LIBRARIES))
    found: list[str] = []
    for parent in {Path(spec.origin).parents[1] for spec in specs if spec.origin}:
        with suppress(OSError):
            found += [name for name in os.listdir(parent) if "-" in name and name.partition("-")[0] in _LIBRARIES]
    return sorted(found)


class Stamp(NamedTuple):
    """What the system says of a file, which changes whenever the file does."""

    device: int
    inode: int
    size: int
    written: int
    changed: int


class Fingerprint(NamedTuple):
    digest: str
    stamp: tuple[int, ...] | None  # while a file has this `Stamp` it has this digest; None if that is not sure


def fingerprint(path: str, known: Mapping[str, Fingerprint]) -> Fingerprint:
    """Hashes a file, unless its status shows that it is as `known`."""
    now = time.time_ns()
    with Source(Path(path)).open() as file:
        stamp = settled_stamp(file.fileno(), now)
        if stamp and path in known and known[path].stamp == stamp:
            return known[path]
        stamp = stamp if stamp and HERE.watch_mappings(file.fileno()) else None
        digest, piece = hashlib.sha256(), memoryview(bytearray(min(_PIECE, os.fstat(file.fileno()).st_size + 1)))
        while count := file.readinto(piece):  # type: ignore[attr-defined]
            digest.update(piece[:count])
        unchanged = stamp and settled_stamp(file.fileno(), now) == stamp
    return Fingerprint(digest.hexdigest(), tuple(stamp) if stamp and unchanged else None)


def watched_stamp(path: str, moment: float) -> Stamp | None:
    """As `settled_stamp`, and it makes sure that a later write through mmap changes the stamp too."""
    with suppress(ModelError), Source(Path(path)).open() as file:
        if (stamp := settled_stamp(file.fileno(), moment)) and HERE.watch_mappings(file.fileno()):
            return stamp
    return None


def settled_stamp(file: str | int, moment: float = math.inf) -> Stamp | None:
    """None if the file is missing, or if it changed about `moment` or later."""
    try:
        status = os.stat(file)
        stamp = Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, HERE.changed_ns(file, status))
    except (OSError, ValueError):
        return None
    return stamp if _settled(stamp, moment) else None


def _settled(stamp: Stamp, moment: float) -> bool:
    """A second write in the same tick of the file system's clock would leave the times as they were."""
    has_fine_times = stamp.changed % (10 * _MILLISECOND) != 0  # FAT and others count in whole seconds, or in two
    tick = (100 if has_fine_times else 3000) * _MILLISECOND
    return max(stamp.changed, stamp.written) + tick < moment
