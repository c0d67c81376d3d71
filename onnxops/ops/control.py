"""Ops that run subgraphs. On numpy arrays they return numpy arrays, so the compiled path uses them too."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, Protocol

import numpy as np

from ..consts import Const
from ..parse import dtypes
from ..parse.graph import Graph, Node, Value, ValueInfo
from ..primitives.protocol import kind_of
from ..registry import Attributes, op
from ..shapes.equations import Equations, Known, computed, is_just
from ..system import limits
from .lib.common import axis_of
from .lib.primitives import check_range, dtype_of, for_slicing
from .pad import pad
from .sequence import join

_PLAIN_LOGIC = ("Constant", "Identity", "Cast", "Not", "And", "Or")  # none of these draws random numbers


class Body(Protocol):
    graph: Graph
    read: Callable[[Value], np.ndarray]

    def __call__(self, *args: Value) -> list[Value]: ...


def _trip(body: Body, args: Sequence[Value], carried: int) -> list[Value]:
    """Runs `body` once. Of its outputs, all but the first `carried` are scan outputs.

    The results are computed now, since a lazy library gets slower as its graph and its number of live tensors grow.
    """
    results = body(*args)
    # What a trip adds to a sequence is last, as a rule; reading all of it each time would cost quadratic time.
    fresh = [value[-1] if isinstance(value, list) and value else value for value in results]
    kind_of(*fresh).compute(fresh)
    for at, (value, last) in enumerate(zip(results, fresh)):
        if (at >= carried or last is not value) and (piece := for_slicing(last)) is not last:
            results[at] = piece if last is value else [*value[:-1], piece]
    return results


def stack(parts: Sequence[Value], info: ValueInfo, axis: int = 0) -> Value:
    """A scan output. If the loop made no trips, its shape and type are those that the body declares."""
    if parts:
        return join(parts, axis, new_axis=True)
    shape = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    shape.insert(0 if info.shape is None else axis_of(axis, len(shape) + 1), 0)
    return np.empty(shape, info.dtype or dtypes.FLOAT32)


def _scan_outputs(body: Body, carried: int) -> tuple[ValueInfo, ...]:
    if len(body.graph.outputs) < carried:
        raise ValueError(f"the body must give at least {carried} outputs, and gives {len(body.graph.outputs)}")
    return body.graph.outputs[carried:]


def _if_shapes(e: Equations, node: Node, condition: Known) -> list[Known]:
    def either(a: Known, b: Known) -> Known:
        alike = a.shape is not None and b.shape is not None and len(a.shape) == len(b.shape)
        shape = (
            tuple(x if is_just(computed(operator.sub, x, y), 0) else None for x, y in zip(a.dims, b.dims))
            if alike
            else None
        )
        empty = any(is_just(size, 0) for x in (a, b) for size in x.shape or ())
        return Known(shape, caches=a.caches | b.caches, placeholder=empty or a.placeholder or b.placeholder)

    return list(map(either, e.run(node.graphs["then_branch"]), e.run(node.graphs["else_branch"])))


@op("If", structural=True, shape=_if_shapes)
def if_(condition: Const[bool], *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch)())


@op("Loop", structural=True, repeats=True)
def loop(
    trips: Const[int | None] = None, condition: Const[bool | None] = None, *state: Value, body: Body
) -> tuple[Value, ...]:
    carried = 1 + len(state)
    infos = _scan_outputs(body, carried)
    scanned: list[list[Value]] = [[] for _ in infos]
    if len(body.graph.inputs) != 1 + carried:
        raise ValueError(f"the body must take {1 + carried} inputs, and takes {len(body.graph.inputs)}")
    step_shape, going_shape = [(1,) * len(info.shape or ()) for info in body.graph.inputs[:2]]
    going = np.full(going_shape, condition is None or bool(condition))
    for step in itertools.count() if trips is None else range(trips):
        if not (going := body.read(going)).item():
            break
        results = _trip(body, [np.full(step_shape, step, np.int64), going, *state], carried)
        going, state = results[0], tuple(results[1:carried])
        if step == 0 and trips and infos and _condition_is_fixed(body.graph) and body.read(going).item():
            limits.check_allocation(trips * sum(math.prod(x.shape) * dtype_of(x).itemsize for x in results[carried:]))
        for parts, value in zip(scanned, results[carried:]):
            parts.append(value)
    return *state, *map(stack, scanned, infos)


def _condition_is_fixed(body: Graph) -> bool:
    """Whether a Loop's body, once it has said to go on, says so in every trip."""
    part = body.select([body.outputs[0].name])
    changing = [info.name for at, info in enumerate(body.inputs) if at != 1]
    plain = all(not node.domain and node.op in _PLAIN_LOGIC for node in part.nodes)
    return plain and part.last_use.keys().isdisjoint(changing)


class Scanning(Attributes):
    num_scan_inputs: int
    scan_input_axes: list[int] | None = None
    scan_input_directions: list[int] | None = None
    scan_output_axes: list[int] | None = None
    scan_output_directions: list[int] | None = None

    def carried(self, count: int) -> int:
        """How many of the node's `count` inputs are loop variables."""
        if not 0 < self.num_scan_inputs <= count:
            raise ValueError(f"cannot scan {self.num_scan_inputs} of {count} inputs")
        return count - self.num_scan_inputs

    def each(self, side: Literal["input", "output"], items: Sequence[Value]) -> list[tuple[Value, int, int]]:
        """Each scan input or output, with its axis and whether it runs backward."""
        columns = []
        for name in (f"scan_{side}_axes", f"scan_{side}_directions"):
            columns.append(values := getattr(self, name) or [0] * len(items))
            if len(values) != len(items):
                raise ValueError(f"{name} has {len(values)} entries, and needs {len(items)}")
        return list(zip(items, columns[0], columns[1]))


@op("Scan", since=9, structural=True)
def scan(*values: Value, body: Body, attrs: Scanning) -> tuple[Value, ...]:
    carried = attrs.carried(len(values))
    state, infos = values[:carried], _scan_outputs(body, carried)
    xs = [(for_slicing(x), axis_of(axis, x.ndim), back) for x, axis, back in attrs.each("input", values[carried:])]
    lengths = {x.shape[axis] for x, axis, _ in xs}
    if len(lengths) > 1:
        raise ValueError(f"the scan inputs differ in length: {sorted(lengths)}")
    scanned: list[list[Value]] = [[] for _ in infos]
    for step in range(lengths.pop()):
        items = [x[(slice(None),) * axis + (-1 - step if back else step, ...)] for x, axis, back in xs]
        results = _trip(body, [*state, *items], carried)
        state = tuple(results[:carried])
        for parts, value in zip(scanned, results[carried:]):
            parts.append(value)
    outputs = zip(attrs.each("output", scanned), infos)
    return *state, *(stack(parts[::-1] if back else parts, info, axis) for (parts, axis, back), info in outputs)


@op("Scan", since=8, structural=True)
def scan_batches(
    lengths: Const[np.ndarray | None],
    *values: Value,
    body: Body,
    num_scan_inputs: int,
    directions: list[int] | None = None,
) -> tuple[Value, ...]:
    carried, (batches, longest) = len(values) - num_scan_inputs, values[-1].shape[:2]
    lengths = np.full(batches, longest) if lengths is None else lengths
    if lengths.shape != (batches,) or any(value.shape[:1] != (batches,) for value in values):
        raise ValueError("the inputs differ in batch size")
    check_range(lengths, 0, longest, "length")
    values = tuple(for_slicing(value) for value in values)
    attrs = Scanning(num_scan_inputs=num_scan_inputs, scan_input_directions=directions)
    rows = [
        scan(
            *(x[batch, ...] if at < carried else x[batch, :length] for at, x in enumerate(values)),
            body=body,
            attrs=attrs,
        )
        for batch, length in enumerate(lengths.tolist())
    ]
    results = []
    for at, info in enumerate(body.graph.outputs):
        column = [row[at] for row in rows]
        if at >= carried:  # zeros follow the end of a short sequence
            column = [pad(part, [0, longest - part.shape[0]], None, [0]) for part in column]
            info = info if info.shape is None else replace(info, shape=(longest, *info.shape))
        results.append(values[at] if at < carried and not rows else stack(column, info))
    return tuple(results)


@op("SequenceMap", since=17, structural=True)
def sequence_map(sequence: Value, *others: Value, body: Body) -> tuple[Value, ...]:
    if not isinstance(sequence, list) or any(isinstance(x, list) and len(x) != len(sequence) for x in others):
        raise ValueError("the first input must be a sequence, and all sequences must have one length")
    rows = [
        _trip(body, [x[at] if isinstance(x, list) else x for x in (sequence, *others)], 0)
        for at in range(len(sequence))
    ]
    return tuple([row[at] for row in rows] for at in range(len(body.graph.outputs)))
