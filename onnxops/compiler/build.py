"""Turns a unit of C into a library."""

from __future__ import annotations

import tempfile
from pathlib import Path

from ..runtime.native import FLAGS, QUICK_FLAGS
from ..runtime.target import X86, Target
from ..runtime.units import KERNELS, Unit
from ..system import compiler
from ..system.platforms import HERE, LIBRARY, OBJECT, Unix


def build(unit: Unit, target: Target, link: bool = True, system: Unix = HERE) -> bytes:
    clang = compiler.clang()
    sizes = f"-DVECTOR_BYTES={4 * target.lanes}", f"-DREGISTERS={target.registers}"
    quick = QUICK_FLAGS if target in X86 and not (unit.file or unit.kernel) else []
    flags = *FLAGS, *quick, *system.c_flags, *target.flags, *sizes, f"-I{KERNELS}"
    try:
        with tempfile.TemporaryDirectory(prefix="onnxops-", ignore_cleanup_errors=True) as folder:
            Path(folder, "unit.c").write_bytes(unit.source.encode())
            compiler.run([*clang, *flags, "-c", "unit.c", "-o", OBJECT], folder=folder)
            if link:
                compiler.run(system.link_command(clang, Path(folder)), folder=folder)
            return Path(folder, LIBRARY if link else OBJECT).read_bytes()
    except OSError as error:
        raise compiler.failure(clang[0], error) from None
