"""The element-wise primitives. Each kind of tensor implements them by name, in `Kind.apply`."""

from __future__ import annotations

import math

from ...parse.graph import Value
from ...primitives.protocol import Function, is_tensor, kind_of

NAMES: list[str] = []
# The primitives that are defined by others. A kind needs its own version only if that is quicker.
DERIVED: dict[str, Function] = {}


def primitive(name: str, definition: Function | None = None) -> Function:
    def apply(*operands: Value) -> Value:
        return kind_of(*operands).apply(name, *operands)

    NAMES.append(name)
    if definition:
        DERIVED[name] = definition
    return apply


def _or_nan(mask: Value, x: Value) -> Value:
    """`x` may be a Python number."""
    return mask | (is_nan(x) if is_tensor(x) else math.isnan(x))


where = primitive("Where")
equal = primitive("Equal")
is_nan = primitive("IsNaN")
maximum = primitive("Max", lambda a, b: where(_or_nan(b > a, b), b, a))
minimum = primitive("Min", lambda a, b: where(_or_nan(b < a, b), b, a))
at_least = primitive("AtLeast", lambda x, low: where(x < low, low, x))
at_most = primitive("AtMost", lambda x, high: where(x > high, high, x))
multiply_add = primitive("MulAdd", lambda a, b, c: a * b + c)  # a kernel may round only once
