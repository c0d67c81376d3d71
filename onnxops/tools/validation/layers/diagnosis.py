"""Picks the node at fault among those between two matched values, and says what its fault looks like."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ....errors import printable
from ....parse.dtypes import FLOAT16
from ....parse.graph import Node
from ....precision.halves import is_added
from ....runtime.constants import digest
from ..float16 import LARGEST
from ..result import Finding
from .families import MOVES, SELECTIONS, family, is_recurrent, parts_of
from .measuring import Pairing, Row
from .ranges import range_fault
from .records import Record, Records, is_quantised, squeezed
from .weights import float_weights, folded, has_wrong_scale, least_gap, least_gap_to_parts, normalised_by, past_copies

_DEFAULT_ITEMS = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}
# These follow from the types and from the weights' shapes and layouts.
_IGNORED_ATTRIBUTES = {"to", "kernel_shape", "stash_type", "allowzero", "transA", "transB"}
# The position of the bias among a node's inputs.
_BIASES = dict.fromkeys(["Conv", "ConvTranspose", "FusedConv", "Gemm", "FusedGemm", "LayerNormalization"], 2)
_BIASES |= {"QLinearConv": 8, "QGemm": 6, "Add": 0}
_FOLDING_ERROR = 1e-4  # relative


class Verdict(NamedTuple):
    kind: str
    node: Node | None
    reason: str


def diagnose(pairing: Pairing, pairs: Sequence[tuple[Record, Record]], first: Row | None) -> Finding:
    """`pairs` are the model's values where an error enters, each with the reference's. `first` is the first one's row.
    Only an output of the wrong size or type has none."""
    suspects = _Suspects(pairing, pairs)
    own_range, earlier_range = list[Verdict](), list[Verdict]()
    if first and (fault := range_fault(pairing, first)):
        if fault.grid.node is first.record.node:
            own_range.append(Verdict(fault.kind, fault.grid.node, fault.reason))
        elif fault.kind != "coarse" or not first.unexplained:  # otherwise another fault has made its values small
            earlier_range.append(Verdict(fault.kind, fault.grid.node, fault.reason))
    tests = (
        suspects.overflows(),
        own_range,
        suspects.differences(),
        suspects.missing_biases(),
        suspects.extra_ops(),
        earlier_range,  # it was judged by the model's own values, which any of the faults above would spoil
        suspects.missing_ops(),
        suspects.guesses(),
    )
    kind, node, reason = next(verdict for test in tests for verdict in test)
    labels = dict.fromkeys(one.label for one in (node, *(record.node for record in suspects.data)) if one)
    return Finding(kind, printable(f"the error enters at {node or 'a constant output'}: {reason}"), tuple(labels))


class _Suspects:
    """The values of both models since they last agreed. Each test yields its likeliest verdict first."""

    def __init__(self, pairing: Pairing, pairs: Sequence[tuple[Record, Record]]) -> None:
        self._pairing, self._model, self._reference = pairing, pairing.ours, pairing.theirs
        self._first = pairs[0][0]
        ours = {record for end, _ in pairs for record in pairing.region(end.name)}
        for parent in [parent for record in ours for parent in self._parents(record)]:
            while self._may_hide_a_fault(parent):
                ours.add(parent)
                parent = self._parents(parent)[0]
        computed = (one for one in ours if one.node and not is_added(one.node) and one.role != "weight")
        self._ours = sorted(computed, key=lambda record: record.index)
        self.data = [record for record in self._ours if record.role == "data"] or [self._first]
        earlier = {name for name, one in self._model.items() if one.index < pairs[-1][0].index and one not in ours}
        taken = {match.reference for name, match in pairing.matches.items() if name in earlier}
        self._theirs = list(dict.fromkeys(theirs for _, theirs in pairs))
        for record in self._theirs:
            parents = (self._reference[name] for name in record.sources)
            self._theirs += [one for one in parents if one not in taken and one not in self._theirs]
        self._theirs.sort(key=lambda record: record.index)
        self._their_weights = _weights_of(self._theirs, self._reference)
        self._unfolded = [] if _batch_norms(self._theirs) else _batch_norms(self._ours)  # the reference folds these
        self._folding_error = max(_FOLDING_ERROR, pairing.bounds.floor)

    def _parents(self, record: Record) -> list[Record]:
        return [self._model[name] for name in record.parents]

    def _may_hide_a_fault(self, record: Record) -> bool:
        """A wrong move, or a node that does nothing by mistake, still matches the reference's value for its input."""
        match = self._pairing.matches.get(record.name)
        if family(record.op) in ("transpose", "reshape"):
            return not match or bool(match.order) or match.reference.shape != record.shape
        if family(record.op) == "copy":
            return record.op == "Identity"
        return bool(match and record.parents) and match == self._pairing.matches.get(record.parents[0])

    def _peers(self, record: Record) -> list[Record]:
        """The reference's values that the same op makes here: only the matched one, if that is among them."""
        match = self._pairing.matches.get(record.name)
        peers = [one for one in self._theirs if one.op == record.op and len(one.shape) == len(record.shape)]
        return [match.reference] if match and match.reference in peers else peers

    def overflows(self) -> Iterator[Verdict]:
        for record in self.data:
            if not record.is_finite and not record.has_mask and all(one.is_finite for one in self._parents(record)):
                if math.isnan(record.high):
                    yield Verdict("nan", record.node, "it makes a NaN")
                elif record.dtype == FLOAT16 or self._pairing.steps.rounds:
                    yield Verdict("range", record.node, f"it goes beyond float16's range of {LARGEST:,}")
                elif all(one.is_finite for one in self._theirs):
                    yield Verdict("inf", record.node, "it makes an Inf")

    def differences(self) -> Iterator[Verdict]:
        """Attributes and weights that the reference does not have."""
        for record in self._ours:
            changes = [self._changed_attribute(record, peer) for peer in self._peers(record)]
            if changes and all(changes):
                yield Verdict("attribute", record.node, f"it has a different attribute: {changes[0]}")
        yield from self._changed_epsilons()
        yield from self._changed_norms()
        yield from self._changed_weights(self._ours, _weights_of(self._reference.values(), self._reference))

    def _changed_attribute(self, record: Record, peer: Record) -> str:
        if not (record.node and peer.node):
            return ""
        parameters = self._pairing.steps.operators[record.node].signature.parameters
        ignored = _IGNORED_ATTRIBUTES - {"kernel_shape"} if "Pool" in record.op else _IGNORED_ATTRIBUTES
        for key in sorted({*record.node.attrs, *peer.node.attrs} & parameters.keys() - {*ignored, *record.node.graphs}):
            given = [node.attrs.get(key, parameters[key].default) for node in (record.node, peer.node)]
            ours, theirs = (_normalised(key, value, len(record.shape)) for value in given)
            if digest(ours) != digest(theirs):
                ours, theirs = ("unset" if value is None else str(value)[:40] for value in (ours, theirs))
                return f"{key} is {ours}, not {theirs}"
        return ""

    def _changed_epsilons(self) -> Iterator[Verdict]:
        """Those of a norm that only the model spells out."""
        theirs = [one.node.attrs.get("epsilon", 1e-5) for one in self._theirs if one.node and "Normalization" in one.op]
        for root in (one for one in self._ours if one.op == "Sqrt" and theirs):
            add = past_copies(self._parents(root)[0], self._model)
            for ours in (one.item() for one in float_weights(self._parents(add)) if one.size == 1 and add.op == "Add"):
                if not any(math.isclose(ours, one, rel_tol=0.1, abs_tol=1e-7) for one in theirs):
                    yield Verdict("attribute", add.node, f"it adds an epsilon of {ours:.3g}, not {theirs[0]:.3g}")

    def _changed_norms(self) -> Iterator[Verdict]:
        """A wrong statistic shows in the folded bias. Wrong filters show only in the folded filters."""
        for norm in self._unfolded:
            bias, filters = (least_gap(one, self._their_weights) for one in folded(norm, self._model))
            if math.inf > bias > self._folding_error:
                yield Verdict("weight", norm.node, "it has a different weight or attribute")
            elif math.inf > filters > self._folding_error:
                yield Verdict("weight", normalised_by(norm, self._model).node, "it has a different weight")

    def _changed_weights(self, suspects: Sequence[Record], known: Sequence[np.ndarray]) -> Iterator[Verdict]:
        """Those that are not among the `known`, although the reference has a weight of their size here. Rounding moves
        each quantised one a little, so the largest difference comes first."""
        found: list[tuple[float, Verdict]] = []
        awaiting_fold = {*self._unfolded, *(normalised_by(norm, self._model) for norm in self._unfolded)}
        allowed = self._folding_error if _batch_norms(self._theirs) else self._pairing.bounds.epsilon / 4
        for record in (one for one in suspects if one not in awaiting_fold):
            for name, weight in self._comparable_weights(record).items():
                quantiser = self._quantiser(self._model[name])
                gap = least_gap if quantiser else least_gap_to_parts
                if gap(weight, self._their_weights) == math.inf:
                    continue
                if (error := gap(weight, known)) > (self._pairing.bounds.floor if quantiser else allowed):
                    verdict = Verdict("weight", quantiser or record.node, f"it has a different weight, '{name}'")
                    found.append((min(error, 1) if quantiser else 1, verdict))
        return (verdict for _, verdict in sorted(found, key=lambda one: -one[0]))

    def _comparable_weights(self, record: Record) -> dict[str, np.ndarray]:
        """Against other ops, some say nothing: exporters fill in ones and zeros, and reorder an RNN's gates."""
        weights = {one.name: one.weight for one in self._parents(record) if one.weight is not None and one.is_float}
        if record.grid:
            return {}
        if self._peers(record):
            return weights
        return {name: one for name, one in weights.items() if one.min() != one.max() and not is_recurrent(record.op)}

    def _quantiser(self, weight: Record) -> Node | None:
        if weight.op != "DequantizeLinear":
            return None
        source = self._parents(weight)[0]
        return source.node if source.op == "QuantizeLinear" else weight.node

    def missing_biases(self) -> Iterator[Verdict]:
        """Without its bias, a node matches the reference's product. So it may come just before the suspects."""
        used = {parent for one in self._model.values() for parent in self._parents(one)}
        ours = _weights_of(used, self._model)
        vectors = [one for one in self._their_weights if len(squeezed(one.shape)) == 1]
        if all(least_gap(one, ours) <= self._folding_error for one in vectors):
            return
        before = [parent for record in self.data for parent in self._parents(record) if parent not in self.data]
        for record in *self.data, *before:
            while family(record.op) in MOVES:
                record = self._parents(record)[0]
            zeros = [one for one in float_weights(self._parents(record)) if one.size > 1 and not one.any()]
            if (
                record.node
                and record.op in _BIASES
                and (zeros or not any(record.node.inputs[_BIASES[record.op] :][:1]))
            ):
                yield Verdict("weight", record.node, "it lacks the reference's bias")

    def _unpaired_ops(self) -> tuple[list[Record], list[Record]]:
        """The nodes of each side that are left when those of like ops are paired off."""
        ours, theirs = (
            [one for one in side if one.role == "data" and one.op and family(one.op) not in (*MOVES, "batchnorm")]
            for side in (self.data, self._theirs)
        )
        for is_like in _is_same_op, _is_like_op:
            for record in list(ours):
                if twin := next((one for one in theirs if is_like(record, one)), None):
                    ours.remove(record)
                    theirs.remove(twin)
        return ours, theirs

    def extra_ops(self) -> Iterator[Verdict]:
        """A node whose op the reference does not use here, alone or as a part of a larger one."""
        ours, theirs = self._unpaired_ops()
        other = f", where the reference has {theirs[0].op}" if len(theirs) == 1 else " than the reference's"
        larger = [*self._theirs, *(record for record in self.data if record.op.endswith("Integer"))]
        expected = {*SELECTIONS, *(part for one in larger for part in parts_of(one.op))}
        for record in ours:
            is_replacement = len(ours) == len(theirs) == 1 and not parts_of(theirs[0].op)
            if not parts_of(record.op) and (is_replacement or family(record.op) not in expected):
                yield Verdict("op", record.node, f"it is a different op{other}")

    def missing_ops(self) -> Iterator[Verdict]:
        ours, theirs = self._unpaired_ops()
        lacking = [one for one in theirs if not any(family(one.op) in parts_of(record.op) for record in self.data)]
        if len(lacking) == 1 and not ours:
            yield Verdict("op", self.data[0].node, f"the model lacks the reference's {lacking[0].op} here")

    def guesses(self) -> Iterator[Verdict]:
        """Past a fault the matches may be wrong, so these keep to the nodes before the first value that differs."""
        early = [record for record in self.data if record.index <= self._first.index]
        working = [record for record in early if family(record.op) not in MOVES]
        for record in working:
            shapes = {squeezed(one.shape) for one in self._theirs if family(one.op) == family(record.op)}
            has_attributes = record.node and record.node.attrs and family(record.op) not in ("matmul", "add")
            if has_attributes and shapes and squeezed(record.shape) not in shapes:
                yield Verdict("attribute", record.node, "its shape differs, as from a different attribute")
        yield from self._changed_weights(working, self._their_weights)  # it may have another layer's
        for record in working:
            for codes in (one.weight for one in self._parents(record) if is_quantised(one.dtype)):
                if codes is not None and codes.ndim > 1:
                    scalers = (one for one in working if self._scales_wrongly(one, codes))
                    yield Verdict("weight", next(scalers, record).node, "it looks like a different weight or scale")
        for record in *working, *self.data:
            yield Verdict("node", record.node, "it looks like a different op, attribute or input")

    def _scales_wrongly(self, record: Record, codes: np.ndarray) -> bool:
        """A dynamic quantiser leaves the weights' scale to a node of its own."""
        scales = float_weights(self._parents(record)) if record.op == "Mul" else []
        return any(has_wrong_scale(codes, scale, self._their_weights) for scale in scales)


def _weights_of(records: Iterable[Record], run: Records) -> list[np.ndarray]:
    """Their float weights, both as they are and with batch norms folded in."""
    records = list(records)
    return float_weights(records) + [weight for norm in _batch_norms(records) for weight in folded(norm, run)]


def _batch_norms(records: Iterable[Record]) -> list[Record]:
    return [one for one in records if family(one.op) == "batchnorm"]


def _is_same_op(ours: Record, theirs: Record) -> bool:
    return ours.op == theirs.op


def _is_like_op(ours: Record, theirs: Record) -> bool:
    """Relu and Clip are of one family for matching, but ONNX models do not mix them up."""
    return family(ours.op) == family(theirs.op) and not (theirs.node and family(ours.op) == "clip")


def _normalised(key: str, value: object, rank: int) -> object:
    """An attribute, without the differences that are only of spelling."""
    if key == "axis" and isinstance(value, int) and value < 0:
        return value + rank
    if isinstance(value, list | tuple):
        return None if all(isinstance(item, int) and item == _DEFAULT_ITEMS.get(key) for item in value) else list(value)
    return float(f"{value:.6g}") if isinstance(value, float) else value
