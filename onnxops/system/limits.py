"""The stated limits (see docs/limits.md), and what the machine or its container allows."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from ..errors import InputError
from .platforms import HERE

MAX_DEPTH = 30  # subgraphs and function calls, one inside another
MAX_RANK = 32
MAX_NODES = 500_000  # with subgraphs, and with every function call inlined


def setting(name: str) -> int | None:
    """A number from the environment."""
    text = os.environ.get(name)
    if text and not text.strip().isdecimal():
        raise InputError(f"{name} must be a whole number from 0 up, got {text!r}")
    return int(text) if text else None


@cache
def memory() -> int:
    """The bytes of memory that the machine has, or that its container or `ulimit` allows if that is less."""
    sizes = HERE.memory_sizes()
    for folder in _cgroups("memory"):
        sizes += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min((size for size in sizes if size > 0), default=sys.maxsize)


def check_allocation(nbytes: int) -> None:
    """Refuses what could never fit. The system would grant it, and kill the process once it is filled."""
    if nbytes > memory():
        needed = f"{nbytes / 2**30:,.1f} GiB" if nbytes < 2**64 else "more than 2**64 bytes"
        raise MemoryError(f"it needs {needed} of memory, and there are {memory() / 2**30:,.1f} GiB in all")


def cpu_count() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period] if quota > 0 and period > 0:
                counts.append(math.ceil(quota / period))
    return min(counts)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, in both versions of the interface."""
    for line in _read(Path("/proc/self/cgroup")).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (Path("/sys/fs/cgroup", controllers, folder) for folder in (inner, *inner.parents))


def _numbers(path: Path) -> list[int]:
    words = _read(path).split()
    return [int(word) for word in words] if all(map(str.isdigit, words)) else []


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
