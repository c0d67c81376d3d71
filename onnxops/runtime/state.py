"""What a stream keeps between its calls, with caches that grow in place."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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


@dataclass
class State:
    """Never changed once a stream holds it, so a failed step leaves the old one whole."""

    caches: dict[str, Cache] = field(default_factory=dict)  # the values that kernels may change in place
    in_float16: bool = False  # whether a float32 cache that grows is stored in float16
    # The shapes of the values whose outputs may be placeholders, as far as the other inputs fix them.
    expected: dict[str, Shape] = field(default_factory=dict)
    held: dict[str, Held] = field(default_factory=dict)  # the held inputs, and the state that calls seldom replace
    values: dict[str, Value] = field(default_factory=dict)  # the other state
    buffers: dict[str, np.ndarray] = field(default_factory=dict)  # a growing cache is the start of its buffer
    blocks: dict[str, np.ndarray] = field(default_factory=dict)  # buffers of one shape are the rows of one array
    used: Mapping[str, int] = field(default_factory=dict)  # as in `Caches`
    prefixes: list[list[int]] | None = None  # for two rows of the batch: how far their growing caches agree
    batch: Any = None  # the `Batch` of the last `reorder`, while it is true
    started: bool = True  # until the first call, `held` has all the initial values

    @staticmethod
    def empty(
        instance: Instance,
        pairs: Mapping[str, str],
        values: Mapping[str, Value],
        sizes: Mapping[str, InputSizes],
        held: Mapping[str, Held],
    ) -> State:
        """A state that has only the held values so far. `holding` adds the rest of `values`."""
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

    def changed(self, **fields: Any) -> State:
        """As `dataclasses.replace`, which is too slow for every step."""
        state = object.__new__(State)
        state.__dict__ = vars(self) | fields
        return state

    def after(self, kept: dict[str, Value], caches: Caches | None) -> State:
        """The state after a call, with only the values that the call `kept` in place."""
        appended = self.prefixes and caches and not caches.overwrote
        appended = appended and all(name in kept and kept[name].size >= self.values[name].size for name in self.blocks)
        return self.changed(
            values=kept, used=caches.used if caches else {}, prefixes=self.prefixes if appended else None
        )

    def holding(self, values: Mapping[str, Value], needed: Mapping[str, int] = {}, copied: bool = True) -> State:
        """With these values too. `needed` has the sizes that some of them are known to grow to."""
        if not values:
            return self
        state = self.changed(values=dict(self.values), buffers=dict(self.buffers), blocks=dict(self.blocks), batch=None)
        growing = state.reserve(values, needed)
        for name, value in values.items():
            if name in self.held:
                state.held = state.held | {name: Held.of(value, copied)}
            elif name in growing:
                rows = state.values[name]  # perhaps of float16, which may overflow
                rows[...] = value if value.dtype == rows.dtype else check_value(ValueInfo(name, rows.dtype), value)
            else:
                state.values[name] = value = detached(value) if copied else value
                state.buffers.update({name: value} if name in self.caches else {})
        return state

    def reserve(self, values: Mapping[str, Value], needed: Mapping[str, int]) -> set[str]:
        """Gives each growing cache among `values` a new buffer that starts with zeros of its shape, and names them."""
        alike = defaultdict(list)
        for name, value in values.items():
            if (cache := self.caches.get(name)) and cache.axis is not None:
                alike[value.shape, cache.axis, cache.dtype, needed.get(name, 0)].append(name)
        for (shape, axis, dtype, size), names in alike.items():
            row_bytes = max(math.prod(shape[axis + 1 :]) * dtype.itemsize, 1)
            least = min(_LEAST_BYTES, _LEAST_IN_ALL // max(math.prod(shape[:axis]), 1))
            capacity = max(_GROWTH * shape[axis], _GROWTH * size, least // row_bytes)
            whole = (*shape[:axis], capacity | 1, *shape[axis + 1 :])  # odd, so that heads do not share CPU cache sets
            block = _reserved((len(names), *whole), FLOAT16 if self.in_float16 and dtype == FLOAT32 else dtype)
            for name, buffer in zip(names, block):
                self.blocks[name], self.buffers[name] = block, buffer
                self.values[name] = start_of(buffer, axis, shape[axis])
        return set().union(*alike.values())

    def copy_of(self, name: str) -> Value:
        if name in self.caches:
            return np.array(self.values[name], self.caches[name].dtype, order="C")
        return detached(self.held[name].whole() if name in self.held else on_host(self.values[name]))


def _reserved(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take memory only where they are written, and give it back when they are freed."""
    try:
        memory = HERE.private_memory(max(math.prod(shape) * dtype.itemsize, 1))
    except (OSError, OverflowError) as error:
        raise NodeError(f"the stream ran out of memory: {error}") from None
    return np.ndarray(shape, dtype, memory)
