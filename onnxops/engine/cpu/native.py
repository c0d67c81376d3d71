"""Turns C into libraries, and loads them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import sys
import weakref
from collections import deque
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from pathlib import Path

from ...errors import OnnxError
from ...system import compiler
from ...system.parallel import map_all
from ..units import KERNELS, Unit, kernels_digest
from .target import Target

FLAGS = [
    "-O2",
    "-fPIC",
    "-ffreestanding",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-stack-protector",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=on",
    "-fvisibility=hidden",
    "-Werror=implicit-function-declaration",
    "-Wno-pass-failed",
    "-Wno-parentheses",
]


PREBUILT = Path(__file__).with_name("prebuilt")


def key(unit: Unit, target: Target) -> str:
    return hashlib.sha256(repr((unit, target.build, FLAGS, kernels_digest())).encode()).hexdigest()[:32]


def prebuilt(unit: Unit, target: Target) -> bytes | None:
    """From when the package was installed. An edit to a kernel changes the key, so nothing stale is found."""
    with suppress(OSError):
        return (PREBUILT / key(unit, target)).read_bytes()
    return None


class Library:
    """Machine code, loaded from a private copy so that nothing done to a file can reach it."""

    def __init__(self, binary: bytes) -> None:
        self.binary = binary
        self.handle = _open(binary)
        if close := getattr(sys.modules["_ctypes"], "dlclose", None):
            weakref.finalize(self, close, self.handle._handle).atexit = False

    def address(self, name: str) -> int:
        return ctypes.c_void_p.from_buffer(self.handle[name]).value or 0


def _open(binary: bytes) -> ctypes.CDLL:
    failure = None
    for folder in filter(None, [os.environ.get("TMPDIR"), "/tmp", "/dev/shm", os.path.expanduser("~")]):
        path = Path(folder, f"onnxops-{os.urandom(12).hex()}.so")
        try:
            with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
                try:
                    file.write(binary)
                    file.flush()
                    return ctypes.CDLL(str(path))
                finally:
                    path.unlink()
        except OSError as error:  # full, read-only or mounted noexec
            failure = failure or error
    raise OnnxError(f"cannot load compiled code ({failure}): set TMPDIR to a folder that allows executables")


def build(unit: Unit, target: Target, link: bool = True) -> bytes:
    import subprocess
    import tempfile

    clang = compiler.clang()
    if len(clang) > 1 and sys.platform == "linux":
        linker = [clang[0], "ld.lld"]
    else:
        linker = [clang[0], *["cc"] * (len(clang) > 1), "-nostdlib"]
        linker += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    try:
        with tempfile.TemporaryDirectory(prefix="onnxops-") as folder:
            Path(folder, "unit.c").write_text(unit.source)
            commands = [
                [
                    *clang,
                    *FLAGS,
                    *target.flags,
                    f"-DVECTOR_BYTES={4 * target.lanes}",
                    f"-DREGISTERS={target.registers}",
                    f"-I{KERNELS}",
                    "-c",
                    "unit.c",
                    "-o",
                    "unit.o",
                ],
                [*linker, "-shared", "unit.o", "-o", "unit.so"],
            ]
            for command in commands[: 1 + link]:
                done = subprocess.run(
                    command, cwd=folder, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
                )
                if done.returncode:
                    raise OSError(done.stderr.strip()[:2000] or f"exit status {done.returncode}")
            return Path(folder, "unit.so" if link else "unit.o").read_bytes()
    except OSError as error:
        raise OnnxError(f"the C compiler {clang[0]} failed; {compiler.ADVICE}. It said: {error}") from None


_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=64)  # kept for the next model that needs them


def libraries(units: Iterable[Unit], target: Target, binaries: MutableMapping[str, bytes]) -> dict[Unit, Library]:
    """Loads each unit, compiling those that neither this process nor `binaries` has."""
    keys = {unit: key(unit, target) for unit in units}
    found = {unit: library for unit, name in keys.items() if (library := _loaded.get(name))}
    code = {unit: binaries.get(name) or prebuilt(unit, target) for unit, name in keys.items() if unit not in found}
    if missing := [unit for unit, binary in code.items() if binary is None]:
        code.update(zip(missing, map_all(lambda unit: build(unit, target), missing)))
    for unit, binary in code.items():
        found[unit] = _loaded.setdefault(keys[unit], Library(binary or b""))
        _recent.append(found[unit])
    for unit, name in keys.items():
        if unit in missing or name not in binaries:
            binaries[name] = found[unit].binary
    return found
