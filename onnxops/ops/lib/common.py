"""Helpers that several families of ops share."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Container, Sequence

import numpy as np

from ...parse.dtypes import FLOAT32, HALVES
from ...parse.graph import Value
from ...tensors.builder import Builder
from ...tensors.protocol import is_tensor
from .primitives import cast, dtype_of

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


def _holds(value: object, dtypes: Container[np.dtype]) -> bool:
    return is_tensor(value) and dtype_of(value) in dtypes


def in_float32(function: _F) -> _F:
    """Computes an op on half-precision values in float32, and rounds its results to the first input's type."""

    @functools.wraps(function)
    def widened(*args: Value, **attrs: object) -> Value:
        result = function(*(cast(arg, FLOAT32) if _holds(arg, HALVES) else arg for arg in args), **attrs)
        first = args[isinstance(args[0], Builder)]
        if not _holds(first, HALVES):
            return result

        def narrow(value: Value) -> Value:
            return cast(value, dtype_of(first)) if _holds(value, [FLOAT32]) else value

        return tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)

    return typing.cast(_F, widened)
