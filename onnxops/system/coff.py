"""The import library that a Windows link needs, written from the object itself, so that no SDK is needed."""

from __future__ import annotations

import struct
from collections.abc import Iterator


def import_library(code: bytes) -> bytes:
    """An archive, with no index, that imports each function that the object `code` calls."""
    return b"!<arch>\n" + b"".join(_import_of(name, code[:2]) for name in _undefined_names(code))


def _undefined_names(code: bytes) -> Iterator[bytes]:
    """In a COFF object."""
    table, count = struct.unpack_from("<II", code, 8)
    strings, at = table + 18 * count, table
    while at < strings:
        name, value, section, _, storage, extra = struct.unpack_from("<8sIhHBB", code, at)
        if storage == 2 and not section and not value:  # external, and defined nowhere
            if name.startswith(bytes(4)):
                name = code[strings + int.from_bytes(name[4:], "little") :]
            yield name.partition(b"\0")[0]
        at += 18 * (1 + extra)


def _import_of(name: bytes, machine: bytes) -> bytes:
    """A member of an import library, in its short form. Windows' own functions start with a capital."""
    library = b"ntdll.dll" if name == b"__chkstk" else b"kernel32.dll" if name[:1].isupper() else b"ucrtbase.dll"
    names, code_by_name = b"%s\0%s\0" % (name, library), 4
    member = struct.pack("<HHH2sIIHH", 0, 0xFFFF, 0, machine, 0, len(names), 0, code_by_name) + names
    return (
        b"%-16s%-12d%-6d%-6d%-8d%-10d`\n" % (b"import/", 0, 0, 0, 644, len(member)) + member + b"\n" * (len(member) % 2)
    )
