"""A tensor during tracing: strides over a buffer. Most shape ops only make another view, and cost nothing."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Protocol, Self

import numpy as np

from ...parse.dtypes import INT64
from ...parse.graph import Value
from ...shapes.symbols import Dim, Sym, all_same, ceil_div, hint, known_equal, level, product, same
from ...system.records import record
from ...tensors.symbolic import Traced


class ViewEmitter(Protocol):
    """What a view asks of the trace that it belongs to. `Emitter` implements it."""

    def elementwise(self, op: str, *operands: Value) -> View: ...
    def converted(self, view: View, dtype: np.dtype) -> View: ...
    def checked(self, view: View, failed: Value, message: str, sizes: tuple[Dim, ...]) -> View: ...
    def copy(self, view: View) -> View: ...
    def positions(self, shape: Sequence[Dim], axis: int) -> View: ...


@dataclass(eq=False)
class Buffer:
    dtype: np.dtype  # as stored: a half-precision value may be kept in float32
    size: Dim
    input: str | None = None  # the name of the stage's input that it holds
    constant: str | None = None  # its key among the constants
    copy_of: View | None = None  # what it was filled from, if only so that a reshape was possible
    lies_in: Buffer | None = None  # a loop's state or a cache, if this is its next value and overwrites it
    frame: Frame | None = None  # how it was filled, if by padding with one value
    extents: list[Dim] = field(default_factory=list)  # if its size changes as the plan runs, all that it takes

    @property
    def home(self) -> Buffer:
        return self.lies_in.home if self.lies_in else self

    @property
    def is_measured(self) -> bool:
        """Whether its size is not known before the plan runs."""
        return bool(self.extents or level(self.size))


@record(eq=False)
class Frame:
    """`padded` is `inner` with so many of `fill` before and after each of the axes in `borders`."""

    padded: View
    inner: View
    borders: dict[int, tuple[Dim, Dim]]
    fill: View


POSITIONS = Buffer(INT64, -1)  # takes no memory: each element is its own position


class Sliceable(Traced):
    shape: tuple[Dim, ...]

    def narrow(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Self:
        raise NotImplementedError

    def __getitem__(self, pieces: tuple[slice, ...]) -> Self:
        """Slices, one for each of the first axes."""

        def clamped(bound: Dim | None, size: Dim, low: Dim, high: Dim, default: Dim) -> Dim:
            return default if bound is None else min(max(bound + size if bound < 0 else bound, low), high)

        view = self
        for axis, piece in enumerate(pieces if isinstance(pieces, tuple) else (pieces,)):
            if piece.start is not None or piece.stop is not None or piece.step is not None:
                size, step = self.shape[axis], 1 if piece.step is None else piece.step
                low, high = (0, size) if step > 0 else (-1, size - 1)
                start = clamped(piece.start, size, low, high, low if step > 0 else high)
                span = clamped(piece.stop, size, low, high, high if step > 0 else low) - start
                count = ceil_div(max(span, 0), step) if step > 0 else ceil_div(max(-span, 0), -step)
                view = view.narrow(axis, start, count, step)
        return view


@record(eq=False)
class View(Sliceable):
    buffer: Buffer
    dtype: np.dtype
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    offset: Dim
    emitter: ViewEmitter

    def laid(self, shape: Sequence[Dim], strides: Sequence[Dim]) -> View:
        """Another view from the same first element."""
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset, self.emitter)

    def apply(self, op: str, *operands: Value) -> View:
        return self.emitter.elementwise(op, *operands)

    def cast(self, dtype: np.dtype) -> View:
        return self.emitter.converted(self, dtype)

    def checked(self, failed: Value, message: str, *sizes: Dim) -> View:
        """The same elements. The call fails where `failed` is true: see `Check`."""
        return self.emitter.checked(self, failed, message, sizes)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return count_of(*self.shape)

    @property
    def axes(self) -> list[int]:
        """The axes that can have more than one element."""
        return _axes(self.shape)

    @property
    def contiguous(self) -> bool:
        return self.dense_order() == self.axes

    @property
    def whole(self) -> bool:
        """Whether it holds each element of its buffer once."""
        return same(self.offset, 0) and known_equal(self.size, self.buffer.size) and self.dense_order() is not None

    @property
    def original(self) -> View | None:
        """What it holds the elements of, in the same order, if that was copied only to be reshaped."""
        source = self.buffer.copy_of
        is_plain = source and source.dtype == self.dtype and source.dense_order() is not None
        return source if is_plain and self.whole and self.contiguous else None

    def dense_order(self) -> list[int] | None:
        """Its `axes` from the outermost in memory, or None if it has gaps or repeats."""
        return None if (order := _dense_order(self.shape, self.strides)) is None else list(order)

    def memory_order(self) -> list[int]:
        """All axes, roughly from the outermost in memory. Those that do not move keep their places."""
        return list(_memory_order(self.shape, self.strides))

    @property
    def steps(self) -> list[Dim]:
        """Its strides, with 0 for each axis of one element."""
        return [0 if same(size, 1) else stride for size, stride in zip(self.shape, self.strides)]

    @property
    def row_stride(self) -> Dim | None:
        """The one stride between its rows, if its columns are adjacent; None if it is no such matrix."""
        rows = self.laid(self.shape[:-1], self.strides[:-1]).runs()
        if len(rows) > 1 or not self.adjacent(-1):
            return None
        return rows[0][1] if rows else 0

    def adjacent(self, axis: int) -> bool:
        """Whether elements along `axis` are adjacent."""
        return same(self.strides[axis], 1) or same(self.shape[axis], 1)

    def same_as(self, other: View) -> bool:
        return self is other or (
            self.buffer is other.buffer
            and same(self.offset, other.offset)
            and all_same(self.shape, other.shape)
            and all(same(self.strides[axis], other.strides[axis]) for axis in self.axes)
        )

    def permute(self, order: Sequence[int]) -> View:
        return self.laid([self.shape[a] for a in order], [self.strides[a] for a in order])

    def move(self, axis: int, to: int) -> View:
        order = list(range(self.ndim))
        order.insert(to % self.ndim, order.pop(axis))
        return self.permute(order)

    def expand(self, shape: Sequence[Dim]) -> View:
        """Broadcasts to `shape`, which the caller has checked."""
        extra = len(shape) - self.ndim
        kept = [
            0 if same(old, 1) or old != new else stride
            for old, new, stride in zip(self.shape, shape[extra:], self.strides)
        ]
        return self.laid(shape, [0] * extra + kept)

    def narrow(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> View:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = size, strides[axis] * step
        offset = self.offset + start * self.strides[axis]
        return View(self.buffer, self.dtype, tuple(shape), tuple(strides), offset, self.emitter)

    def unfold(self, axis: int, size: Dim, step: Dim) -> View:
        """As a Tensor's: windows of `size` that start `step` apart, along a new last axis."""
        starts = self.narrow(axis, 0, (self.shape[axis] - size) // step + 1, step)
        return replace(starts, shape=(*starts.shape, size), strides=(*starts.strides, self.strides[axis]))

    def runs(self) -> list[tuple[Dim, Dim]]:
        """Its (size, stride) pairs, once the axes that continue each other are merged."""
        merged: list[tuple[Dim, Dim]] = []
        for axis in self.axes:
            size, stride = self.shape[axis], self.strides[axis]
            if merged and same(merged[-1][1], stride * size):
                size = size * merged.pop()[0]
            merged.append((size, stride))
        return merged

    def reshaped(self, shape: Sequence[Dim]) -> View | None:
        """The same elements in `shape`, if strides can express that."""
        runs = self.runs() or [(1, 1)]
        strides: list[Dim] = []
        taken: Dim = 1
        for size in reversed(shape):
            if len(runs) > 1 and same(taken, runs[-1][0]):
                runs.pop()
                taken = 1
            strides.insert(0, runs[-1][1] * taken)
            taken = taken * size
        return self.laid(shape, strides) if len(runs) == 1 else None

    def reshape(self, shape: Sequence[Dim]) -> View:
        if any(same(size, -1) for size in shape):
            shape = [self.size // -product(shape) if same(size, -1) else size for size in shape]
        view = self.reshaped(shape)
        if view is None:
            view = self.emitter.copy(self)
            view.buffer.copy_of = self
        return view.reshaped(shape) or view


# A trace has many views, and few layouts. Arithmetic on symbols is slow, so these remember their results.
_by_layout = functools.lru_cache(maxsize=1024, typed=True)


def _axes(shape: Sequence[Dim]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if type(size) is Sym or size != 1]


@_by_layout
def count_of(*shape: Dim) -> Dim:
    return product(shape)


@_by_layout
def _dense_order(shape: tuple[Dim, ...], strides: tuple[Dim, ...]) -> tuple[int, ...] | None:
    order: tuple[int, ...] = ()
    left, step = _axes(shape), product(())
    while left:
        axis = next((a for a in reversed(left) if same(strides[a], step)), None)
        if axis is None:
            return None
        left.remove(axis)
        order, step = (axis, *order), step * shape[axis]
    return order


@_by_layout
def _memory_order(shape: tuple[Dim, ...], strides: tuple[Dim, ...]) -> tuple[int, ...]:
    moving = [axis for axis in _axes(shape) if not same(strides[axis], 0)]
    ranked = iter(sorted(moving, key=lambda axis: -_typical(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


@_by_layout
def dense_strides(order: tuple[int, ...], *shape: Dim) -> tuple[Dim, ...]:
    """With the axes in `order`, from the outermost."""
    strides = row_major([shape[axis] for axis in order])
    return tuple(strides[at] for at in inverse(order))


def row_major(shape: Sequence[Dim]) -> tuple[Dim, ...]:
    return tuple(accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if len(shape) else ()


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def translate(view: View, source: View, target: View) -> View | None:
    """`view` has the shape of `source`. Returns it with the shape of `target`, another view of that whole buffer,
    so that elements which lay together in memory still correspond."""
    old, new = source.dense_order(), target.dense_order()
    assert old is not None and new is not None
    old, new = (order + [a for a in range(v.ndim) if a not in order] for order, v in ((old, source), (new, target)))
    result = view.permute(old).reshaped([target.shape[axis] for axis in new])
    return result and result.permute(inverse(new))


def _typical(stride: Dim) -> float:
    """A stride's size for ranking, where a run-time dim counts for more than 1 even if it is 1 in this call."""
    if isinstance(stride, int):
        return abs(stride)
    return max(
        abs(hint(stride)), *(abs(factor) * 1.5 ** len(atoms) for atoms, factor in stride.terms.items())
    ) + 0.01 * max(map(len, stride.terms))
