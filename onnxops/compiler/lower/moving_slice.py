"""A Slice that moves with a loop's trips, such as x[t : t + 3]. It keeps its shape if it never reaches past an end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...ops import shape as ops
from ...ops.lib.common import axes_of
from ...parse.graph import Value
from ...shapes.symbols import Dim, Sym, fits, same
from ..trace.expr import Expr, load, size
from ..trace.integers import Ints
from ..trace.steps import Map
from ..trace.tracer import NeedsValue, Tracer, lowers
from ..trace.views import POSITIONS, View


@dataclass(frozen=True)
class _Line:
    """An integer that is `first` in the first trip, and grows by `step` in each."""

    first: Dim
    step: Dim = 0


@lowers(ops.slice_, raw=True)
def moving_slice(t: Tracer, x: Value, starts: Value, ends: Value, axes: Value, steps: Value) -> Value:
    if not t.trips or not any(isinstance(bound, View) and not t.is_as_given(bound) for bound in (starts, ends)):
        return NotImplemented
    trip, limit = t.trips
    if not (count := t.as_ints(limit)) or count.array.item() < 1 or steps is not None and (t.read(steps) != 1).any():
        raise NeedsValue
    lines = _Lines(t, trip, count.array.item() - 1)
    shift: Dim = 0
    x, bounds = t.view(x), [lines.of(bound) for bound in (starts, ends)]
    x = t.copy(x) if x.buffer is POSITIONS else x
    chosen = axes_of(range(len(bounds[0])) if axes is None else t.read(axes).ravel().tolist(), x.ndim)
    for axis, start, end in zip(chosen, *bounds, strict=True):
        if same(start.step, 0) and same(end.step, 0):
            x = ops.slice_(x, [start.first], [end.first], [axis])
            continue
        length = end.first - start.first
        inside = (0 <= at <= at + length <= x.shape[axis] for at in lines.extremes(start))
        if not same(start.step, end.step) or not all(inside):
            raise NeedsValue
        x, shift = x.narrow(axis, start.first, length), shift + start.step * x.strides[axis]
    return t.map(load(x, load(trip.expand(x.shape)) * size(shift)), t.new(x.shape, x.dtype))


class _Lines:
    """Follows integers back through the body's maps. Any that is no straight line needs its value."""

    def __init__(self, t: Tracer, trip: View, last: Dim) -> None:
        self._t, self._trip, self._last = t, trip, last

    def extremes(self, line: _Line) -> tuple[Dim, Dim]:
        return line.first, line.first + line.step * self._last

    def of(self, value: Value) -> list[_Line]:
        if isinstance(value, Ints):
            return [_Line(item) for item in value.array.flat]
        return [self._element(value, index) for index in _indices(value)]

    def _element(self, view: View, index: tuple[int, ...]) -> _Line:
        t, buffer, place = self._t, view.buffer, _place(view, index)
        if buffer is self._trip.buffer or buffer is POSITIONS:
            return _Line(place) if buffer is POSITIONS else _Line(0, 1)
        if buffer.constant or buffer.input:
            given = t.as_ints(t.constant(buffer.constant) if buffer.constant else t.look_up(buffer.input or ""))
            if given and isinstance(place, int):
                return _Line(given.array.flat[place])
        writers = [step for step in t.steps if any(out.buffer is buffer for out in step.writes)]
        maps = [step for step in writers if isinstance(step, Map)]
        for step in maps if maps == writers else ():
            for there in _indices(step.out):
                if same(_place(step.out, there), place):
                    return self._value(step.expr, there)
        raise NeedsValue

    def _value(self, expr: Expr, index: tuple[int, ...]) -> _Line:
        if expr.dtype.kind != "i":
            raise NeedsValue
        match expr.op, [self._value(arg, index) for arg in expr.args]:
            case "load", [] if expr.view:
                return self._element(expr.view, index)
            case "size" | "number", [] if isinstance(expr.value, int | Sym):
                return _Line(expr.value)
            case "cast", [a]:
                line = a
            case "Add", [a, b]:
                line = _Line(a.first + b.first, a.step + b.step)
            case "Sub", [a, b]:
                line = _Line(a.first - b.first, a.step - b.step)
            case "Mul", [a, b] if same(a.step, 0) or same(b.step, 0):
                line = _Line(a.first * b.first, a.first * b.step + a.step * b.first)
            case _:
                raise NeedsValue
        bounds = np.iinfo(expr.dtype)
        if not all(fits(at, bounds.min, bounds.max) for at in self.extremes(line)):  # it would wrap around
            raise NeedsValue
        return line


def _indices(view: View) -> list[tuple[int, ...]]:
    if not all(isinstance(dim, int) for dim in view.shape) or view.size > 16:
        raise NeedsValue
    return list(np.ndindex(*map(int, view.shape)))


def _place(view: View, index: tuple[int, ...]) -> Dim:
    return view.offset + sum(at * stride for at, stride in zip(index, view.strides))
