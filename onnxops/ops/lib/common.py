"""Helpers that several families of ops share."""

from __future__ import annotations

import functools
import typing
from collections.abc import Callable, Container, Sequence

import numpy as np
from numpy.typing import DTypeLike
from tinygrad import Tensor

from ... import tiny
from ...core.builder import Builder
from ...core.dtypes import FLOAT32, HALVES
from ...core.graph import Value
from .primitives import Traced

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


def dtype_of(x: Value) -> np.dtype:
    return tiny.numpy_dtype(x.dtype) if isinstance(x, Tensor) else x.dtype


def cast(x: Value, dtype: DTypeLike) -> Value:
    if isinstance(x, Traced):
        return x.cast(np.dtype(dtype))
    return x.cast(tiny.tiny_dtype(np.dtype(dtype))) if isinstance(x, Tensor) else x.astype(dtype, copy=False)


def stored(x: Value) -> Value:
    """Keeps tinygrad from fusing `x` into its readers, where it would be computed again for each read."""
    return x.contiguous() if isinstance(x, Tensor) else x


def _holds(value: object, dtypes: Container[np.dtype]) -> bool:
    return isinstance(value, Tensor | Traced | np.ndarray | np.generic) and dtype_of(value) in dtypes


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
