"""Moves a value of any kind between half precision and float32, for the graphs that halves.py makes."""

from __future__ import annotations

import numpy as np

from ..parse import dtypes
from ..parse.graph import Value
from .protocol import is_tensor, kind_of


def element_type(value: Value) -> np.dtype | None:
    """A sequence has the type of its items. None for an empty one, a map, or an empty optional."""
    if isinstance(value, list):
        return element_type(value[0]) if value else None
    return kind_of(value).dtype(value) if is_tensor(value) else None


def widened(value: Value) -> Value:
    """`value` in float32, if it holds halves."""
    return _converted(value, dtypes.FLOAT32) if element_type(value) in dtypes.HALVES else value


def narrowed(value: Value, dtype: np.dtype | None) -> Value:
    """`value` rounded to `dtype`, if it holds float32 and that is a half-precision type."""
    rounds = dtype in dtypes.HALVES and element_type(value) == dtypes.FLOAT32
    return _converted(value, dtype) if rounds else value  # type: ignore[arg-type]


def _converted(value: Value, dtype: np.dtype) -> Value:
    if isinstance(value, list):
        return [_converted(item, dtype) for item in value]
    with np.errstate(over="ignore"):
        return kind_of(value).cast(value, dtype)
