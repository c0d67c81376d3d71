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
from .matching import Match
from .noise import is_quantised, rounding_noise
from .stepping import RunNode, Steps
from .values import SIZE_OPS, See, Seen, Trace, is_numbers, masked_alike

Lane = dict[str, Value]
_MARGIN = 1.5  # over the measured effect of rounding


class Reference(Protocol):
    inputs: Values
    outputs: dict[str, str]
    precision: str | None

    def run(self, see: See) -> dict[str, Value]: ...


@dataclass(eq=False)
class Row:
    seen: Seen
    reference: Seen
    error: float
    local: float  # its error when its inputs are the reference's
    inherited: float  # the largest error among those inputs
    unexplained: bool  # whether `local` stands out from `inherited`, and is more than rounding


@dataclass
class Pairing:
    steps: Steps
    reference: Reference
    model: Trace
    matches: dict[str, Match]
    floor: float  # an error up to this is always taken for rounding
    epsilon: float  # how far rounding may move a float
    on_node: Callable[[], None]

    def is_boundary(self, name: str) -> bool:
        """Whether regions end at this value. All the results of a node are taken for right if one has a match."""
        node = self.model[name].node
        return not node or node.op in SIZE_OPS or any(output in self.matches for output in node.outputs)

    def region(self, name: str) -> list[Seen]:
        """This value, after all that leads to it from matched values."""
        found, pending = {name}, [name]
        while pending:
            fresh = {parent for parent in self.model[pending.pop()].parents if not self.is_boundary(parent)} - found
            found |= fresh
            pending += fresh
        return sorted((self.model[one] for one in found), key=lambda seen: seen.index)

    def rows(self) -> dict[str, Row]:
        rows: dict[str, Row] = {}
        errors: dict[str, float] = {}  # of each value, or of the matched ones that it comes from

        def visit(seen: Seen, expected: np.ndarray | None, lanes: Sequence[Lane]) -> None:
            inherited = max((errors.get(name, 0) for name in seen.sources), default=0)
            errors[seen.name] = inherited
            if expected is not None:
                plain, own = (lane[seen.name] for lane in lanes)
                errors[seen.name] = error = self._error(seen, plain, expected)
                local = error if own is plain else self._error(seen, own, expected)
                unexplained = self._stands_out(seen, local, inherited) and self._exceeds_rounding(
                    seen, expected, lanes[1]
                )
                rows[seen.name] = Row(seen, self.matches[seen.name].reference, error, local, inherited, unexplained)

        self._run([-1, math.inf], visit)
        return rows

    def outputs_when_repaired(self, ends: Sequence[int]) -> list[Lane]:
        """For each end, the outputs if the values up to that index are the reference's."""
        return self._run(ends, lambda *_: None)

    def _error(self, seen: Seen, value: Value, expected: np.ndarray) -> float:
        if not is_numbers(value) or value.shape != expected.shape:
            return math.inf
        got = seen.real(value)
        if self.matches[seen.name].reference.has_mask:
            got, expected = (np.where(masked_alike(got, expected), 0, one) for one in (got, expected))
        return relative_error(got, expected)

    def _stands_out(self, seen: Seen, local: float, inherited: float) -> bool:
        """Amid noise, a small difference may only show that the match is not exact, unless the ops are the same."""
        if local <= self.floor or local > inherited / 2:
            return local > self.floor
        quantised = any(is_quantised(self.model[name].dtype) for one in self.region(seen.name) for name in one.parents)
        return seen.op == self.matches[seen.name].reference.op and not seen.grid and not quantised

    def _exceeds_rounding(self, seen: Seen, expected: np.ndarray, lane: Lane) -> bool:
        """A quantiser's own rounding and clipping are left out here. They are judged by its range."""
        best = seen.grid.real(seen.grid.quantised(expected)) if seen.grid else expected
        error = self._error(seen, lane[seen.name], best)
        if error <= self.floor or error == math.inf:
            return error > self.floor
        results = rounding_noise(
            self.steps.begin(kernels=False), self.region(seen.name), self.model, lane, self.epsilon
        )
        moves = [self._error(seen, moved, seen.real(lane[seen.name])) for moved in results]
        return error > _MARGIN * math.sqrt(np.mean([min(move, 1) ** 2 for move in moves if move < math.inf] or 0))

    def _run(self, ends: Sequence[float], visit: Callable[[Seen, np.ndarray | None, list[Lane]], None]) -> list[Lane]:
        lanes, held = [dict(self.steps.given) for _ in ends], dict[str, np.ndarray]()
        wanted = Counter(one.reference.name for one in self.matches.values())

        def run_model() -> Iterator[bool]:
            """Yields whenever it needs a value that the reference has not reached."""
            run = self.steps.begin()
            for node, freed in self.steps.freed(self._last_uses()):
                self._advance(run, node, lanes)
                for seen in (self.model[name] for name in node.outputs if name):
                    if not (match := self.matches.get(seen.name)):
                        visit(seen, None, lanes)
                        continue
                    while (name := match.reference.name) not in held:
                        yield True
                    wanted[name] -= 1
                    theirs = held[name] if wanted[name] else held.pop(name)
                    visit(seen, expected := match.laid_like(theirs, seen.shape), lanes)
                    if repaired := [lane for lane, end in zip(lanes, ends) if seen.index <= end]:
                        value = self._replacement(seen, repaired[0][seen.name], expected)
                        for lane in repaired:
                            lane[seen.name] = value
                for lane in lanes:
                    for name in freed:
                        del lane[name]
                self.on_node()

        def see(seen: Seen, value: Value) -> None:
            if wanted[seen.name] and is_numbers(value):  # torch may overwrite it
                held[seen.name] = seen.real(np.asarray(value) if seen.node else np.array(value))
                next(running, False)

        running = run_model()
        self.reference.run(see)
        if next(running, False):
            raise InputError("the reference runs differently each time, so its values cannot be compared")
        return lanes

    def _advance(self, run: RunNode, node: Node, lanes: list[Lane]) -> None:
        """Lanes share the results of equal inputs, and all random numbers. If a replaced value makes the node fail,
        that lane goes on with the first one's results."""
        done: dict[tuple[int, ...], Lane] = {}
        for lane in lanes:
            key = (
                ()
                if self.steps.operators[node].random and node.op != "Dropout"
                else tuple(id(lane[name]) for name in node.reads)
            )
            if key not in done:
                with suppress(*[NodeError] * bool(done)):
                    done[key] = run(node, lane)
            lane |= done.get(key) or next(iter(done.values()))

    def _replacement(self, seen: Seen, own: Value, expected: np.ndarray) -> Value:
        if not is_numbers(own) or own.shape != expected.shape:
            return own
        if seen.grid and own.dtype == seen.grid.dtype:
            return seen.grid.quantised(expected)
        if self.matches[seen.name].reference.has_mask:
            expected = np.where(masked_alike(own, expected), own, expected)
        return np.asarray(expected, own.dtype)

    def _last_uses(self) -> dict[str, int]:
        """A value is held until each region that reads it has run, since one may be run again."""
        last: dict[str, int] = {}
        for at, node in reversed(list(enumerate(self.steps.graph.nodes))):
            end = max([at, *(last.get(name, at) for name in node.outputs if name and not self.is_boundary(name))])
            last.update((name, max(end, last.get(name, end))) for name in node.reads)
        return {name: at for name, at in last.items() if self.is_boundary(name)}
