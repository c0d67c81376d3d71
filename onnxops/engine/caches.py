"""The inputs that a call may change in place, and the way back if it fails."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import numpy as np

from .cpu.replay import Bound
from .plan import Cache

_WHOLE = (slice(None),)


class Outgrown(Exception):
    """A plan has not run, as some caches lack room."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes  # that their growing axes need


class Caches:
    """For one call. Use it as a context: an error puts back all that kernels have overwritten."""

    def __init__(self, specs: tuple[Cache, ...], buffers: Mapping[str, np.ndarray]) -> None:
        """`buffers` are by input. One that grows is longer than the input, which is its start."""
        self.specs, self._buffers = specs, buffers
        self.changed: dict[str, np.ndarray] = {}  # the outputs that lie in the buffers
        self._journal = ctypes.c_void_p()
        self.journal = ctypes.addressof(self._journal)
        self._runtime: ctypes.CDLL | None = None

    def __enter__(self) -> Caches:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._runtime and self._journal:
            self._runtime.close_journal(ctypes.byref(self._journal), failure is not None)

    def claim(self, bound: Bound) -> dict[str, np.ndarray]:
        """The outputs that a plan is about to write in place."""
        self._runtime, claimed, lacking = bound.linked.runtime, {}, {}
        for result in bound.plan.in_place:
            buffer, axis = self._buffers[result.cache.input], result.cache.axis
            if axis is not None and (size := bound.sizes[result.dims[axis]]) > buffer.shape[axis]:
                lacking[result.cache.input] = size
            elif result.name:
                claimed[result.name] = buffer if axis is None else start_of(buffer, axis, size)
        if lacking:
            raise Outgrown(lacking)
        self.changed |= claimed
        return claimed


def start_of(buffer: np.ndarray, axis: int, size: int) -> np.ndarray:
    return buffer[_WHOLE * axis + (slice(size),)]
