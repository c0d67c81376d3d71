"""Expressions: how one element of a result is computed. They are data, which passes inspect and codegen.py prints.

An `op` is one of the primitives of ops/, such as "Add" or "Exp", or one of these:

    load    an element of `view`; an argument moves the read by that many elements
    number  `value`, which stands in the code
    size    `value`, a Dim, which the code is given at run time
    result  in an epilogue, the element that the kernel has just computed
    cast    its argument, converted to `dtype`
    check   its first argument. If the third is true the call fails, and reports the second with the reason in `value`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ...parse.dtypes import BOOL, FLOAT32, INT32, INT64
from ...parse.graph import Node
from ...shapes.symbols import Dim, Sym
from ...system.records import record
from ...tensors.symbolic import Traced
from .views import View

_PREDICATES = {"Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual", "IsNaN"}


@record()
class Check:
    """`message` is formatted with the value that failed, and then with `sizes`."""

    node: Node
    message: str
    sizes: tuple[Dim, ...] = ()


@dataclass(eq=False)
class Expr(Traced):
    """It is never changed, but a frozen dataclass is slow to make."""

    op: str
    dtype: np.dtype
    args: tuple[Expr, ...] = ()
    view: View | None = None
    value: Dim | float | Check | None = None
    _below: list[Expr] | None = field(default=None, init=False, repr=False)  # its other parts

    def apply(self, op: str, *operands: Expr | Dim | float) -> Expr:
        """A Python number or a Sym takes the type of the other operands."""
        if op == "Quantized":  # of a float, a zero point in the result's type, and that type's bounds
            args = tuple(as_expr(operand, INT32) for operand in operands)
            return Expr(op, args[1].dtype, args)
        typed = [operand for operand in operands[op == "Where" :] if isinstance(operand, Expr)]
        if len({operand.dtype for operand in typed}) != 1:
            raise TypeError(f"the operands of {op} must have one type")
        dtype = typed[0].dtype
        return Expr(op, BOOL if op in _PREDICATES else dtype, tuple(as_expr(operand, dtype) for operand in operands))

    def cast(self, dtype: np.dtype) -> Expr:
        return self if dtype == self.dtype else Expr("cast", dtype, (self,))

    def checked_for(self, wrong: Expr, failed: Expr, check: Check) -> Expr:
        return Expr("check", self.dtype, (self, wrong, failed), value=check)

    def parts(self) -> list[Expr]:
        """Itself and all that it is made from, once each, arguments first."""
        if self._below is None:
            self._below = list(self._add_parts({}))[:-1]  # with itself, it would be a cycle
        return [*self._below, self]

    def _add_parts(self, seen: dict[Expr, None]) -> dict[Expr, None]:
        """A recursive closure would be a cycle too, and the collector is off while a model compiles."""
        for arg in self.args:
            if arg not in seen:
                arg._add_parts(seen)
        seen[self] = None
        return seen

    def substitute(self, change: Callable[[Expr], Expr | None]) -> Expr:
        """Replaces each part for which `change` returns one. That sees the old parts, and its results get the new
        arguments in place of the old."""
        done: dict[Expr, Expr] = {}
        for part in self.parts():
            new = change(part) or part
            if not new.args:
                done[part] = done.get(new, new)
                continue
            args = tuple([done.get(arg, arg) for arg in new.args])
            done[part] = done.get(new) or (
                new if args == new.args else Expr(new.op, new.dtype, args, new.view, new.value)
            )
        return done[self]

    def views(self) -> list[View]:
        return [part.view for part in self.parts() if part.view]


RESULT = Expr("result", FLOAT32)


def load(view: View, shift: Expr | None = None) -> Expr:
    return Expr("load", view.dtype, (shift,) if shift else (), view)


def size(value: Dim) -> Expr:
    """Even a plain int stays out of the code, so that layers of different sizes share one function."""
    return Expr("size", INT64, value=value)


def as_expr(operand: Expr | Dim | float, dtype: np.dtype) -> Expr:
    if isinstance(operand, Expr):
        return operand
    return size(operand).cast(dtype) if isinstance(operand, Sym) else Expr("number", dtype, value=operand)
