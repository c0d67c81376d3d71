"""Picks the node at fault among those between two matched values, and says what its fault looks like."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ....errors import printable
from ....parse.dtypes import FLOAT16
from ....parse.graph import Node
from ....precision.halves import is_added
from ....runtime.constants import digest
from ..blame import Finding
from ..comparison import relative_error
from ..float16 import LARGEST
from .families import MOVES, family, parts_of
from .measuring import Pairing, Row
from .noise import is_quantised
from .quantisers import range_fault
from .values import Seen, Trace, as_floats, in_order, orders, squeezed

Verdicts = Iterator[tuple[str, Sequence[Node | None], str]]  # each a kind, the nodes to blame, and a reason
_USUAL = {"pads": 0, "output_padding": 0, "strides": 1, "dilations": 1}  # in each place of the list
_NO_MATTER = {"to", "kernel_shape", "stash_type"}  # they follow from the types and the weights


def diagnose(pairing: Pairing, reference: Trace, pairs: Sequence[tuple[Seen, Seen]], first: Row | None) -> Finding:
    """`pairs` are the model's values where an error enters, each with the reference's. Only an output of the wrong
    size or type has no row."""
    suspects = _Suspects(pairing, reference, pairs)
    fault = first and range_fault(pairing, first)
    if fault and fault.kind == "coarse" and first and first.unexplained and fault.grid.node is not first.seen.node:
        fault = None  # its values are too small because of another fault
    ranges = [(fault.kind, [fault.grid.node], fault.reason)] if fault else []
    tests = (
        suspects.overflows(),
        ranges if fault and fault.grid.node is pairs[0][0].node else [],
        suspects.attributes(),
        suspects.weights(),
        suspects.ops(),
        ranges,  # this quantiser was judged by the model's own values, which one of the faults above would spoil
        suspects.guesses(),
    )
    kind, nodes, reason = next(verdict for test in tests for verdict in test)
    labels = dict.fromkeys(node.label for node in (*nodes, *(seen.node for seen in suspects.data)) if node)
    return Finding(kind, printable(f"the error enters at {nodes[0] or 'a constant output'}: {reason}"), tuple(labels))


class _Suspects:
    """The values of both models since they last agreed. Each test yields its likeliest verdict first."""

    def __init__(self, pairing: Pairing, reference: Trace, pairs: Sequence[tuple[Seen, Seen]]) -> None:
        self._pairing, self._model, self._reference = pairing, pairing.model, reference
        ours = {seen for end, _ in pairs for seen in pairing.region(end.name)}
        for parent in [parent for seen in ours for parent in self._parents(seen)]:
            while (
                parent.op == "Identity"
                or family(parent.op) in ("transpose", "reshape")
                and not self._is_laid_alike(parent)
            ):
                ours.add(parent)  # a wrong move still matches its own input
                parent = self._model[parent.parents[0]]
        computed = (seen for seen in ours if seen.node and not is_added(seen.node) and seen.role != "weight")
        self._ours = sorted(computed, key=lambda seen: seen.index)
        self.data = [seen for seen in self._ours if seen.role == "data"] or [pairs[0][0]]
        earlier = {name for name, seen in self._model.items() if seen.index < pairs[-1][0].index and seen not in ours}
        taken = {one.reference for name, one in pairing.matches.items() if name in earlier}
        self._theirs = list(dict.fromkeys(theirs for _, theirs in pairs))
        for seen in self._theirs:
            parents = (reference[name] for name in seen.sources)
            self._theirs += [one for one in parents if one not in taken and one not in self._theirs]
        self._theirs.sort(key=lambda seen: seen.index)
        # If only one side has a batch norm, the other has folded it into its weights.
        self._folded = len({any(family(x.op) == "batchnorm" for x in side) for side in (ours, self._theirs)}) > 1

    def _parents(self, seen: Seen) -> list[Seen]:
        return [self._model[name] for name in seen.parents]

    def _is_laid_alike(self, seen: Seen) -> bool:
        match = self._pairing.matches.get(seen.name)
        return bool(match and not match.order and match.reference.shape == seen.shape)

    def _peers(self, seen: Seen) -> list[Seen]:
        """The reference's values that the same op makes here: the matched one, if it is such."""
        match, peers = self._pairing.matches.get(seen.name), [one for one in self._theirs if one.op == seen.op]
        return [match.reference] if match and match.reference in peers else peers

    def overflows(self) -> Verdicts:
        for seen in self.data:
            if not seen.is_finite and not seen.has_mask and all(one.is_finite for one in self._parents(seen)):
                if math.isnan(seen.high):
                    yield "nan", [seen.node], "it makes a NaN"
                elif seen.dtype == FLOAT16 or self._pairing.steps.rounds:
                    yield "range", [seen.node], f"it goes beyond float16's range of {LARGEST:,}"
                elif all(one.is_finite for one in self._theirs):
                    yield "inf", [seen.node], "it makes an Inf"

    def attributes(self) -> Verdicts:
        for seen in self._ours:
            changes = [self._changed_attribute(seen, peer) for peer in self._peers(seen)]
            if changes and all(changes):
                yield "attribute", [seen.node], f"it has a different attribute: {changes[0]}"

    def _changed_attribute(self, seen: Seen, peer: Seen) -> str:
        if not (seen.node and peer.node):
            return ""
        parameters = self._pairing.steps.operators[seen.node].signature.parameters
        ignored = (_NO_MATTER - {"kernel_shape"} if "Pool" in seen.op else _NO_MATTER) | seen.node.graphs.keys()
        for key in sorted({*seen.node.attrs, *peer.node.attrs} & parameters.keys() - ignored):
            given = [node.attrs.get(key, parameters[key].default) for node in (seen.node, peer.node)]
            ours, theirs = (_plain(key, value, len(seen.shape)) for value in given)
            if digest(ours) != digest(theirs):
                ours, theirs = ("unset" if value is None else str(value)[:40] for value in (ours, theirs))
                return f"{key} is {ours}, not {theirs}"
        return ""

    def weights(self, despite_folding: bool = False) -> Verdicts:
        """A weight that differs from all of the reference's that have its size. Rounding moves each quantised one a
        little, so the largest difference comes first."""
        found, others = [], [one.weight for one in self._theirs if one.weight is not None and one.is_float]
        for seen in self._ours:
            for weight in self._parents(seen) if not seen.grid else ():
                # A single number is an argument in torch, and exporters spell it in many ways.
                if weight.weight is None or not weight.is_float or weight.size == 1 and not self._peers(seen):
                    continue
                by_rows = self._folded and not despite_folding
                if not self._folded or len(squeezed(weight.shape)) > 1:
                    gap, quantisers = _least_gap(as_floats(weight.weight), others, by_rows), self._quantisers(weight)
                    if not quantisers and not self._folded:
                        gap = min(gap, _gap_to_part(weight.weight, others))
                    if math.inf > gap > (self._pairing.floor if quantisers else self._pairing.epsilon / 4):
                        found.append((-min(gap, 1) if quantisers else -1, [*quantisers, seen.node], weight.name))
        for _, nodes, name in sorted(found, key=lambda one: one[0]):
            yield "weight", nodes, f"it has a different weight, '{name}'"

    def _quantisers(self, weight: Seen) -> list[Node | None]:
        if weight.op != "DequantizeLinear":
            return []
        return [one.node for one in (self._parents(weight)[0], weight) if one.op.endswith("uantizeLinear")]

    def ops(self) -> Verdicts:
        """A node whose op the reference does not use here, alone or as a part of a larger one."""
        ours, theirs = (
            [one for one in side if one.role == "data" and one.op and family(one.op) not in (*MOVES, "batchnorm")]
            for side in (self.data, self._theirs)
        )
        for is_like in _is_same_op, _is_like_op:
            for seen in list(ours):
                if twin := next((one for one in theirs if is_like(seen, one)), None):
                    ours.remove(seen)
                    theirs.remove(twin)
        larger = [*self._theirs, *(seen for seen in self.data if seen.op.endswith("Integer"))]
        parts = {part for one in larger for part in parts_of(one.op)}
        if strangers := [seen for seen in ours if family(seen.op) not in parts and not parts_of(seen.op)]:
            other = f", where the reference has {theirs[-1].op}" if len(theirs) == 1 else " than the reference's"
            yield "op", [strangers[0].node], f"it is a different op{other}"
        if len(ours) == len(theirs) == 1 and not parts_of(ours[0].op) and not parts_of(theirs[0].op):
            yield "op", [ours[0].node], f"it is a different op, where the reference has {theirs[0].op}"
        lacking = [one for one in theirs if not any(family(one.op) in parts_of(seen.op) for seen in self.data)]
        if len(lacking) == 1 and not ours:
            yield "op", [self.data[0].node], f"the reference has a different op here, a {lacking[0].op}"

    def guesses(self) -> Verdicts:
        working = [seen for seen in self.data if family(seen.op) not in MOVES]
        for seen in self.data:
            shapes = {squeezed(one.shape) for one in self._theirs if family(one.op) == family(seen.op)}
            if shapes and squeezed(seen.shape) not in shapes and family(seen.op) not in (*MOVES, "matmul", "add"):
                yield "attribute", [seen.node], "its shape differs, as from a different attribute"
        for seen in working if self._folded else ():
            if family(seen.op) == "batchnorm" and not self._folds_right(seen):
                yield "weight", [seen.node], "it has a different weight or attribute"
        for kind, nodes, _ in self.weights(despite_folding=True):
            yield kind, nodes, "it looks like a different weight or attribute"
        for seen in working:
            for codes in (one.weight for one in self._parents(seen) if is_quantised(one.dtype) and one.size > 1):
                if codes is not None and codes.ndim > 1:
                    scaler = next(filter(self._reads_scale, working), seen) if self._are_like_theirs(codes) else seen
                    yield "weight", [scaler.node], "it looks like a different weight or scale"
        for seen in *working, *self.data:
            yield "node", [seen.node], "it looks like a different op, attribute or input"

    def _reads_scale(self, seen: Seen) -> bool:
        return any(one.role == "weight" and one.is_float for one in self._parents(seen))

    def _are_like_theirs(self, codes: np.ndarray) -> bool:
        """Whether quantised weights are the reference's, but for their scale and zero point."""

        def standard(weights: np.ndarray) -> np.ndarray:
            return (weights - weights.mean()) / weights.std()

        theirs = [standard(as_floats(one.weight)) for one in self._theirs if one.weight is not None]
        return _least_gap(standard(as_floats(codes)), theirs, False) < 0.3

    def _folds_right(self, norm: Seen) -> bool:
        """Whether the bias that a batch norm would fold into is one of the reference's."""
        (source, *weights), node = self._parents(norm), norm.node
        if not node or len(weights) != 4 or any(one.weight is None for one in weights):
            return False
        gain, bias, mean, variance = (as_floats(np.asarray(one.weight)) for one in weights)
        earlier = [one.weight for one in self._parents(source)[2:] if one.weight is not None and source.op == "Conv"]
        folded = bias + (sum(earlier) - mean) * gain / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return _least_gap(folded, [one.weight for one in self._theirs if one.weight is not None], False) < 2e-3


def _is_same_op(ours: Seen, theirs: Seen) -> bool:
    return ours.op == theirs.op


def _is_like_op(ours: Seen, theirs: Seen) -> bool:
    """Relu and Clip are of one family for matching, but ONNX models do not mix them up."""
    return family(ours.op) == family(theirs.op) and not (theirs.node and family(ours.op) == "clip")


def _plain(key: str, value: object, rank: int) -> object:
    """An attribute, without the differences that are only of spelling."""
    if key == "axis" and isinstance(value, int) and value < 0:
        return value + rank
    if isinstance(value, list | tuple):
        return None if all(isinstance(item, int) and item == _USUAL.get(key) for item in value) else list(value)
    return float(f"{value:.6g}") if isinstance(value, float) else value


def _least_gap(ours: np.ndarray, theirs: Sequence[np.ndarray], by_rows: bool) -> float:
    """To any weight of the same size, in any layout. `by_rows` allows each row a factor, as folding gives it one."""
    gaps = [math.inf]
    for other in (as_floats(one) for one in theirs if one.size == ours.size):
        for order in (), *orders(ours.shape, [squeezed(other.shape)]):
            a, b = (x.reshape(len(other) if by_rows else 1, -1) for x in (in_order(ours, order), other))
            gaps.append(
                min(
                    relative_error(a * ((a * b).sum(1) / (a * a).sum(1).clip(1e-30))[:, None] if by_rows else a, b), 1e9
                )
            )
    return min(gaps)


def _gap_to_part(ours: np.ndarray, theirs: Sequence[np.ndarray]) -> float:
    """The share of its elements that a weight of a few times the size lacks. A fused op joins several weights."""
    joined = [one for one in theirs if one.size / ours.size in (2, 3, 4) and one.dtype == ours.dtype]
    return min((float(np.isin(ours, one, invert=True).mean()) for one in joined), default=math.inf)
