"""A unit is what is compiled into one library: a kernel of kernels/ with its settings, or generated C."""

from __future__ import annotations

import functools
import hashlib
import re
from collections.abc import Iterable
from pathlib import Path

from ..system.records import record

KERNELS = Path(__file__).with_name("kernels")


@record()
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
        lines += [f"ENTRY({self.kernel})"] if self.kernel else []
        text = (KERNELS / f"{self.file}.c").read_text("utf-8")
        return "\n".join([self.code + text, *lines, ""])

    @property
    def tiles(self) -> Unit | None:
        """The unit that has the inner loops of its matrix products, if it includes gemm.h."""
        if not (self.file and self.kernel and _includes_gemm(f"{self.file}.c")):
            return None
        return Unit("tiles", code="".join(re.findall(r"#define (?:WEIGHT|DOUBLES) .*\n", self.code)))


RUNTIME = Unit.of("runtime", "map")  # it also holds the kernel that runs generated maps


def with_dependencies(units: Iterable[Unit]) -> set[Unit]:
    """All that must be loaded to run `units`."""
    return {RUNTIME, *(each for unit in units for each in (unit, unit.tiles) if each)}


@functools.cache
def _includes_gemm(name: str) -> bool:
    included = re.findall(r'#include "(.+)"', (KERNELS / name).read_text("utf-8"))
    return "gemm.h" in included or any(map(_includes_gemm, included))


@functools.cache
def kernels_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(KERNELS.glob("*.[ch]")))).hexdigest()
