"""A unit is what is compiled into one library: a kernel of kernels/ with its settings, or generated C."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path

KERNELS = Path(__file__).with_name("kernels")


@dataclass(frozen=True)
class Unit:
    """A kernel's file with its settings, or generated code."""

    file: str = ""
    kernel: str = ""
    code: str = ""  # #defines for the file, or else the whole source
    layout: tuple[tuple[str, str], ...] = ()  # the path and the kind of each word that Python puts in the struct

    @classmethod
    def of(cls, file: str, kernel: str = "", **defines: object) -> Unit:
        return cls(file, kernel or file, "".join(f"#define {name} {value}\n" for name, value in defines.items()))

    @property
    def source(self) -> str:
        if not self.file:
            return self.code
        lines = [f"FIELD({self.kernel}, {path[1:]}, {at}, {kind})" for at, (path, kind) in enumerate(self.layout)]
        lines += [f"FIELD_COUNT({self.kernel}, {len(self.layout)})"] if self.layout else []
        text = (KERNELS / f"{self.file}.c").read_text("utf-8")
        return "\n".join([self.code + text, *lines, f"ENTRY({self.kernel})\n"])


RUNTIME = Unit.of("runtime", "map")  # it also holds the kernel that runs generated maps


@functools.cache
def kernels_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KERNELS.glob("*.[ch]")))).hexdigest()
