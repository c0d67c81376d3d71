"""The protocol that the ops are written on, so that they know no tensor library.

A tensor has `shape`, `ndim`, `reshape(tuple)`, numpy's basic indexing with positive steps, negation, and the operators
`+ - * / // %`, `<< >>`, `< > <= >=` and `& | ^ ~`. Everything else goes through its `Kind`. To add a library, subclass
`Kind` and `register` it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

import numpy as np

from ..errors import BadIndex
from ..parse.graph import Value

Function = Callable[..., Value]
Reduction = Literal["sum", "product", "max", "min"]
Accumulation = Literal["sum", "product", "log_sum_exp"]
_K = TypeVar("_K", bound="Kind")


class Declined(Exception):
    """This kind of tensor cannot compute the node, so the next way is tried. The last is numpy, on the host."""


class Kind:
    """The primitives on one kind of tensor. Ops check their arguments first, and axes count from the front.

    A kind must write the primitives that raise NotImplementedError, and may leave those that raise `Declined`.
    """

    types: tuple[type, ...]
    priority = 1  # an operation on several kinds goes to the highest; numpy's is 0
    differentiable = False

    def dtype(self, x: Value) -> np.dtype:
        raise NotImplementedError

    def constant(self, array: np.ndarray, beside: Value) -> Value:
        """`array` as a tensor of this kind, on the same device as `beside`."""
        raise NotImplementedError

    def positions(self, shape: Sequence[int], axis: int, beside: Value) -> Value:
        """0, 1, ... in int64 along `axis`. The other sizes are 1."""
        return self.constant(np.arange(shape[axis], dtype=np.int64).reshape(shape), beside)

    def read(self, x: Value) -> np.ndarray:
        """Its elements, in Python."""
        raise Declined

    def checked(self, x: Value, is_wrong: Function, message: str, *sizes: int) -> Value:
        """`x`; but the call fails if `is_wrong(x)` holds anywhere. `message` is formatted with such an element, and
        then with `sizes`."""
        values = self.read(x)
        wrong = is_wrong(values)
        if (wrong := kind_of(wrong).read(wrong)).any():
            error = IndexError if isinstance(message, BadIndex) else ValueError
            raise error(message.format(values[wrong][:1].tolist()[0], *sizes))
        return x

    # Element by element

    def apply(self, name: str, *operands: Value) -> Value:
        """An element-wise function of ops/lib/elementwise.py. Operands broadcast, and some may be Python numbers."""
        raise NotImplementedError

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        """Floats are truncated to integers."""
        raise NotImplementedError

    def bitcast(self, x: Value, dtype: np.dtype) -> Value:
        raise Declined

    # Moving elements

    def sliced(self, x: Value, axis: int, piece: slice) -> Value:
        """The step may be negative."""
        return x[(slice(None),) * axis + (piece,)]

    def permute(self, x: Value, order: tuple[int, ...]) -> Value:
        return x.permute(order)

    def expand(self, x: Value, shape: tuple[int, ...]) -> Value:
        """Broadcasts to a shape of the same rank."""
        return x.expand(shape)

    def unfold(self, x: Value, axis: int, size: int, step: int) -> Value:
        """Windows of `size` that start `step` apart along `axis`. A new last axis holds each window."""
        raise Declined

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        raise Declined

    def pad(self, x: Value, borders: Sequence[tuple[int, int]], value: Value) -> Value:
        """Adds so many elements before and after each axis. `value` is a scalar tensor, or None for zeros."""
        raise Declined

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        """As `numpy.take`. No index is negative."""
        raise Declined

    def take_along(self, x: Value, indices: Value, axis: int) -> Value:
        """As `numpy.take_along_axis`. No index is negative."""
        raise Declined

    def put(self, x: Value, rows: Value, updates: Value, reduction: str, lines: tuple[int, int]) -> Value:
        """A copy of the matrix `x`, with each row of `updates` combined into the row that `rows` names: by "add",
        "mul", "max" or "min", or replacing it for "none". With `rows` reshaped to [lines[0], any, lines[1]], a row
        repeats only along the middle axis."""
        raise Declined

    # Along axes

    def reduce(self, name: Reduction, x: Value, axes: tuple[int, ...]) -> Value:
        """The reduced axes stay, with size 1. A NaN wins a maximum or a minimum."""
        raise Declined

    def accumulate(self, name: Accumulation, x: Value) -> Value:
        """Reduces every prefix of the last axis."""
        raise Declined

    def matmul(self, a: Value, b: Value) -> Value:
        """As `numpy.matmul`. Half-precision terms are summed in at least float32."""
        raise Declined

    def top_indices(self, rows: Value, k: int, largest: bool) -> Value:
        """Where the best `k` of each row are, in order. NaN is the largest, and the first of equals wins."""
        raise Declined

    def scan(self, step: Function, times: Value, states: list[Value]) -> tuple[Value, list[Value]] | None:
        """Runs `states = step(time, states)` for each row of `times`, as one op of the library. Gives the first state
        after each step, stacked, and the last states. None leaves the loop to Python."""
        return None

    # Hints, which change no value

    def detached(self, x: Value) -> Value:
        """No gradient needs to pass through it."""
        return x

    def stored(self, x: Value) -> Value:
        """It is read many times, so a lazy library should not compute it again for each read."""
        return x

    def keep(self, x: Value) -> None:
        """Nothing reads it, but its checks must run."""

    def compute(self, xs: Sequence[Value]) -> None:
        """A loop has finished a trip, so a lazy library should not let their graph grow any longer."""

    def for_slicing(self, x: Value) -> Value:
        """It will be cut into many pieces, or is one of many. The result may be a numpy array."""
        return x


_KINDS: list[Kind] = []


def register(kind: _K) -> _K:
    _KINDS.append(kind)
    _KINDS.sort(key=lambda kind: kind.priority)
    _kind_of_type.cache_clear()
    return kind


@functools.cache
def _kind_of_type(cls: type) -> Kind | None:
    return next((kind for kind in _KINDS if issubclass(cls, kind.types)), None)


def is_tensor(value: object) -> bool:
    """Whether it is of any kind, as a number, a sequence, a map and None are not."""
    return _kind_of_type(type(value)) is not None  # type: ignore[arg-type]


def kind_of(*values: Value) -> Kind:
    """The kind that computes on all of `values`."""
    best = _KINDS[0]
    for value in values:
        if (kind := _kind_of_type(type(value))) and kind.priority > best.priority:  # type: ignore[arg-type]
            best = kind
    return best
