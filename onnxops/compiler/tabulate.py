"""Turns a long function of one byte into a table of its 256 values, as for an activation in a quantised model."""

from __future__ import annotations

from dataclasses import replace

from ..parse.dtypes import FLOAT32, INT32, UINT8
from ..shapes.symbols import hint, same
from .codegen import cost
from .requantize import BYTES, ENTRIES, integer_source
from .trace.emitter import Emitter
from .trace.expr import Expr, load
from .trace.steps import Map

MIN_COST = 22  # as `codegen.cost` counts; a shorter function is about as quick as a look-up
MIN_SHUFFLED_COST = 10  # the same, for a table that requantize.c reads
MIN_SIZE = 8 * ENTRIES  # elements, since each call fills the table


def tabulate(t: Emitter, step: Map) -> list[Map]:
    """Has `step` read tables where that is quicker, and returns the steps that fill them. The results are the same."""
    fills: list[Map] = []
    while hint(step.out.size) >= MIN_SIZE and (found := _long_function(step.expr)):
        byte, result = found
        as_it_is = result.dtype == FLOAT32 or _is_shuffled(byte, result)
        table = t.new((ENTRIES,), result.dtype if as_it_is else INT32)  # CPUs gather only whole words
        function = _of_each_byte(t, result, byte)
        fills.append(Map(table, function.cast(table.dtype), list(step.nodes[-1:])))
        entries = replace(table, shape=step.out.shape, strides=(0,) * step.out.ndim)
        entry = load(entries, byte.cast(UINT8).cast(INT32)).cast(result.dtype)
        step.expr = step.expr.substitute({result: entry}.get)
        t.fusions["table"] += 1
    return fills


def _is_shuffled(byte: Expr, result: Expr) -> bool:
    """Whether requantize.c can do the look-up."""
    return result.dtype in BYTES and bool(byte.view and not byte.args or integer_source(byte))


def _long_function(expr: Expr) -> tuple[Expr, Expr] | None:
    """A byte, and a part that is worth a table and depends on nothing else that varies."""
    if cost(expr) < MIN_SHUFFLED_COST or not any(part.dtype in BYTES for part in expr.parts()):
        return None
    sources: dict[Expr, Expr | None] = {}  # that byte, or else the part itself; None for one that never varies
    for part in expr.parts():
        varying = {source for arg in part.args if (source := sources[arg])}
        if part.op == "check" or part.view and (part.args or not all(same(step, 0) for step in part.view.steps)):
            sources[part] = part
        elif len(varying) == 1 and (source := next(iter(varying))).dtype in BYTES:
            sources[part] = source
        else:
            sources[part] = part if varying else None
    functions = [(source, part) for part, source in sources.items() if source and source is not part]
    functions.reverse()  # a later part is a longer function
    shuffled = (pair for pair in functions if _is_shuffled(*pair) and _added_cost(*pair) >= MIN_SHUFFLED_COST)
    gathered = (pair for pair in functions if pair[1].dtype in (*BYTES, FLOAT32) and _added_cost(*pair) >= MIN_COST)
    return next(shuffled, None) or next(gathered, None)


def _added_cost(byte: Expr, result: Expr) -> int:
    return cost(result) - cost(byte)


def _of_each_byte(t: Emitter, result: Expr, byte: Expr) -> Expr:
    """`result`, for each of the byte's values in turn."""
    each = load(t.positions((ENTRIES,), 0)).cast(byte.dtype)

    def change(part: Expr) -> Expr | None:
        if part is byte:
            return each
        return replace(part, view=replace(part.view, shape=(ENTRIES,), strides=(0,))) if part.view else None

    return result.substitute(change)
