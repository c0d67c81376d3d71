"""Which of tinygrad's devices work here, and what they can do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
from tinygrad import Device, dtypes
from tinygrad.device import ALL_DEVICES
from tinygrad.helpers import DEV, IMAGE

from ...errors import InputError, printable
from .patches import session

Place = str | tuple[str, ...] | None  # as `Tensor.device`: one device, several, or none for a constant
_DRIVERS = ("KFDIface", "NVKIface")  # tinygrad's ways to AMD and NVIDIA GPUs through their kernel drivers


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


def uses_images() -> bool:
    """Whether `IMAGE` is set. tinygrad then stores the factors of each product by itself, as images."""
    return bool(IMAGE)


def has_tensor_cores(device: str, dtype: np.dtype) -> bool:
    """Whether the device has any that multiply `dtype`, and sum in float32."""
    types = getattr(dtypes, dtype.name), dtypes.float32
    return any((cores.dtype_in, cores.dtype_out) == types for cores in Device[device].renderer.tensor_cores)


def synchronize(device: str) -> None:
    Device[device].synchronize()


def devices() -> list[str]:
    """The devices that open, the CPU first."""
    found = []
    for name in sorted(ALL_DEVICES, key=lambda name: name != "CPU"):
        with session(), contextlib.suppress(InputError), _through_its_driver(name):
            found.append(check_device(name))
    return found


@contextlib.contextmanager
def _through_its_driver(name: str) -> Iterator[None]:
    """If a GPU's driver fails it, tinygrad goes on to raw PCI or USB, for which it unbinds that driver."""
    try:
        backend = Device.get_class(name)
    except Exception as error:
        raise InputError(f"device {name!r} does not work here: {printable(error)}") from error
    every = backend.ifaces
    backend.ifaces = [interface for interface in every if interface.__name__ in _DRIVERS]
    try:
        yield
    finally:
        backend.ifaces = every
