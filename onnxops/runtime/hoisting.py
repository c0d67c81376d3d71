"""Hands a stream's held values to its calls. Work that depends on them alone is hoisted: it is done only once."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ..parse.branches import entering
from ..parse.dtypes import HALVES, NATIVE, is_float
from ..parse.graph import Definition, Graph, Node, Value
from .caches import Caches
from .engine import Call, Engine
from .held import Held
from .plan import rows_name
from .state import State

if TYPE_CHECKING:
    from ..registry import Operators

_FEW = 64  # a weight with no more elements, such as a shape or a fill value, makes no work worth hoisting


class Setting(NamedTuple):
    """What decides which values are hoisted."""

    held: frozenset[str]  # the held values that the call does not replace
    overridden: frozenset[str]  # the initializers that the call replaces
    conditions: tuple[tuple[str, bool], ...]  # the inputs that choose an If's branch, with their values


class Holdings:
    """The held values and what is hoisted from them. It serves calls until those values or the weights change."""

    def __init__(
        self,
        call: Call,
        engine: Engine,
        state: State,
        pairs: Mapping[str, str],
        setting: Setting,
        last: Holdings | None,
    ) -> None:
        self._made_for = weakref.ref(engine), state.held, state.caches, setting
        held = {name: value for name, value in state.held.items() if name in setting.held}
        if setting not in (splits := engine.derived.setdefault(Setting, {})):
            splits[setting] = _split(engine, held, setting)
        names, reads = splits[setting]
        self._hoisted_from = weakref.ref(engine), names, {name: held[name] for name in reads}
        if last and last._hoisted_from == self._hoisted_from:
            self._hoisted: dict[str, Held] = last._hoisted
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

    def serves(self, engine: Engine, state: State, setting: Setting) -> bool:
        return self._made_for == (weakref.ref(engine), state.held, state.caches, setting)

    def caches(self, state: State) -> Caches:
        return Caches(self.specs, state.buffers | self._buffers, state.used, self._shared)


class Settings:
    """Makes the `Setting` of each call of a model."""

    def __init__(self, definition: Definition) -> None:
        self._overridable = frozenset(info.name for info in definition.overridable)
        self._conditions = sorted({node.inputs[0] for node in _ifs(definition.graph)})

    def of(self, state: State, feeds: Mapping[str, Value], is_first: bool) -> Setting:
        """Nothing is hoisted from the branch of a first call, as a merged decoder takes it only once."""
        names = () if is_first or not state.held else self._conditions
        flags = ((name, feeds.get(name, name in state.held and state.held[name].whole())) for name in names)
        conditions = tuple((name, bool(x.item())) for name, x in flags if isinstance(x, np.ndarray) and x.size == 1)
        return Setting(frozenset(state.held).difference(feeds), self._overridable.intersection(feeds), conditions)


def _ifs(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "If" and not node.domain]


def _split(engine: Engine, held: Mapping[str, Held], setting: Setting) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The hoisted values, and the held ones that they follow from."""
    if not held:
        return (), ()
    graph, operators, conditions = engine.shared.definition.graph, engine.shared.operators, dict(setting.conditions)
    ifs = [node for node in _ifs(graph) if node.inputs[0] in conditions and not operators[node].custom]
    taken = [node.graphs["then_branch" if conditions[node.inputs[0]] else "else_branch"] for node in ifs]
    graph = entering(graph, [name for branch in taken for node in branch.nodes for name in node.outputs if name])
    weights = {name: weight for name, weight in engine.weights.items() if name not in setting.overridden}
    names = _hoisted_values(graph, operators, weights, held, {name for node in ifs for name in node.outputs})
    return names, tuple(name for name in graph.select(names).last_use if name in held)


def _is_storable(value: Value) -> bool:
    """Inside a graph, half-precision values are kept in float32, so storing one may have made it overflow."""
    is_array = isinstance(value, np.ndarray) and value.dtype in NATIVE
    return is_array and (value.dtype not in HALVES or bool(np.isfinite(value).all()))


def _hoisted_values(
    graph: Graph, operators: Operators, weights: Mapping[str, np.ndarray], held: Mapping[str, Held], varying: set[str]
) -> tuple[str, ...]:
    """The last values that follow from `held` inputs and `weights` alone, and that the rest of the graph reads."""
    if any(operators[node].reruns for node in graph.all_nodes()):
        return ()
    constant, steady = set(weights), set(held)  # the shapes of steady values count as constants
    # Converting a mask costs less than a program of its own would.
    masks = [name for name, x in held.items() if isinstance(x.rows, np.ndarray) and not is_float(x.rows.dtype)]
    costly = steady.difference(masks) | {name for name, weight in weights.items() if weight.size > _FEW}
    for node in graph.nodes:
        follows = varying.isdisjoint(node.outputs) and all(name in constant or name in steady for name in node.reads)
        if follows and _is_repeatable(node, operators):
            is_constant = steady.isdisjoint(node.reads) or node.op in ("Shape", "Size")
            (constant if is_constant else steady).update(node.outputs)
            costly.update(() if costly.isdisjoint(node.reads) or node.op in ("Shape", "Size") else node.outputs)
    needed, found = {info.name for info in graph.outputs}, list[str]()
    flat = {node.outputs[0] for node in graph.nodes if node.op == "Gemm"}  # hoist the Reshape that restores their batch
    for node in reversed(graph.nodes):
        if outputs := [name for name in node.outputs if name and name in needed]:
            is_kept = (
                node.op == "Reshape" and node.inputs[0] in flat or not _fuses_into_reader(node, operators, constant)
            )
            if outputs[0] in steady and outputs[0] in costly and is_kept:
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
