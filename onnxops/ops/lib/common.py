"""Helpers that several families of ops share."""
from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from tinygrad import Tensor, dtypes

_F = TypeVar("_F", bound=Callable[..., Any])
HALVES = (dtypes.float16, dtypes.bfloat16)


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


def in_float32(function: _F) -> _F:
    """Computes an op on half-precision Tensors in float32, and rounds its results to the first input's type."""
    @functools.wraps(function)
    def widened(*args: Any, **attrs: Any) -> Any:
        result = function(*(a.float() if isinstance(a, Tensor) and a.dtype in HALVES else a for a in args), **attrs)
        if args[0].dtype not in HALVES:
            return result

        def narrow(value: Any) -> Any:
            wide = isinstance(value, Tensor) and value.dtype == dtypes.float32
            return value.cast(args[0].dtype) if wide else value
        return tuple(map(narrow, result)) if isinstance(result, tuple) else narrow(result)
    return cast(_F, widened)
