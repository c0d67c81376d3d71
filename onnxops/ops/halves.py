"""The nodes that precision/halves.py adds to a graph. They take tensors, sequences and optionals."""

from __future__ import annotations

from ..parse import dtypes
from ..parse.graph import Value
from ..registry import op
from ..tensors.conversions import element_type, narrowed, widened
from .cast import convert


@op("Widen", domain="onnxops")
def widen_halves(x: Value) -> Value:
    return widened(x)


@op("Narrow", domain="onnxops")
def narrow(x: Value, like: Value = None, *, to: int = 0) -> Value:
    """Rounds float32 to the half-precision type that `to` names, or else that `like` has."""
    return narrowed(x, dtypes.from_code(to) if to else element_type(like))


@op("Recast", domain="onnxops")
def recast(x: Value, like: Value, *, rounds_to: int) -> Value:
    """Rounds `x` to a half-precision type unless `like` has that type, and gives float32."""
    dtype = dtypes.from_code(rounds_to)
    return x if element_type(like) == dtype else widened(convert(x, dtype))
