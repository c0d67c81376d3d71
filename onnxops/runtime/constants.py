"""Values that do not depend on a call's inputs: initializers, and all that is folded or packed from them.

Each has a key that names how it is made, not what it holds. So plans take constants as arguments, and new weights
only mean following the recipes again.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import NodeError
from ..parse.graph import Graph, Node, Value, ValueInfo
from ..system.parallel import Backlog

_WEIGHT = "weight:"
_WORTH_KEEPING = 4096  # bytes; a larger value that no plan uses is made again if it is needed
_WORTH_THREADS = 1 << 16  # bytes to pack


@dataclass(frozen=True)
class Recipe:
    """How a constant is computed from others."""

    node: Node  # its inputs are keys
    output: int
    sources: frozenset[str]  # the initializers that it comes from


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
        evaluate: Callable[[Graph, dict[str, Value]], Sequence[Value]],
    ) -> None:
        self.weights, self.recipes, self._evaluate = weights, recipes, evaluate
        self.values: dict[str, Value] = {}
        self.packing = Backlog()
        self._started: set[str] = set()
        self._digests: dict[str, str] = {}

    def define(self, node: Node, inputs: Sequence[str]) -> list[str]:
        """The keys of `node`'s outputs, when its inputs are the constants with these keys."""
        attrs = [(name, digest(value)) for name, value in sorted(node.attrs.items())]
        text = repr((node.domain, node.op, node.version, attrs, list(inputs), list(map(bool, node.outputs))))
        stem = hashlib.sha256(text.encode()).hexdigest()[:24]
        keys = [f"{stem}.{index}" if name else "" for index, name in enumerate(node.outputs)]
        if any(key and key not in self.recipes for key in keys):
            keyed = replace(node, inputs=tuple(inputs), name=node.label, outputs=tuple(keys))
            sources = self.sources(inputs)
            self.recipes.update((key, Recipe(keyed, index, sources)) for index, key in enumerate(keys) if key)
        return keys

    def sources(self, keys: Iterable[str]) -> frozenset[str]:
        return frozenset().union(
            *(
                {key.removeprefix(_WEIGHT)} if key.startswith(_WEIGHT) else self.recipes[key].sources
                for key in keys
                if key
            )
        )

    def __getitem__(self, key: str) -> Value:
        if not key or (value := self._ready(key)) is not None:
            return value if key else None
        graph, given = self._graph_for(key)
        made = dict(zip((info.name for info in graph.outputs), self._evaluate(graph, given)))
        self.values.update(made)
        return made[key]

    def _ready(self, key: str) -> Value:
        return self.weights[key.removeprefix(_WEIGHT)] if key.startswith(_WEIGHT) else self.values.get(key)

    def _graph_for(self, key: str) -> tuple[Graph, dict[str, Value]]:
        """The nodes that are still to be computed for `key`, with all their results as outputs; and what they read."""
        nodes, given, planned, pending = list[Node](), dict[str, Value](), {""}, [key]
        while pending:  # no recursion: a chain of folded nodes may be long
            top = pending.pop()
            if top in planned:
                continue
            if top != key and (value := self._ready(top)) is not None:
                given[top] = value
                planned.add(top)
            elif missing := [name for name in self.recipes[top].node.inputs if name not in planned]:
                pending += top, *missing
            else:
                nodes.append(self.recipes[top].node)
                planned.update(nodes[-1].outputs)
        return Graph(tuple(nodes), (), tuple(ValueInfo(name) for node in nodes for name in node.outputs if name)), given

    def pack_ahead(self, key: str) -> None:
        """Has another thread start on it, if it is a large packed weight. `packing.finish()` waits for that."""

        def pack() -> None:
            with suppress(NodeError, MemoryError):  # whoever needs the value meets the error again
                self[key]

        recipe = self.recipes.get(key)
        if recipe and not recipe.output and packs(recipe.node) and key not in self.values and key not in self._started:
            if sum(self[name].nbytes for name in recipe.node.inputs if name) > _WORTH_THREADS:
                self._started.add(key)
                self.packing.add(pack)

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
            if self.sources([key])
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
        fresh.values = {
            key: value for key, value in list(self.values.items()) if self.sources([key]).isdisjoint(changed)
        }
        return fresh
