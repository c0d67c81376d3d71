"""Fuses the steps of a trace. It works on strides, so it does not matter which ops a graph reshapes with."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..parse.dtypes import FLOAT32
from ..shapes.symbols import all_same, hint, same
from .attend import MAX_HEAD, NAN_IS_ZERO, Attend, unit_for
from .codegen import cost
from .requantize import recognised, separate
from .tabulate import tabulate
from .trace.expr import RESULT, Expr
from .trace.steps import KernelCall, Map, Output, Step
from .trace.tracer import Tracer
from .trace.views import POSITIONS, Buffer, View, translate
from .trips import may_fail

MAX_PARTS = 96  # in one generated expression, which keeps compiling quick
SMALL_MAP = 4096  # elements; so few stay in L1 between maps
MAX_SMALL_CODE = 2000  # instructions, as `cost` counts, in a plan's different small maps: over a second of compiling
MAX_KEYS = 65536  # in attention with an epilogue of its weights, where a few whole rows must fit a thread's scratch
MAX_FUSED_ROW = 1024  # floats in a row of a map that is fused into a reduction; several rows must fit L1


class _Flow:
    """Who writes and who reads each buffer."""

    def __init__(self, steps: Sequence[Step], results: Sequence[View]) -> None:
        self.results = {view.buffer for view in results}
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        self.readers: dict[Buffer, set[Step]] = defaultdict(set)
        self.gone: set[Step] = set()
        for step in steps:
            self.add(step)

    def add(self, step: Step) -> None:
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
    needed = _needed(t.steps, results)
    steps = [replace(step) if isinstance(step, Map) else step for step in needed]
    if not _fuse_maps(steps, flow := _Flow(steps, results), small_too=True):
        _fuse_maps(steps := needed, flow := _Flow(steps, results), small_too=False)
    if flow.gone:
        t.fusions["elementwise"] += len(flow.gone)
    steps = [each for step in steps if step not in flow.gone for each in _split(t, step)]
    flow = _Flow(steps, results)
    order = {step: index for index, step in enumerate(steps)}
    for step in steps:
        if isinstance(step, Map) and step not in flow.gone and (call := _become_epilogue(step, flow, order)):
            order[call] = order[step]  # the map's other operands may have come after the call
            t.fusions["epilogue"] += 1
    for step in steps:
        if isinstance(step, KernelCall) and _become_attention(step, flow, t):
            t.fusions["attention"] += 1
        elif isinstance(step, KernelCall) and _fuse_map_into_reduction(step, flow):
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


def _split(t: Tracer, step: Step) -> list[Step]:
    """A map comes after the steps that fill its tables, and those that requantise for it."""
    return [*tabulate(t, step), *separate(t, step), step] if isinstance(step, Map) else [step]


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


def _fuse_maps(steps: Sequence[Step], flow: _Flow, small_too: bool) -> bool:
    """Gives up if the small maps would need too much code. Unfused, each costs well under a microsecond more."""
    costs: dict[tuple[str, ...], int] = {}  # of each kind of small map. Layers that are alike share their code.
    for step in reversed(steps):
        if not isinstance(step, Map) or step in flow.gone:
            continue
        small = hint(step.out.size) <= SMALL_MAP
        while (small_too or not small) and _inline_one(step, flow):
            pass
        if small and small_too and (kind := tuple(part.op for part in step.expr.parts())) not in costs:
            costs[kind] = cost(step.expr)
            if sum(costs.values()) > MAX_SMALL_CODE:
                return False
    return True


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
    """Fuses `step` into the kernel that computes one of its operands, as that kernel's epilogue."""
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
        if recognised(out.epilogue):  # more work would make it generated code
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
    left: Any = second.args["a"]
    weights = left["data"]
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
    if not after or scores.buffer in (view.buffer for view in after.views()):
        return False
    operands: Any = first.args["a"], first.args["b"], second.args["b"]
    q, k, v = (operand["data"] for operand in operands)
    originals, copies = zip(*(_uncopied(view, step, flow) for view, step in ((k, first), (v, second))))
    is_cached = all(x.buffer in t.caches.given for x in originals)
    in_rows = originals[0].adjacent(-2) and originals[1].adjacent(-1)
    if reads_cache := is_cached and in_rows and originals[0].buffer.dtype == originals[1].buffer.dtype:
        k, v = originals  # a cache is read as it is stored, with no copy in float32
    assert second.output
    call = Attend(q, k.permute([0, 1, 2, 3, 5, 4]), v, replace(second.output), first.output.epilogue, after)
    if _zeroes_nan(after, t):
        call.weights, call.zeroed = RESULT, NAN_IS_ZERO
    if not _kernel_takes(call, is_cached):
        return False
    flow.merge(first, second)
    flow.merge(softmax, second)
    flow.gone.update(filter(None, copies) if reads_cache else ())
    second.nodes, second.flops = first.nodes + softmax.nodes + second.nodes, first.flops + second.flops
    call.share_rows(t)
    second.args, workspace = call.arguments(t, t.target.panel)
    second.unit, second.output, second.results = unit_for(t, "attention", k.buffer.dtype), call.out, [workspace]
    return True


def _kernel_takes(call: Attend, is_cached: bool) -> bool:
    """If it does, the batch axes of `call` are now in the kernel's order."""
    if any(x.shape[-1] > MAX_HEAD for x in (call.k, call.v)):
        return False
    if call.weights is not RESULT and call.k.shape[4] > MAX_KEYS:
        return False
    if call.is_strided and (is_cached or same(call.q.shape[4], 1)):  # packing would cost more than a step's products
        return False
    return all(same(x.steps[3], 0) for x in (call.k, call.v)) or call.ungroup()


def _uncopied(view: View, reader: Step, flow: _Flow) -> tuple[View, Step | None]:
    """If `view` is a copy made for this one use: the original, and the step that copies it."""
    if sum(other.buffer is view.buffer for other in reader.reads) > 1:
        return view, None
    writer = flow.private_writer(view.buffer, reader)
    if isinstance(writer, Map) and writer.expr.view and not writer.expr.args and writer.out.whole and view.whole:
        if original := translate(writer.expr.view, writer.out, view):
            return original, writer
    return view, None


def _fuse_map_into_reduction(call: KernelCall, flow: _Flow) -> bool:
    """Fuses a map into the reduction along short rows that reads it, so that the rows are never stored."""
    args: Any = call.args
    if not _is_call(call, "reduce") or not same(args["inner"], 1) or args["x"].buffer.dtype != FLOAT32:
        return False
    writer, n = flow.private_writer(args["x"].buffer, call), args["n"]
    if not isinstance(writer, Map) or may_fail(writer) or not isinstance(n, int) or not 1 < n <= MAX_FUSED_ROW:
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
    """Moves the epilogue's first operation into the kernel, which applies bias, residual and clamp in that order."""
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
