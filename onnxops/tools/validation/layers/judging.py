"""Whether a model differs from its reference by more than its types' rounding, and where the error enters."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....arguments.inputs import check_inputs
from ....errors import InputError, NodeError, printable
from ....model import Model
from ....parse import dtypes
from ....parse.graph import Value
from ..blame import Finding
from ..comparison import Difference, Tolerance, compare, mask_unspecified
from ..float16 import LARGEST
from ..pieces import Values
from ..result import Layer
from .diagnosis import diagnose
from .families import MOVES, family
from .matching import match
from .measuring import Pairing, Reference, Row
from .noise import is_quantised
from .quantisers import range_fault
from .stepping import SIZE_OPS, Steps
from .values import Trace, is_numbers, trace


@dataclass(frozen=True, order=True)
class _Rounding:
    """What a type's rounding implies, as relative errors."""

    limit: float  # for an output. Beyond it the model has lost its accuracy, even if no node is wrong.
    floor: float  # for one layer, without a closer look
    epsilon: float  # for one float, with a margin


_TYPES = {
    "float32": _Rounding(1e-3, 2e-5, 4e-6),
    "float16": _Rounding(0.05, 2e-3, 2e-3),
    "bfloat16": _Rounding(0.2, 1.6e-2, 1.6e-2),
    "quantised": _Rounding(0.75, 2e-2, 0),
    "int8": _Rounding(0.75, 5e-2, 0.1),
}
_QUANTISED = re.compile("[Qq]uantize|^Q[A-Z]|Integer|NBits|Bnb4")
_VISIBLE = 1e-3  # a relative L2 error in an output, however small its elements are
_MAX_TRIED = 4  # suspects whose effect on the outputs is measured


@dataclass
class Comparison:
    finding: Finding | None = None
    differences: dict[str, Difference] = field(default_factory=dict)
    layers: tuple[Layer, ...] = ()
    notes: list[str] = field(default_factory=list)


def is_module(reference: object) -> bool:
    return "torch" in sys.modules and isinstance(reference, sys.modules["torch"].nn.Module)


def compare_layers(
    model: Model, reference: Any, inputs: Values, tolerance: Tolerance, made_up: bool, on_node: Callable[[], None]
) -> Comparison:
    """`reference` is a Model or a torch module. Any bounds in `tolerance` replace those of the types."""
    with np.errstate(all="ignore"):
        judge = _Judge(model, _open(reference, model, inputs), inputs, tolerance, on_node)
        try:
            judge.result.finding = judge.decide(made_up)
        except NodeError as error:
            judge.result.finding = Finding("error", str(error))
    return judge.result


def _open(reference: Any, model: Model, inputs: Values) -> Reference:
    ordered = {name: inputs[name] for name in model.inputs if name in inputs}
    if is_module(reference):
        from .torch_steps import TorchSteps

        return TorchSteps(reference, ordered)
    names = _paired(list(ordered), list(reference.inputs), lambda *_: True)
    try:
        return Steps(reference, check_inputs(reference._instance.definition, {b: inputs[a] for a, b in names.items()}))
    except InputError as error:
        raise InputError(f"the reference does not take the model's inputs: {error}") from None


def _paired(ours: list[str], theirs: list[str], fit: Callable[[str, str], bool]) -> dict[str, str]:
    """By name, and the rest in order. If one side has more, those that do not fit are passed over."""
    pairs = {name: name for name in ours if name in theirs}
    ours, theirs = [name for name in ours if name not in pairs], [name for name in theirs if name not in pairs]
    even = len(ours) == len(theirs)
    for name in ours:
        if other := next((one for one in theirs if even or fit(name, one)), None):
            pairs[name] = theirs.pop(theirs.index(other))
    return pairs if pairs or not (ours and theirs) else {ours[0]: theirs[0]}


class _Judge:
    def __init__(
        self, model: Model, reference: Reference, inputs: Values, tolerance: Tolerance, on_node: Callable[[], None]
    ) -> None:
        self.result, self._model, self._reference, self._on_node = Comparison(), model, reference, on_node
        self._steps, self._tolerance = Steps(model, inputs), tolerance
        self._strict = tolerance.rtol is not None or tolerance.atol is not None
        self._expected: Values = {}
        try:
            self._theirs = trace(lambda see: setattr(self, "_expected", reference.run(see)))
        except NodeError as error:
            raise InputError(f"the reference fails on these inputs: {error}") from None

    def decide(self, made_up: bool) -> Finding | None:
        got: dict[str, Value] = {}
        self._ours = trace(lambda see: got.update(self._steps.run(see)), self._theirs)
        self._pair(got)
        rows = self._measure()
        self.result.layers = tuple(
            Layer(name, row.seen.node.label, row.seen.op, row.reference.name, row.error, row.local)
            for name, row in rows.items()
            if row.seen.node
        )
        self.result.differences = differences = self._compare(got)
        wrong = [name for name, one in differences.items() if not one.ok]
        if wrong and (group := self._faulty(rows, made_up)):
            return self._diagnose(group)
        for name in wrong:
            if name not in rows and (differences[name].l2 == math.inf or self._rounding == _TYPES["float32"]):
                if differences[name].l2 > self._rounding.limit or not differences[name].l2:
                    return diagnose(
                        self._pairing,
                        self._theirs,
                        [(self._ours[name], self._theirs[self._reference.outputs[self._outputs[name]]])],
                        None,
                    )
        if lost := [
            name for name in wrong if self._strict or self._loss(name, differences, rows) > self._rounding.limit
        ]:
            return self._drift(rows, lost[0])
        return self._check_whole(got, rows)

    def _pair(self, got: Values) -> None:
        expected, reference = self._expected, self._reference
        self._outputs = _paired(
            list(got),
            list(expected),
            lambda a, b: (
                np.shape(got[a]) == np.shape(expected[b]) if is_numbers(got[a]) and is_numbers(expected[b]) else False
            ),
        )
        if not self._outputs:
            raise InputError("the reference returns no tensor to compare with")
        if alone := [name for name in got if name not in self._outputs]:
            self.result.notes.append(printable(f"The reference has no output for {', '.join(map(repr, alone))}."))
        outputs = {name: reference.outputs[other] for name, other in self._outputs.items()}
        inputs = _paired(list(self._steps.inputs), list(reference.inputs), lambda *_: True)
        matches = match(self._ours, self._theirs, {a: b for a, b in inputs.items() if b in self._theirs}, outputs)
        ours, theirs = _types(self._ours, self._steps.precision), _types(self._theirs, reference.precision)
        # Nothing is known of where the reference rounds, unless the model rounds alike.
        types = [_TYPES[name] for name in ours | theirs | ({"int8"} if "quantised" in theirs - ours else set())]
        self._rounding = replace(max(types), epsilon=max(one.epsilon for one in types))
        self._tolerance = replace(
            self._tolerance, precision=min((ours | theirs) & {"bfloat16", "float16"}, default=None)
        )
        floor, epsilon = self._rounding.floor, self._rounding.epsilon
        self._pairing = Pairing(self._steps, reference, self._ours, matches, floor, epsilon, self._on_node)

    def _compare(self, got: Values) -> dict[str, Difference]:
        tolerance, differences = self._tolerance if self._strict else replace(self._tolerance, l2=_VISIBLE), {}
        expected = {name: self._expected[other] for name, other in self._outputs.items()}
        for name, theirs in mask_unspecified(self._steps.instance.definition, self._steps.inputs, expected).items():
            ours = got[name]
            if is_numbers(ours) and is_numbers(theirs) and dtypes.is_float(ours.dtype) == dtypes.is_float(theirs.dtype):
                common = np.float64 if dtypes.is_float(ours.dtype) else np.int64
                ours, theirs = ours.astype(common), theirs.astype(common)
            differences[name] = compare(ours, theirs, tolerance)
        return differences

    def _measure(self) -> dict[str, Row]:
        rows = self._pairing.rows()
        for _ in range(3):
            if not (false := self._false_matches(rows)):
                break
            self._pairing.matches = {name: one for name, one in self._pairing.matches.items() if name not in false}
            rows = self._pairing.rows()
        return rows

    def _false_matches(self, rows: dict[str, Row]) -> set[str]:
        """Values that differ only because the two models go different ways to the same result: their error leaves no
        trace in the next matched values, or those are better without the reference's value."""
        noise: dict[str, float] = {}  # the error before any that is unexplained
        tainted: set[str] = set()
        for name, seen in self._ours.items():
            parents, row = seen.parents if seen.op not in SIZE_OPS else (), rows.get(name)
            if row and row.unexplained or not tainted.isdisjoint(parents):
                tainted.add(name)
            noise[name] = row.error if row and name not in tainted else max((noise[p] for p in parents), default=0)
        false, after, harmed = set[str](), dict[str, float](), set[str]()
        for name, seen in reversed(self._ours.items()):
            row, later = rows.get(name), after.get(name, 0)
            if (
                row
                and name in tainted
                and name not in self._outputs
                and row.error > max(2 * later, self._rounding.floor)
            ):
                if name in harmed or later <= min(max(self._rounding.floor, 1.3 * noise[name]), row.error / 20):
                    false.add(name)
            kept = row if name not in false else None
            for parent in seen.parents if seen.op not in SIZE_OPS else ():
                error = kept.error if kept else math.inf if name in self._outputs else later
                after[parent] = max(after.get(parent, 0), error)
                if (
                    kept.error < 0.7 * kept.local > self._rounding.floor
                    if kept
                    else name in harmed and not (row and row.unexplained)
                ):
                    harmed.add(parent)
        return false

    def _faulty(self, rows: dict[str, Row], made_up: bool) -> list[Row]:
        """The rows of the fault that costs the outputs most; none if there is only rounding."""
        shares: dict[Row, float] = {}  # how much of the error must enter at each suspect, for it to be a fault
        groups, scales = list[list[Row]](), set[str]()
        for name, row in rows.items():
            fault = range_fault(self._pairing, row)
            if fault and not fault.gross and made_up:
                self.result.notes.append("Made-up inputs do not suit the quantisers' ranges. Real ones tell more.")
                fault = None
            if fault and fault.share and row.local < row.inherited / 4:  # it is lost in the noise
                fault = None
            if not (fault or row.unexplained) or any(row in group for group in groups):
                continue
            is_guess = row.inherited > 0.5 and row.reference.name != name  # so far from a fault, the match may be wrong
            if is_guess and 0 in shares.values() or fault and fault.grid.scale_name in scales:
                continue
            groups.append(group := self._group(row, rows))
            shares[row] = fault.share if fault and not any(one.unexplained for one in group) else 0
            scales.update([fault.grid.scale_name] if fault else [])
        certain = [group for group in groups if not shares[group[0]]]
        if len(certain) == 1 or not groups:
            return certain[0] if certain else []
        share, group = self._costliest(certain or groups)
        return group if share >= shares[group[0]] else []

    def _group(self, first: Row, rows: dict[str, Row]) -> list[Row]:
        """A row, and the next ones if its reference's value does not repair them: the match may be off by a node."""
        group, depths = [first], {first.seen.name: 0}
        for name, seen in self._ours.items():
            depth = min((depths[parent] for parent in seen.parents if parent in depths), default=None)
            if depth is None or depth >= 2 or seen.op in SIZE_OPS:
                continue
            if name in rows and rows[name].local > max(self._rounding.floor, min(first.local, 1) / 4):
                depths[name] = depth + 1
                group.append(rows[name])
            elif name not in rows or family(seen.op) in MOVES:
                depths[name] = depth
        return group

    def _costliest(self, groups: Sequence[list[Row]]) -> tuple[float, list[Row]]:
        """Repairs the model up to each group, and then past it. The drop in the outputs' squared error is its share."""
        largest = sorted(groups[1:], key=lambda group: -group[0].local)[: _MAX_TRIED - 1]
        groups = [groups[0], *sorted(largest, key=lambda group: group[0].seen.index)]
        ends = [end for group in groups for end in (group[0].seen.index - 1, group[-1].seen.index)]
        lanes = self._pairing.outputs_when_repaired([-1, *ends])
        costs = np.minimum.accumulate([sum(min(one.l2, 100) ** 2 for one in self._compare(x).values()) for x in lanes])
        drops = costs[1::2] - costs[2::2]
        return drops.max() / (costs[0] or 1), groups[drops.argmax()]

    def _diagnose(self, group: list[Row]) -> Finding:
        finding = diagnose(self._pairing, self._theirs, [(one.seen, one.reference) for one in group], group[0])
        row = next((one for one in group if one.seen.node and one.seen.node.label == finding.nodes[0]), group[0])
        self.result.layers = tuple(replace(one, jump=one.name == row.seen.name) for one in self.result.layers)
        return finding

    def _loss(self, name: str, differences: dict[str, Difference], rows: dict[str, Row]) -> float:
        """Rounding may change a label, so an output that is no float is judged by the floats that it comes from."""
        if name in rows and not rows[name].seen.is_float:
            return max(self._floats_before(name, rows), default=0)
        return rows[name].error if name in rows else differences[name].l2

    def _floats_before(self, name: str, rows: dict[str, Row]) -> list[float]:
        ancestors = {name}
        for seen in reversed(self._ours.values()):
            if seen.name in ancestors and not (seen.name in rows and seen.is_float) and seen.op not in SIZE_OPS:
                ancestors.update(seen.parents)
        return [rows[one].error for one in ancestors if one in rows and rows[one].seen.is_float]

    def _drift(self, rows: dict[str, Row], output: str) -> Finding:
        reason = f"no node is wrong by itself, but rounding adds up (drift) in the output '{output}'"
        if not (largest := sorted(rows.values(), key=lambda row: -row.local)[:_MAX_TRIED]):
            return Finding("drift", printable(reason))
        row = self._costliest([self._group(one, rows) for one in sorted(largest, key=lambda one: one.seen.index)])[1][0]
        self._diagnose([row])
        assert row.seen.node
        return Finding("drift", printable(f"{reason}; most enters at {row.seen.node}"), (row.seen.node.label,))

    def _check_whole(self, stepped: Values, rows: dict[str, Row]) -> Finding | None:
        """The nodes are right one by one. A plain call fuses them, and must be about as close."""
        by_node, rounding = self.result.differences, self._rounding
        is_random = any(self._steps.operators[node].random for node in self._steps.graph.all_nodes())
        whole = by_node if is_random else self._compare(self._model.arrays(self._steps.inputs))
        self.result.differences = dict(whole)
        for name, one in whole.items():
            allowed = min(rounding.limit, 3 * by_node[name].l2 + 3 * rounding.floor + _VISIBLE)
            is_label = not self._ours[name].is_float and one.l2 < math.inf and rounding != _TYPES["float32"]
            if not one.ok and (self._strict or one.l2 > max(allowed, by_node[name].l2) and not is_label):
                reason = f"node by node the model is right, but a whole call differs in '{name}'"
                return Finding("mismatch", printable(f"{reason}: validate it without a reference to find the kernel"))
            self.result.differences[name] = replace(one, problem="")
        if not all(one.ok for one in whole.values()):
            self.result.notes.append("The outputs differ only by the rounding that the types imply.")
        if self._tolerance.precision == "float16" and not self._steps.rounds:
            if any(LARGEST < seen.high < math.inf for seen in self._ours.values() if seen.is_float):
                self.result.notes.append(
                    "Some values pass float16's range, which the CPU hides. Try precision float16."
                )
        return None


def _types(values: Trace, precision: str | None) -> set[str]:
    """The keys of `_TYPES` that a run has used."""
    names = {seen.dtype.name for seen in values.values() if seen.dtype is not None} - {"int8"} | {
        "float32",
        precision or "",
    }
    quantises = any(seen.op and _QUANTISED.search(seen.op) for seen in values.values())
    float8 = any(is_quantised(seen.dtype) and seen.is_float for seen in values.values())
    return names & _TYPES.keys() | ({"quantised"} if quantises or float8 else set())
