"""Hands a stream's held values to its calls. Work that depends on them alone is hoisted: it is done only once."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import numpy as np

from ..parse.dtypes import HALVES, NATIVE, is_float
from ..parse.graph import Graph, Node, Value
from .caches import Caches
from .engine import Call, Engine
from .held import Held
from .instance import Instance
from .plan import rows_name
from .state import State

if TYPE_CHECKING:
    from ..registry import Operators

_FEW = 64  # elements of a weight that is taken for a setting, such as a shape or a mask's filling


class Holdings:
    """The held values and what is hoisted from them, for as long as neither they nor the weights change."""

    def __init__(
        self,
        instance: Instance,
        call: Call,
        engine: Engine,
        state: State,
        pairs: Mapping[str, str],
        feeds: Mapping[str, Value],
        earlier: Holdings | None,
    ) -> None:
        """`feeds` are a call's own inputs, which may replace held ones and initializers."""
        self._engine, self._source = weakref.ref(engine), state.held
        self._replaceable = state.held.keys() | {info.name for info in instance.shared.definition.overridable}
        self._replaced = self._replaceable.intersection(feeds)
        held = {name: value for name, value in state.held.items() if name not in feeds}
        names, reads = engine.derived.setdefault(_Splits, _Splits()).find(engine, held, self._replaced)
        self._hoisted_from = self._engine, names, {name: held[name] for name in reads}
        if earlier and earlier._hoisted_from == self._hoisted_from:
            self._hoisted: dict[str, Held] = earlier._hoisted
        else:
            results = engine.run(call, {name: held[name].whole() for name in reads}, names) if names else {}
            storable = all(map(_is_storable, results.values()))
            self._hoisted = {name: Held.of(value, copied=False) for name, value in results.items() if storable}
        held |= self._hoisted
        self._shared = {name: value for name, value in held.items() if value.is_shared}
        self._buffers = {name: value.unfilled if value.is_shared else value.whole() for name, value in held.items()}
        self.feeds = self._buffers | {rows_name(name): value.matrix() for name, value in self._shared.items()}
        known = sorted(name for name in held if name in self._shared or name in self._hoisted or name in pairs)
        self.specs = *state.caches.values(), *(held[name].spec(name, pairs.get(name)) for name in known)
        self._caches = state.caches

    def serves(self, engine: Engine, state: State, feeds: Mapping[str, Value]) -> bool:
        is_same = self._engine() is engine and self._source is state.held and self._caches is state.caches
        return is_same and self._replaceable.intersection(feeds) == self._replaced

    def caches(self, state: State) -> Caches:
        return Caches(self.specs, state.buffers | self._buffers, state.used, self._shared)


class _Splits(dict[object, tuple[tuple[str, ...], tuple[str, ...]]]):
    def find(
        self, engine: Engine, held: Mapping[str, Held], replaced: set[str]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The hoisted values, and the held ones that they follow from."""
        if not held:
            return (), ()
        if (key := (frozenset(held), frozenset(replaced))) not in self:
            graph, operators = engine.shared.definition.graph, engine.shared.operators
            weights = {name: weight for name, weight in engine.weights.items() if name not in replaced}
            masks = [name for name, x in held.items() if isinstance(x.rows, np.ndarray) and not is_float(x.rows.dtype)]
            names = _hoisted_values(graph, operators, weights, held, masks)
            self[key] = names, tuple(name for name in graph.select(names).last_use if name in held)
        return self[key]


def _is_storable(value: Value) -> bool:
    """Inside a graph, half-precision values are kept in float32, so storing one may have made it overflow."""
    is_array = isinstance(value, np.ndarray) and value.dtype in NATIVE
    return is_array and (value.dtype not in HALVES or bool(np.isfinite(value).all()))


def _hoisted_values(
    graph: Graph, operators: Operators, weights: Mapping[str, np.ndarray], held: Collection[str], masks: Collection[str]
) -> tuple[str, ...]:
    """The last values that follow from `held` inputs and `weights` alone, and that the rest of the graph reads.

    `masks` are the held inputs that are not floats. Converting those costs less than a program for it would.
    """
    if any(operators[node].reruns for node in graph.all_nodes()):
        return ()
    constant, steady = set(weights), set(held)  # the shapes of steady values count as constants
    costly = steady.difference(masks) | {name for name, weight in weights.items() if weight.size > _FEW}
    for node in graph.nodes:
        if all(name in constant or name in steady for name in node.reads) and _is_repeatable(node, operators):
            is_constant = steady.isdisjoint(node.reads) or node.op in ("Shape", "Size")
            (constant if is_constant else steady).update(node.outputs)
            costly.update(() if costly.isdisjoint(node.reads) or node.op in ("Shape", "Size") else node.outputs)
    needed, found = {info.name for info in graph.outputs}, list[str]()
    for node in reversed(graph.nodes):
        if outputs := [name for name in node.outputs if name and name in needed]:
            if outputs[0] in steady and outputs[0] in costly and not _fuses_into_reader(node, operators, constant):
                found += outputs
            else:
                needed.update(node.reads)
    return tuple(found)


def _is_repeatable(node: Node, operators: Operators) -> bool:
    inner = [inner for graph in node.graphs.values() for inner in graph.all_nodes()]
    return all(operators[each].foldable for each in (node, *inner))


def _fuses_into_reader(node: Node, operators: Operators, constant: set[str]) -> bool:
    """Storing such a node's result would gain nothing, and would hide its input from a faster kernel."""
    scales = node.op in ("Mul", "Div") and not constant.isdisjoint(node.inputs)
    return scales or operators[node].view or node.op in ("Identity", "DequantizeLinear")
