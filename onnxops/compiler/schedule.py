"""Fuses the steps of a trace. By now shapes and strides are known, so no spelling of a reshape gets in the way."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..parse.dtypes import FLOAT32
from ..runtime.units import Unit
from ..shapes.symbols import all_same, same
from .attend import MAX_HEAD, NAN_IS_ZERO, Attend, unit_for
from .trace.expr import RESULT, Expr
from .trace.steps import KernelCall, Map, Output, Step
from .trace.tracer import Tracer
from .trace.views import POSITIONS, Buffer, View, translate
from .trips import may_fail

MAX_PARTS = 96  # in one generated expression, which keeps compiling quick
MAX_KEYS = 65536  # in fused attention, where a few rows of scores must fit a thread's scratch
MAX_MADE_ROW = 1024  # floats that a reduction makes for itself, of which several rows must fit the nearest cache


class _Flow:
    """Who writes and who reads each buffer."""

    def __init__(self, steps: Sequence[Step], results: Sequence[View]) -> None:
        self.results = {view.buffer for view in results}
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        self.readers: dict[Buffer, set[Step]] = defaultdict(set)
        self.gone: set[Step] = set()
        for step in steps:
            for buffer in {view.buffer for view in step.writes}:
                self.writers[buffer].append(step)
            for view in step.reads:
                self.readers[view.buffer].add(step)

    def private_writer(self, buffer: Buffer, reader: Step) -> Step | None:
        """The one step that fills `buffer`, if only `reader` reads it."""
        alone = buffer not in self.results and self.readers[buffer] == {reader} and len(self.writers[buffer]) == 1
        return self.writers[buffer][0] if alone else None

    def merge(self, old: Step, new: Step) -> None:
        """`new` now does the work of `old` too."""
        self.gone.add(old)
        for view in old.reads:
            self.readers[view.buffer].discard(old)
            self.readers[view.buffer].add(new)
        for view in old.writes:
            self.writers[view.buffer] = [new if step is old else step for step in self.writers[view.buffer]]


def schedule(t: Tracer, results: Sequence[View]) -> list[Step]:
    results = [*results, *t.required]
    steps = _needed(t.steps, results)
    flow = _Flow(steps, results)
    for step in reversed(steps):
        while isinstance(step, Map) and step not in flow.gone and _inline_one(step, flow):
            t.fusions["elementwise"] += 1
    order = {step: index for index, step in enumerate(steps)}
    for step in steps:
        if isinstance(step, Map) and step not in flow.gone and (call := _become_epilogue(step, flow, order)):
            order[call] = order[step]  # the map's other operands may have come after the call
            t.fusions["epilogue"] += 1
    for step in steps:
        if isinstance(step, KernelCall) and _become_attention(step, flow, t):
            t.fusions["attention"] += 1
        elif isinstance(step, KernelCall) and _reduce_as_it_is_made(step, flow):
            t.fusions["reduction"] += 1
    steps = sorted((step for step in steps if step not in flow.gone), key=order.__getitem__)
    for step in steps:
        if isinstance(step, KernelCall) and step.output:
            while step.output.fused and _peel_one(step.output):
                pass
    return steps


def _needed(steps: Sequence[Step], results: Sequence[View]) -> list[Step]:
    live, kept = {view.buffer for view in results}, []
    for step in reversed(steps):
        if any(view.buffer in live for view in step.writes):
            kept.append(step)
            live.update(view.buffer for view in (*step.reads, *step.writes))  # a kernel may work in place
    return kept[::-1]


def _only_read(expr: Expr, buffer: Buffer) -> View | None:
    """How `expr` reads `buffer`, if it reads all of it, and in one way."""
    reads = [part for part in expr.parts() if part.view and part.view.buffer is buffer]
    view = reads[0].view
    assert view
    alike = all(not read.args and read.view and read.view.same_as(view) for read in reads)
    return view if alike and view.whole else None


def _translated(expr: Expr, source: View, target: View) -> Expr | None:
    """`expr`, whose views have the shape of `source`, with that of `target`: see `translate`."""
    if source.same_as(target):
        return expr
    views = {view: translate(view, source, target) for view in expr.views()}
    if not all(views.values()):
        return None
    return expr.substitute(lambda part: replace(part, view=views[part.view]) if part.view else None)


def _with_value(expr: Expr, buffer: Buffer, value: Expr) -> Expr:
    return expr.substitute(lambda part: value if part.view and part.view.buffer is buffer else None)


def _inline_one(step: Map, flow: _Flow) -> bool:
    """Computes an operand of `step` in place, if another map makes it for `step` alone."""
    for buffer in dict.fromkeys(view.buffer for view in step.reads):
        writer = flow.private_writer(buffer, step)
        if not isinstance(writer, Map) or not writer.out.whole or not (read := _only_read(step.expr, buffer)):
            continue
        transposes = any(not read.adjacent(axis) for axis in step.out.axes if step.out.adjacent(axis))
        if transposes and len(writer.expr.parts()) > 3:  # strided reads would undo its vector code
            continue
        if len(step.expr.parts()) + len(writer.expr.parts()) > MAX_PARTS:
            continue
        if value := _translated(writer.expr, writer.out, read):
            step.expr, step.nodes = _with_value(step.expr, buffer, value), writer.nodes + step.nodes
            flow.merge(writer, step)
            return True
    return False


def _become_epilogue(step: Map, flow: _Flow, order: dict[Step, int]) -> KernelCall | None:
    """Has the kernel that makes an operand of `step` do its work, and write to its buffer."""
    if may_fail(step):
        return None
    writers = {
        buffer: writer
        for buffer in dict.fromkeys(view.buffer for view in step.reads)
        if isinstance(writer := flow.private_writer(buffer, step), KernelCall)
    }
    for buffer, call in sorted(writers.items(), key=lambda pair: -order[pair[1]]):
        out = call.output
        if not out or out.view.buffer is not buffer or not out.view.whole:
            continue
        if not (out.staged or step.out.buffer.dtype == buffer.dtype == FLOAT32):
            continue
        if any(flow.readers[view.buffer] or view.buffer in flow.results for view in call.results):
            continue
        if not (read := _only_read(step.expr, buffer)) or len(out.epilogue.parts()) > MAX_PARTS:
            continue
        view, expr = translate(step.out, read, out.view), _translated(step.expr, read, out.view)
        if view and expr and (view.adjacent(-1) if out.batched or out.staged else view.row_stride is not None):
            out.view, out.epilogue = view, _with_value(expr, buffer, out.epilogue)
            call.nodes = call.nodes + step.nodes
            flow.merge(step, call)
            return call
    return None


def _users(expr: Expr) -> dict[Expr, list[Expr]]:
    users = defaultdict(list)
    for part in expr.parts():
        for arg in dict.fromkeys(part.args):
            users[arg].append(part)
    return users


def _is_call(step: Step | None, kernel: str) -> bool:
    return isinstance(step, KernelCall) and step.unit.kernel == kernel


def _become_attention(second: KernelCall, flow: _Flow, t: Tracer) -> bool:
    """Merges product, softmax and product, so that the scores stay in cache a few rows at a time."""
    if not _is_call(second, "batched_matmul"):
        return False
    operand: Any = second.args["a"]
    weights = operand["data"]
    softmax: Any = flow.private_writer(weights.buffer, second)
    if not _is_call(softmax, "softmax") or softmax.args["log"]:
        return False
    scores = softmax.args["x"]
    first: Any = flow.private_writer(scores.buffer, softmax)
    if not _is_call(first, "batched_matmul"):
        return False
    views = [first.output.view, scores, softmax.output.view, weights]
    if not all(view.whole and view.contiguous and same(view.shape[-1], scores.shape[-1]) for view in views):
        return False
    if not all_same(views[0].shape, weights.shape) or sum(view.buffer is weights.buffer for view in second.reads) > 1:
        return False
    after = _translated(softmax.output.epilogue, softmax.output.view, weights)
    if not after or scores.buffer in (view.buffer for view in after.views()) or scores.shape[-1] > MAX_KEYS:
        return False
    flow.merge(first, second)
    flow.merge(softmax, second)
    zeroes_nan, unstored = _zeroes_nan(after, t), replace(weights, buffer=POSITIONS)
    before = first.output.epilogue
    second.nodes, second.flops = first.nodes + softmax.nodes + second.nodes, first.flops + second.flops
    if (zeroes_nan or after is RESULT) and _attend_to_cache(first, second, before, zeroes_nan, flow, t):
        return True
    second.args = {
        "first": first.args | {"out": Output(unstored, batched=True, epilogue=before)},
        "second": second.args | {"a": operand | {"data": unstored}},
        "after": Output(unstored, epilogue=RESULT if zeroes_nan else after),
        "nan_is_zero": zeroes_nan,
    }
    second.unit, second.results = Unit("attention", "attention"), first.results + second.results
    return True


def _attend_to_cache(
    first: KernelCall, second: KernelCall, scores: Expr, zeroes_nan: bool, flow: _Flow, t: Tracer
) -> bool:
    """Has `second` do attention's work with the kernel that reads a cache once, as it is stored."""
    operands: Any = first.args["a"], first.args["b"], second.args["b"]
    q, *given = (operand["data"] for operand in operands)
    (k, k_copy), (v, v_copy) = (_uncopied(view, second, flow) for view in given)
    k, out = k.permute([0, 1, 2, 3, 5, 4]), second.output
    if not out or any(x.buffer not in t.caches.given or not x.adjacent(-1) for x in (k, v)):
        return False
    if k.buffer.dtype != v.buffer.dtype or any(x.shape[-1] > MAX_HEAD for x in (k, v)) or k.shape[4] < 1:
        return False
    call = Attend(q, k, v, out, scores, zeroed=NAN_IS_ZERO * zeroes_nan)
    if not all(same(x.steps[3], 0) for x in (k, v)) and not call.ungroup():
        return False
    second.args, room = call.arguments(t, t.target.panel)
    second.unit, second.results = unit_for("attend", k.buffer.dtype), [room]
    flow.gone.update(filter(None, [k_copy, v_copy]))
    return True


def _uncopied(view: View, reader: Step, flow: _Flow) -> tuple[View, Step | None]:
    """If `view` is a copy made for `reader` alone: the original, and the step that copies it."""
    writer = flow.private_writer(view.buffer, reader)
    if isinstance(writer, Map) and writer.expr.view and not writer.expr.args and writer.out.whole and view.whole:
        if original := translate(writer.expr.view, writer.out, view):
            return original, writer
    return view, None


def _reduce_as_it_is_made(call: KernelCall, flow: _Flow) -> bool:
    """Has a reduction along short rows compute them itself, so that they are never stored."""
    args: Any = call.args
    if not _is_call(call, "reduce") or not same(args["inner"], 1) or args["x"].buffer.dtype != FLOAT32:
        return False
    writer, n = flow.private_writer(args["x"].buffer, call), args["n"]
    if not isinstance(writer, Map) or may_fail(writer) or not isinstance(n, int) or not 1 < n <= MAX_MADE_ROW:
        return False
    made = writer.out
    if not (made.whole and args["x"].whole):
        return False
    order = made.dense_order() or []
    rows = made.permute([*(axis for axis in range(made.ndim) if axis not in order), *order])
    expr = _translated(writer.expr, made, rows)
    if (
        not expr
        or not same(rows.shape[-1], n)
        or not all(v.adjacent(-1) or same(v.strides[-1], 0) for v in expr.views())
    ):
        return False
    unstored = replace(rows, buffer=POSITIONS, strides=(*(0,) * (rows.ndim - 1), 1))
    call.args = dict(outer=args["outer"], n=n, x=Output(unstored, epilogue=expr), y=args["y"])
    call.unit, call.nodes = replace(call.unit, kernel="reduce_map"), writer.nodes + call.nodes
    flow.merge(writer, call)
    return True


def _zeroes_nan(expr: Expr, t: Tracer) -> bool:
    """Whether it is where(isnan(x), 0, x), which exporters put after a softmax for rows that are all masked."""
    if expr.op != "Where":
        return False
    test, zero, otherwise = expr.args
    key = zero.view.buffer.constant if zero.view and same(zero.view.buffer.size, 1) else None
    if (test.op, test.args, otherwise) != ("IsNaN", (RESULT,), RESULT) or not key:
        return False
    return not np.any(t.peek(t.constant(key)))


def _peel_one(out: Output) -> bool:
    """Moves the epilogue's first step to where the kernel does it in registers, if it is the next in their order."""
    users = _users(out.epilogue)[RESULT]
    if out.high or len(users) != 1 or users[0].args.count(RESULT) != 1:
        return False
    user = users[0]
    other = next((arg for arg in user.args if arg is not RESULT), RESULT)
    view = other.view if other.view and not other.args and other.view.buffer.dtype == FLOAT32 else None
    is_bound = view and user.args[0] is RESULT and all(same(view.strides[axis], 0) for axis in view.axes)
    if user.op == "AtMost" and is_bound:
        out.high = view
    elif out.relu or out.low:
        return False
    elif user.op == "AtLeast" and is_bound:
        out.low = view
    elif user.op == "Relu":
        out.relu = True
    elif user.op != "Add" or not view or out.residual or view.row_stride is None:
        return False
    elif same(view.row_stride, 0) and not out.bias:
        out.bias = view
    else:
        out.residual = view
    out.epilogue = out.epilogue.substitute(lambda part: RESULT if part is user else None)
    return True
