"""Whether a model differs from its reference by more than its types' rounding, and where the error enters."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ....arguments.inputs import check_inputs
from ....errors import InputError, NodeError, printable
from ....model import Model
from ....parse import dtypes
from ..comparison import Difference, Tolerance, compare, mask_unspecified
from ..float16 import LARGEST
from ..pieces import Values
from ..result import Finding, Layer
from . import jumps
from .bounds import EXACT, VISIBLE, bounds_for, types_used
from .diagnosis import diagnose
from .matching import match
from .measuring import Pairing, Reference, Row
from .records import is_numbers, record_run
from .stepping import Steps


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
    names = _paired(list(ordered), list(reference.inputs))
    try:
        return Steps(reference, check_inputs(reference._instance.definition, {b: inputs[a] for a, b in names.items()}))
    except InputError as error:
        raise InputError(f"the reference does not take the model's inputs: {error}") from None


def _paired(ours: list[str], theirs: list[str], fit: Callable[[str, str], bool] = lambda *_: True) -> dict[str, str]:
    """By name, and the rest in order. If one side has more, those that do not fit are passed over."""
    # Two exports may give the same number to different values.
    pairs = {name: name for name in ours if name in theirs and (not name.isdigit() or set(ours) <= set(theirs))}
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
        try:
            self._theirs, self._expected = record_run(reference.run)
        except NodeError as error:
            raise InputError(f"the reference fails on these inputs: {error}") from None

    def decide(self, made_up: bool) -> Finding | None:
        self._ours, got = record_run(self._steps.run, self._theirs)
        self._pair(got)
        rows = jumps.measure(self._pairing, self._outputs)
        self.result.layers = tuple(
            Layer(name, row.record.node.label, row.record.op, row.reference.name, row.error, row.local)
            for name, row in rows.items()
            if row.record.node
        )
        self.result.differences = differences = self._compare(got)
        wrong = [name for name, one in differences.items() if not one.ok]
        if made_up and any(record.grid for record in self._ours.values()):
            self.result.notes.append("Made-up inputs need not suit the quantisers' ranges. Real ones tell more.")
        if wrong and (group := jumps.worst_jump(self._pairing, rows, self._cost, made_up)):
            return self._diagnose(group)
        for name in wrong:
            # No rounding explains another shape, or an output of a float32 model that has no row, such as a string.
            is_exact = self._bounds == EXACT and not 0 < differences[name].l2 <= self._bounds.limit
            if differences[name].l2 == math.inf or is_exact and name not in rows:
                theirs = self._theirs[self._reference.outputs[self._outputs[name]]]
                return diagnose(self._pairing, [(self._ours[name], theirs)], None)
        for name in wrong:
            if self._strict or self._loss(name, rows) > self._bounds.limit:
                return self._drift(rows, name)
        return self._check_whole()

    def _pair(self, got: Values) -> None:
        expected, reference = self._expected, self._reference
        ours, theirs = ({name: getattr(x, "shape", None) for name, x in side.items()} for side in (got, expected))
        self._outputs = _paired(list(got), list(expected), lambda a, b: ours[a] == theirs[b])
        if not self._outputs:
            raise InputError("the reference returns no tensor to compare with")
        if alone := [name for name in got if name not in self._outputs]:
            self.result.notes.append(printable(f"The reference has no output for {', '.join(map(repr, alone))}."))
        outputs = {name: reference.outputs[other] for name, other in self._outputs.items()}
        inputs = _paired(list(self._steps.inputs), list(reference.inputs))
        matches = match(self._ours, self._theirs, {a: b for a, b in inputs.items() if b in self._theirs}, outputs)
        our_types, their_types = (
            types_used(self._ours, self._steps.precision),
            types_used(self._theirs, reference.precision),
        )
        self._bounds = bounds_for(our_types, their_types)
        half = min((our_types | their_types) & {"bfloat16", "float16"}, default=None)
        self._tolerance = replace(self._tolerance, precision=half)
        self._pairing = Pairing(self._steps, reference, self._ours, self._theirs, matches, self._bounds, self._on_node)

    def _compare(self, got: Values) -> dict[str, Difference]:
        tolerance, differences = self._tolerance if self._strict else replace(self._tolerance, l2=VISIBLE), {}
        expected = {name: self._expected[other] for name, other in self._outputs.items()}
        for name, theirs in mask_unspecified(self._steps.instance.definition, self._steps.inputs, expected).items():
            ours = got[name]
            if is_numbers(ours) and is_numbers(theirs) and dtypes.is_float(ours.dtype) == dtypes.is_float(theirs.dtype):
                common = np.float64 if dtypes.is_float(ours.dtype) else np.int64
                ours, theirs = ours.astype(common), theirs.astype(common)
            differences[name] = compare(ours, theirs, tolerance)
        return differences

    def _cost(self, outputs: Values) -> float:
        return sum(min(one.l2, 100) ** 2 for one in self._compare(outputs).values())

    def _diagnose(self, group: list[Row]) -> Finding:
        finding = diagnose(self._pairing, [(one.record, one.reference) for one in group], group[0])
        row = next((one for one in group if one.record.node and one.record.node.label == finding.nodes[0]), group[0])
        self.result.layers = tuple(replace(one, jump=one.name == row.record.name) for one in self.result.layers)
        return finding

    def _loss(self, name: str, rows: dict[str, Row]) -> float:
        """Rounding may change a label, so an output that is no float is judged by the floats that it comes from."""
        if name not in rows or self._bounds == EXACT and rows[name].record.is_float:
            return self.result.differences[name].l2
        floats, reached = {one for one, row in rows.items() if row.record.is_float}, {name}
        for record in reversed(self._ours.values()):
            reached.update(record.sources if record.name in reached and record.name not in floats else ())
        return max((rows[one].error for one in reached & floats), default=0)

    def _drift(self, rows: dict[str, Row], output: str) -> Finding:
        reason = f"no node is wrong by itself, but rounding adds up (drift) in the output '{output}'"
        if not (largest := sorted(rows.values(), key=lambda row: -row.local)[: jumps.MAX_TRIED]):
            return Finding("drift", printable(reason))
        groups = [jumps.group_from(self._pairing, rows, row) for row in sorted(largest, key=lambda x: x.record.index)]
        row = jumps.costliest(self._pairing, groups, self._cost)[1][0]
        self._diagnose([row])
        assert row.record.node
        return Finding("drift", printable(f"{reason}; most enters at {row.record.node}"), (row.record.node.label,))

    def _check_whole(self) -> Finding | None:
        """The nodes are right one by one. A plain call fuses them, and must be about as close."""
        by_node, bounds = self.result.differences, self._bounds
        is_random = any(map(self._steps.is_random, self._steps.graph.nodes))
        whole = by_node if is_random else self._compare(self._model.arrays(self._steps.inputs))
        self.result.differences = dict(whole)
        for name, one in whole.items():
            allowed = min(bounds.limit, 3 * by_node[name].l2 + 3 * bounds.floor + VISIBLE)
            is_label = not self._ours[name].is_float and one.l2 < math.inf and bounds != EXACT
            if not one.ok and (self._strict or one.l2 > max(allowed, by_node[name].l2) and not is_label):
                reason = f"node by node the model is right, but a whole call differs in '{name}'"
                return Finding("mismatch", printable(f"{reason}: validate it without a reference to find the kernel"))
            self.result.differences[name] = replace(one, problem="")
        if not all(one.ok for one in whole.values()):
            self.result.notes.append("The outputs differ only by the rounding that the types imply.")
        if self._tolerance.precision == "float16" and not self._steps.rounds:
            if any(LARGEST < record.high < math.inf for record in self._ours.values() if record.is_float):
                self.result.notes.append(
                    "Some values pass float16's range, which the CPU hides. Try precision float16."
                )
        return None
