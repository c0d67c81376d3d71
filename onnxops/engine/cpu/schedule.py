"""Fuses the steps of a trace. By now shapes and strides are known, so no spelling of a reshape gets in the way."""
from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...core.dtypes import BOOL, FLOAT32, HALVES
from ..trace.emitter import Emitter
from ..trace.steps import AT_LEAST, AT_MOST, RESULT, Call, Expr, Map, Output, Step, Strided, row_stride
from ..trace.symbols import all_same, same
from ..trace.views import POSITIONS, Buffer, View, translate

MAX_PARTS = 64  # in one generated expression, which keeps compiling quick
MAX_KEYS = 65536  # in fused attention, where a few rows of scores must fit a thread's scratch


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


def schedule(t: Emitter, results: Sequence[View]) -> list[Step]:
    steps, fusions = _needed(t.steps, results), t.fusions
    flow = _Flow(steps, results)
    for step in reversed(steps):
        while isinstance(step, Map) and step not in flow.gone and _inline_one(step, flow):
            fusions["elementwise"] += 1
    order = {step: index for index, step in enumerate(steps)}
    for step in steps:
        if isinstance(step, Map) and step not in flow.gone and (call := _become_epilogue(step, flow, order)):
            order[call] = order[step]  # the map's other operands may have come after the call
            fusions["epilogue"] += 1
    for step in steps:
        if isinstance(step, Call) and _become_attention(step, flow, t):
            fusions["attention"] += 1
    steps = sorted((step for step in steps if step not in flow.gone), key=order.__getitem__)
    for step in steps:
        if isinstance(step, Call) and step.output and step.output.fused:
            _peel(step.output)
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
    def change(part: Expr) -> Expr | None:
        if not part.view:
            return part
        return replace(part, view=view) if (view := translate(part.view, source, target)) else None
    return expr if source.same_as(target) else expr.rewrite(change)


def _substitute(expr: Expr, buffer: Buffer, value: Expr) -> Expr:
    result = expr.rewrite(lambda part: value if part.view and part.view.buffer is buffer else part)
    assert result
    return result


def _inline_one(step: Map, flow: _Flow) -> bool:
    """Computes an operand of `step` in place, if another map makes it for `step` alone."""
    for buffer in dict.fromkeys(view.buffer for view in step.reads):
        writer = flow.private_writer(buffer, step)
        if not isinstance(writer, Map) or not writer.out.whole or not (read := _only_read(step.expr, buffer)):
            continue
        transposes = any(not read.unit(axis) for axis in step.out.axes if step.out.unit(axis))
        if transposes and len(writer.expr.parts()) > 3:  # strided reads would undo its vector code
            continue
        if len(step.expr.parts()) + len(writer.expr.parts()) <= MAX_PARTS and (
                value := _translated(writer.expr, writer.out, read)):
            step.expr, step.nodes = _substitute(step.expr, buffer, value), writer.nodes + step.nodes
            flow.merge(writer, step)
            return True
    return False


def _become_epilogue(step: Map, flow: _Flow, order: dict[Step, int]) -> Call | None:
    """Has the kernel that makes an operand of `step` do its work, and write to its buffer."""
    if any(part.check for part in step.expr.parts()):
        return None
    writers = {buffer: writer for buffer in dict.fromkeys(view.buffer for view in step.reads)
               if isinstance(writer := flow.private_writer(buffer, step), Call)}
    for buffer, call in sorted(writers.items(), key=lambda pair: -order[pair[1]]):
        out = call.output
        if not out or out.view.buffer is not buffer or not out.view.whole:
            continue
        if step.out.buffer.dtype != FLOAT32 and not out.staged:
            continue
        if any(flow.readers[view.buffer] or view.buffer in flow.results for view in call.results):
            continue
        if not (read := _only_read(step.expr, buffer)) or len(out.epilogue.parts()) > MAX_PARTS:
            continue
        view, expr = translate(step.out, read, out.view), _translated(step.expr, read, out.view)
        if view and expr and (view.unit(-1) if out.strided or out.staged else row_stride(view) is not None):
            out.view, out.epilogue = view, _substitute(_unrounded(expr), buffer, out.epilogue)
            call.nodes = call.nodes + step.nodes
            flow.merge(step, call)
            return call
    return None


def _unrounded(expr: Expr) -> Expr:
    """A kernel's sums are float32, and stay so through its epilogue, unless the model casts them."""
    def change(part: Expr) -> Expr:
        return replace(part, dtype=FLOAT32) if part.dtype in HALVES and all(
            arg.dtype in (FLOAT32, BOOL) for arg in part.args) and not part.code.startswith("(float)") else part
    return expr.rewrite(change) or expr


def _become_attention(second: Call, flow: _Flow, t: Emitter) -> bool:
    """Merges product, softmax and product, so that the scores stay in cache a few rows at a time."""
    if second.name != "batched_matmul":
        return False
    weights = second.args["a"].view
    softmax = flow.private_writer(weights.buffer, second)
    if not isinstance(softmax, Call) or softmax.name != "softmax" or softmax.args["log"] or not softmax.output:
        return False
    scores = softmax.args["x"]
    first = flow.private_writer(scores.buffer, softmax)
    if not isinstance(first, Call) or first.name != "batched_matmul" or not first.output:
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
    zeroes_nan = _zeroes_nan(after, t)
    unstored = replace(weights, buffer=POSITIONS)
    first.args["out"] = Output(unstored, strided=True, epilogue=first.output.epilogue)
    second.args = {"first": list(first.args.values()), **second.args, "a": Strided(unstored),
                   "after": Output(unstored, epilogue=RESULT if zeroes_nan else after), "nan_is_zero": zeroes_nan}
    second.name, second.flops = "attention", first.flops + second.flops
    second.nodes, second.results = first.nodes + softmax.nodes + second.nodes, first.results + second.results
    return True


def _zeroes_nan(expr: Expr, t: Emitter) -> bool:
    """Whether it is where(isnan(x), 0, x), which exporters put after a softmax for rows that are all masked."""
    if expr.code != "{0} ? {1} : {2}":
        return False
    test, zero, otherwise = expr.args
    key = zero.view.buffer.constant if zero.view and same(zero.view.buffer.size, 1) else None
    return (test.code, test.args, otherwise) == ("{0} != {0}", (RESULT,), RESULT) and key is not None \
        and not np.any(t.peek(t.constant(key)))


def _peel(out: Output) -> None:
    """Moves the first steps of the epilogue to where the kernel does them in registers."""
    while not out.high:
        users = [part for part in out.epilogue.parts() if RESULT in part.args]
        if len(users) != 1 or users[0].args.count(RESULT) != 1:
            return
        user = users[0]
        other = next((arg for arg in user.args if arg is not RESULT), None)
        view = other.view if other and not other.args and other.view and other.view.buffer.dtype == FLOAT32 else None
        is_bound = view and user.args[0] is RESULT and all(same(view.strides[axis], 0) for axis in view.axes)
        if user.dtype != FLOAT32:
            return
        if user.code == AT_MOST and is_bound:
            out.high = view
        elif out.relu or out.low:
            return
        elif user.code == AT_LEAST and is_bound:
            out.low = view
        elif user.code == "relu({0})":
            out.relu = True
        elif user.code != "{0} + {1}" or not view or out.residual or (stride := row_stride(view)) is None:
            return
        elif same(stride, 0) and not out.bias:
            out.bias = view
        else:
            out.residual = view
        out.epilogue = out.epilogue.rewrite(lambda part, user=user: RESULT if part is user else part) or RESULT  # type: ignore[misc]
