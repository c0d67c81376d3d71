"""What is kept of each value of a run: its place in the graph, and a sample to recognise it by."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ....parse import dtypes
from ....parse.graph import Node, Value
from .grids import Grid

Shape = tuple[int, ...]
Order = tuple[int, ...]  # a permutation of the axes that are longer than 1
Role = Literal["weight", "shape", "data"]  # a value depends on no input; on their shapes alone; or on their elements
SIZE_OPS = ("Shape", "Size")
_SAMPLES, _MAX_RANK = 512, 5
_MASKED = -9e3  # exporters and converters mask with anything from -1e4 to -inf


@dataclass(eq=False)
class Record:
    """One value of a run."""

    name: str
    op: str  # empty for an input or an initializer
    parents: tuple[str, ...]
    role: Role
    node: Node | None = None
    grid: Grid | None = None
    # `record_run` fills the rest, for arrays of numbers.
    index: int = 0
    shape: Shape = ()
    dtype: np.dtype | None = None
    low: float = 0
    high: float = 0
    samples: dict[Order, np.ndarray] = field(default_factory=dict)
    weight: np.ndarray | None = None  # the model holds it anyway

    @property
    def sources(self) -> tuple[str, ...]:
        """The parents whose elements it depends on."""
        return () if self.op in SIZE_OPS else self.parents

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(self.grid) or self.dtype is not None and dtypes.is_float(self.dtype)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.low) and math.isfinite(self.high)

    @property
    def has_mask(self) -> bool:
        """Whether its lowest elements look masked, and not merely large like the rest."""
        return self.low <= _MASKED and (_MASKED / 10 < self.high < -self.low / 10 or self.low == self.high)

    def real(self, value: np.ndarray) -> np.ndarray:
        """The numbers that `value` stands for, in float32 or wider."""
        return as_floats(self.grid.real(value) if self.grid else value)


Records = dict[str, Record]
Show = Callable[[Record, Value], None]  # a run calls it with each value


def is_numbers(value: Value) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OUSTc" and value.size > 0


def is_quantised(dtype: np.dtype | None) -> bool:
    return dtype is not None and dtype.itemsize == 1 and dtype.kind != "b"


def as_floats(value: np.ndarray) -> np.ndarray:
    is_wide = value.itemsize == 8 or value.itemsize == 4 and value.dtype.kind in "iu"
    return np.asarray(value, np.float64 if is_wide else np.float32)


def squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)


def orders(shape: Shape, wanted: Iterable[Shape]) -> list[Order]:
    """The permutations that give one of the `wanted` shapes."""
    shape, wanted = squeezed(shape), set(wanted)
    every = itertools.permutations(range(len(shape))) if len(shape) <= _MAX_RANK and wanted else ()
    return [order for order in every if tuple(shape[axis] for axis in order) in wanted]


def in_order(value: np.ndarray, order: Order) -> np.ndarray:
    return value.squeeze().transpose(order) if order else value


def record_run(
    run: Callable[[Show], dict[str, Value]], other: Records | None = None
) -> tuple[Records, dict[str, Value]]:
    """The records and the outputs. A value is also sampled in each layout that a value of the `other` run has."""
    found: Records = {}
    layouts: dict[int, set[Shape]] = {}
    for record in (other or {}).values():
        layouts.setdefault(record.size, set()).update([squeezed(record.shape)] if record.samples else [])

    def show(record: Record, value: Value) -> None:
        record.index = len(found)
        found[record.name] = record
        if not is_numbers(value):
            return
        value = np.asarray(value)
        record.shape, record.dtype = value.shape, value.dtype
        if record.role == "weight":
            record.weight = value
        elif record.is_float or record.role == "data":
            plain = value if value.dtype.kind in "iu" else as_floats(value)
            record.low, record.high = map(float, record.real(np.array([plain.min(), plain.max()])))
            for order in (), *orders(record.shape, layouts.get(record.size, set()) - {squeezed(record.shape)}):
                sample = record.real(in_order(value, order).flat[_places(record.size)])
                sample = np.where(sample <= _MASKED, -1, sample) if record.has_mask else sample
                record.samples[order] = np.where(np.isfinite(sample), sample, 0)

    return found, run(show)


@functools.lru_cache(256)
def _places(size: int) -> np.ndarray:
    return np.arange(size) if size <= _SAMPLES else np.sort(np.random.default_rng(size).integers(size, size=_SAMPLES))


def masked_alike(got: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return (got <= _MASKED) & (expected <= _MASKED)
