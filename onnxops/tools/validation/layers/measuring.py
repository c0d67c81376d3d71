"""Runs the model beside its reference, and measures the error of each matched value and the part that enters there.

The reference runs just far enough ahead, so only the values that are in use are held. The model runs in *lanes*. One is
the plain run. In another, each matched value is replaced by the reference's, so a node's error there is its own.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ....errors import InputError, NodeError
from ....parse.graph import Node, Value
from ..comparison import relative_error
from ..pieces import Values
from .bounds import Bounds
from .families import is_quantising
from .matching import Match
from .noise import rounding_noise
from .records import SIZE_OPS, Record, Records, Show, is_numbers, is_quantised, masked_alike
from .stepping import RunNode, Steps

Lane = dict[str, Value]
_MARGIN = 1.5  # over the measured effect of rounding


class Reference(Protocol):
    inputs: Values
    outputs: dict[str, str]
    precision: str | None

    def run(self, show: Show) -> dict[str, Value]: ...


@dataclass(eq=False)
class Row:
    record: Record
    reference: Record
    error: float
    local: float  # its error when its inputs are the reference's
    inherited: float  # the largest error among those inputs
    unexplained: bool  # whether `local` stands out from `inherited`, and is more than rounding


@dataclass
class Pairing:
    """The model and its reference, with the records of a run of each, and the matches between those."""

    steps: Steps
    reference: Reference
    ours: Records
    theirs: Records
    matches: dict[str, Match]
    bounds: Bounds
    on_node: Callable[[], None]

    def is_boundary(self, name: str) -> bool:
        """Whether regions end at this value. All the results of a node are taken for right if one has a match."""
        node = self.ours[name].node
        return not node or node.op in SIZE_OPS or any(output in self.matches for output in node.outputs)

    def region(self, name: str) -> list[Record]:
        """This value, after all that leads to it from matched values."""
        found, pending = {name}, [name]
        while pending:
            fresh = {parent for parent in self.ours[pending.pop()].parents if not self.is_boundary(parent)} - found
            found |= fresh
            pending += fresh
        return sorted((self.ours[one] for one in found), key=lambda record: record.index)

    def rows(self) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        errors: dict[str, float] = {}  # of each value, or of the matched ones that it comes from

        def visit(record: Record, expected: np.ndarray | None, lanes: Sequence[Lane]) -> None:
            inherited = max((errors.get(name, 0) for name in record.sources), default=0)
            errors[record.name] = inherited
            if expected is not None:
                plain, own = (lane[record.name] for lane in lanes)
                errors[record.name] = error = self._error(record, plain, expected)
                local = error if own is plain else self._error(record, own, expected)
                unexplained = self._is_unexplained(record, local, inherited, expected, lanes[1])
                rows[record.name] = Row(
                    record, self.matches[record.name].reference, error, local, inherited, unexplained
                )

        self._run([-1, math.inf], visit)
        return rows

    def outputs_when_repaired(self, ends: Sequence[int]) -> list[Lane]:
        """For each end, the outputs if the values up to that index are the reference's."""
        return self._run(ends, lambda *_: None)

    def _error(self, record: Record, value: Value, expected: np.ndarray) -> float:
        if not is_numbers(value) or value.shape != expected.shape:
            return math.inf
        got = record.real(value)
        if self.matches[record.name].reference.has_mask:
            got, expected = (np.where(masked_alike(got, expected), 0, one) for one in (got, expected))
        return relative_error(got, expected)

    def _is_unexplained(self, record: Record, local: float, inherited: float, expected: np.ndarray, lane: Lane) -> bool:
        region = self.region(record.name)
        reads = [self.ours[name] for one in region for name in one.parents]
        unmatched = [one for one in reads if one.name not in self.matches]
        quantises = any(is_quantised(one.dtype) for one in reads) or any(
            is_quantising(one.op) for one in (record, *unmatched)
        )
        floor = self.bounds.floor if quantises else self.bounds.float_floor if record.is_float else 0
        # Amid noise, a small difference may only show that the match is not exact, unless the ops are the same.
        is_same_op = record.op == self.matches[record.name].reference.op and not quantises
        if local <= floor or local <= inherited / 2 and not is_same_op:
            return False
        # A quantiser's own rounding and clipping are left out here. They are judged by its range.
        best = record.grid.real(record.grid.quantised(expected)) if record.grid else expected
        error = self._error(record, lane[record.name], best)
        return error == math.inf or error > floor and error > _MARGIN * self._noise(region, lane)

    def _noise(self, region: Sequence[Record], lane: Lane) -> float:
        """How far rounding moves the region's last value: the RMS of its relative errors over several runs."""
        record = region[-1]
        results = rounding_noise(self.steps.begin(kernels=False), region, self.ours, lane, self.bounds.epsilon)
        moves = [self._error(record, moved, record.real(lane[record.name])) for moved in results]
        return math.sqrt(np.mean([min(move, 1) ** 2 for move in moves if move < math.inf] or 0))

    def _run(self, ends: Sequence[float], visit: Callable[[Record, np.ndarray | None, list[Lane]], None]) -> list[Lane]:
        lanes, held = [dict(self.steps.given) for _ in ends], dict[str, np.ndarray]()
        wanted = Counter(one.reference.name for one in self.matches.values())

        def run_model() -> Iterator[bool]:
            """Yields whenever it needs a value that the reference has not reached."""
            run = self.steps.begin()
            for node, freed in self.steps.freed(self._last_uses()):
                self._advance(run, node, lanes)
                for record in (self.ours[name] for name in node.outputs if name):
                    if not (match := self.matches.get(record.name)):
                        visit(record, None, lanes)
                        continue
                    while (name := match.reference.name) not in held:
                        yield True
                    wanted[name] -= 1
                    theirs = held[name] if wanted[name] else held.pop(name)
                    visit(record, expected := match.laid_like(theirs, record.shape), lanes)
                    if repaired := [lane for lane, end in zip(lanes, ends) if record.index <= end]:
                        value = self._replacement(record, repaired[0][record.name], expected)
                        for lane in repaired:
                            lane[record.name] = value
                for lane in lanes:
                    for name in freed:
                        del lane[name]
                self.on_node()

        def show(record: Record, value: Value) -> None:
            if wanted[record.name] and is_numbers(value):  # torch may overwrite it
                held[record.name] = record.real(np.asarray(value) if record.node else np.array(value))
                next(running, False)

        running = run_model()
        self.reference.run(show)
        if next(running, False):
            raise InputError("the reference runs differently each time, so its values cannot be compared")
        return lanes

    def _advance(self, run: RunNode, node: Node, lanes: list[Lane]) -> None:
        """Lanes share the results of equal inputs, and all random numbers. If a replaced value makes the node fail,
        that lane goes on with the first one's results."""
        done: dict[tuple[int, ...], Lane] = {}
        for lane in lanes:
            key = () if self.steps.is_random(node) else tuple(id(lane[name]) for name in node.reads)
            if not done:
                done[key] = run(node, lane)
            elif key not in done:
                with suppress(NodeError):
                    done[key] = run(node, lane)
            lane |= done.get(key) or next(iter(done.values()))

    def _replacement(self, record: Record, own: Value, expected: np.ndarray) -> Value:
        if not is_numbers(own) or own.shape != expected.shape:
            return own
        if record.grid and own.dtype == record.grid.dtype:
            return record.grid.quantised(expected)
        if self.matches[record.name].reference.has_mask:
            expected = np.where(masked_alike(own, expected), own, expected)
        return own if np.array_equal(own, expected) else np.asarray(expected, own.dtype)  # so that lanes share results

    def _last_uses(self) -> dict[str, int]:
        """A value is held until each region that reads it has run, since one may be run again."""
        last: dict[str, int] = {}
        for at, node in reversed(list(enumerate(self.steps.graph.nodes))):
            end = max([at, *(last.get(name, at) for name in node.outputs if name and not self.is_boundary(name))])
            last.update((name, max(end, last.get(name, end))) for name in node.reads)
        return {name: at for name, at in last.items() if self.is_boundary(name)}
