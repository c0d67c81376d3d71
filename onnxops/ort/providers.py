"""Which device a session's providers stand for."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence

from ..tensors.on_demand import tiny

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
Providers = str | Iterable[str | tuple[str, Mapping[str, object]]] | None


def accelerator() -> str | None:
    """The device that `DEV` names, unless that is the CPU. tinygrad is not imported just to learn that."""
    if os.environ.get("DEV", "") in ("", "CPU"):
        return None
    return None if (device := tiny().default_device()) == "CPU" else device


def get_available_providers() -> list[str]:
    return [CUDA, CPU] if accelerator() else [CPU]


def choose_device(providers: Providers, options: Sequence[Mapping[str, object]] | None) -> str:
    """The device of the first provider that is available. onnxruntime falls back on the CPU for whatever it cannot
    make sense of, so nothing here is an error."""
    listed = list(providers) if isinstance(providers, Iterable) and not isinstance(providers, str) else [providers]
    apart = dict(enumerate(options)) if isinstance(options, Sequence) else {}
    devices = []
    for at, provider in enumerate(listed):
        name, *own = provider if isinstance(provider, tuple | list) and provider else [provider]
        if name == CPU:
            devices.append("CPU")
        elif name == CUDA and (device := accelerator()):
            settings = own[0] if own else apart.get(at)
            index = str(settings.get("device_id", 0)) if isinstance(settings, Mapping) else "0"
            devices.append(device if index == "0" else f"{device}:{index}")
        elif name:
            warnings.warn(f"the provider {name!r} is not available, so the next one or {CPU} runs", stacklevel=3)
    return devices[0] if devices else "CPU"
