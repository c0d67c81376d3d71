"""The primitives on values whose sizes may be symbols: the compiler's views, and padded Tensors on other devices.

The larger primitives apply an op, for which the compiler has a lowering and a padded value has a rule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..parse.dtypes import NATIVE
from ..parse.graph import Value
from ..primitives.protocol import Declined, Function, Kind, register


def _operator(name: str, reflected: bool = False) -> Callable[[Traced, Value], Value]:
    return lambda self, other: self.apply(name, other, self) if reflected else self.apply(name, self, other)


class Traced:
    """The base of such values. `==` is left as identity, so use `equal`."""

    dtype: np.dtype

    def apply(self, op: str, *operands: Value) -> Value:
        raise NotImplementedError

    def cast(self, dtype: np.dtype) -> Value:
        raise NotImplementedError

    if TYPE_CHECKING:  # a whole value also has `shape`, the shape methods, `checked`, and the `emitter` that traces it

        def __getattr__(self, name: str) -> Value: ...

    def __neg__(self) -> Value:
        return self.apply("Neg", self)

    def __invert__(self) -> Value:
        return self.apply("Not" if self.dtype.kind == "b" else "BitwiseNot", self)

    __add__, __sub__, __mul__, __truediv__, __mod__ = map(_operator, ("Add", "Sub", "Mul", "Div", "Modulo"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("Add", "Sub", "Mul", "Div"))
    __and__, __or__, __xor__ = map(_operator, ("And", "Or", "Xor"))
    __lshift__, __rshift__ = map(_operator, ("ShiftLeft", "ShiftRight"))
    __lt__, __gt__, __le__, __ge__ = map(_operator, ("Less", "Greater", "LessOrEqual", "GreaterOrEqual"))


class Symbolic(Kind):
    types = (Traced,)
    priority = 2  # a padded value holds a Tensor

    def dtype(self, x: Traced) -> np.dtype:
        return x.dtype

    def constant(self, array: np.ndarray, beside: Traced) -> Value:
        return beside.emitter.literal(array)

    def positions(self, shape: Sequence[int], axis: int, beside: Traced) -> Value:
        return beside.emitter.positions(shape, axis)

    def checked(self, x: Traced, is_wrong: Function, message: str, *sizes: int) -> Value:
        return x.checked(is_wrong(x), message, *sizes)

    def keep(self, x: Traced) -> None:
        x.emitter.keep(x)

    def apply(self, name: str, *operands: Value) -> Value:
        return next(x for x in operands if isinstance(x, Traced)).apply(name, *operands)

    def cast(self, x: Traced, dtype: np.dtype) -> Value:
        if dtype not in NATIVE:
            raise Declined
        return x.cast(dtype)

    def unfold(self, x: Traced, axis: int, size: int, step: int) -> Value:
        return x.unfold(axis, size, step)

    def take(self, x: Traced, indices: Value, axis: int) -> Value:
        return x.emitter.Gather(x, indices, axis=axis)

    def take_along(self, x: Traced, indices: Value, axis: int) -> Value:
        shape = [indices.shape[axis] if a == axis else size for a, size in enumerate(x.shape)]
        return x.emitter.GatherElements(x, indices.expand(shape), axis=axis)

    def matmul(self, a: Value, b: Value) -> Value:
        return (a if isinstance(a, Traced) else b).emitter.MatMul(a, b)


register(Symbolic())
