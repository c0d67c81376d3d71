"""The values that a stream keeps and no call changes, such as an encoder's keys. Equal rows are stored once."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..parse.dtypes import FLOAT32, HALVES
from ..parse.graph import Value, detached
from .plan import Cache

_GLANCE = 16  # how many elements are compared first; they tell most rows apart


class Held:
    """Never changes, so clones of a stream share it."""

    def __init__(self, distinct: Value, index: np.ndarray | None = None) -> None:
        """Row `i` of the value is `distinct[index[i]]`. With no index, `distinct` is the value."""
        self._distinct, self._index = distinct, None if index is None else index.tolist()
        self.rows = distinct  # the value is `rows.repeat(n, 0)`, for some n
        self.unfilled = distinct  # has the value's shape, and its elements once `whole` has been called
        if index is not None:
            times = math.gcd(len(index), *(np.flatnonzero(np.diff(index)) + 1).tolist())
            if not np.array_equal(index[::times], np.arange(len(distinct))):
                self.rows = self.unfilled = distinct[index[::times]]
            if times > 1:
                self.unfilled = np.empty((len(index), *distinct.shape[1:]), distinct.dtype)
        self._is_filled = self.unfilled is self.rows
        # Whether it may be keys or values, of which attention needs only `rows`.
        self.is_shared = isinstance(distinct, np.ndarray) and distinct.ndim > 2 and distinct.dtype in (FLOAT32, *HALVES)

    @staticmethod
    def of(value: Value, copied: bool = True) -> Held:
        if not isinstance(value, np.ndarray) or not value.ndim or not value.size or value.dtype.hasobject:
            return Held(detached(value) if copied else value)
        bits = value.reshape(len(value), -1).view(f"u{math.gcd(value.itemsize, 8)}")
        starts = np.ones(len(value), bool)  # of the runs of equal rows
        starts[1:] = (bits[1:, :_GLANCE] != bits[:-1, :_GLANCE]).any(1)
        if not starts.all():
            starts[1:] = (bits[1:] != bits[:-1]).any(1)
        return Held(value[starts] if copied or not starts.all() else value, starts.cumsum() - 1)

    def whole(self) -> Value:
        if not self._is_filled:
            self.unfilled.reshape(len(self.rows), -1, *self.rows.shape[1:])[...] = self.rows[:, None]
            self._is_filled = True
        return self.unfilled

    def matrix(self) -> np.ndarray:
        """`rows`, as a plan takes them."""
        return self.rows.reshape(len(self.rows), math.prod(self.rows.shape[1:]))

    def sources(self, axis: int) -> Sequence[int]:
        """A number for each row along `axis`. Rows with one number are equal."""
        return range(self.unfilled.shape[axis]) if axis or self._index is None else self._index

    def reordered(self, axis: int, rows: Sequence[int]) -> Held:
        """Returns `self` if the value stays the same, so that what was hoisted from it stays valid."""
        if axis or self._index is None or not rows:
            old, new = self.whole(), self.whole().take(rows, axis)
            return self if old.shape == new.shape and old.tobytes() == new.tobytes() else Held.of(new, copied=False)
        if (picked := [self._index[row] for row in rows]) == self._index:
            return self
        used, index = np.unique(picked, return_inverse=True)
        return Held(self._distinct if len(used) == len(self._distinct) else self._distinct[used], index)

    def spec(self, name: str, output: str | None = None) -> Cache:
        return Cache(name, output or name, self.rows.dtype, owned=True, retained=True, shared=self.is_shared)
