"""What a trace is made of: element-wise maps, whose C we generate, and calls of kernels."""
from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT32
from ...core.graph import Node
from ..cpu.native import Unit
from .views import View


@dataclass(frozen=True, eq=False)
class Expr:
    """One element's value. `code` is C with {0}, {1}... for `args`; with a `view`, it is read from there instead,
    and an argument moves the read by that many elements."""
    code: str
    dtype: np.dtype
    args: tuple[Expr, ...] = ()
    view: View | None = None
    check: Check | None = None

    def parts(self) -> list[Expr]:
        """Itself and all that it is made from, once each, arguments first."""
        seen: dict[Expr, None] = {}

        def visit(expr: Expr) -> None:
            if expr not in seen:
                for arg in expr.args:
                    visit(arg)
                seen[expr] = None
        visit(self)
        return list(seen)

    def rewrite(self, change: Callable[[Expr], Expr | None]) -> Expr | None:
        """Passes each part, rebuilt on its changed arguments, through `change`. None if that refuses one."""
        done: dict[Expr, Expr] = {}
        for part in self.parts():
            args = tuple(done[arg] for arg in part.args)
            changed = change(part if args == part.args else replace(part, args=args))
            if changed is None:
                return None
            done[part] = changed
        return done[self]

    def views(self) -> list[View]:
        return [part.view for part in self.parts() if part.view]


@dataclass(frozen=True)
class Check:
    """Stops the run with `message` if `failed`, C over the same arguments as its Expr, holds for any element."""
    failed: str
    message: str
    node: Node


def load(view: View, shift: Expr | None = None) -> Expr:
    return Expr("", view.dtype, (shift,) if shift else (), view)


AT_LEAST, AT_MOST = "{0} < {1} ? {1} : {0}", "{0} > {1} ? {1} : {0}"  # Clip's codes, which kernels can take over
RESULT = Expr("block[c]", FLOAT32)  # in an epilogue, the element that the kernel has just computed


@dataclass(eq=False)
class Map:
    """Fills `out` from `expr`, whose views all have its shape."""
    out: View
    expr: Expr
    nodes: list[Node]

    @property
    def reads(self) -> list[View]:
        return self.expr.views()

    @property
    def writes(self) -> list[View]:
        return [self.out]


@dataclass(eq=False)
class Output:
    """A float32 result that can absorb the element-wise work after it: C's `Output`. Its last axis is the columns
    and the others are the rows, which have one stride unless the kernel is `strided`."""
    view: View
    fused: bool = False  # the kernel applies `bias`, `residual`, `relu` and the bounds itself, before the epilogue
    strided: bool = False
    staged: bool = False  # the kernel leaves each block in scratch, and the epilogue stores it in `view`, in any dtype
    bias: View | None = None
    residual: View | None = None
    relu: bool = False
    low: View | None = None
    high: View | None = None
    epilogue: Expr = RESULT

    @property
    def reads(self) -> list[View]:
        return [view for view in (self.bias, self.residual, self.low, self.high) if view] + self.epilogue.views()


@dataclass(frozen=True, eq=False)
class Strided:
    """As an argument: a view's address, then its strides."""
    view: View


@dataclass(eq=False)
class Call:
    """`args` are the fields of the kernel's struct, in order: Dims, floats (as doubles), Views and None (as
    pointers), `Strided`s, `Output`s, and lists of these."""
    unit: Unit
    name: str
    args: dict[str, Any]
    results: list[View]  # the Views among `args` that it writes
    nodes: list[Node]
    flops: Any = 0
    faults: dict[int, str] = field(default_factory=dict)  # what each value of `team->fault` means

    def fields(self) -> Iterator[Any]:
        pending = list(self.args.values())[::-1]
        while pending:
            arg = pending.pop()
            if isinstance(arg, list | tuple):
                pending += reversed(arg)
            else:
                yield arg

    @property
    def output(self) -> Output | None:
        return self.args.get("out") if isinstance(self.args.get("out"), Output) else None

    @property
    def reads(self) -> list[View]:
        views = [view for arg in self.fields() for view in (
            arg.reads if isinstance(arg, Output) else [arg.view] if isinstance(arg, Strided) else [arg])]
        return [view for view in views if isinstance(view, View) and view not in self.results]

    @property
    def writes(self) -> list[View]:
        return self.results + ([self.output.view] if self.output else [])


Step = Map | Call


def row_stride(view: View) -> Any:
    """The one stride between the rows of `view`, whose columns are adjacent; None if it is no such matrix."""
    rows = replace(view, shape=view.shape[:-1], strides=view.strides[:-1]).runs()
    if len(rows) > 1 or not view.unit(-1):
        return None
    return rows[0][1] if rows else 0
