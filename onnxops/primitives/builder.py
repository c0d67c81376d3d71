"""What a composite op is given, to apply other ops with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..parse.dtypes import code_of
from ..parse.graph import NEWEST, Node, Value
from .protocol import kind_of


class Builder:
    """`b.OpName(*inputs, **attrs)` applies an op at the newest opset; `outputs=n` asks for several results.

    An input is a value, None, an array, or an int or a list of ints, which stand for int64. Values have `shape` and
    `ndim`. Their dims may be symbolic: those support + - * // and comparisons, and go wherever an int does.
    The walk's builder runs each op at once, and the compiled path's traces it.
    """

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        raise NotImplementedError

    def cast(self, value: Value, dtype: np.dtype) -> Value:
        """Applies Cast if the type differs, so a constant is folded. An omitted input stays omitted."""
        return value if value is None or kind_of(value).dtype(value) == dtype else self.Cast(value, to=code_of(dtype))

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if not name[0].isupper():
            raise AttributeError(name)
        return functools.partial(self._named, name)

    def _named(self, name: str, *inputs: Value, outputs: int = 1, domain: str = "", **attrs: object) -> Value:
        names = tuple("" if value is None else "input" for value in inputs)
        results = self.build(Node(name, names, ("output",) * outputs, attrs, domain, NEWEST), inputs)
        return results[0] if outputs == 1 else tuple(results[:outputs])
