"""Element-wise operations that work on Tensors, on numpy arrays, and on the values that the compiled path traces.

An op that is written with these and with Python's operators means the same on every path. Each primitive has a Tensor
function, a numpy function and, under its name, a spelling in engine/cpu/codegen.py.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from tinygrad import Tensor

from ...core.graph import Value

Function = Callable[..., Value]
ON_TENSORS: dict[str, Function] = {  # each primitive's Tensor function
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Less": operator.lt,
    "Greater": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.invert,
    "BitwiseNot": operator.invert,
    "ShiftLeft": operator.lshift,
    "ShiftRight": operator.rshift,
}


def _operator(name: str, reflected: bool = False) -> Callable[[Traced, Value], Value]:
    return lambda self, other: self.apply(name, other, self) if reflected else self.apply(name, self, other)


class Traced:
    """A value of the compiled path, or a padded one on another device. `==` is left as identity, so use `equal`."""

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


def primitive(name: str, tensor: Function, host: Function) -> Function:
    def apply(*operands: Value) -> Value:
        for operand in operands:
            if isinstance(operand, Traced):
                return operand.apply(name, *operands)
        return (tensor if any(isinstance(operand, Tensor) for operand in operands) else host)(*operands)

    ON_TENSORS[name] = tensor
    return apply


def on_both(name: str, function: Function) -> Function:
    return primitive(name, function, function)


where = primitive("Where", Tensor.where, np.where)
equal = primitive("Equal", Tensor.eq, np.equal)
is_nan = primitive("IsNaN", Tensor.isnan, np.isnan)
maximum = primitive("Max", lambda a, b: ((b > a) | b.isnan()).where(b, a), np.maximum)
minimum = primitive("Min", lambda a, b: ((b < a) | b.isnan()).where(b, a), np.minimum)
at_least = on_both("AtLeast", lambda x, low: where(x < low, low, x))
at_most = on_both("AtMost", lambda x, high: where(x > high, high, x))
multiply_add = on_both("MulAdd", lambda a, b, c: a * b + c)  # a kernel may round only once
