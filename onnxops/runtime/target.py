"""The instruction sets that kernels are built for, and which of them this CPU has."""

from __future__ import annotations

import functools
import importlib
import platform
import sys
from collections.abc import Iterator

from ..system import processor
from ..system.records import record


@record()
class Target:
    """An instruction set."""

    name: str
    lanes: int  # floats in a vector
    registers: int
    flags: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # numpy's names for the CPU features, or AVXVNNI

    @property
    def panel(self) -> int:
        """The columns in one panel of a packed matrix: NR in gemm.h."""
        return self.lanes * self.registers // 8

    @property
    def key(self) -> str:
        """Equal on two machines only if the same machine code runs on both."""
        return f"{sys.platform}-{platform.machine()}-{self.name}"

    @property
    def build(self) -> tuple[object, ...]:
        """Equal for two targets if one unit gives the same code for both."""
        return self.key.removesuffix(self.name), self.lanes, self.registers, self.flags


_AVX512 = ("-march=x86-64-v4", "-mprefer-vector-width=512", "-mprfchw")
_AVX2 = ("-mavx2", "-mfma", "-mf16c", "-mprfchw")
X86 = (  # a target with VNNI shares all units but those that define DOT with the one after it
    Target("avx512-vnni", 16, 32, _AVX512, ("AVX512_SKX", "AVX512VNNI")),
    Target("avx512", 16, 32, _AVX512, ("AVX512_SKX",)),
    Target("avx-vnni", 8, 16, _AVX2, ("AVX2", "FMA3", "F16C", "AVXVNNI")),
    Target("avx2", 8, 16, _AVX2, ("AVX2", "FMA3", "F16C")),
)
ARM = (
    Target("neon-dot", 4, 32, ("-march=armv8.2-a+dotprod",), ("ASIMDDP",)),
    Target("neon", 4, 32, ("-mno-outline-atomics",), ("ASIMD",)),  # outlined ones are in a library that we don't link
)
PORTABLE = Target("portable", 4, 16)


def family() -> tuple[Target, ...]:
    """Those for this kind of CPU."""
    return {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine().lower(), ())


@functools.cache
def _has(feature: str) -> bool:
    if feature == "AVXVNNI":  # numpy does not look for it
        return bool(processor.cpuid(7, 1) & 1 << 4)
    features = getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    return bool(features.get(feature))


def available() -> Iterator[Target]:
    """The targets that this CPU runs, best first."""
    return (target for target in (*family(), PORTABLE) if all(map(_has, target.needs)))


def best() -> Target:
    return next(available())
