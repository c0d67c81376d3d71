"""Sequences, which are lists, and optionals, which are a value or None."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..consts import Const
from ..parse.graph import Value
from ..registry import op
from .lib.common import axis_of
from .lib.primitives import dtype_of, for_slicing
from .shape import concat, unsqueeze


def join(parts: Sequence[Value], axis: int, new_axis: bool = False) -> Value:
    """Concatenates or stacks."""
    return concat(*([unsqueeze(part, [axis]) for part in parts] if new_axis else parts), axis=axis)


def _items(sequence: Value) -> list[Value]:
    if not isinstance(sequence, list):
        raise TypeError("the input must be a sequence")
    return sequence


def _place(position: int, sequence: Value, spare: int = 0) -> int:
    count = len(_items(sequence))
    if not -count <= position < count + spare:
        raise IndexError(f"position {position} is out of range for a sequence of {count}")
    return position + count if position < 0 else position


def _check_types(tensors: Sequence[Value]) -> None:
    if len(set(map(dtype_of, tensors))) > 1:
        raise TypeError("a sequence's tensors must have one type")


@op("SequenceEmpty", since=11, structural=True)
def sequence_empty(*, dtype: int = 1) -> list[Value]:
    return []


@op("SequenceConstruct", since=11, structural=True)
def sequence_construct(*tensors: Value) -> list[Value]:
    _check_types(tensors)
    return list(tensors)


@op("SequenceLength", since=11, structural=True, typed_like=(None,), halves="any")
def sequence_length(sequence: Value) -> np.ndarray:
    return np.array(len(_items(sequence)), np.int64)


@op("SequenceAt", since=11, structural=True, halves="moved")
def sequence_at(sequence: Value, position: Const[int]) -> Value:
    return sequence[_place(position, sequence)]


@op("SequenceInsert", since=11, structural=True, typed_like=(1,))
def sequence_insert(sequence: Value, tensor: Value, position: Const[int | None] = None) -> list[Value]:
    result = _items(sequence).copy()
    _check_types([*sequence[:1], tensor])
    result.insert(len(sequence) if position is None else _place(position, sequence, spare=1), tensor)
    return result


@op("SequenceErase", since=11, structural=True)
def sequence_erase(sequence: Value, position: Const[int | None] = None) -> list[Value]:
    position = _place(-1 if position is None else position, sequence)
    return sequence[:position] + sequence[position + 1 :]


@op("ConcatFromSequence", since=11, structural=True)
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Value:
    if not _items(sequence):
        raise ValueError("the sequence is empty")
    return join(sequence, axis, bool(new_axis))


@op("SplitToSequence", since=11, structural=True)
def split_to_sequence(
    x: Value, split: Const[np.ndarray | None] = None, *, axis: int = 0, keepdims: int = 1
) -> list[Value]:
    axis, x = axis_of(axis, x.ndim), for_slicing(x)
    size, lead = x.shape[axis], (slice(None),) * axis
    if split is None or split.ndim == 0 and split == 1:  # torch's `unbind` counts on `keepdims` here, too
        return [x[(*lead, slice(at, at + 1) if keepdims else at, ...)] for at in range(size)]
    parts = split.tolist()
    if split.ndim == 0 and parts > 0:
        parts = [min(parts, size - start) for start in range(0, size, parts)]
    elif split.ndim != 1 or sum(parts) != size or any(part < 0 for part in parts):
        raise ValueError(f"cannot split {size} into {parts}")
    return [x[(*lead, slice(*ends))] for ends in itertools.pairwise(itertools.accumulate(parts, initial=0))]


@op("Optional", since=15, structural=True)
def optional(value: Value = None, *, type: Any = None) -> Value:
    return value


@op("OptionalHasElement", since=15, structural=True, typed_like=(None,), halves="any")
def optional_has_element(value: Value = None) -> np.ndarray:
    return np.array(value is not None)


@op("OptionalGetElement", since=15, structural=True, halves="moved")
def optional_get_element(value: Value) -> Value:
    if value is None:
        raise ValueError("the optional is empty")
    return value
