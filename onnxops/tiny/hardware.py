"""Which of tinygrad's devices work here."""
from __future__ import annotations

import contextlib

from tinygrad import Device
from tinygrad.device import ALL_DEVICES
from tinygrad.helpers import DEV

from ..errors import InputError, printable
from .locking import session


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


def devices() -> list[str]:
    """The devices that open, the CPU first."""
    found = []
    for name in sorted(ALL_DEVICES, key=lambda name: name != "CPU"):
        with contextlib.suppress(InputError):
            found.append(check_device(name))
    return found
