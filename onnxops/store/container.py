"""The file format, version 1, as docs/deploy.md describes it. Every later release must be able to read it."""

from __future__ import annotations

import hashlib
import json
import mmap
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np

from ..system import limits
from ..system.allocation import CACHE_LINE, aligned
from ..system.paging import drop_pages

MAGIC, VERSION = b"onnxops\0", 1
PAGE = 4096
_START = struct.Struct("<8sI")
_END = struct.Struct("<QQ32s")  # the size of the bulk, where the index starts in the tail, and the checksum
_BLOCK = 64 * PAGE  # for the checksum; it fits a core's cache
_WRITE = 8 * _BLOCK  # the system keeps aligned writes of this size in huge pages
_BULKY = 16 * PAGE  # an array of this size starts on a page of the bulk; a smaller one goes in the tail
MAPPED = 8 << 20  # a smaller bulk is always read into memory
_BULK, _TAIL = range(2)
Place = Sequence[int]  # the area, the offset and the size of a blob


class Damaged(ValueError):
    """Its message ends a sentence that starts with the file's name."""


class Writer:
    def __init__(self) -> None:
        self._bulk = [np.frombuffer(_START.pack(MAGIC, VERSION).ljust(PAGE, b"\0"), np.uint8)]
        self._bulk_size = PAGE
        self._tail = bytearray()
        self._sections: dict[str, Place] = {}

    @property
    def size(self) -> int:
        return self._bulk_size + len(self._tail)

    def blob(self, data: np.ndarray | bytes) -> Place:
        """A large array is not copied, and must not change before it is written."""
        if isinstance(data, np.ndarray):
            data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            if len(data) >= _BULKY:
                place = _BULK, self._bulk_size, len(data)
                self._bulk += [data, np.zeros(-len(data) % PAGE, np.uint8)]
                self._bulk_size += len(data) + -len(data) % PAGE
                return place
        self._tail += bytes(-len(self._tail) % CACHE_LINE)
        self._tail += memoryview(data)  # type: ignore[arg-type]
        return _TAIL, len(self._tail) - len(data), len(data)

    def section(self, name: str, document: object) -> None:
        self._sections[name] = self.blob(json.dumps(document, separators=(",", ":")).encode())

    def write(self, file: BinaryIO) -> None:
        checksum = hashlib.sha256()
        for piece in self._pieces():
            _add_sums(checksum, piece)
            file.write(piece.data)
        tail = self._tail + json.dumps(self._sections).encode()
        checksum.update(tail)
        checksum.update(_END.pack(self._bulk_size, len(self._tail), b""))
        file.write(tail + _END.pack(self._bulk_size, len(self._tail), checksum.digest()))

    def _pieces(self) -> Iterator[np.ndarray]:
        """The bulk, in writes of `_WRITE` bytes. All are views of one buffer."""
        piece, filled = np.empty(min(_WRITE, self._bulk_size), np.uint8), 0
        for blob in self._bulk:
            data = blob
            while count := min(len(data), len(piece) - filled):
                piece[filled : filled + count] = data[:count]
                data, filled = data[count:], filled + count
                if filled == len(piece):
                    yield piece
                    filled = 0
            drop_pages(blob)  # or writing a mapped model would bring all of it into memory
        yield piece[:filled]


def _add_sums(checksum: hashlib._Hash, data: np.ndarray) -> None:
    """Sums by rows and by columns run at the speed of memory, where SHA-256 of the bytes would delay every start."""
    for start in range(0, len(data), _BLOCK):
        words = data[start : start + _BLOCK].view("<u8").reshape(-1, PAGE // 8)
        checksum.update(np.add.reduce(words, 1))
        checksum.update(np.add.reduce(words, 0))


class Reader:
    """Checks all of a file. With `mapped`, large blobs stay in it, and take memory only where they are read."""

    def __init__(self, file: BinaryIO, mapped: bool = False) -> None:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        magic, version = _START.unpack(file.read(_START.size).ljust(_START.size, b"\0"))
        if magic != MAGIC:
            raise Damaged("is not a compiled model" if size else "is empty")
        if version != VERSION:
            raise Damaged(f"is damaged, or from a later release: its format is version {version}, not {VERSION}")
        file.seek(max(size - _END.size, 0))
        bulk_size, index, expected = _END.unpack(file.read(_END.size).ljust(_END.size, b"\0"))
        if not bulk_size or bulk_size % PAGE or bulk_size + index + _END.size > size:
            raise Damaged("is cut short, or damaged")
        mapped = mapped and bulk_size >= MAPPED
        limits.check_allocation(size - bulk_size if mapped else size)
        checksum, bulk = hashlib.sha256(), aligned([_BLOCK if mapped else bulk_size])
        file.seek(0)
        for start in range(0, bulk_size, _BLOCK):
            block = bulk if mapped else bulk[start:]  # a bulk that will be mapped is only passed through, to be checked
            _add_sums(checksum, _fill(file, block[: min(_BLOCK, bulk_size - start)]))
        tail = _fill(file, aligned([size - bulk_size - _END.size]))
        checksum.update(tail.data)
        checksum.update(_END.pack(bulk_size, index, b""))
        if checksum.digest() != expected:
            raise Damaged("is damaged: it fails its checksum")
        if mapped:
            bulk = np.frombuffer(mmap.mmap(file.fileno(), bulk_size, access=mmap.ACCESS_READ), np.uint8)
        bulk.flags.writeable = tail.flags.writeable = False
        self._areas = bulk, tail
        self._sections = json.loads(tail[index:].tobytes())

    def blob(self, place: Place) -> np.ndarray:
        area, offset, size = place
        return self._areas[area][offset : offset + size]

    def section(self, name: str, hook: Callable[[list[tuple[str, Any]]], Any] | None = None) -> Any:
        return json.loads(self.blob(self._sections[name]).tobytes(), object_pairs_hook=hook)


def _fill(file: BinaryIO, array: np.ndarray) -> np.ndarray:
    if file.readinto(array) != len(array):  # type: ignore[attr-defined]
        raise Damaged("was cut short while it was being read")
    return array
