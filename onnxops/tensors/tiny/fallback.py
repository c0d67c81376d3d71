"""float64 on a device that lacks it, such as Metal and WebGPU. tinygrad emulates any other missing type."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
from tinygrad import Device, Tensor, UOp, dtypes

from ...errors import OnnxError
from .state import changed_state, state

_Results = TypeVar("_Results")


class _NeedsCpu(OnnxError):
    """Ends an attempt on the device."""


def may_lack_float64(device: str) -> bool:
    """False inside an attempt, which leaves the choice of device to that one."""
    return not (device == "CPU" or state.attempt or dtypes.float64 in Device[device].renderer.supported_dtypes())


def with_fallback(compute: Callable[[str], _Results], args: Sequence[object], device: str) -> _Results:
    """`compute(device)`, which gives a tuple of lazy values; or `compute("CPU")` if it takes, gives or passes through
    a float64 that `device` lacks."""
    if not may_lack_float64(device):
        return compute(device)
    if not any(map(_is_double, args)):
        known = frozenset(arg.uop for arg in args if isinstance(arg, Tensor))
        kept, checks = state.checks, list[Tensor]()
        with contextlib.suppress(_NeedsCpu), changed_state(attempt=(device, known), checks=checks):
            results = compute(device)
            check_attempt([*checks, *results] if isinstance(results, tuple) else [])
            if kept is not None:
                kept += checks
            return results
    return compute("CPU")


def check_attempt(values: Iterable[object]) -> None:
    """Before `values` are computed: ends the attempt, if one is under way and they need float64 on its device."""
    if state.attempt:
        device, known = state.attempt
        graph = UOp.sink(*(value.uop for value in values if isinstance(value, Tensor)))
        if any(_is_double(uop) and uop.device == device for uop in graph.toposort(lambda uop: uop not in known)):
            raise _NeedsCpu


def _is_double(value: object) -> bool:
    if isinstance(value, Tensor | UOp):
        return value.dtype == dtypes.float64
    return isinstance(value, np.ndarray) and value.dtype == np.float64
