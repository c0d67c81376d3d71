"""Loop, Scan and If as blocks of steps in the plan. A body must compile to kernels alone, and keep its shapes from trip
to trip. Any other body runs on the host, which also reports its errors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from ...errors import NodeError
from ...ops import control as ops
from ...ops.lib.common import axis_of
from ...parse.dtypes import BOOL, INT64
from ...parse.graph import NEWEST, Graph, Node, Value
from ...registry import SMALL
from ...runtime.host import sole_readers
from ...shapes.symbols import Dim, hint
from ..schedule import schedule
from ..trace.expr import load, size
from ..trace.sequences import Later, Stack, TracedPiles, unstacking
from ..trace.steps import Block, Move
from ..trace.tracer import NeedsHost, NeedsValue, Tracer, lowers
from ..trace.views import POSITIONS, View
from ..trips import all_at_once, split_invariant, update_in_place
from .sequence import as_stack, is_tensor, last_item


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


def _either(t: Tracer, condition: View, *branches: Graph) -> tuple[View, ...]:
    """Each branch is a loop of one trip or none."""
    outputs: list[View] = []
    for body, taken in zip(branches, (condition, t.dense(~condition))):
        with t.block() as steps:
            results = [_tensor(t, result) for result in t.inline(body, [])[: len(t.node.outputs)]]
            outputs = outputs or [t.new(result.shape, result.dtype) for result in results]
            moves = [_move(t, *pair) for pair in zip(results, outputs, strict=True)]
            steps[:] = schedule(t, [move.source for move in moves])
        _add(t, Block(steps, t.new((2,), INT64), t.literal(1), taken, None, moves, [t.node]))
    return tuple(outputs)


@lowers(ops.loop, raw=True, sequences=True)
def loop(t: Tracer, trips: Value, condition: Value, *state: Value, body: Graph) -> Value:
    with _native(t):
        step_shape, going_shape = [(1,) * len(info.shape or ()) for info in body.inputs[:2]]
        going = t.literal(np.full(going_shape, True))
        traced = _Loop(t, body, state, 2, trips, going if condition is None else condition)
        return traced.trace(lambda trip, held: [trip.reshape(step_shape), going, *held], t.node.outputs)


@lowers(ops.scan, raw=True)
def scan(t: Tracer, *values: Value, body: Graph, attrs: ops.Scanning) -> Value:
    def turned(x: View, backward: int) -> View:
        return x.narrow(0, x.shape[0] - 1, x.shape[0], -1) if backward else x

    def row(x: View, trip: View) -> View:
        first = x.narrow(0, 0, 1).reshape(x.shape[1:])
        return t.map(load(first, load(trip.expand(first.shape)) * size(x.strides[0])), t.new(first.shape, x.dtype))

    with _native(t):
        carried = attrs.carried(len(values))
        xs = [
            turned(_tensor(t, x).move(axis_of(axis, x.ndim), 0), backward)
            for x, axis, backward in attrs.each("input", values[carried:])
        ]
        if any(x.shape[0] != xs[0].shape[0] for x in xs):
            raise NeedsHost("its inputs differ in length")
        xs = [t.copy(x) if x.buffer is POSITIONS else x for x in xs]
        results = _Loop(t, body, values[:carried], 0, t.literal(xs[0].shape[0]), None, may_grow=False).trace(
            lambda trip, held: [*held, *(row(x, trip) for x in xs)], t.node.outputs
        )
        piles = attrs.each("output", results[carried:])
        return *results[:carried], *(turned(x, back).move(0, axis_of(axis, x.ndim)) for x, axis, back in piles)


@contextmanager
def _native(t: Tracer) -> Iterator[None]:
    """An error in a body matters only if the body runs, so the node goes to the host, which raises it then."""
    before = t.count, t.fusions.copy(), t.piles.copy()
    try:
        yield
    except (NeedsHost, NeedsValue, NodeError, ValueError, IndexError) as obstacle:
        t.count, t.fusions, t.piles = before
        if not isinstance(obstacle, NeedsValue):
            raise NeedsHost(str(obstacle)) from None
        if t.depth or any(_may_be_a_size(t, t.look_up(name)) for name in t.node.reads):
            raise
        raise NeedsHost("its body needs values of its own in Python") from None


def _add(t: Tracer, block: Block) -> None:
    t.steps.append(block)
    t.required.append(block.counter)  # for the checks inside


def _may_be_a_size(t: Tracer, value: Value) -> bool:
    """Whether it is a small integer result of a kernel, which the next stage could read in Python."""
    computed = isinstance(value, View) and not t.is_as_given(value)
    return computed and value.dtype.kind in "iub" and hint(value.size) <= SMALL


def _tensor(t: Tracer, value: Value) -> View:
    if not is_tensor(value):
        raise NeedsHost("it passes on a value that no kernel reads")
    return t.view(value)  # type: ignore[no-any-return]


def _single(t: Tracer, value: Value, dtype: np.dtype) -> View:
    view = _tensor(t, value)
    if view.dtype != dtype or view.size != 1:
        raise NeedsHost(f"it needs one {dtype} to decide by")
    return t.dense(view)


def _move(t: Tracer, source: View, target: View) -> Move:
    if source.dtype != target.dtype or source.shape != target.shape:
        raise NeedsHost("a type or a shape depends on the trip or the branch")
    return Move(t.dense(source), target)


class _Loop:
    """`state` reaches the body's inputs from `start` on. With a `condition`, the body's first output is the next."""

    def __init__(
        self,
        t: Tracer,
        body: Graph,
        state: Sequence[Value],
        start: int,
        trips: Value,
        condition: Value,
        may_grow: bool = True,
    ) -> None:
        self.t, self.body, self.state, self.trips, self.condition = t, body, state, trips, condition
        self.may_grow = may_grow and not t.depth
        self.outputs = body.outputs[condition is not None :]
        self.counter = t.new((2,), INT64)  # runtime.c's `Counter`
        if min(len(body.inputs) - start, len(self.outputs)) < len(state):
            raise NeedsHost("its body does not fit it")
        self.joined: dict[int, int] = {}  # for each state that the body only concatenates to, the axis
        self.held = [self._held(at, body.inputs[start + at].name) for at in range(len(state))]

    def _held(self, at: int, name: str) -> Value:
        """The body's view of a loop variable. It is empty if the body only appends to that variable."""
        t, value, result = self.t, self.state[at], self.outputs[at].name
        if _origin(self.body, result) == name:
            return value
        readers = sole_readers(self.body, name, result)
        if stack := as_stack(t, value):
            latest = None if readers else last_item(stack)
            return Stack(after=object(), latest=latest and t.copy(latest))
        value, axes = _tensor(t, value), {node.attrs.get("axis") if node.op == "Concat" else None for node in readers}
        if len(axes) == 1 and (axis := axes.pop()) is not None:
            self.joined[at] = axis_of(axis, value.ndim)
            return value.narrow(self.joined[at], 0, 0)
        return t.copy(value)

    def trace(self, inputs: Callable[[View, list[Value]], list[Value]], names: Sequence[str]) -> tuple[Value, ...]:
        """The last state, and then the scan outputs. `inputs` gives the body's, from the trip's number and state."""
        t, carried = self.t, len(self.state)
        trips = t.literal(2**63 - 1) if self.trips is None else self.trips
        trip, limit = self.counter.narrow(0, 0, 1).reshape(()), _single(t, trips, INT64)
        first = None if self.condition is None else _single(t, self.condition, BOOL)
        with t.block((trip, trips)) as steps:
            results = t.inline(self.body, inputs(trip, self.held))
            again = first and _single(t, results.pop(0), BOOL)
            moves, added = self._hand_over(results)
            sources = [*(move.source for move in moves), *added.values(), *filter(None, [again])]
            changing = [self.counter, *(move.target for move in moves)]
            hoisted, steps[:] = split_invariant(steps, changing)
            steps[:] = schedule(t, sources)
        t.steps += hoisted
        count = self._count(again) if added else 1
        if count is not None and added and not moves and (piles := all_at_once(t, steps, self.counter, count, added)):
            t.fusions["trips"] += 1
        else:
            rows = 1 if count is None else count
            piles = {at: t.new((rows, *x.shape), x.dtype, stored=x.dtype) for at, x in added.items()}
            moves = [Move(added[at], pile, piled=True) for at, pile in piles.items()] + moves
            update_in_place(block := Block(steps, self.counter, limit, first, again, moves, [t.node], count is None))
            _add(t, block)
        outputs = [start if isinstance(held, Stack) else held for start, held in zip(self.state, self.held)]
        outputs += [None] * (len(results) - carried)
        for at, pile in piles.items():
            outputs[at] = self._extended(at, pile) if at < carried else pile
        if count is None:
            return tuple(self._growing(outputs, list(piles), names))
        for at, axis in self.joined.items():
            outputs[at] = t.Concat(*outputs[at].parts, axis=0).move(0, axis)
        return tuple(outputs)

    def _hand_over(self, results: Sequence[Value]) -> tuple[list[Move], dict[int, View]]:
        """The copies that pass loop variables to the next trip, and what a trip appends to each growing output."""
        t, passed, added = self.t, [], {}
        for at, (start, held, new) in enumerate(zip(self.state, self.held, results)):
            if at in self.joined:
                added[at] = new.move(self.joined[at], 0)
            elif held is start or held is new:
                continue
            elif isinstance(held, View):
                passed.append((_tensor(t, new), held))
            elif isinstance(new, Stack) and new.after is held.after:
                added[at] = t.Concat(*new.parts, axis=0)
                passed += [(_tensor(t, last_item(new)), held.latest)] if held.latest else []
            else:
                raise NeedsHost("it does more than append to a sequence")
        replaced = {held.buffer for _, held in passed}
        moves = [_move(t, t.copy(new) if new.buffer in replaced else new, held) for new, held in passed]
        added |= {at: results[at] for at in range(len(self.state), len(results))}
        return moves, {at: t.dense(_tensor(t, x), stored=x.dtype) for at, x in added.items()}

    def _count(self, again: View | None) -> Dim | None:
        """The number of trips, if the body cannot stop early. It lets a plan whose outputs cannot fit in memory be
        refused before it runs, so if a kernel computes the count or the first condition, the loop waits a stage."""
        if self.trips is None or again and not self._known(again):
            if not self.may_grow:
                raise NeedsHost("the length of an inner loop's outputs depends on the trip")
            return None
        count: Dim = self.t.read(self.trips).item()
        if count <= 0 or again and not self.t.read(self.condition).item():
            raise NeedsHost("it makes no trips, so only its declared types give its scan outputs")
        return count

    def _known(self, value: Value) -> Dim | None:
        return ints.array.item() if (ints := self.t.as_ints(value)) else None

    def _extended(self, at: int, pile: View) -> Stack:
        """The rows that a state began with, and those that the trips added."""
        t, start = self.t, self.state[at]
        rows = pile.reshape((pile.shape[0] * pile.shape[1], *pile.shape[2:]))
        if at in self.joined:  # Concat has checked that they fit
            return Stack(parts=(t.view(start).move(self.joined[at], 0), rows))
        stack = as_stack(t, start)
        if not (stack and (stack := stack.plus(rows))):
            raise NeedsHost("a sequence's items differ")
        return stack

    def _growing(self, outputs: list[Value], piled: list[int], names: Sequence[str]) -> list[Value]:
        """Makes outputs of unknown length results of the plan. Their readers wait for the stage that knows it."""
        t, stem = self.t, f"{self.body.inputs[0].name}\0"
        piles = TracedPiles(f"{stem}trips", self.counter, {}, {})
        for at in piled:
            name, value, nodes = "".join(names[at : at + 1]) or f"{stem}{at}", outputs[at], list[Node]()
            if isinstance(value, Stack):
                *earlier, last = value.parts
                parts = [f"{name}\0{index}" for index in range(len(value.parts))]
                t.values.update(zip(parts, earlier))
                join = Node("Concat", tuple(parts), (f"{name}\0all",), {"axis": 0}, version=NEWEST, name=t.node.label)
                nodes = [join, unstacking(join.outputs[0], name, t.node)]
                if (axis := self.joined.get(at)) is not None:
                    order = [*range(1, axis + 1), 0, *range(axis + 1, last.ndim)]
                    nodes[1] = replace(nodes[1], op="Transpose", attrs={"perm": order})
                piles.views[parts[-1]] = last
            else:
                piles.views[name], piles.empty[name] = value, ops.stack([], self.outputs[at])
            outputs[at] = Later(tuple(nodes))
        t.piles.append(piles)
        return outputs


def _origin(body: Graph, name: str) -> str:
    """The first name of a value that Identity nodes pass on."""
    for node in reversed(body.nodes):
        if (node.domain, node.op, node.outputs) == ("", "Identity", (name,)):
            name = node.inputs[0]
    return name
