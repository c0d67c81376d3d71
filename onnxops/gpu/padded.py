"""A Tensor that is larger than its true shape, which is symbolic. Its padding may hold anything, even NaN.

It has what ops use of a view, so they work on it as they are written.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..compiler.trace.views import Sliceable
from ..ops.cast import convert
from ..ops.lib.primitives import dtype_of, filled, take
from ..ops.shape import broadcast_shapes
from ..parse.graph import Value
from ..shapes.symbols import Dim, Sym, hint, product, same
from ..tensors import tiny
from .lengths import CannotPad


class Padded(Sliceable):
    shape: tuple[Value, ...]  # Dims, which ops take for ints

    def __init__(self, stored: Value, shape: Sequence[Dim], emitter: Any) -> None:
        """`stored` has no padding on a fixed axis; if all are fixed, it may be an array. `emitter` is a `Padder`."""
        self.stored, self.shape, self.emitter, self.dtype = stored, tuple(shape), emitter, dtype_of(stored)
        self.buckets: tuple[int, ...] = tuple(map(int, stored.shape))
        self.open_axes = [axis for axis, size in enumerate(shape) if isinstance(size, Sym)]
        for size, bucket in zip(self.shape, self.buckets, strict=True):
            if not (0 <= size <= bucket if isinstance(size, Sym) else size == bucket):
                raise CannotPad

    @cached_property
    def tensor(self) -> Tensor:
        tensor = tiny.to_tensor(self.stored, self.emitter.device)
        if not isinstance(tensor, Tensor):
            raise CannotPad
        return tensor

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def holding(self, tensor: Tensor, shape: Sequence[Dim] | None = None) -> Padded:
        return Padded(tensor, self.shape if shape is None else shape, self.emitter)

    def apply(self, op: str, *operands: Value) -> Padded:
        return self.emitter.elementwise(op, *operands)

    def cast(self, dtype: np.dtype) -> Padded:
        return self.holding(convert(self.tensor, dtype))

    def checked(self, failed: Value, message: str, *sizes: Dim) -> Padded:
        failed = self.emitter.view(failed)
        tiny.defer_check(failed.masked(failed.open_axes, False).tensor)
        return self

    def masked(self, axes: Sequence[int], filler: Value) -> Padded:
        """With `filler` in the padding of `axes`."""
        tensor = self.tensor
        for axis in (axis for axis in axes if axis in self.open_axes):
            inside = self.emitter.counting(self.buckets[axis]) < self.emitter.number(self.shape[axis])
            inside = inside.reshape(-1, *[1] * (self.ndim - axis - 1))
            tensor = inside.where(tensor, filler if isinstance(filler, Tensor) else tensor.const_like(filler))
        return self.holding(tensor)

    def like(self, axis: int, other: Padded, other_axis: int) -> Padded:
        """With the size and the bucket that `other` has on its axis. The sizes must be equal."""
        if self.shape[axis] != other.shape[other_axis]:
            raise ValueError("the shapes do not fit")
        bucket, size = other.buckets[other_axis], other.shape[other_axis]
        return self.holding(fitted(self.tensor, changed(self.buckets, axis, bucket)), changed(self.shape, axis, size))

    def permute(self, order: Sequence[int]) -> Padded:
        return self.holding(self.tensor.permute(tuple(order)), [self.shape[axis] for axis in order])

    def expand(self, shape: Sequence[Dim]) -> Padded:
        """Broadcasts to `shape`, which the caller has checked."""
        tensor = self._towards(shape, [self.emitter.lengths.bucket(size) for size in shape])
        return self.holding(tensor.expand(tuple(map(self.emitter.lengths.bucket, shape))), shape)

    def _towards(self, shape: Sequence[Dim], buckets: Sequence[int]) -> Tensor:
        """Ready to broadcast to `buckets`, of which it may lack the first. Any axes after `shape` stay as they are."""
        pairs = zip(self.shape[::-1], shape[::-1], buckets[::-1])
        return fitted(self.tensor, [1 if same(old, 1) or old != new else bucket for old, new, bucket in pairs][::-1])

    def narrow(self, axis: int, start: Dim, size: Dim, step: Dim = 1) -> Padded:
        """An element from outside the axis may be anything."""
        bucket = self.emitter.lengths.bucket(size)
        if isinstance(start, Sym) or isinstance(step, Sym) or step < 0:
            number = self.emitter.number
            tensor = take(self.tensor, self.emitter.counting(bucket) * number(step) + number(start), axis)
        elif start >= self.buckets[axis] or not self.buckets[axis]:
            tensor = filled(self.tensor, changed(self.buckets, axis, bucket))
        else:
            tensor = self.tensor.pad(changed([(0, 0)] * self.ndim, axis, (max(-start, 0), 0)))
            tensor = tensor[changed([slice(None)] * self.ndim, axis, slice(max(start, 0), None, step))]
        return self.holding(fitted(tensor, changed(self.buckets, axis, bucket)), changed(self.shape, axis, size))

    def unfold(self, axis: int, size: Dim, step: Dim) -> Padded:
        shape = *changed(self.shape, axis, (self.shape[axis] - size) // step + 1), int(size)
        return self.holding(self.tensor.unfold(axis, int(size), int(step)), shape)

    def reshape(self, shape: Sequence[Dim]) -> Padded:
        if any(same(size, -1) for size in shape):
            shape = [product(self.shape) // -product(shape) if same(size, -1) else size for size in shape]
        if not self.open_axes and not any(isinstance(size, Sym) for size in shape):
            return self.holding(self.tensor.reshape(tuple(shape)), shape)
        buckets = list(map(self.emitter.lengths.bucket, shape))
        if product(shape) == 0:
            return self.holding(filled(self.tensor, buckets), shape)
        old, new = _runs(self.shape, self.buckets), _runs(shape, buckets)
        tensor = self.tensor.reshape(tuple(bucket for _, bucket in old))
        if len(old) == len(new) and all(hint(a) == hint(b) and a == b for (a, _), (b, _) in zip(old, new)):
            tensor = fitted(tensor, [bucket for _, bucket in new])
        else:
            tensor = self._regrouped(tensor, old, new, math.gcd(_last_fixed(self.shape), _last_fixed(shape)))
        return self.holding(tensor.reshape(tuple(buckets)), shape)

    def _regrouped(self, tensor: Tensor, old: list[Run], new: list[Run], width: int) -> Tensor:
        """A reshape that moves the padding, as where a batch is merged with a length. It moves rows of `width`."""
        old, new = ([*runs[:-1], (runs[-1][0] // width, runs[-1][1] // width)] for runs in (old, new))
        number, true_row = self.emitter.number, self.emitter.counting(1)
        for size, bucket in new:
            true_row = true_row[..., None] * number(size) + self.emitter.counting(bucket)
        source, stride = true_row.const_like(0), 1
        for size, bucket in reversed(old):
            source = source + true_row % number(size) * stride
            true_row, stride = true_row // number(size), stride * bucket
        return take(tensor.reshape(-1, width), source)


Run = tuple[Dim, int]  # a size and its bucket


def _runs(shape: Sequence[Dim], buckets: Sequence[int]) -> list[Run]:
    """With each fixed axis merged into the one before it, which leaves the padding at the end of each."""
    runs: list[Run] = [(1, 1)]
    for size, bucket in zip(shape, buckets):
        outer_size, outer_bucket = (1, 1) if isinstance(size, Sym) else runs.pop()
        runs.append((outer_size * size, outer_bucket * bucket))
    return runs


def _last_fixed(shape: Sequence[Dim]) -> int:
    """How many elements lie behind the last symbolic axis."""
    return 1 if not shape or isinstance(shape[-1], Sym) else shape[-1] * _last_fixed(shape[:-1])


def changed(items: Sequence[Value], at: int, item: Value) -> tuple[Value, ...]:
    result = list(items)
    result[at] = item
    return tuple(result)


def fitted(tensor: Tensor, buckets: Sequence[int]) -> Tensor:
    """Cut or padded at the end of each axis."""
    if tensor.shape == tuple(buckets):
        return tensor
    tensor = tensor.shrink(tuple((0, min(int(size), bucket)) for size, bucket in zip(tensor.shape, buckets)))
    return tensor.pad(tuple((0, bucket - size) for size, bucket in zip(tensor.shape, buckets)))


def broadcast(values: Sequence[Padded], kept: int = 0) -> tuple[tuple[Dim, ...], list[Tensor]]:
    """Their common shape, and Tensors that broadcast alike. The last `kept` axes of each stay out of it."""
    shape = broadcast_shapes(*(x.shape[: x.ndim - kept] for x in values))
    buckets = [math.inf if isinstance(size, Sym) else size for size in shape]
    for x in values:
        for axis, (size, bucket) in enumerate(zip(x.shape[: x.ndim - kept], x.buckets), len(shape) + kept - x.ndim):
            if isinstance(size, Sym) and size == shape[axis]:
                buckets[axis] = min(buckets[axis], bucket)
    common = list(map(int, buckets))
    tensors = [x._towards([*shape, *x.shape[x.ndim - kept :]], [*common, *x.buckets[x.ndim - kept :]]) for x in values]
    return shape, tensors
