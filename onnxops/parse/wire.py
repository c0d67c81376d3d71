"""Leaves large initializers in the file while protobuf parses the rest.

Protobuf would copy each one twice, and refuses more than 2 GB. Read straight into an array, it is copied once.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import BinaryIO

LARGE = 1 << 16  # bytes
_RAW_DATA = (7, 5, 9)  # the numbers of ModelProto.graph, GraphProto.initializer and TensorProto.raw_data
_VARINT, _SIZED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # wire types


def without_large_data(
    file: BinaryIO, start: int, end: int, stand_in: Callable[[int, int], bytes], route: tuple[int, ...] = _RAW_DATA
) -> bytes:
    """The message in `file[start:end]`, with `stand_in(offset, size)` for each large field at the end of `route`.
    That goes last in its message, so that no field of the file's own overrides it.

    Raises EOFError if a field runs past its message, and ValueError for what is not protobuf.
    """
    parts, last, copied, position = [], b"", start, start
    while position < end:
        file.seek(position)
        number, kind = divmod(_read_varint(file), 8)
        if not number or kind not in (_VARINT, _SIZED, *_FIXED_SIZES):
            raise ValueError(f"byte {position:,} starts no field")
        value = 0 if kind in _FIXED_SIZES else _read_varint(file)
        body, size = file.tell(), value if kind == _SIZED else _FIXED_SIZES.get(kind, 0)
        if body + size > end:
            raise EOFError(f"a field ends at byte {body + size:,}, past the end at {end:,}")
        if number == route[0] and size >= LARGE:
            file.seek(copied)
            parts.append(file.read(position - copied))
            if route[1:]:
                inner = without_large_data(file, body, body + size, stand_in, route[1:])
                parts += [_varint(number * 8 + _SIZED), _varint(len(inner)), inner]
            else:
                last = stand_in(body, size)
            copied = body + size
        position = body + size
    file.seek(copied)
    return b"".join([*parts, file.read(end - copied), last])


def _read_varint(file: BinaryIO) -> int:
    """Up to ten bytes of seven bits, lowest first. The top bit says that more follow."""
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            raise EOFError("it ends inside a number")
        value |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return value
    raise ValueError("a number never ends")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
