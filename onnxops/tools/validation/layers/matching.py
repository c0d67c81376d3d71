"""Pairs the model's values with the reference's: by their contents, and by structure where those differ."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ....precision.halves import is_added
from .families import MOVES, family, is_product, parts_of
from .records import Order, Record, Records, in_order, squeezed

_ALIKE, _ALIKE_IF_FEW, _FEW = 0.5, 1e-3, 16  # the largest distance of a match by contents. A few numbers agree by luck.
_EQUAL, _EXACT = 1e-6, 1e-4  # distances that differ by the first are tied, and one below the second is rounding
_REACH = 200  # how many of the reference's values a search by structure looks at


@dataclass(frozen=True)
class Match:
    reference: Record
    order: Order = ()  # takes the model's value to the reference's layout

    def laid_like(self, value: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """The reference's value in the layout of the model's, which has this shape."""
        return in_order(value, tuple(np.argsort(self.order))).reshape(shape)


def match(
    model: Records, reference: Records, inputs: Mapping[str, str], outputs: Mapping[str, str]
) -> dict[str, Match]:
    """By the name of each value that the model computes. `inputs` and `outputs` are the pairs that are known."""
    matcher = _Matcher(model, reference)
    for record in model.values():
        if known := inputs.get(record.name) or outputs.get(record.name):
            matcher.pair(record, reference[known])
        else:
            matcher.pair(record, matcher.choose(record) if record.name in matcher.distances else None)
    for record in reversed(model.values()):
        matcher.pair_parents(record)
    return {name: one for name, one in matcher.matches.items() if model[name].node}


def _unfinished(values: Records) -> dict[str, str]:
    """The products that await a bias or a batch norm, and their copies, each with the family of what it awaits. In the
    other model, one op may do both."""
    found: dict[str, str] = {}
    for record in values.values():
        kind, parents = family(record.op), [values[name] for name in record.parents]
        if kind == "batchnorm" or kind == "add" and len(parents) == 2 and any(x.role == "weight" for x in parents):
            chain = [one for one in parents if one.role == "data"][:1]
            while chain and family(chain[-1].op) in (*MOVES, "mul") and len(chain) < 8:
                chain.append(values[chain[-1].parents[0]])
            if chain and family(chain[-1].op) in ("conv", "matmul"):
                found |= {one.name: kind for one in chain}
    return found


class _Matcher:
    def __init__(self, model: Records, reference: Records) -> None:
        self._model, self._reference = model, reference
        self.matches: dict[str, Match] = {}
        self._after_products: set[str] = set()
        self._taken: set[Record] = set()
        self._anchors: dict[str, Record | None] = {}  # for each, the last of the reference's values that it follows
        self._children: dict[str, list[Record]] = defaultdict(list)
        self._by_size: dict[int, list[Record]] = defaultdict(list)
        self._origins: dict[Record, Record] = {}  # a view or a copy has the origin of its parent
        self._places: dict[Record, int] = {}
        for record in reference.values():
            parents = [reference[name] for name in record.parents]
            self._origins[record] = self._origins[parents[0]] if parents and family(record.op) in MOVES else record
            for source in record.sources:
                self._children[source].append(record)
            if record.samples:
                self._places[record] = len(self._by_size[record.size])
                self._by_size[record.size].append(record)
        # Exporters that number their values give one name to different things, and so does a quantiser.
        agree = [record.op == reference[name].op for name, record in model.items() if record.node and name in reference]
        self._names_agree = agree.count(False) <= max(len(agree) / 10, 1)
        self._unfinished, self._unfinished_there = _unfinished(model), _unfinished(reference)
        self.distances: dict[str, np.ndarray] = {}  # to each of the reference's values of that size, in each layout
        self._nearest: dict[int, np.ndarray] = {}  # for each of those, the least distance to it
        self._claims: dict[Record, list[tuple[int, float]]] = defaultdict(list)  # the values that are most like it
        self._measure()

    def _measure(self) -> None:
        """Distances are relative to the spread of the values, since a large mean makes all of them look alike."""

        def spread(samples: np.ndarray) -> np.ndarray:
            return (samples.var(-1) + 0.01 * samples.mean(-1) ** 2) * samples.shape[-1] + 1e-300

        ours = defaultdict(list)
        for record in self._model.values():
            if record.samples and record.node and not is_added(record.node) and record.size in self._by_size:
                ours[record.size].append(record)
        for size, group in ours.items():
            theirs = self._by_size[size]
            table = np.array([one.samples[()] for one in theirs], float)
            squares, spreads, shapes = (table**2).sum(1), spread(table), [squeezed(one.shape) for one in theirs]
            ends, floats = np.array([(one.low, one.high) for one in theirs]), np.array([x.is_float for x in theirs])
            awaited = np.array([self._unfinished_there.get(x.name, "add" * (family(x.op) == "matmul")) for x in theirs])
            for record in group:
                samples, shape = np.array(list(record.samples.values()), float), squeezed(record.shape)
                gaps = (samples**2).sum(1, keepdims=True) + squares - 2 * np.einsum("ik,jk->ij", samples, table)
                distances = np.sqrt(np.maximum(gaps, 0) / np.maximum(spreads, spread(samples[0])))
                # A sample may miss the few values that a clip changes.
                moved = np.abs(ends - (record.low, record.high)).sum(1) / (
                    np.abs(ends).sum(1) + record.high - record.low
                )
                distances += 0 if record.has_mask else np.nan_to_num(moved, posinf=0) / 100
                for row, order in zip(distances[1:], list(record.samples)[1:]):
                    permuted = tuple(shape[axis] for axis in order)
                    row[[other != permuted for other in shapes]] = math.inf
                distances[:, floats != record.is_float] = math.inf
                if record.name in self._unfinished:
                    distances[(distances > _EXACT) & (awaited != self._unfinished[record.name])] = math.inf
                self.distances[record.name] = np.nan_to_num(distances, nan=2, posinf=math.inf)
                least = self.distances[record.name].min(0)
                for at in np.flatnonzero(least <= min(1.01 * least.min() + _EQUAL, _ALIKE)):
                    self._claims[theirs[at]].append((record.index, least[at]))
            self._nearest[size] = np.min([self.distances[record.name].min(0) for record in group], 0)

    def _distance(self, record: Record, other: Record) -> float:
        comparable = record.name in self.distances and other.samples and other.size == record.size
        return self.distances[record.name][:, self._places[other]].min() if comparable else math.inf

    def _is_free(self, record: Record, other: Record, margin: float = 0.7) -> bool:
        """Whether `other` could be this value, and no later value of the model is much more like it."""
        distance = self._distance(record, other)
        rivals = (least for index, least in self._claims[other] if index > record.index)
        return distance < math.inf and other not in self._taken and all(x > margin * distance - _EQUAL for x in rivals)

    def choose(self, record: Record) -> Record | None:
        if same := self._same_node(record):
            return self._with_absorbed(record, same)
        anchor = self._anchor(record)
        later = self._following(anchor, self._passed_product(record)) if anchor else []
        twin, alike = self._by_structure(record, later), self._by_contents(record, later)
        if twin and alike:  # a node that does nothing by mistake is most like its own input
            is_new = self._origins[alike] not in self._taken
            twin = alike if is_new and self._distance(record, alike) < 0.35 * self._distance(record, twin) else twin
        chosen = twin or alike
        if family(record.op) == "copy" and not chosen and (parent := self.matches.get(record.parents[0])):
            chosen = parent.reference if self._distance(record, parent.reference) < math.inf else None
        return chosen and self._with_absorbed(record, chosen)

    def _same_node(self, record: Record) -> Record | None:
        """The reference's value that is made from the same inputs, by the same op or under the same name."""
        matches = [self.matches.get(name) for name in record.parents if self._model[name].role == "data"]
        if not matches or not all(matches) or family(record.op) == "copy":
            return None
        inputs = [one.reference for one in matches if one]
        wired = [
            one
            for one in self._children[inputs[0].name]
            if one.shape == record.shape and self._inputs(one) == set(map(self._origins.get, inputs))
        ]
        if (named := self._named(record)) and named in wired:
            return named if self._is_free(record, named, 0.05) else None
        same = [one for one in wired if one.op == record.op and self._distance(record, one) < _ALIKE]
        if len(same) == 1:
            return same[0] if self._is_free(record, same[0], 0.05) else None
        # Only one value joins just these inputs, unless a fused op goes on from there.
        is_join = len(wired) == 1 < len(inputs) and not parts_of(wired[0].op) and not parts_of(record.op)
        return wired[0] if is_join and self._is_free(record, wired[0]) else None

    def _named(self, record: Record) -> Record | None:
        return self._reference.get(record.name) if self._names_agree else None

    def _anchor(self, record: Record) -> Record | None:
        known = filter(None, map(self._anchors.get, record.sources))
        return max(known, key=lambda one: one.index, default=None)

    def _passed_product(self, record: Record) -> bool:
        """Whether a product that has no match leads to this value."""
        return is_product(record.op) or not self._after_products.isdisjoint(record.sources)

    def _following(self, anchor: Record, past_products: bool) -> list[Record]:
        """The values that the reference computes next from `anchor`, up to those that have a match, nearest first."""
        origin = self._origins[anchor]
        found = [origin]
        for record in found:
            is_open = record not in self._taken and (past_products or not self._starts_product(record, found))
            if len(found) < _REACH and (is_open or self._origins[record] is origin):
                found += [child for child in self._children[record.name] if child not in found]
        return found

    def _starts_product(self, other: Record, found: list[Record]) -> bool:
        """torch's addmm also follows its own parts, and then its product has been passed."""
        inputs = (self._reference[name] for name in other.parents)
        return is_product(other.op) and next((one for one in inputs if one.role == "data"), None) in found

    def _by_structure(self, record: Record, later: list[Record]) -> Record | None:
        """The same op, under the same name or in the same place. A name alone misleads, as quantisers move them."""
        named = self._named(record)
        if named and named.op == record.op and self._is_free(record, named):
            return named
        kinds = {family(record.op)} - {"copy"} | ({"conv"} if family(record.op) == "batchnorm" else set())
        twins = [one for one in later if family(one.op) in kinds and self._is_free(record, one)]
        twins = [one for one in twins if one.name not in self._unfinished_there or family(one.op) == family(record.op)]
        fitting = (
            one for one in twins if sorted(squeezed(one.shape)) == sorted(squeezed(record.shape)) or not one.node
        )
        first = next(fitting, None)
        siblings = [one for one in twins if first and self._inputs(one) == self._inputs(first)]
        return min(siblings, key=lambda one: (min(self._distance(record, one), 1), one.index), default=None)

    def _inputs(self, other: Record) -> set[Record]:
        parents = (self._reference[name] for name in other.parents)
        return {self._origins[parent] for parent in parents if parent.role == "data"}

    def _by_contents(self, record: Record, later: list[Record]) -> Record | None:
        """The most similar value, if this one is about the most similar to it too."""
        distances, theirs = self.distances[record.name].min(0), self._by_size[record.size]
        least, close = (
            distances.min(),
            (1.25 if family(record.op) in MOVES else 1.03) * self._nearest[record.size] + _EQUAL,
        )
        if least > (_ALIKE if record.size >= _FEW else _ALIKE_IF_FEW):
            return None
        tied = [theirs[at] for at in np.flatnonzero((distances <= 1.01 * least + _EQUAL) & (distances <= close))]
        return max(
            (one for one in tied if one in later or least < _ALIKE / 5),
            key=lambda one: (one.name == record.name, one in later, one.shape == record.shape, one.op == record.op),
            default=None,
        )

    def _with_absorbed(self, record: Record, other: Record) -> Record:
        """A convolution takes in the batch norm after it, and a quantiser the Relu."""
        for child in self._children[other.name]:
            distance, kind = self._distance(record, child), family(child.op)
            if kind == "batchnorm" and family(record.op) == "conv" and record.name not in self._unfinished:
                if self._is_free(record, child) and self._distance(record, other) > _EQUAL:
                    return self._with_absorbed(record, child)
            if kind == "clip" and record.grid and record.grid.range[0] >= 0 and distance < math.inf:
                if other.low < 0 or distance < self._distance(record, other):
                    return child
        return other

    def pair(self, record: Record, other: Record | None) -> None:
        self._anchors[record.name] = other or self._anchor(record)
        if other and record.samples and other.samples and record.size == other.size:
            layouts = self.distances[record.name][:, self._places[other]] if record.name in self.distances else [0]
            self.matches[record.name] = Match(other, list(record.samples)[np.argmin(layouts)])
            self._taken |= {other, self._origins[other]}
        elif self._passed_product(record):
            self._after_products.add(record.name)

    def pair_parents(self, record: Record) -> None:
        """Where like nodes each read one value that has no match, those two are a pair, whatever their ops."""
        other = self.matches[record.name].reference if record.name in self.matches else None
        if other and (family(other.op), is_product(other.op)) == (family(record.op), is_product(record.op)):
            ours = {self._model[name] for name in record.parents if name not in self.matches}
            ours, theirs = {one for one in ours if one.role == "data"}, self._inputs(other) - self._taken
            if len(ours) == len(theirs) == 1 and self._is_free(parent := ours.pop(), twin := theirs.pop()):
                self.pair(parent, twin)
