"""`stream.reorder`: picks the rows of a stream's batch that go on, and moves as little as it can."""

from __future__ import annotations

import reprlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ..errors import InputError
from ..tensors.resident import on_host
from .state import State

_MOST_COMPARED = 256  # rows of a batch, for each pair of which a shared prefix is remembered
Move = tuple[np.ndarray, np.ndarray]  # a place, and what is to be written there


def checked_rows(rows: object) -> list[int]:
    with suppress(TypeError, ValueError):
        order = np.asarray(rows)
        if order.ndim == 1 and (not order.size or order.dtype.kind in "iu" and min(order.tolist()) >= 0):
            return order.tolist()
    raise InputError(f"rows must be a list of row numbers, from 0 up, got {reprlib.repr(rows)}")


class Batch:
    """Where the rows of a state lie. It stays true while calls change that state only in place."""

    def __init__(self, state: State, axes: Mapping[str, int], size: int) -> None:
        """`axes` has the batch axis of each value that has `size` rows."""
        self.size = size
        self._held = {name: axis for name, axis in axes.items() if name in state.held}
        self._values = {name: axis for name, axis in axes.items() if name in state.values}
        # Rows with equal entries here are equal in all the held values.
        self._sources = list(zip(*(state.held[name].sources(axis) for name, axis in self._held.items())))
        caches = {name: cache for name in self._values if (cache := state.caches.get(name))}
        movable = {name: cache.axis for name, cache in caches.items() if cache.axis != axes[name]}
        self._copied = {name: axis for name, axis in self._values.items() if name not in movable}
        self._fixed = [state.values[name].swapaxes(0, axes[name]) for name, grows in movable.items() if grows is None]
        self._growing = _growing_parts(state, axes, {name: axis for name, axis in movable.items() if axis is not None})

    def reorder(self, state: State, rows: Sequence[int]) -> tuple[State, list[Move]]:
        """The reordered state, and the copies within the caches that the caller must make to complete it.

        Those copies invalidate the old state. They can be repeated after an interrupt.
        """
        if rows and max(rows) >= self.size:
            raise InputError(f"rows names row {max(rows)}, and the batch has {self.size}")
        held, in_place = state.held, len(rows) == self.size
        if self._sources and [self._sources[row] for row in rows] != self._sources:
            held = held | {name: held[name].reordered(axis, rows) for name, axis in self._held.items()}
        lengths = [[state.values[name].shape[axis] for name, axis in names] for _, names in self._growing]
        shortest = min(map(min, lengths), default=0)

        def agreed(a: int, b: int) -> int:
            return shortest if a == b else state.prefixes[a][b] if state.prefixes else 0

        moves = list[Move]()
        for row, source in enumerate(rows) if in_place else ():
            if row != source:
                rests = [part[:, agreed(row, source) : max(own)] for (part, _), own in zip(self._growing, lengths)]
                for part in *self._fixed, *rests:
                    moves.append((part[row], part[source] if rows[source] == source else part[source].copy("K")))
        prefixes = [[agreed(a, b) for b in rows] for a in rows] if lengths and len(rows) <= _MOST_COMPARED else None
        copied = self._copied if in_place else self._values
        following = state.changed(held=held, prefixes=prefixes, batch=self if in_place and held is state.held else None)
        taken = {name: on_host(state.values[name]).take(rows, axis) for name, axis in copied.items()}
        return following.holding(taken, copied=False), moves


def _growing_parts(
    state: State, axes: Mapping[str, int], growing: Mapping[str, int]
) -> list[tuple[np.ndarray, list[tuple[str, int]]]]:
    """The caches' buffers, with the batch first and the growing axis second; and the caches in each, with that axis.

    A block of buffers is one part, unless its caches differ in their batch axes.
    """
    by_block = len(growing) == len(state.blocks) and len({axes[name] for name in growing}) == 1
    members = defaultdict(list)
    for name, axis in growing.items():
        members[id(state.blocks[name]) if by_block else name].append((name, axis))
    parts = []
    for caches in members.values():
        name, axis = caches[0]
        whole = state.blocks[name] if by_block else state.buffers[name][None]
        parts.append((np.moveaxis(whole, [axes[name] + 1, axis + 1], [0, 1]), caches))
    return parts
