"""Registers element-wise ops, so that each takes one line. Halves are computed in float32, and then rounded."""

from __future__ import annotations

from typing import Any

from ...parse.dtypes import is_float
from ...parse.graph import Value
from ...primitives.protocol import Function
from ...registry import op
from ...shapes.equations import Rule
from ...shapes.rules import elementwise, same_shape
from ..shape import broadcast_shapes
from .common import axis_of, in_float32
from .elementwise import primitive
from .primitives import dtype_of


def check_operands(*xs: Value) -> None:
    if any(dtype_of(x) != dtype_of(xs[0]) for x in xs):
        raise TypeError("the inputs differ in type")
    broadcast_shapes(*(x.shape for x in xs))


def aligned(a: Value, b: Value, broadcast: int, axis: int | None) -> Value:
    """`b` as numpy would need it. Before opset 7, `axis` says where its dims start among those of `a`."""
    if not broadcast or axis is None or not b.ndim:
        return b
    return b.reshape((*b.shape, *(1,) * (a.ndim - axis_of(axis, a.ndim) - b.ndim)))


def unary(name: str, function: Function, **traits: Any) -> Function:
    """Returns `function`, for other ops to use."""
    op(name, shape=same_shape, **traits)(in_float32(lambda x: function(x)))
    return function


def on_floats(name: str) -> Function:
    """A unary op that is a primitive of its own."""
    function = primitive(name)

    def checked(x: Value) -> Value:
        if not is_float(dtype_of(x)):
            raise TypeError("the input must hold floats")
        return function(x)

    return unary(name, checked)


def binary(
    name: str, function: Function, same_types: bool = True, shape: Rule = elementwise, **traits: Any
) -> Function:
    """Returns the op's own function, which takes the attributes of old opsets."""

    @op(name, shape=shape, **traits)
    def form(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        b = aligned(a, b, broadcast, axis)
        if same_types:
            check_operands(a, b)
        else:
            broadcast_shapes(a.shape, b.shape)
        return in_wider_type(a, b)

    in_wider_type = in_float32(function)
    return form


def variadic(name: str, function: Function) -> None:
    @op(name, shape=elementwise)
    def form(first: Value, *others: Value) -> Value:
        check_operands(first, *others)
        return in_wider_type(first, *others)

    in_wider_type = in_float32(function)
