"""The instruction sets that kernels are built for, and which of them this CPU has."""

from __future__ import annotations

import functools
import importlib
import platform
import sys
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    lanes: int  # floats in a vector
    registers: int
    flags: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # numpy's names for the CPU features

    @property
    def panel(self) -> int:
        """The columns in one panel of a packed matrix: NR in gemm.h."""
        return self.lanes * self.registers // 8

    @property
    def key(self) -> str:
        """Equal on two machines only if the same machine code runs on both."""
        return f"{sys.platform}-{platform.machine()}-{self.name}"


_AVX512 = ("-march=x86-64-v4", "-mprefer-vector-width=512", "-mprfchw")
X86 = (
    Target("avx512-vnni", 16, 32, (*_AVX512, "-mavx512vnni"), ("AVX512_SKX", "AVX512VNNI")),
    Target("avx512", 16, 32, _AVX512, ("AVX512_SKX",)),
    Target("avx2", 8, 16, ("-mavx2", "-mfma", "-mf16c", "-mprfchw"), ("AVX2", "FMA3", "F16C")),
)
ARM = (Target("neon-dot", 4, 32, ("-march=armv8.2-a+dotprod",), ("ASIMDDP",)), Target("neon", 4, 32, (), ("ASIMD",)))
PORTABLE = Target("portable", 4, 16)


def family() -> tuple[Target, ...]:
    """Those for this kind of CPU."""
    return {"x86_64": X86, "amd64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine().lower(), ())


@functools.cache
def available() -> list[Target]:
    """The targets that this CPU runs, best first."""
    features = getattr(importlib.import_module("numpy._core._multiarray_umath"), "__cpu_features__", {})
    return [target for target in family() if all(map(features.get, target.needs))] + [PORTABLE]


def best() -> Target:
    return available()[0]
