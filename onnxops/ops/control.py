"""Ops that run subgraphs. Given only arrays, they make no other kind of tensor, so the compiled path uses them too."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from ..consts import Const
from ..parse import dtypes
from ..parse.graph import Graph, Value, ValueInfo
from ..registry import op
from ..system import limits
from ..tensors.protocol import kind_of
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
    """Runs `body` once. Of its outputs, all but the first `carried` are to be piled up.

    A lazy library's cost for each step grows with the length of a lazy chain, and with the number of live tensors.
    """
    results = body(*args)
    # What a trip adds to a sequence is last, as a rule; reading all of it each time would cost quadratic time.
    fresh = [value[-1] if isinstance(value, list) and value else value for value in results]
    kind_of(*fresh).compute(fresh)
    for at, (value, last) in enumerate(zip(results, fresh)):
        if (at >= carried or last is not value) and (piece := for_slicing(last)) is not last:
            results[at] = piece if last is value else [*value[:-1], piece]
    return results


def stack(pile: Sequence[Value], info: ValueInfo, axis: int = 0) -> Value:
    """A scan output. After no trips, only the type that parsing gave the body tells what it would have held."""
    if pile:
        return join(pile, axis, new_axis=True)
    shape = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    shape.insert(0 if info.shape is None else axis_of(axis, len(shape) + 1), 0)
    return np.empty(shape, info.dtype or dtypes.FLOAT32)


def _piled_outputs(body: Body, carried: int) -> tuple[ValueInfo, ...]:
    if len(body.graph.outputs) < carried:
        raise ValueError(f"the body must give at least {carried} outputs, and gives {len(body.graph.outputs)}")
    return body.graph.outputs[carried:]


@op("If", structural=True)
def if_(condition: Const[bool], *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    return tuple((then_branch if condition else else_branch)())


@op("Loop", structural=True)
def loop(
    trips: Const[int | None] = None, condition: Const[bool | None] = None, *state: Value, body: Body
) -> tuple[Value, ...]:
    carried = 1 + len(state)
    infos = _piled_outputs(body, carried)
    piles: list[list[Value]] = [[] for _ in infos]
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
        for pile, value in zip(piles, results[carried:]):
            pile.append(value)
    return *state, *map(stack, piles, infos)


def _condition_is_fixed(body: Graph) -> bool:
    """Whether a Loop's body, once it has said to go on, says so in every trip."""
    part = body.select([body.outputs[0].name])
    changing = [info.name for at, info in enumerate(body.inputs) if at != 1]
    plain = all(not node.domain and node.op in _PLAIN_LOGIC for node in part.nodes)
    return plain and part.last_use.keys().isdisjoint(changing)


def _one_each(values: list[int] | None, count: int, name: str) -> list[int]:
    if values and len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries, and needs {count}")
    return values or [0] * count


@op("Scan", since=9, structural=True)
def scan(
    *values: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: list[int] | None = None,
    scan_input_directions: list[int] | None = None,
    scan_output_axes: list[int] | None = None,
    scan_output_directions: list[int] | None = None,
) -> tuple[Value, ...]:
    if not 0 < num_scan_inputs <= len(values):
        raise ValueError(f"cannot scan {num_scan_inputs} of {len(values)} inputs")
    carried = len(values) - num_scan_inputs
    state, xs = values[:carried], [for_slicing(x) for x in values[carried:]]
    infos = _piled_outputs(body, carried)
    axes = [axis_of(axis, x.ndim) for x, axis in zip(xs, _one_each(scan_input_axes, len(xs), "scan_input_axes"))]
    backward = _one_each(scan_input_directions, len(xs), "scan_input_directions")
    lengths = {x.shape[axis] for x, axis in zip(xs, axes)}
    if len(lengths) > 1:
        raise ValueError(f"the scan inputs differ in length: {sorted(lengths)}")
    piles: list[list[Value]] = [[] for _ in infos]
    for step in range(lengths.pop()):
        items = [
            x[(slice(None),) * axis + (-1 - step if back else step, ...)] for x, axis, back in zip(xs, axes, backward)
        ]
        results = _trip(body, [*state, *items], carried)
        state = tuple(results[:carried])
        for pile, value in zip(piles, results[carried:]):
            pile.append(value)
    prepend = _one_each(scan_output_directions, len(infos), "scan_output_directions")
    piles = [pile[::-1] if back else pile for pile, back in zip(piles, prepend)]
    return *state, *map(stack, piles, infos, _one_each(scan_output_axes, len(infos), "scan_output_axes"))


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
    rows = [
        scan(
            *(x[batch, ...] if at < carried else x[batch, :length] for at, x in enumerate(values)),
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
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
