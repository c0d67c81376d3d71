"""Helpers that several families of ops share."""

from __future__ import annotations

import functools
import typing
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ...parse.graph import Node, Value
from ...primitives.builder import Builder
from ...primitives.conversions import element_type, narrowed, widened
from .primitives import dtype_of

_TABLES: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()
_T = typing.TypeVar("_T")
_F = typing.TypeVar("_F", bound=Callable[..., Value])


def axis_of(axis: int, rank: int) -> int:
    """`axis` counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return int(axis) % rank


def axes_of(axes: Sequence[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    if len(set(result)) < len(result):
        raise ValueError(f"axes {list(axes)} name an axis twice")
    return result


def like(number: ArrayLike, value: Value) -> np.ndarray:
    """`number` as a constant of `value`'s dtype."""
    return np.array(number, dtype_of(value))


def in_range(b: Builder, indices: Value, size: Value, what: str) -> Value:
    """`indices`, checked to lie in [0, size), for an op in which none counts from the end."""
    return b.InRange(indices, size, domain="onnxops", what=what)


def check_shape(name: str, value: Value, *shapes: Sequence[object]) -> None:
    """Raises unless `value` is omitted or has one of `shapes`, in which None stands for any size.

    The standard ops in a composite broadcast, and would find an answer for inputs that do not belong together.
    """

    def fits(shape: Sequence[object]) -> bool:
        return value.ndim == len(shape) and all(want is None or size == want for size, want in zip(value.shape, shape))

    if value is not None and not any(map(fits, shapes)):
        wanted = (f"[{', '.join('?' if size is None else str(size) for size in shape)}]" for shape in shapes)
        raise ValueError(f"{name} must have shape {' or '.join(dict.fromkeys(wanted))}, and has {list(value.shape)}")


def check_choice(name: str, value: object, known: Container[Any]) -> None:
    if value not in known:
        raise ValueError(f"{name} {value!r} is unknown")


def once(node: Node, build: Callable[[], _T]) -> _T:
    """A table that an op builds from its attributes, kept for as long as the node lives."""
    if node not in _TABLES:
        _TABLES[node] = build()
    return _TABLES[node]


def in_float32(function: _F) -> _F:
    """Computes an op on half-precision values in float32, and rounds its results to the first input's type."""

    @functools.wraps(function)
    def in_wider_type(*args: Value, **attrs: object) -> Value:
        result, dtype = function(*map(widened, args), **attrs), element_type(args[isinstance(args[0], Builder)])
        return tuple(narrowed(x, dtype) for x in result) if isinstance(result, tuple) else narrowed(result, dtype)

    return typing.cast(_F, in_wider_type)
