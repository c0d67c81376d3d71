"""What the CPU is made of: its fast cores, and the features that numpy does not report."""

from __future__ import annotations

import ctypes
import mmap
import os
import platform
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from . import limits

_DEVICES = Path("/sys/devices")
_LITTLE = 0.6  # of the best core's capacity. Arm's little cores have half or less, and its middle ones most of it.


def default_threads() -> int:
    """One for each physical performance core that this process may use.

    Two threads on one core share its vector units, and a kernel ends only when its task on the slowest core does.
    """
    allowed = limits.cpu_count()
    if sys.platform == "win32":
        cores = _count_fastest(_windows_cores())
    elif sys.platform == "darwin":
        cores = _sysctl("hw.perflevel0.physicalcpu") or _sysctl("hw.physicalcpu")
    else:
        cores = _linux_cores(os.sched_getaffinity(0), allowed) if hasattr(os, "sched_getaffinity") else 0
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


def _sysctl(name: str) -> int:
    value, size = ctypes.c_int(), ctypes.c_size_t(4)
    ctypes.CDLL(None).sysctlbyname(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t())
    return value.value


def _windows_cores() -> bytes:
    """A SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX for each physical core."""
    if sys.platform != "win32":
        return b""
    ask, size = ctypes.WinDLL("kernel32").GetLogicalProcessorInformationEx, ctypes.c_ulong()
    ask(0, None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    return records.raw if ask(0, records, ctypes.byref(size)) else b""


def _count_fastest(records: bytes) -> int:
    classes = list(_efficiency_classes(records))  # the higher, the faster
    return classes.count(max(classes, default=0))


def _efficiency_classes(records: bytes) -> Iterator[int]:
    while records:
        _relation, size, _flags, efficiency_class = struct.unpack_from("<IIBB", records)
        yield efficiency_class
        records = records[size:]


def cpuid(leaf: int, subleaf: int) -> int:
    """EAX after x86-64's CPUID, which no system's library offers. It is 0 where no memory may be made executable."""
    # push rbx; mov eax, leaf; mov ecx, subleaf; cpuid; pop rbx; ret
    code = b"\x53\xb8" + struct.pack("<I", leaf) + b"\xb9" + struct.pack("<I", subleaf) + b"\x0f\xa2\x5b\xc3"
    function = ctypes.CFUNCTYPE(ctypes.c_uint32)
    if sys.platform == "win32":
        allocate = ctypes.WinDLL("kernel32").VirtualAlloc
        allocate.restype = ctypes.c_void_p
        address = allocate(None, ctypes.c_size_t(len(code)), 0x3000, 0x40)  # committed, and executable
        return function(ctypes.memmove(address, code, len(code)))() if address else 0
    with suppress(OSError):
        with mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
            page.write(code)
            return function(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
    return 0
