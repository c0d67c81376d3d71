"""Loop, Scan and If as blocks of steps in the plan. A body must compile to kernels alone, and keep its types and ranks
from trip to trip. Any other body runs on the host, which also reports its errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from ...errors import NodeError
from ...ops import control as ops
from ...ops.lib.common import axis_of
from ...parse.dtypes import BOOL, INT64
from ...parse.graph import Graph, Node, Value
from ...registry import SMALL
from ...runtime.host import only_appends, sole_readers
from ...shapes.symbols import Dim, NeedsValue, all_same, fits, hint, level
from ..assemble import flattened
from ..schedule import schedule
from ..trace.expr import load, size
from ..trace.integers import Ints
from ..trace.sequences import Stack
from ..trace.steps import Block, Measure, Move, Step
from ..trace.tracer import NeedsHost, Tracer, lowers
from ..trace.variables import Variable, Varying, varying_dims
from ..trace.views import View, row_major
from ..trips import all_at_once, split_invariant, update_in_place
from .sequence import as_stack, is_tensor, rows_of

_MOST_TRACES, _DEEPEST = 4, 3  # of a body whose shapes change, and the blocks around it: their traces multiply
_LARGEST_IN_BRANCH = 1 << 30  # bytes in one buffer; beside so much work, returning to Python costs nothing


@lowers(ops.if_, raw=True)
def branch(t: Tracer, condition: Value, *, then_branch: Graph, else_branch: Graph) -> Value:
    """If no kernel computes the condition, the branch taken is traced in the node's place, under a guard."""
    try:
        taken = then_branch if t.read(condition).item() else else_branch
    except NeedsValue:
        if t.program.caches and not t.depth:  # only a branch that is sure to run may write to them
            raise
        try:
            with _native(t):
                return _either(t, _single(t, condition, BOOL), then_branch, else_branch)
        except NeedsHost:
            raise NeedsValue from None
    if taken.inputs or len(taken.outputs) < len(t.node.outputs):
        raise ValueError("its branch does not fit its outputs")
    return taken


def _either(t: Tracer, condition: View, *branches: Graph) -> tuple[Value, ...]:
    """Each branch is a loop of one trip or none."""
    conditions, traced, columns = (condition, t.dense(~condition)), [], []
    for body in branches:
        with t.block(scope=(scope := level(t.symbols.measured(0, signed=False)))) as steps:
            results = t.inline(body, [])[: len(t.node.outputs)]
            columns.append([(bool(as_stack(t, result)), _rows(t, result)) for result in results])
            traced.append((scope, steps, t.required))
    pairs = [_alike(t, *pair) for pair in zip(*columns, strict=True)]
    variables = [Variable(t, _outermost(*pair), varying_dims(*pair)) for pair in pairs]
    for which, (scope, earlier, required) in enumerate(traced):
        with t.block(scope=scope) as steps:
            steps += earlier
            t.required += required
            moves = [move for variable, pair in zip(variables, pairs) for move in variable.assign(pair[which])]
            steps[:] = schedule(t, [move.source for move in moves])
        if not _is_modest(steps):
            raise NeedsHost("a branch that is not taken could need too much memory")
        if any(checked_at == scope for *_, checked_at in t.symbols.assumptions):  # about sizes measured before the If
            steps.insert(0, Measure(t.literal(0), 0, scope, None, t.new((0,)), [t.node]))
        _add(t, Block(steps, t.new((), INT64), t.literal(1), conditions[which], None, moves, [t.node]))
    return tuple(_value(variable.current(), listed) for variable, (listed, _) in zip(variables, columns[0]))


def _is_modest(steps: Sequence[Step]) -> bool:
    """The arena holds the buffers of both branches. Those whose sizes are measured are elsewhere."""
    buffers = (view.buffer for step in flattened(steps) for view in step.writes if not view.buffer.is_measured)
    return all(fits(size, 0, _LARGEST_IN_BRANCH) for size in dict.fromkeys(x.size * x.dtype.itemsize for x in buffers))


def _rows(t: Tracer, value: Value) -> View | None:
    """A tensor; or a sequence's items as the rows of one, if it has any."""
    return rows_of(t, value) if as_stack(t, value) else _tensor(t, value)


def _value(view: View, listed: bool) -> Value:
    return Stack(parts=(view,)) if listed else view


def _alike(t: Tracer, first: tuple[bool, View | None], second: tuple[bool, View | None]) -> tuple[View, View]:
    """Two values of one variable, each given as whether it is a sequence and its `_rows`."""
    (listed, a), (also_listed, b) = first, second
    if listed != also_listed or not (like := a or b):
        raise NeedsHost("the type of a value depends on the trip or the branch")
    a, b = (view or t.new((0, *like.shape[1:]), like.dtype) for view in (a, b))
    if listed and (varying_dims(a, b).keys() - {0} or any(map(level, _outermost(a, b).shape[1:]))):
        raise NeedsHost("a sequence's items may differ")
    return a, b


def _outermost(a: View, b: View) -> View:
    """`a`, with the dims of `b` that are known sooner. A size that is measured in a block means nothing after it."""
    return replace(a, shape=tuple(min(pair, key=level) for pair in zip(a.shape, b.shape)))


@lowers(ops.loop, raw=True, sequences=True)
def loop(t: Tracer, trips: Value, condition: Value, *state: Value, body: Graph) -> Value:
    with _native(t):
        step_shape, going_shape = [(1,) * len(info.shape or ()) for info in body.inputs[:2]]
        going = t.literal(np.full(going_shape, True))
        traced = _Loop(t, body, state, 2, trips, going if condition is None else condition)
        return traced.trace(lambda trip, held: [trip.reshape(step_shape), going, *held])


@lowers(ops.scan, raw=True)
def scan(t: Tracer, *values: Value, body: Graph, attrs: ops.Scanning) -> Value:
    def turned(x: View, backward: int) -> View:
        return x.narrow(0, x.shape[0] - 1, x.shape[0], -1) if backward else x

    def row(x: View, trip: View) -> View:
        first = x.narrow(0, 0, 1).reshape(x.shape[1:])
        return t.shifted(first, load(trip.expand(first.shape)) * size(x.strides[0]))

    with _native(t):
        carried = attrs.carried(len(values))
        xs = [
            turned(_tensor(t, x).move(axis_of(axis, x.ndim), 0), backward)
            for x, axis, backward in attrs.each("input", values[carried:])
        ]
        if any(x.shape[0] != xs[0].shape[0] for x in xs):
            raise NeedsHost("its inputs differ in length")
        results = _Loop(t, body, values[:carried], 0, t.literal(xs[0].shape[0]), None).trace(
            lambda trip, held: [*held, *(row(x, trip) for x in xs)]
        )
        piles = attrs.each("output", results[carried:])
        return *results[:carried], *(turned(x, back).move(0, axis_of(axis, x.ndim)) for x, axis, back in piles)


@contextmanager
def _native(t: Tracer) -> Iterator[None]:
    """An error in a body matters only if the body runs, so the node goes to the host, which raises it then."""
    try:
        yield
    except (NeedsHost, NeedsValue, NodeError, ValueError, IndexError) as obstacle:
        if not isinstance(obstacle, NeedsValue):
            raise NeedsHost(str(obstacle)) from None
        if t.depth or _gains_by_waiting(t):
            raise
        raise NeedsHost("its body needs values of its own in Python") from None


def _add(t: Tracer, block: Block) -> None:
    t.steps.append(block)
    t.required.append(block.counter)  # for the checks inside


def _gains_by_waiting(t: Tracer) -> bool:
    """Whether the next stage would know more of what the node reads: a measured size, or a kernel's small integers."""

    def is_open(value: Value) -> bool:
        if isinstance(value, Stack):
            return any(level(part.size) for part in value.parts)
        if isinstance(value, Ints):
            return any(map(level, value.array.flat))
        if not isinstance(value, View):
            return False
        computed = not (value.buffer.constant or t.is_as_given(value))
        return bool(level(value.size)) or computed and value.dtype.kind in "iub" and hint(value.size) <= SMALL

    return any(is_open(t.look_up(name)) for name in t.node.reads)


def _tensor(t: Tracer, value: Value) -> View:
    if not is_tensor(value):
        raise NeedsHost("it passes on a value that no kernel reads")
    return t.view(value)  # type: ignore[no-any-return]


def _single(t: Tracer, value: Value, dtype: np.dtype) -> View:
    view = _tensor(t, value)
    if view.dtype != dtype or view.size != 1:
        raise NeedsHost(f"it needs one {dtype} to decide by")
    return t.dense(view)


class _Retrace(Exception):
    """The body has shown that a loop variable is not as it was taken to be."""


class _Loop:
    """`state` reaches the body's inputs from `start` on. With a `condition`, the body's first output is the next.

    A loop variable is passed on unchanged, or is only appended to, like a scan output, or is a `Variable`. The body is
    traced with the shapes that these start with, and again if it changes them.
    """

    def __init__(
        self, t: Tracer, body: Graph, state: Sequence[Value], start: int, trips: Value, condition: Value
    ) -> None:
        self.t, self.body, self.state, self.trips, self.condition = t, body, state, trips, condition
        self.outputs = body.outputs[condition is not None :]
        if min(len(body.inputs) - start, len(self.outputs)) < len(state):
            raise NeedsHost("its body does not fit it")
        self.passed: dict[int, str] = {}  # the body's names for those that it does not change
        self.appended: dict[int, int] = {}  # the axis along which the body appends
        self.first: dict[int, View | None] = {}  # the `_rows` that all but the `passed` start with
        self.varying: dict[int, dict[int, Varying]] = {}
        self.listed = [bool(as_stack(t, value)) for value in state]
        for at, (value, old, new) in enumerate(zip(state, body.inputs[start:], self.outputs)):
            if _origin(body, new.name) == old.name:
                self.passed[at] = old.name
                continue
            self.first[at] = _rows(t, value)
            readers = sole_readers(body, old.name, new.name)
            axes = {node.attrs.get("axis") if node.op == "Concat" else None for node in readers}
            if self.listed[at] and only_appends(body, old.name, new.name):
                self.appended[at] = 0
            elif len(axes) == 1 and (axis := axes.pop()) is not None and not self.listed[at]:
                self.appended[at] = axis_of(axis, value.ndim)

    def trace(self, inputs: Callable[[View, list[Value]], list[Value]]) -> tuple[Value, ...]:
        """The last state, and then the scan outputs. `inputs` gives the body's, from the trip's number and state."""
        undo = self.t.checkpoint()
        for _ in range(_MOST_TRACES if self.t.depth <= _DEEPEST else 1):
            with suppress(_Retrace):
                return self._trace(inputs)
            undo()
        raise NeedsHost("the shapes of its variables do not settle")

    def _trace(self, inputs: Callable[[View, list[Value]], list[Value]]) -> tuple[Value, ...]:
        t, trips = self.t, self.t.literal(2**63 - 1) if self.trips is None else self.trips
        trip, limit = t.new((), INT64), _single(t, trips, INT64)
        first = None if self.condition is None else _single(t, self.condition, BOOL)
        variables = {}
        for at, view in self.first.items():
            if view and at not in self.appended:
                variables[at] = Variable(t, view, self.varying.get(at, {}))
                variables[at].start_with(view)
        inner = t.symbols.next_level
        with t.block({trip.buffer: trips}, speculates=not t.depth and not _gains_by_waiting(t)) as steps:
            held = self._state(variables, {})
            results = t.inline(self.body, inputs(trip, held))
            again = first and _single(t, results.pop(0), BOOL)
            # Outside the body, a condition that is a loop variable would seem to keep its first value.
            stops = again is not None and not self._known(again)
            moves, added = self._hand_over(variables, held, results, inner)
            sources = [*(move.source for move in moves), *added.values(), *filter(None, [again])]
            hoisted, steps[:] = split_invariant(steps, [trip, *(move.target for move in moves)], self._settled(steps))
            steps[:] = schedule(t, sources)
        t.steps += hoisted
        count = self._count(stops) if added else 1
        if count is not None and added and not moves and (piles := all_at_once(t, steps, trip, count, added)):
            t.fusions["trips"] += 1
        else:
            rows = 1 if count is None else count
            piles = {at: t.new((rows, *x.shape), x.dtype, stored=x.dtype) for at, x in added.items()}
            moves = [Move(added[at], pile, piled=True) for at, pile in piles.items()] + moves
            update_in_place(block := Block(steps, trip, limit, first, again, moves, [t.node]))
            _add(t, block)
            if count is None:
                piles = self._grown(block, piles)
        scanned = range(len(self.state), len(results))
        return *self._state(variables, piles), *(piles[at] for at in scanned)

    def _state(self, variables: dict[int, Variable], piles: dict[int, View]) -> list[Value]:
        """The loop variables after the loop. With no `piles`, the body's: there, those only appended to are empty."""
        t, state = self.t, list(self.state)
        for at, view in self.first.items():
            if at in variables:
                state[at] = _value(variables[at].current(), self.listed[at])
            elif at not in piles:
                state[at] = view.narrow(self.appended[at], 0, 0) if view and not self.listed[at] else Stack()
            else:
                pile, axis = piles[at], self.appended[at]
                rows = pile.reshape((pile.shape[0] * pile.shape[1], *pile.shape[2:]))
                rows = t.view(t.Concat(view.move(axis, 0), rows, axis=0)) if view else rows
                state[at] = _value(rows.move(0, axis), self.listed[at])
        return state

    def _hand_over(
        self, variables: dict[int, Variable], held: Sequence[Value], results: Sequence[Value], inner: int
    ) -> tuple[list[Move], dict[int, View]]:
        """The copies that pass loop variables to the next trip, and what a trip appends to each output. Sizes from the
        level `inner` on are measured in the body."""
        t, passed, added, settled = self.t, {}, {}, True
        for at, first in self.first.items():
            if results[at] is held[at] and at not in self.appended:
                continue
            new = _rows(t, results[at])
            if at in self.appended and new and max(map(level, new.shape)) < inner:
                added[at] = new.move(self.appended[at], 0)
                continue
            settled &= at in variables
            if self.appended.pop(at, None) is not None:  # the trips append different amounts
                continue
            first, new = _alike(t, (self.listed[at], first), (bool(as_stack(t, results[at])), new))
            varying = varying_dims(first, new, self.varying.get(at, {}))
            settled &= varying == self.varying.get(at, {})
            self.first[at], self.varying[at], passed[at] = first, varying, new
        if not settled:
            raise _Retrace
        replaced, moves = {variables[at].buffer for at in passed}, []
        for at, new in passed.items():
            moves += variables[at].assign(t.copy(new) if new.buffer in replaced else new)
        added |= {at: _tensor(t, results[at]) for at in range(len(self.state), len(results))}
        return moves, {at: _fixed(t.dense(x, stored=x.dtype), inner) for at, x in added.items()}

    def _settled(self, steps: Sequence[Step]) -> set[Node]:
        """The body's nodes that do the same in every trip, and rely on no size that it measures."""
        measuring = {node for step in steps if isinstance(step, Measure) for node in step.nodes}
        changing, settled = {info.name for info in self.body.inputs}.difference(self.passed.values()), set()
        for node in self.body.nodes:
            if node.graphs or node in measuring or not changing.isdisjoint(node.reads):
                changing.update(node.outputs)
            else:
                settled.add(node)
        return settled

    def _count(self, stops: bool) -> Dim | None:
        """The number of trips, or None if it is unknown. With a count, outputs that cannot fit in memory are refused
        before the loop runs. So if a kernel computes it or the first condition, the loop waits for the next stage."""
        t, deciding = self.t, [x for x in (self.trips, self.condition) if x is not None]
        if self.trips is None or stops:
            return None
        if t.depth and any(known is None or level(known) for known in map(self._known, deciding)):  # it cannot wait
            return None
        count: Dim = t.read(self.trips).item()
        if count <= 0 or not all(t.read(x).item() for x in deciding[1:]):
            raise NeedsHost("it makes no trips, so only its declared types give its scan outputs")
        return count

    def _known(self, value: Value) -> Dim | None:
        return ints.array.item() if (ints := self.t.as_ints(value)) else None

    def _grown(self, block: Block, piles: dict[int, View]) -> dict[int, View]:
        """The outputs of a loop whose trips are not counted ahead. Each trip checks that they can take one more row."""
        t = self.t
        with t.block() as last:
            trip = t.measure(block.counter, least=0)
        block.steps += last
        # After no trips, a scan output has the type and shape that the body declares.
        empty = [(ops.stack([], self.outputs[at]), x) for at, x in piles.items() if at >= len(self.state)]
        as_declared = all(a.dtype == x.dtype and all_same(a.shape, (0, *x.shape[1:])) for a, x in empty)
        count = t.measure(block.counter, least=0 if as_declared else 1)
        for pile in piles.values():
            pile.buffer.size = count * pile.size
            pile.buffer.extents += [(trip + 1) * pile.size, pile.buffer.size]
        return {at: replace(pile, shape=(count, *pile.shape[1:])) for at, pile in piles.items()}


def _fixed(row: View, inner: int) -> View:
    """A scan output has one shape in all trips, so a dim that the body measures is assumed to equal its hint."""
    shape = tuple(hint(dim) if level(dim) >= inner and dim == hint(dim) else dim for dim in row.shape)
    return replace(row, shape=shape, strides=row_major(shape))


def _origin(body: Graph, name: str) -> str:
    """The first name of a value that Identity nodes pass on."""
    for node in reversed(body.nodes):
        if (node.domain, node.op, node.outputs) == ("", "Identity", (name,)):
            name = node.inputs[0]
    return name
