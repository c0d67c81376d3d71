"""Descriptions of devices and memory. Any can be described, and only the CPU's can be used."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from . import errors


class OrtAllocatorType(IntEnum):
    INVALID = -1
    ORT_DEVICE_ALLOCATOR = 0
    ORT_ARENA_ALLOCATOR = 1


class OrtMemType(IntEnum):
    CPU_INPUT = -2
    CPU_OUTPUT = -1
    CPU = -1
    DEFAULT = 0


class OrtDeviceMemoryType(IntEnum):
    DEFAULT = 0
    HOST_ACCESSIBLE = 5


class OrtDeviceVendorId(IntEnum):
    NONE = 0
    AMD = 0x1002
    NVIDIA = 0x10DE
    ARM = 0x13B5
    MICROSOFT = 0x1414
    HUAWEI = 0x19E5
    QUALCOMM = 0x5143
    INTEL = 0x8086


# The type (0 CPU, 1 GPU, 3 NPU) and the usual vendor of each device
_DEVICES = {
    "cpu": (0, 0),
    "gpu": (1, 0),
    "webgpu": (1, 0),
    "npu": (3, 0),
    "cuda": (1, OrtDeviceVendorId.NVIDIA),
    "dml": (1, OrtDeviceVendorId.MICROSOFT),
    "cann": (3, OrtDeviceVendorId.HUAWEI),
}


@dataclass(frozen=True)
class OrtDevice:
    _type: int
    _id: int
    _vendor: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in _DEVICES:
            raise errors.InvalidArgument(f"a device is one of {', '.join(_DEVICES)}, got {ort_device_name!r}")
        kind, vendor = _DEVICES[ort_device_name]
        return OrtDevice(kind, device_id, int(vendor if vendor_id < 0 else vendor_id))

    def device_type(self) -> int:
        return self._type

    def device_id(self) -> int:
        return self._id

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return 0


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType
    device_mem_type: OrtDeviceMemoryType = OrtDeviceMemoryType.DEFAULT
    device_vendor_id: int = 0


CPU_MEMORY = OrtMemoryInfo("Cpu", OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """Takes a dict of settings, or the first four in order."""

    def __init__(self, *settings: Any) -> None:
        defaults = {
            "max_mem": 0,
            "arena_extend_strategy": -1,
            "initial_chunk_size_bytes": -1,
            "max_dead_bytes_per_chunk": -1,
            "initial_growth_chunk_size_bytes": -1,
            "max_power_of_two_extend_bytes": -1,
        }
        vars(self).update(defaults | (settings[0] if len(settings) == 1 else dict(zip(defaults, settings))))


def require_cpu(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise errors.NotImplemented(f"onnxops.ort keeps values on the 'cpu' only, got {device_type!r}")
