"""Pow. The exponents that models use most are a few products and roots."""

from __future__ import annotations

import math
from collections.abc import Callable

from ...ops import math as ops
from ...ops.lib.common import in_float32
from ...ops.lib.elementwise import equal, where
from ...parse.dtypes import is_float
from ...parse.graph import Value
from ..trace.tracer import Tracer, lowers
from ..trace.views import View


def _root(x: View) -> View:
    return where(equal(x, -math.inf), math.inf, ops.sqrt(x) + 0)  # pow has no NaN there, and no -0


_SHORT: dict[float, Callable[[View], View]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    4: lambda x: (square := x * x) * square,
    -1: lambda x: 1 / x,
    0.5: _root,
    0.75: lambda x: (root := _root(x)) * ops.sqrt(root),
}


@lowers(ops.power)
@in_float32
def power(t: Tracer, x: View, y: View, *, broadcast: int, axis: int | None) -> Value:
    exponent = t.peek(y) if is_float(x.dtype) and y.size == 1 and y.ndim <= x.ndim else None
    short = None if exponent is None else _SHORT.get(exponent.item())
    return short(x) if short else NotImplemented
