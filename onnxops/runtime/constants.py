"""Values that do not depend on a call's inputs: initializers, and all that is folded or packed from them.

Each has a key that names how it is made, not what it holds. So plans take constants as arguments, and new weights
only mean following the recipes again.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import NodeError
from ..parse.graph import Node, Value
from ..system.paging import LARGE_WEIGHT, Spill, return_free_memory
from ..system.parallel import Backlog

_WEIGHT = "weight:"
_WORTH_KEEPING = 4096  # bytes; a larger value that no plan uses is made again if it is needed
_WORTH_THREADS = 1 << 16  # bytes to pack
_WAVES = 10  # in which a large model is packed: only the weights of one are held twice


@dataclass(frozen=True)
class Recipe:
    """How a constant is computed from others."""

    node: Node  # its inputs are keys
    output: int
    from_weights: bool  # whether it comes from any initializer, so that an update may change it


def weight_key(name: str) -> str:
    return _WEIGHT + name


def packs(node: Node) -> bool:
    """Whether it lays weights out for a kernel. It needs only numpy, and only that kernel reads its results."""
    return node.domain == "onnxops" and node.op.startswith("Pack")


def digest(value: Any) -> str:
    """Equal for equal arrays, attributes or lists of them."""
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"{value.dtype.str}{value.dtype.type.__name__}{value.shape}{hashlib.sha256(content).hexdigest()[:32]}"
    return repr([digest(item) for item in value]) if isinstance(value, list | tuple) else repr(value)


class Constants:
    """The constants under one version of the weights. Threads may race here: both make the same value."""

    def __init__(
        self,
        weights: Mapping[str, np.ndarray],
        recipes: dict[str, Recipe],
        evaluate: Callable[[Node, Sequence[Value]], Sequence[Value]],
    ) -> None:
        self.weights, self.recipes, self._evaluate = weights, recipes, evaluate
        self.values: dict[str, Value] = {}
        self.packing = Backlog()
        self.spill: Spill | None = None  # for a large model: it frees each weight once that is folded or packed
        self._in_wave = 0  # bytes
        self._started: set[str] = set()
        self._digests: dict[str, str] = {}

    @functools.cached_property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def define(self, node: Node, inputs: Sequence[str]) -> list[str]:
        """The keys of `node`'s outputs, when its inputs are the constants with these keys."""
        attrs = [(name, digest(value)) for name, value in sorted(node.attrs.items())]
        text = repr((node.domain, node.op, node.version, attrs, list(inputs), list(map(bool, node.outputs))))
        stem = hashlib.sha256(text.encode()).hexdigest()[:24]
        keys = [f"{stem}.{index}" if name else "" for index, name in enumerate(node.outputs)]
        if any(key and key not in self.recipes for key in keys):
            keyed = replace(node, inputs=tuple(inputs), name=node.label, outputs=tuple(keys))
            from_weights = any(map(self.from_weights, filter(None, inputs)))
            self.recipes.update((key, Recipe(keyed, index, from_weights)) for index, key in enumerate(keys) if key)
        return keys

    def from_weights(self, key: str) -> bool:
        return key.startswith(_WEIGHT) or self.recipes[key].from_weights

    def sources(self, keys: Iterable[str]) -> set[str]:
        """The initializers that these constants come from."""
        return {
            key.removeprefix(_WEIGHT) for key in self._ancestors(keys, self.from_weights) if key not in self.recipes
        }

    def _ancestors(self, keys: Iterable[str], follow: Callable[[str], bool]) -> set[str]:
        """These keys and those that they are made from, as far as `follow` accepts them."""
        found, pending = set[str](), list(keys)
        while pending:
            if (key := pending.pop()) and key not in found and follow(key):
                found.add(key)
                pending += self.recipes[key].node.inputs if key in self.recipes else ()
        return found

    def __getitem__(self, key: str) -> Value:
        if not key or (value := self._ready(key)) is not None:
            return value if key else None
        made = self._make(key)
        self.values.update(made)
        if self.spill and getattr(made[key], "nbytes", 0) >= LARGE_WEIGHT:
            self._release_sources(self.spill, key, made[key])
        return made[key]

    def _release_sources(self, spill: Spill, key: str, value: np.ndarray) -> None:
        """Frees the sources of `value`, except those that it is a view of. A much larger source is kept too, since
        other constants are likely to be cut from it."""

        def is_used_up(source: str) -> bool:
            large = isinstance(array := self._ready(source), np.ndarray) and array.nbytes >= LARGE_WEIGHT
            return large and array.nbytes <= 8 * value.nbytes and not np.may_share_memory(array, value)

        for source in self._ancestors(self.recipes[key].node.inputs, is_used_up):
            if source in self.recipes:
                self.values.pop(source, None)
            else:
                spill.release(source.removeprefix(_WEIGHT))
        return_free_memory()

    def _ready(self, key: str) -> Value:
        return self.weights[key.removeprefix(_WEIGHT)] if key.startswith(_WEIGHT) else self.values.get(key)

    def _make(self, key: str) -> dict[str, Value]:
        """Runs the nodes that are still to be computed for `key`. Returns all their results."""
        made, pending = dict[str, Value](), [key]
        while pending:  # no recursion: a chain of folded nodes may be long
            if (top := pending.pop()) in made:
                continue
            node = self.recipes[top].node
            args = {name: made[name] if name in made else self._ready(name) for name in node.inputs if name}
            if missing := [name for name, value in args.items() if value is None and name not in made]:
                pending += top, *missing
            else:
                results = self._evaluate(node, [args.get(name) for name in node.inputs])
                made.update((name, result) for name, result in zip(node.outputs, results) if name)
        return made

    def pack_ahead(self, key: str) -> None:
        """Has another thread start on it, if it is a large packed weight. `packing.finish()` waits for that."""

        def pack() -> None:
            with suppress(NodeError, MemoryError):  # whoever needs the value meets the error again
                self[key]

        recipe = self.recipes.get(key)
        if recipe and not recipe.output and packs(recipe.node) and key not in self.values and key not in self._started:
            if (size := sum(self[name].nbytes for name in recipe.node.inputs if name)) > _WORTH_THREADS:
                self._started.add(key)
                self.packing.add(pack)
                self._in_wave += size
                if self.spill and self._in_wave * _WAVES >= self.spill.size:
                    self._in_wave = 0
                    self.packing.finish()

    def dense(self, key: str) -> np.ndarray:
        """The value, laid out for a kernel."""
        array = self[key]
        if not array.flags.c_contiguous or not array.flags.aligned:
            array = self.values[key] = array.copy(order="C")
        return array

    def trim(self, used: Collection[str]) -> None:
        for key, value in list(self.values.items()):
            if key not in used and getattr(value, "nbytes", 0) > _WORTH_KEEPING:
                self.values.pop(key, None)

    def digests(self, keys: Iterable[str]) -> dict[str, str]:
        """For the constants whose values something relies on. Those that no update can change are left out."""
        return {
            key: self._digests.get(key) or self._digests.setdefault(key, digest(self[key]))
            for key in sorted(keys)
            if self.from_weights(key)
        }

    def match(self, digests: dict[str, str]) -> bool:
        if digests.keys() <= self._digests.keys():  # every call asks, so this case is quick
            return digests.items() <= self._digests.items()
        try:
            return self.digests(digests) == digests
        except NodeError:  # under these weights, one of them cannot even be made
            return False

    def updated(self, weights: Mapping[str, np.ndarray], changed: Collection[str]) -> Constants:
        fresh = Constants(weights, self.recipes, self._evaluate)
        values, stale = self.values.copy(), set(map(weight_key, changed))
        for key, recipe in self.recipes.copy().items():  # each comes after those that it reads
            if not stale.isdisjoint(recipe.node.inputs):
                stale.add(key)
        fresh.values = {key: value for key, value in values.items() if key not in stale}
        return fresh
