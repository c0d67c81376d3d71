"""Sequences whose items have one type and shape, as the rows of arrays. Others, and errors, are left to the host."""

from __future__ import annotations

import numpy as np

from ...ops import sequence as ops
from ...parse.dtypes import NATIVE
from ...parse.graph import Value
from ...shapes.symbols import level, never_negative, same
from ..trace.emitter import Opaque
from ..trace.integers import Ints
from ..trace.sequences import Stack
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .index import offset_along, spread


def is_tensor(value: Value) -> bool:
    return isinstance(value, View | Ints) and value.dtype in NATIVE


def as_stack(t: Tracer, value: Value) -> Stack | None:
    if isinstance(value, Stack):
        return value
    items = t.constants[value.constant] if isinstance(value, Opaque) and value.constant else None
    if not isinstance(items, list) or not all(isinstance(x, np.ndarray) and x.dtype in NATIVE for x in items):
        return None
    if len({(item.dtype, item.shape) for item in items}) > 1:
        return None
    return Stack(parts=(t.ConcatFromSequence(value, axis=0, new_axis=1),) if items else ())


def rows_of(t: Tracer, sequence: Value) -> View | None:
    """None also if it is empty, and so has no type."""
    stack = as_stack(t, sequence)
    return t.view(t.Concat(*stack.parts, axis=0)) if stack and stack.parts else None


def _extended(t: Tracer, stack: Stack | None, *tensors: Value) -> Value:
    axis = t.join_axes.get(t.node.outputs[0])
    for x in tensors:
        if not (stack and is_tensor(x)):
            return NotImplemented
        x = t.view(x)
        if axis is not None and -x.ndim <= axis < x.ndim and (level(x.shape[axis]) or x.shape[axis] > 0):
            stack = stack.plus(_slices(t, x, axis))
        else:
            stack = stack.plus(x.expand((1, *x.shape)))
    return stack or NotImplemented


def _slices(t: Tracer, x: View, axis: int) -> View:
    """The rows of a `Stack` whose items have length 1 along `axis`."""
    return t.Unsqueeze(x.move(axis, 0), [axis % x.ndim + 1])  # type: ignore[no-any-return]


@lowers(ops.sequence_construct, raw=True)
def sequence_construct(t: Tracer, *tensors: Value) -> Value:
    return _extended(t, Stack(), *tensors)


@lowers(ops.sequence_insert, raw=True, sequences=True)
def sequence_insert(t: Tracer, sequence: Value, tensor: Value, position: Value) -> Value:
    return _extended(t, as_stack(t, sequence), tensor) if position is None else NotImplemented


@lowers(ops.split_to_sequence, raw=True)
def split_to_sequence(t: Tracer, x: Value, split: Value, *, axis: int, keepdims: int) -> Value:
    singly = split is None or t.key(split) and split.ndim == 0 and t.read(split) == 1
    if not (singly and is_tensor(x) and -x.ndim <= axis < x.ndim):
        return NotImplemented
    return Stack(parts=(_slices(t, t.view(x), axis) if keepdims else t.view(x).move(axis, 0),))


@lowers(ops.sequence_length, raw=True, sequences=True)
def sequence_length(t: Tracer, sequence: Value) -> Value:
    stack = as_stack(t, sequence)
    return t.literal(sum(part.shape[0] for part in stack.parts)) if stack else NotImplemented


@lowers(ops.sequence_at, raw=True, sequences=True)
def sequence_at(t: Tracer, sequence: Value, position: Value) -> Value:
    if not (is_tensor(position) and position.dtype.kind == "i" and same(t.view(position).size, 1)):
        return NotImplemented
    if isinstance(sequence, Stack) and t.key(position) and t.read(position).item() == -1:
        for last in sequence.parts[-1:]:
            if never_negative(last.shape[0] - 1):
                return last.narrow(0, last.shape[0] - 1, 1).reshape(last.shape[1:])
    if not (rows := rows_of(t, sequence)) or not t.symbols.assume(rows.shape[0] - 1):
        return NotImplemented
    first = rows.narrow(0, 0, 1).reshape(rows.shape[1:])
    positions = spread(t.view(position).reshape(()), first.shape, 0)
    return t.shifted(first, offset_along(t, rows, 0, positions, "position {0} is out of range for a sequence of {3}"))


@lowers(ops.concat_from_sequence, raw=True, sequences=True)
def concat_from_sequence(t: Tracer, sequence: Value, *, axis: int, new_axis: int) -> Value:
    if not (rows := rows_of(t, sequence)) or not t.symbols.assume(rows.shape[0] - 1):
        return NotImplemented
    if not -(rank := rows.ndim - (not new_axis)) <= axis < rank:
        return NotImplemented
    axis %= rank
    stacked = rows.move(0, axis)
    if new_axis:
        return stacked
    return stacked.reshape((*stacked.shape[:axis], rows.shape[0] * rows.shape[axis + 1], *stacked.shape[axis + 2 :]))
