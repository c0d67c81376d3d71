"""What the CPU is made of: its fast cores, and the features that numpy does not report."""

from __future__ import annotations

import os
import platform
import struct
from contextlib import suppress
from pathlib import Path

from . import limits
from .platforms import HERE

_DEVICES = Path("/sys/devices")
_LITTLE = 0.6  # of the best core's capacity. Arm's little cores have half or less, and its middle ones most of it.


def default_threads() -> int:
    """One for each physical performance core that this process may use.

    Two threads on one core share its vector units, and a kernel ends only when its task on the slowest core does.
    """
    allowed = limits.cpu_count()
    cores = _linux_cores(os.sched_getaffinity(0), allowed) if hasattr(os, "sched_getaffinity") else HERE.fast_cores()
    return min(cores or allowed, allowed)


def _linux_cores(cpus: set[int], enough: int) -> int:
    """Of the fastest kind among `cpus`. A small container on a large machine need not read all of them."""
    fast = cpus & _listed(_DEVICES / "cpu_core/cpus") or cpus  # Intel's hybrid CPUs have this file
    if platform.machine() != "x86_64":
        capacities = {cpu: max(_listed(_DEVICES / f"system/cpu/cpu{cpu}/cpu_capacity"), default=0) for cpu in fast}
        least = _LITTLE * max(capacities.values())
        fast = {cpu for cpu in fast if capacities[cpu] >= least}
    left, count = set(fast), 0
    while left and count < enough:
        left -= _listed(_DEVICES / f"system/cpu/cpu{left.pop()}/topology/thread_siblings_list")
        count += 1
    return count


def _listed(path: Path) -> set[int]:
    """The numbers in a file such as `0-3,8`."""
    with suppress(OSError, ValueError):
        spans = [part.split("-") for part in path.read_text().split(",")]
        return {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}
    return set()


def cpuid(leaf: int, subleaf: int) -> int:
    """EAX after x86-64's CPUID, which no system's library offers; or 0."""
    # push rbx; mov eax, leaf; mov ecx, subleaf; cpuid; pop rbx; ret
    return HERE.run_code(b"\x53\xb8%b\xb9%b\x0f\xa2\x5b\xc3" % (struct.pack("<I", leaf), struct.pack("<I", subleaf)))
