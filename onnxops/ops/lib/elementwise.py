"""Registers element-wise ops, so that each takes one line: its name, its Tensor function and its numpy one."""
from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...core.graph import Value
from ...core.registry import host_op, op
from ..shape import broadcast_shapes
from .common import axis_of, in_float32

Function = Callable[..., Value]


def check_operands(*xs: Value) -> None:
    if any(x.dtype != xs[0].dtype for x in xs):
        raise TypeError("the inputs differ in type")
    broadcast_shapes(*(x.shape for x in xs))


def aligned(a: Value, b: Value, broadcast: int, axis: int | None) -> Value:
    """`b` as numpy would need it. Before opset 7, `axis` says where its dims start among those of `a`."""
    if not broadcast or axis is None or not b.ndim:
        return b
    return b.reshape((*b.shape, *(1,) * (a.ndim - axis_of(axis, a.ndim) - b.ndim)))


def _register(name: str, wrap: Callable[[Function], Function], tensor: Function, host: Function | None) -> None:
    op(name)(wrap(in_float32(tensor)))
    if host:
        host_op(name)(wrap(host))


def unary(name: str, tensor: Function, host: Function | None = None) -> None:
    def wrap(function: Function) -> Function:
        def form(x: Value, *, consumed_inputs: Any = None) -> Value:
            return function(x)
        return form
    _register(name, wrap, tensor, host)


def binary(name: str, tensor: Function, host: Function, same_types: bool = True) -> None:
    def wrap(function: Function) -> Function:
        def form(a: Value, b: Value, *, broadcast: int = 0, axis: int | None = None,
                 consumed_inputs: Any = None) -> Value:
            b = aligned(a, b, broadcast, axis)
            if same_types:
                check_operands(a, b)
            else:
                broadcast_shapes(a.shape, b.shape)
            return function(a, b)
        return form
    _register(name, wrap, tensor, host)


def variadic(name: str, tensor: Function, host: Function) -> None:
    def wrap(function: Function) -> Function:
        def form(first: Value, *others: Value, consumed_inputs: Any = None) -> Value:
            check_operands(first, *others)
            return function(first, *others)
        return form
    _register(name, wrap, tensor, host)
