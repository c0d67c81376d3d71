"""Finds the machine code of units, and loads it."""

from __future__ import annotations

import ctypes
import hashlib
import weakref
from collections import deque
from collections.abc import Callable, Iterable, MutableMapping
from contextlib import suppress
from pathlib import Path

from ..errors import OnnxError
from ..system.parallel import map_all
from ..system.platforms import HERE
from .target import Target
from .units import Unit, kernels_digest, with_dependencies

FLAGS = [  # for compiler/build.py; they are part of a library's key
    "-O2",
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
# Generated maps are compiled in a first call. These passes take a quarter of that time on x86, and gain it nothing.
QUICK_FLAGS = ["-fno-unroll-loops", "-fno-slp-vectorize", "-mllvm", "-disable-lsr"]


PREBUILT = Path(__file__).with_name("prebuilt")


def key(unit: Unit, target: Target) -> str:
    return hashlib.sha256(repr((unit, target.build, FLAGS, QUICK_FLAGS, kernels_digest())).encode()).hexdigest()[:32]


def prebuilt(unit: Unit, target: Target) -> bytes | None:
    """From when the package was installed. An edit to a kernel changes the key, so nothing stale is found."""
    with suppress(OSError):
        return (PREBUILT / key(unit, target)).read_bytes()
    return None


class Library:
    """Machine code, loaded from a copy so that nothing done to the cache or a saved file can reach it."""

    def __init__(self, binary: bytes) -> None:
        self.binary = binary
        try:
            self.handle = HERE.load(binary)
        except OSError as error:
            raise OnnxError(
                f"cannot load compiled code ({error}): set TMPDIR to a folder that allows executables"
            ) from None
        weakref.finalize(self, HERE.unload, self.handle._handle).atexit = False

    def address(self, name: str) -> int:
        return ctypes.c_void_p.from_buffer(self.handle[name]).value or 0

    def use_tiles(self, tiles: Library) -> None:
        self._tiles, table = tiles, tiles.handle.shared_tiles  # it must stay loaded for as long as this one
        table.restype = ctypes.c_void_p
        self.handle.use_tiles(ctypes.c_void_p(table()))


_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_recent: deque[Library] = deque(maxlen=64)  # kept for the next model that needs them


def libraries(
    units: Iterable[Unit], target: Target, binaries: MutableMapping[str, bytes], build: Callable[[Unit, Target], bytes]
) -> dict[Unit, Library]:
    """Loads each unit, compiling those that neither this process nor `binaries` has."""
    keys = {unit: key(unit, target) for unit in with_dependencies(units)}
    found = {unit: library for unit, name in keys.items() if (library := _loaded.get(name))}
    code = {unit: binaries.get(name) or prebuilt(unit, target) for unit, name in keys.items() if unit not in found}
    if missing := [unit for unit, binary in code.items() if binary is None]:
        code.update(zip(missing, map_all(lambda unit: build(unit, target), missing)))
    for unit, binary in code.items():
        found[unit] = _loaded.setdefault(keys[unit], Library(binary or b""))
        _recent.append(found[unit])
    for unit, name in keys.items():
        if tiles := unit.tiles:
            found[unit].use_tiles(found[tiles])
        if unit in missing or name not in binaries:
            binaries[name] = found[unit].binary
    return found
