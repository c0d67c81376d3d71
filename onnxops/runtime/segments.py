"""Memory for the buffers whose sizes a plan measures as it runs."""

from __future__ import annotations

import ctypes

import numpy as np

from ..system import limits
from .plan import Plan

_LEAST, _LINE = 4096, 64  # bytes


def allocate(need: int, capacity: int) -> np.ndarray:
    """Bytes that replace a segment of this `capacity`. Doubling keeps the cost of all the copies linear."""
    size = max(need, 2 * capacity, _LEAST)
    limits.check_allocation(size)
    memory = np.empty(size + _LINE, np.uint8)
    return memory[-memory.ctypes.data % _LINE :][:size]


class Segments:
    """A workspace's segments. They outlast a call, so the next one seldom has to grow them."""

    def __init__(self) -> None:
        self._memory: list[np.ndarray] = []
        self._header: list[int] = []  # the address and the capacity of each

    @property
    def size(self) -> int:
        return sum(self._header[1::2])

    def grow(self, plan: Plan, sizes: ctypes.Array[ctypes.c_int64]) -> None:
        """Grows each segment to fit `sizes`, keeping its contents, and stores its address and capacity in `sizes`."""
        for at, needs in enumerate(plan.table.segments):
            need, old = max(map(sizes.__getitem__, needs)), self._memory[at] if at < len(self._memory) else None
            if old is None or need > len(old):
                new = allocate(need, 0 if old is None else len(old))
                if old is not None:
                    new[: len(old)] = old
                self._memory[at : at + 1], self._header[2 * at : 2 * at + 2] = [new], [new.ctypes.data, len(new)]
        count = 2 * len(plan.table.segments)
        sizes[1 : 1 + count] = [*self._header[:count]]

    def results(self, plan: Plan, sizes: ctypes.Array[ctypes.c_int64]) -> dict[str, np.ndarray]:
        """Copies of the plan's results that lie in segments."""
        results = {}
        for result in plan.results:
            if result.segment is not None:
                shape = [sizes[at] for at in result.dims]
                results[result.name] = np.ndarray(shape, result.dtype, self._memory[result.segment]).copy()
        return results
