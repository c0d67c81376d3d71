"""A Slice whose bounds, or whose input's dims, are measured as the plan runs."""

from __future__ import annotations

from dataclasses import replace

from ...ops import shape as ops
from ...ops.lib.common import axes_of
from ...parse.dtypes import INT64
from ...parse.graph import Value
from ...shapes.size_program import Opcode
from ...shapes.symbols import INT32_MAX, Dim, Sym, ceil_div, fits, hint, level, linear, maximum, minimum, same
from ..trace.expr import load, size
from ..trace.steps import Measure
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .sequence import is_tensor


@lowers(ops.slice_, raw=True)
def slice_(t: Tracer, x: Value, starts: Value, ends: Value, axes: Value, steps: Value) -> Value:
    computed = any(isinstance(bound, View) and not t.is_as_given(bound) for bound in (starts, ends))
    if not (computed or t.measures) or not t.stage.measures or t.program.caches and not t.depth:
        return NotImplemented
    if not is_tensor(x) or any(not is_tensor(v) or v.dtype.kind != "i" for v in (starts, ends, axes, steps) if v):
        return NotImplemented
    before = len(t.steps), len(t.symbols.assumptions)
    firsts, lasts = (t.read(bound, measuring=True).ravel().tolist() for bound in (starts, ends))
    measures = t.steps[before[0] :]
    chosen = axes_of(range(len(firsts)) if axes is None else t.read(axes).ravel().tolist(), x.ndim)
    if not any(map(level, [*firsts, *lasts, *(x.shape[axis] for axis in chosen)])):
        return NotImplemented
    strides = [1] * len(firsts) if steps is None else t.read(steps, symbolic=False).ravel().tolist()
    if not all(0 < abs(step) <= INT32_MAX for step in strides):
        return NotImplemented
    x = t.view(x)
    for axis, start, end, step in zip(chosen, firsts, lasts, strides, strict=True):
        x = x.narrow(axis, *_piece(t, x.shape[axis], start, end, step), step)
    if len(measures) == 1 and len(t.symbols.assumptions) == before[1]:
        return _without_measure(t, x, measures[0]) or x  # type: ignore[arg-type]
    return x


def _piece(t: Tracer, count: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """Where a slice of `count` elements starts, and how many it takes."""
    width = end - start
    if t.symbols.speculates and step == 1 and level(start) and same(width, 1) and hint(start) >= 0:
        if t.symbols.assume(count - end) and t.symbols.assume(start):  # exporters index so, and stay inside
            return start, 1
    if isinstance(end, int) and end >= INT32_MAX and fits(count, 0, end):
        end = count
    low, high = (0, count) if step > 0 else (-1, count - 1)
    start, end = (bound + count * minimum(maximum(-bound, 0), 1) for bound in (start, end))
    start, end = minimum(maximum(start, 0), high), minimum(maximum(end, low), high)
    taken = ceil_div(maximum(end - start if step > 0 else start - end, 0), abs(step))
    # Kernels are chosen by the made-up length, and a loop guesses by it, so it must not be 0 by chance.
    usual = max(hint(taken), 2, 0 if t.depth else hint(count) // 2)
    if not level(width) and 0 < hint(width) < INT32_MAX:
        usual = hint(ceil_div(hint(width), abs(step)))
    if isinstance(taken, Sym) and taken.level and taken.hint != usual:
        taken = t.symbols.atom(Opcode.ADD, taken, 0, usual, signed=False)
    return start, taken


def _without_measure(t: Tracer, x: View, measure: Measure) -> View | None:
    """A slice that only moves is a read at an offset, which fuses, and lets a loop's trips be batched."""
    if any(level(dim) >= measure.level for dim in x.shape) or not (line := linear(x.offset, measure.level)):
        return None
    t.steps.remove(measure)
    t.required.remove(measure.done)
    shift = load(measure.source.expand(x.shape)).cast(INT64) * size(line[1])
    return t.shifted(replace(x, offset=line[0]), shift)
