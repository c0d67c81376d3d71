"""What a stream keeps between its calls, with caches that grow in place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ..arguments.inputs import check_value
from ..errors import NodeError
from ..parse.dtypes import FLOAT16, FLOAT32, NATIVE
from ..parse.graph import Value, ValueInfo, detached
from ..shapes.sizes import InputSizes, Shape
from ..system.platforms import HERE
from ..tensors.resident import on_host
from .caches import Caches, start_of
from .held import Held
from .instance import Instance
from .plan import Cache

# Capacity that is not used takes no memory, and growing means a copy, so both are generous.
_LEAST_BYTES = 1 << 18  # of each run of rows,
_LEAST_IN_ALL = 1 << 24  # unless there are so many runs that a cache would start with more than this
_GROWTH = 4
_MOST_COMPARED = 256  # rows of a batch, for each pair of which a shared prefix is remembered


@dataclass
class State:
    """Never changed once a stream holds it, so a failed step leaves the old one whole."""

    caches: dict[str, Cache] = field(default_factory=dict)  # the values that kernels may change in place
    in_float16: bool = False  # whether a float32 cache that grows is stored in float16
    # For the values whose outputs may be placeholders: what the other inputs fix.
    expected: dict[str, Shape] = field(default_factory=dict)
    held: dict[str, Held] = field(default_factory=dict)  # the held inputs, and the state that calls seldom replace
    values: dict[str, Value] = field(default_factory=dict)  # the other state
    buffers: dict[str, np.ndarray] = field(default_factory=dict)  # a growing cache is the start of its buffer
    used: Mapping[str, int] = field(default_factory=dict)  # as in `Caches`
    prefixes: np.ndarray | None = None  # for two rows of the batch: how far their growing caches are known to agree
    started: bool = True  # before the first call there is only `held`, with all the initial values

    @staticmethod
    def empty(
        instance: Instance,
        pairs: Mapping[str, str],
        values: Mapping[str, Value],
        sizes: Mapping[str, InputSizes],
        held: Mapping[str, Held],
    ) -> State:
        """Ready to take `values`, of which it has only those that are to be held."""
        readers, e = Counter(pairs.values()), instance.equations()
        expected = {
            name: shape for name in pairs if e.outputs[pairs[name]].placeholder and (shape := sizes[name].shape)
        }
        arrays = {
            name: value
            for name, value in values.items()
            if instance.has_plans
            and isinstance(value, np.ndarray)
            and value.dtype in NATIVE
            and readers[pairs[name]] == 1
        }
        steady = {
            name: held.get(name) or Held(value)
            for name, value in arrays.items()
            if sizes[name].grows is None and (name in expected or e.passes_on(name, pairs[name]))
        }
        caches = {
            name: Cache(name, pairs[name], value.dtype, sizes[name].grows, owned=True, retained=name in expected)
            for name, value in arrays.items()
            if name not in steady
        }
        inputs = {name: value for name, value in held.items() if name not in pairs}
        return State(caches, instance.shared.precision == "float16", expected, inputs | steady)

    def after(self, kept: Mapping[str, Value], caches: Caches | None) -> State:
        """After a call, with the values that it left where they were."""
        values = {name: value for name, value in kept.items() if name not in self.held}
        appended = self.prefixes is not None and caches and not caches.overwrote
        for name, cache in self.caches.items() if appended else ():
            if (axis := cache.axis) is not None:
                appended = appended and name in values and values[name].shape[axis] >= self.values[name].shape[axis]
        used, prefixes = caches.used if caches else {}, self.prefixes if appended else None
        return State(self.caches, self.in_float16, self.expected, self.held, values, self.buffers, used, prefixes)

    def holding(self, values: Mapping[str, Value], needed: Mapping[str, int] = {}, copied: bool = True) -> State:
        """With these values too. `needed` has the sizes that some of them are known to grow to."""
        if not values:
            return self
        state = replace(self, values=dict(self.values), buffers=dict(self.buffers))
        for name, value in values.items():
            if name in self.held:
                state.held = state.held | {name: Held.of(value, copied)}
            elif (cache := self.caches.get(name)) and cache.axis is not None:
                rows = state.reserve(name, value.shape, needed.get(name, 0))  # perhaps of float16, which may overflow
                rows[...] = value if value.dtype == rows.dtype else check_value(ValueInfo(name, rows.dtype), value)
            else:
                state.values[name] = value = detached(value) if copied else value
                state.buffers.update({name: value} if cache else {})
        return state

    def reserve(self, name: str, shape: tuple[int, ...], needed: int) -> np.ndarray:
        """Gives a growing cache a new buffer, and returns its start: zeros of this shape."""
        axis, dtype = self.caches[name].axis, self.caches[name].dtype
        assert axis is not None
        row_bytes = max(math.prod(shape[axis + 1 :]) * dtype.itemsize, 1)
        least = min(_LEAST_BYTES, _LEAST_IN_ALL // max(math.prod(shape[:axis]), 1))
        capacity = max(_GROWTH * shape[axis], _GROWTH * needed, least // row_bytes)
        whole = (*shape[:axis], capacity | 1, *shape[axis + 1 :])  # odd, so that heads do not share CPU cache sets
        self.buffers[name] = _reserved(whole, FLOAT16 if self.in_float16 and dtype == FLOAT32 else dtype)
        self.values[name] = start_of(self.buffers[name], axis, shape[axis])
        return self.values[name]

    def copy_of(self, name: str) -> Value:
        if name in self.caches:
            return np.array(self.values[name], self.caches[name].dtype, order="C")
        return detached(self.held[name].whole() if name in self.held else on_host(self.values[name]))

    def reordered(self, axes: Mapping[str, int], rows: np.ndarray, batch: int) -> tuple[State, Callable[[], None]]:
        """The state for these of its `batch` rows, and a function that completes it by moving rows inside the caches.
        That spoils this state, and may be called again if it is interrupted."""
        held = {name: value.reordered(axes[name], rows) for name, value in self.held.items() if name in axes}
        held = self.held if all(value is self.held[name] for name, value in held.items()) else self.held | held
        prefixes, changed = self._prefixes(batch), np.flatnonzero(rows != np.arange(len(rows)))
        in_place, sources = len(rows) == batch, rows[changed]
        start = int(prefixes[changed, sources].min()) if in_place and len(changed) and prefixes is not None else 0
        taken, moves = {}, []
        for name, value in self.values.items():
            if name not in axes or in_place and not len(changed):
                continue
            if in_place and (cache := self.caches.get(name)) and cache.axis != axes[name]:
                part = value if cache.axis is None else value[(slice(None),) * cache.axis + (slice(start, None),)]
                part = part.swapaxes(0, axes[name])
                moves.append((part, part[sources]))
            else:
                taken[name] = on_host(value).take(rows, axes[name])
        keeps = prefixes is not None and len(rows) <= _MOST_COMPARED
        state = replace(self, held=held, prefixes=prefixes[rows[:, None], rows] if keeps else None)  # type: ignore[index]
        return state.holding(taken, copied=False), partial(_move, moves, changed)

    def _prefixes(self, batch: int) -> np.ndarray | None:
        """`prefixes`, with each row agreeing with itself as far as the shortest cache goes."""
        lengths = [self.values[name].shape[cache.axis] for name, cache in self.caches.items() if cache.axis is not None]
        if not lengths or batch > _MOST_COMPARED:
            return None
        known = self.prefixes is not None and len(self.prefixes) == batch
        prefixes = np.array(self.prefixes) if known else np.zeros((batch, batch), np.int64)
        np.fill_diagonal(prefixes, min(lengths))
        return prefixes


def _move(moves: list[tuple[np.ndarray, np.ndarray]], changed: np.ndarray) -> None:
    for part, rows in moves:
        part[changed] = rows


def _reserved(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take memory only where they are written, and give it back when they are freed."""
    try:
        memory = HERE.private_memory(max(math.prod(shape) * dtype.itemsize, 1))
    except (OSError, OverflowError) as error:
        raise NodeError(f"the stream ran out of memory: {error}") from None
    return np.ndarray(shape, dtype, memory)
