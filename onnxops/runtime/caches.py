"""The inputs that a call may change in place, and the way back if it fails."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping

import numpy as np

from .held import Held
from .plan import Cache
from .replay import Bound

_WHOLE = (slice(None),)


class Outgrown(Exception):
    """A plan has not run, because some caches' buffers are too short."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes  # that their growing axes need


class Caches:
    """For one call. As a context, it puts back all that was overwritten, unless the call was `committed`."""

    def __init__(
        self,
        specs: tuple[Cache, ...],
        buffers: Mapping[str, np.ndarray],
        used: Mapping[str, int] = {},
        shared: Mapping[str, Held] = {},
    ) -> None:
        """`buffers` are by input. One that grows is longer than the input, which is its start. `used` is the last
        call's. The `shared` inputs are filled only for a plan that needs more than their distinct rows."""
        self.specs, self._buffers, self._used_before, self._shared = specs, buffers, used, shared
        self.changed: dict[str, np.ndarray] = {}  # the outputs that lie in the buffers
        self.used: dict[str, int] = {}  # for those of them that end in rows of zeros: where these start
        self.committed = False
        self._journal = ctypes.c_void_p()
        self.journal = ctypes.addressof(self._journal)
        self._cleared: list[tuple[np.ndarray, np.ndarray]] = []  # rows, and what they held
        self._runtime: ctypes.CDLL | None = None

    def __enter__(self) -> Caches:
        return self

    def __exit__(self, *_: object) -> None:
        self.close(undo=not self.committed)

    @property
    def overwrote(self) -> bool:
        """Whether the call has changed any old rows."""
        return bool(self._journal or self._cleared)

    def close(self, undo: bool) -> None:
        """If it is interrupted, it can be called again."""
        if self._runtime and self._journal:
            self._runtime.close_journal(ctypes.byref(self._journal), undo)
        for rows, old in self._cleared if undo else ():
            rows[...] = old

    def claim(self, bound: Bound) -> dict[str, np.ndarray]:
        """The outputs that a plan is about to write in place."""
        self._runtime, claimed, lacking, sizes = bound.linked.runtime, {}, {}, bound.sizes
        for name in self._shared.keys() - bound.plan.unread:
            self._shared[name].whole()
        for result in bound.plan.in_place:
            buffer, axis = self._buffers[result.cache.input], result.cache.axis
            if axis is not None and (size := sizes[result.dims[axis]]) > buffer.shape[axis]:
                lacking[result.cache.input] = size
                continue
            if result.name:
                claimed[result.name] = buffer if axis is None else start_of(buffer, axis, size)
            if result.used is not None and (used := sizes[result.used]) < (rows := sizes[result.dims[2]]):
                self._clear(buffer[:, :, used : self._used_before.get(result.cache.output, rows)])
                self.used[result.name] = used
        if lacking:
            raise Outgrown(lacking)
        self.changed |= claimed
        return claimed

    def _clear(self, rows: np.ndarray) -> None:
        if rows.size:
            self._cleared.append((rows, rows.copy()))
            rows[...] = 0


def start_of(buffer: np.ndarray, axis: int, size: int) -> np.ndarray:
    return buffer[_WHOLE * axis + (slice(size),)]
