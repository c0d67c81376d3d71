"""Turns a unit of C into a library."""

from __future__ import annotations

import subprocess
import tempfile
from pathlib import Path

from ..errors import OnnxError
from ..runtime.native import FLAGS
from ..runtime.target import Target
from ..runtime.units import KERNELS, Unit
from ..system import compiler
from ..system.platforms import HERE, LIBRARY, OBJECT, Unix


def build(unit: Unit, target: Target, link: bool = True, system: Unix = HERE) -> bytes:
    clang = compiler.clang()
    sizes = f"-DVECTOR_BYTES={4 * target.lanes}", f"-DREGISTERS={target.registers}"
    flags = *FLAGS, *system.c_flags, *target.flags, *sizes, f"-I{KERNELS}"
    try:
        with tempfile.TemporaryDirectory(prefix="onnxops-", ignore_cleanup_errors=True) as folder:
            Path(folder, "unit.c").write_bytes(unit.source.encode())
            _run([*clang, *flags, "-c", "unit.c", "-o", OBJECT], folder)
            if link:
                _run(system.link_command(clang, Path(folder)), folder)
            return Path(folder, LIBRARY if link else OBJECT).read_bytes()
    except OSError as error:
        raise OnnxError(f"the C compiler {clang[0]} failed; {compiler.ADVICE}. It said: {error}") from None


def _run(command: list[str], folder: str) -> None:
    done = subprocess.run(
        command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, creationflags=HERE.process_flags
    )
    if done.returncode:
        raise OSError(done.stderr.decode(errors="replace").strip()[:2000] or f"exit status {done.returncode}")
