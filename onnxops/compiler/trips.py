"""Loop optimisations: hoisting invariant steps, updating state in place, and batching independent trips."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..parse.graph import Node
from ..shapes.symbols import Dim, fits, never_negative
from .trace.emitter import Emitter
from .trace.expr import Expr
from .trace.steps import Block, KernelCall, Map, Measure, Move, Output, Step
from .trace.views import Buffer, View

_MOST_AT_ONCE = 64 << 20  # bytes of temporaries; past that, one trip at a time keeps them in cache
# The kernels that treat the rows of their input alike: the fields that count those rows, and that point to them.
_BY_ROWS = {
    "reduce": ("outer", "x"),
    "running": ("outer", "x"),
    "arg_extreme": ("outer", "x"),
    "reduce_map": ("outer", ""),
    "matmul": ("m", "a"),
    "rounded_matmul": ("m", "a"),
}


def may_fail(step: Step) -> bool:
    if isinstance(step, Map):
        return any(part.op == "check" for part in step.expr.parts())
    return isinstance(step, Block | Measure) or bool(step.faults)


def split_invariant(
    steps: Sequence[Step], changing: Sequence[View], settled: Collection[Node]
) -> tuple[list[Step], list[Step]]:
    """The steps that can run once before the loop, even if it makes no trip; and the rest. A step that follows a
    measure may rely on it, unless it belongs to the `settled` nodes."""
    measured = next((at for at, step in enumerate(steps) if isinstance(step, Measure)), len(steps))
    inside = {step for step in steps[measured:] if step.nodes[0] not in settled}
    buffers, count = {view.buffer for view in changing}, -1
    while count < len(inside):  # several steps may write one buffer, and then all of them stay
        count = len(inside)
        for step in steps:
            if step in inside or may_fail(step) or any(view.buffer in buffers for view in (*step.reads, *step.writes)):
                inside.add(step)
                buffers.update(view.buffer for view in step.writes)
    return [step for step in steps if step not in inside], [step for step in steps if step in inside]


def update_in_place(block: Block) -> None:
    """Updates loop state in place when the old value is no longer needed. A body that sets a few elements of a large
    state then does not copy the rest."""
    for move in block.moves:
        if not move.piled:
            _overwrite(block, move, move.target.buffer)


def _overwrite(block: Block, move: Move, old: Buffer) -> None:
    """Puts the source of `move` in the memory of `old`, if that is safe."""
    new = move.source.buffer
    writers = [step for step in block.steps if any(view.buffer is new for view in step.writes)]
    if not writers or not move.source.whole or new.lies_in or new.extents and not old.extents:
        return
    branches = [step for step in writers if isinstance(step, Block)]
    branches = branches if len(branches) == len(writers) == 2 else []  # `new` is the result of an If
    first, later = writers[0], block.steps[block.steps.index(writers[0]) + 1 :]
    reads = [view for step in later if step not in branches for view in step.reads]
    reads += [*(other.source for other in block.moves), *filter(None, [block.again])]
    reads += [other.source for branch in branches for other in branch.moves if other.target.buffer is not new]
    idle = isinstance(first, Map) and first.expr.view and first.expr.view.buffer is old and _may_overwrite(first, old)
    if not (idle and _appends(writers, new, old)):
        if any(view.buffer is old for view in reads) or not (branches or _may_overwrite(first, old)):
            return
    new.lies_in = old
    if idle:
        block.steps.remove(first)  # it would copy the state onto itself
    for branch in branches:
        _overwrite(branch, next(inner for inner in branch.moves if inner.target.buffer is new), old)


def _appends(writers: Sequence[Step], new: Buffer, old: Buffer) -> bool:
    """Whether all `writers` but the first fill `new` only past the end of `old`, which then stays as it is."""
    views = [view for step in writers[1:] for view in step.writes if view.buffer is new]
    return bool(old.extents) and all(
        never_negative(x) for view in views for x in (view.offset - old.size, *view.strides)
    )


def _may_overwrite(step: Step, buffer: Buffer) -> bool:
    """Whether it reads an element of `buffer` only to make the one in the same place."""
    if not isinstance(step, Map):
        return all(view.buffer is not buffer for view in step.reads)
    place = replace(step.out, buffer=buffer)
    loads = [(part.view, part.args) for part in step.expr.parts() if part.view and part.view.buffer is buffer]
    return all(not shift and view.same_as(place) for view, shift in loads)


def all_at_once(
    t: Emitter, steps: Sequence[Step], counter: View, count: Dim, results: Mapping[int, View]
) -> dict[int, View] | None:
    """Adds `steps` with an axis for `count` independent trips, and returns `results` with it; or None if it cannot."""
    written = dict.fromkeys(view.buffer for step in steps for view in step.writes)
    batch = _Batch(counter.buffer, count, {buffer: Buffer(buffer.dtype, buffer.size * count) for buffer in written})
    made = [batch.step(step) for step in steps]
    kept = {view.buffer for view in results.values()}
    temporary = sum(buffer.size * buffer.dtype.itemsize for buffer in written if buffer not in kept)
    if not all(made) or not fits(temporary * count, 0, _MOST_AT_ONCE):
        return None
    t.steps += filter(None, made)
    return {at: batch.view(view) for at, view in results.items()}


class _Batch:
    def __init__(self, counter: Buffer, count: Dim, buffers: Mapping[Buffer, Buffer]) -> None:
        self._counter, self._count, self._buffers = counter, count, buffers

    def view(self, view: View) -> View:
        shape, buffer = (self._count, *view.shape), view.buffer
        if buffer is self._counter:
            return view.emitter.positions(shape, 0)
        stride = buffer.size if buffer in self._buffers else 0
        return replace(view, buffer=self._buffers.get(buffer, buffer), shape=shape, strides=(stride, *view.strides))

    def expr(self, expr: Expr) -> Expr:
        return expr.substitute(lambda part: replace(part, view=self.view(part.view)) if part.view else None)

    def step(self, step: Step) -> Step | None:
        if may_fail(step):  # the first trip to fail is the one to report
            return None
        if isinstance(step, Map):
            return Map(self.view(step.out), self.expr(step.expr), step.nodes)
        return self._call(step) if isinstance(step, KernelCall) and step.unit.kernel in _BY_ROWS else None

    def _call(self, call: KernelCall) -> KernelCall | None:
        rows, data = _BY_ROWS[call.unit.kernel]
        args: dict[str, Any] = dict(call.args)
        args[rows] *= self._count
        for name, arg in call.args.items():
            if isinstance(arg, Output):
                args[name] = self._output(arg)
                if not args[name]:
                    return None
            elif isinstance(arg, View) and (name == data or arg in call.results):
                args[name] = self.view(arg)
                if arg.buffer not in self._buffers or not arg.whole or name == "a" and not arg.contiguous:
                    return None
            elif isinstance(arg, View) and arg.buffer in self._buffers:
                return None
        if "a_stride" in args:
            args["a_stride"] = args["k"]
        output = args["out"] if call.output else None
        results = [args[name] for name, arg in call.args.items() if isinstance(arg, View) and arg in call.results]
        return replace(call, args=args, output=output, results=results, flops=call.flops * self._count)

    def _output(self, out: Output) -> Output | None:
        view, residual = self.view(out.view), out.residual and self.view(out.residual)
        if view.row_stride is None or residual and residual.row_stride is None:
            return None
        if any(fixed and fixed.buffer in self._buffers for fixed in (out.bias, out.low, out.high)):
            return None
        return replace(out, view=view, residual=residual, epilogue=self.expr(out.epilogue))
