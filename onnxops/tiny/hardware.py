"""Which of tinygrad's devices work here."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import numpy as np
from tinygrad import Device, Tensor, dtypes
from tinygrad.device import ALL_DEVICES
from tinygrad.helpers import DEV

from ..errors import InputError, printable
from .patches import session

Place = str | tuple[str, ...] | None  # as `Tensor.device`: one device, several, or none for a constant


def default_device() -> str:
    """`DEV` if the user set it, else the CPU."""
    return DEV.device or "CPU"


def check_device(name: str) -> str:
    """The device's name as tinygrad spells it, once it has opened."""
    if not isinstance(name, str) or name.partition(":")[0].upper() not in (*ALL_DEVICES, "HIP", "PYTHON", "NULL"):
        raise InputError(f"device must be one of tinygrad's ({', '.join(ALL_DEVICES)}), got {name!r}")
    with session():
        try:
            device = Device[name]
            device.renderer  # noqa: B018  # choosing one loads its compiler
        except Exception as error:
            raise InputError(f"device {name!r} does not work here: {printable(error)}") from error
        return device.device


def is_null(device: str) -> bool:
    """Whether it only renders kernels, and computes nothing."""
    return device.partition(":")[0] == "NULL"


def synchronize(device: str) -> None:
    Device[device].synchronize()


def device_for(values: Iterable[object], device: Place) -> Place:
    """Where to compute with `values`: the CPU if `device` lacks float64. tinygrad emulates any other missing type."""
    if device == "CPU" or not isinstance(device, str) or not any(map(_is_double, values)):
        return device
    return device if dtypes.float64 in Device[device].renderer.supported_dtypes() else "CPU"


def _is_double(value: object) -> bool:
    if isinstance(value, Tensor):
        return value.dtype == dtypes.float64
    return isinstance(value, np.ndarray) and value.dtype == np.float64


def devices() -> list[str]:
    """The devices that open, the CPU first."""
    found = []
    for name in sorted(ALL_DEVICES, key=lambda name: name != "CPU"):
        with contextlib.suppress(InputError):
            found.append(check_device(name))
    return found
