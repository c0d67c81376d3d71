"""`IOBinding`: inputs and outputs that stay in place from run to run."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ..parse.graph import Value, ValueInfo
from . import errors
from .allocators import require_cpu
from .values import ElementType, OrtValue, check_shape, stored_dtype, to_feed


class _Session(Protocol):
    """What a binding uses of its `InferenceSession`."""

    def _input_info(self, name: str) -> ValueInfo: ...
    def _check_outputs(self, names: list[str]) -> list[str]: ...


class IOBinding:
    def __init__(self, session: _Session) -> None:
        self._session = session
        self._inputs: dict[str, Value] = {}
        self._outputs: dict[str, OrtValue] = {}  # as of the last run, in the order of binding
        self._buffers: dict[str, np.ndarray] = {}  # the outputs that have memory of the caller's

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        self._inputs[name] = to_feed(arr_on_cpu, self._session._input_info(name))

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: ElementType,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _array_at(buffer_ptr, element_type, shape))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: ElementType = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        self.bind_ortvalue_output(name, OrtValue(_array_at(buffer_ptr, element_type, shape) if buffer_ptr else None))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self._session._check_outputs([name])
        if ortvalue.has_value():
            self._buffers[name] = ortvalue.numpy()
        else:
            self._buffers.pop(name, None)
        self._outputs[name] = ortvalue

    def get_outputs(self) -> list[OrtValue]:
        return list(self._outputs.values())

    def copy_outputs_to_cpu(self) -> list[Value]:
        return [value._value.copy() if value.has_value() else None for value in self._outputs.values()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._buffers.clear()

    def synchronize_inputs(self) -> None:
        """The CPU has no transfers to wait for."""

    synchronize_outputs = synchronize_inputs


def _array_at(address: int, element_type: ElementType, shape: Sequence[int] | None) -> np.ndarray:
    """A view of the caller's memory, which the caller keeps alive."""
    dtype, shape = stored_dtype(element_type), check_shape(shape)
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address or address < 0:
        raise errors.InvalidArgument(f"buffer_ptr must be the address of {size} bytes, got {address!r}")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(int(address))), dtype).reshape(shape)
