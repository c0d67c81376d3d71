"""Recognises the expressions that runtime/kernels/requantize.c computes, and gives each a step of its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..parse.dtypes import FLOAT32, INT8, INT32, UINT8
from ..shapes.symbols import Dim, same
from .trace.emitter import Emitter
from .trace.expr import RESULT, Expr, load
from .trace.steps import Field, Map
from .trace.views import View

BYTES = (INT8, UINT8)
ENTRIES = 256  # of a table


@dataclass(frozen=True)
class Operand:
    """Floats, or with a `scale` bytes that stand for them."""

    data: View
    scale: View | None = None
    zero: View | None = None


@dataclass
class Requantization:
    """Its fields are those of `Arguments` in requantize.c. With no `operands`, it starts from integer sums."""

    sums: Expr | None = None
    offsets: View | None = None
    scales: View | None = None
    biases: View | None = None
    operands: list[Operand] = field(default_factory=list)
    multiplies: bool = False
    relu: bool = False
    low: View | None = None
    high: View | None = None
    step: View | None = None
    zero: View | None = None
    table: View | None = None

    @property
    def function(self) -> str:
        return f"map_{'sums' if self.sums else 'values' if self.zero else 'bytes'}_to_bytes"

    def arguments(self, out: View, strides: Callable[[View], tuple[Dim, Dim]]) -> list[Field] | None:
        """`strides` gives those of a view's rows and columns. None if the function cannot walk some view."""
        one_scale = bool(self.scales and _is_single(self.scales))
        by_column = list(filter(None, [self.offsets, self.biases, None if one_scale else self.scales]))
        matrices = [out, *(operand.data for operand in self.operands)]
        if self.sums and self.sums.view or not all(same(strides(view)[0], 0) for view in by_column):
            return None
        if not all(same(strides(view)[1], 1) for view in matrices + by_column):
            return None
        operands = [[x.data, strides(x.data)[0], x.data.dtype == INT8, x.scale, x.zero] for x in self.operands]
        return [
            [self.offsets, self.scales, self.biases, one_scale],
            [*operands, *[[0] * 5] * (2 - len(operands))],
            self.multiplies,
            [self.relu, self.low, self.high],
            [self.step, self.zero, bool(self.zero and self.zero.dtype == INT8), self.table],
            [out, strides(out)[0]],
        ]


def _loaded(expr: Expr) -> View | None:
    """The view that `expr` reads in order, just as it is stored."""
    return expr.view if expr.view and not expr.args and expr.view.buffer.dtype == expr.dtype else None


def _is_single(view: View) -> bool:
    return all(same(step, 0) for step in view.steps)


def _peeled(expr: Expr, op: str, single: bool = True) -> tuple[Expr, View | None]:
    """The operands of `expr`, if it applies `op` with a view. Otherwise it stays as it is."""
    view = _loaded(expr.args[1]) if expr.op == op else None
    return (expr.args[0], view) if view and (_is_single(view) or not single) else (expr, None)


def _index_of_table(expr: Expr) -> Expr | None:
    """The byte by which `expr` picks from a whole table."""
    if not (
        expr.view and expr.args and _is_single(expr.view) and same(expr.view.buffer.size - expr.view.offset, ENTRIES)
    ):
        return None
    (index,) = expr.args
    if index.op != "cast" or (byte := index.args[0]).dtype != UINT8:
        return None
    return byte.args[0] if byte.op == "cast" and byte.args[0].dtype == INT8 else byte


def _operand(expr: Expr) -> Operand | None:
    if view := _loaded(expr):
        return Operand(view)
    expr, scale = _peeled(expr, "Mul")
    expr, zero = _peeled(expr, "Sub")
    view = _loaded(expr.args[0]) if scale and expr.op == "cast" else None
    return Operand(view, scale, zero) if view and view.dtype in BYTES else None


def _from_floats(expr: Expr, found: Requantization) -> Requantization | None:
    for terms in [expr], expr.args if expr.op in ("Add", "Mul") else [expr]:
        if len(operands := list(filter(None, map(_operand, terms)))) == len(terms):
            return replace(found, operands=operands, multiplies=expr.op == "Mul")
    expr, found.biases = _peeled(expr, "Add", single=False)
    expr, found.scales = _peeled(expr, "Mul", single=False)
    if not found.scales or expr.op != "cast" or expr.args[0].dtype != INT32:
        return None
    found.sums, found.offsets = _peeled(expr.args[0], "Add", single=False)
    return found if _loaded(found.sums) or (found.sums.op, found.sums.args) == ("Bits", (RESULT,)) else None


def recognised(expr: Expr) -> Requantization | None:
    """Takes the steps off `expr`, from the last to the first."""
    if expr.dtype not in BYTES:
        return None
    found = Requantization()
    if index := _index_of_table(expr):
        found.table, expr = expr.view, index
        if view := _loaded(expr):
            return replace(found, operands=[Operand(view)])
    if expr.op != "Quantized" or not (zero := _loaded(expr.args[1])) or not _is_single(zero):
        return None
    found.zero = zero
    expr, found.step = _peeled(expr.args[0], "Div")
    expr, found.high = _peeled(expr, "AtMost")
    expr, found.low = _peeled(expr, "AtLeast")
    found.relu = expr.op == "Relu"
    return _from_floats(expr.args[0] if found.relu else expr, found)


def integer_source(expr: Expr) -> View | None:
    """If `expr` is recognised and reads sums or bytes, their view."""
    if not (found := recognised(expr)):
        return None
    views = [found.sums.view] if found.sums else [operand.data for operand in found.operands]
    return next((view for view in views if view and view.dtype != FLOAT32), None)


def separate(t: Emitter, step: Map) -> list[Map]:
    """Moves each such part of `step` into an earlier step. Bytes cost little to store and to read again."""
    steps = []
    while not recognised(step.expr):
        sources = ((part, integer_source(part)) for part in reversed(step.expr.parts()))
        part, source = next((pair for pair in sources if pair[1]), (None, None))
        if not part or not source:
            break
        steps.append(Map(out := t.new(source.shape, part.dtype, source.memory_order()), part, list(step.nodes)))
        step.expr = step.expr.substitute({part: load(out)}.get)
    return steps
