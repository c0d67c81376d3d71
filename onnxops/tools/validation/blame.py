"""Finds the node, or the kernel, that is wrong by itself: when it is given the oracle's own inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ...errors import NodeError, printable
from ...parse import dtypes
from ...parse.graph import Value
from .comparison import Tolerance, compare, compare_outputs
from .pieces import Cutter, Piece, Values
from .result import Case, Finding

Labels = tuple[str, ...]
# How far rounding alone may move one node's results, relative to the largest of them.
_ROUNDING = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_NOISE = 1e-6  # absolute: what is left where inputs of about 1 cancel, or a function's tail is approximated
_FLIPS = 5e-3  # the relative L2 error of a quantised result in which a few near-ties went the other way
_ULPS = 64  # how far rounding may move a value between two nodes of a piece
_HALF_ULPS = 4  # the same for a piece whose inputs were rounded to half precision
_MASKS = 1e30  # a larger value stands for infinity


class Search:
    """`values` are the oracle's: the inputs, and all the inner values that it has."""

    def __init__(
        self, cutter: Cutter, values: Values, oracle: str, tolerance: Tolerance, on_node: Callable[[], None]
    ) -> None:
        self._cutter, self._values, self._oracle, self._tolerance = cutter, values, oracle, tolerance
        self._on_node = on_node

    def faulty_node(self) -> Finding | None:
        cutter = self._cutter
        for node in cutter.nodes:
            # The oracle has no values from inside a function, so those nodes are checked along with its last.
            piece = cutter.cut([name for name in cutter.results(node) if name in self._values], self._values)
            if problem := self._problem(piece, self._values, compiled=False):
                labels = tuple(dict.fromkeys(one.label for one in (node, *piece.graph.nodes)))
                reason = f"{node} is wrong on the inputs that {self._oracle} gave it: {problem}"
                return Finding("node", reason, labels, self._case(piece))
            self._on_node()
        return None

    def faulty_kernel(self, groups: Iterable[Labels]) -> Finding | None:
        for labels in groups:
            piece = self._cutter.cut_group(labels, self._values)
            if problem := self._problem(piece, self._values, compiled=True):
                reason = f"only the compiled path is wrong, in {_group(labels)}: {problem}"
                return Finding("kernel", reason, labels, self._case(piece))
        return None

    def divergence(self, groups: Iterable[Labels], inputs: Values, tolerance: Tolerance) -> Finding:
        """Every piece is right by itself. So one is wrong only within the whole model, or small errors add up."""
        cutter, reason = self._cutter, "no node is wrong by itself, so small errors add up (drift)"
        pieces = {labels: cutter.cut_group(labels, self._values).outputs for labels in groups}
        names = [name for outputs in pieces.values() for name in outputs]
        try:
            ours = {**inputs, **(cutter.model.arrays(inputs, outputs=names) if names else {})}
        except NodeError as error:
            return Finding("error", str(error))
        for labels, outputs in pieces.items():
            expected = {name: self._values[name] for name in outputs}
            if not all(difference.ok for difference in compare_outputs(ours, expected, tolerance).values()):
                if self._problem(cutter.cut(outputs, ours), ours, compiled=False):
                    return Finding(
                        "kernel",
                        f"only the compiled path is wrong, in {_group(labels)} or in the views "
                        "that feed it, and only within the whole model",
                        labels,
                    )
                return Finding("drift", f"{reason}; they first pass the tolerance in {_group(labels)}")
        return Finding("drift", reason)

    def _case(self, piece: Piece) -> Case:
        expected = {name: self._values[name] for name in piece.outputs}
        return Case(piece, expected, self._own_tolerance(expected[piece.outputs[0]], piece))

    def _problem(self, piece: Piece, expected: Values, compiled: bool) -> str:
        if not piece.outputs or any(map(self._cutter.is_random, piece.graph.nodes)):
            return ""
        try:
            got = self._cutter.run(piece, compiled)
        except NodeError as error:
            return str(error)
        rounded = self._cutter.rounded_feeds(piece)
        if any(np.isinf(x.astype(np.float32)).any() for x in rounded):  # the oracle may have computed on a finite value
            return ""
        quantises = any(re.search("(?<!De)[Qq]uantize|QLinear|QGemm", node.op) for node in piece.graph.nodes)
        for name in piece.outputs:
            difference = compare(got[name], expected[name], self._own_tolerance(expected[name], piece))
            if difference.ok or quantises and difference.l2 < _FLIPS:
                continue
            ulps = _HALF_ULPS if rounded else _ULPS if len(piece.graph.nodes) > 1 else 0
            if not ulps or not difference.error < ulps * self._sensitivity(piece, name):
                return printable(f"in '{name}', {difference.problem}")
        return ""

    def _sensitivity(self, piece: Piece, name: str) -> float:
        """How far one ulp in its inputs moves a result. A node may magnify another's rounding, as Sin does."""
        rng = np.random.default_rng(0)
        nudged = replace(piece, feeds={key: _nudge(value, rng) for key, value in piece.feeds.items()})
        try:
            before, after = (self._cutter.run(one, compiled=False)[name] for one in (piece, nudged))
        except NodeError:
            return 0
        moved = compare(after, before, self._tolerance).error
        return moved if np.isfinite(moved) else 0

    def _own_tolerance(self, expected: Value, piece: Piece) -> Tolerance:
        """The user's tolerance, scaled down for small values, but never tighter than rounding."""
        floats = [value for value in (expected, *piece.feeds.values()) if _is_float(value)]
        if not _is_float(expected):
            return self._tolerance
        names = [self._tolerance.precision or "", *(value.dtype.name for value in floats)]
        rounding, peak = max(_ROUNDING.get(name, _ROUNDING["float32"]) for name in names), _peak(expected)
        noise = _NOISE * min(1.0, max(map(_peak, floats)))
        rtol, atol = self._tolerance.bounds(expected.dtype)
        return replace(self._tolerance, rtol=max(rtol, rounding), atol=max(atol * min(1, peak), rounding * peak, noise))


def _is_float(value: Value) -> bool:
    return isinstance(value, np.ndarray) and dtypes.is_float(value.dtype)


def _nudge(value: Value, rng: np.random.Generator) -> Value:
    """Moves each float by one ulp at random. Whole numbers stay: they are exact masks, counts and scales."""
    if not _is_float(value) or not (value.dtype == np.float32 or value.dtype in dtypes.HALVES):
        return value
    towards = rng.choice(np.array([-np.inf, np.inf], value.dtype), value.shape)
    meant = (value == np.rint(value)) & (value.dtype == np.float32 or abs(value) < 256)  # large halves are all whole
    return np.where(meant, value, np.nextafter(value, towards))


def _peak(array: np.ndarray) -> float:
    sizes = np.abs(array if array.itemsize >= 4 else array.astype(np.float32))
    return float(np.max(sizes, initial=0, where=sizes < _MASKS))


def _group(labels: Labels) -> str:
    listing = ", ".join(f"'{label}'" for label in labels)
    return printable(f"the kernel that fuses {listing}" if len(labels) > 1 else f"node {listing}")
