"""A model whose weights were cast to another float type, as by `module.half()`. The rest of its floats follow them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ..ops.lib.primitives import cast, dtype_of
from ..parse import dtypes
from ..parse.graph import Node, Value, leaves
from ..primitives.protocol import is_tensor, kind_of
from ..registry import Operators
from ..walk import Observer

Retyped = Mapping[np.dtype, np.dtype]  # from each declared float type that has changed, to the new one


class Retyper(Observer):
    """Casts the tensors that nodes make, and the arrays that meet them. Shape arithmetic keeps its precision."""

    def __init__(self, operators: Operators, retyped: Retyped) -> None:
        self._operators, self._retyped = operators, retyped

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        op = self._operators[node]
        if not kind_of(*leaves(list(args))).differentiable:
            return args
        return [x if op.const(at) or at and op.passes_consts else self.follow(x) for at, x in enumerate(args)]

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        return [self.follow(x) if kind_of(x).differentiable else x for x in results]

    def follow(self, value: Value) -> Value:
        if isinstance(value, list):
            return list(map(self.follow, value))
        if not is_tensor(value) or (dtype := self._retyped.get(dtype_of(value))) is None:
            return value
        return saturated(value, dtype) if isinstance(value, np.ndarray) else cast(value, dtype)


def saturated(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """A constant in a float type that stands for its own. A mask's fill stays finite, as 0 times it must be 0."""
    wide, largest = array.astype(np.float64), float(dtypes.info(dtype).max)
    return np.where(np.isinf(wide), wide, wide.clip(-largest, largest)).astype(dtype)
