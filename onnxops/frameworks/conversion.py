"""A model as a framework runs it: a graph with larger ops, and weights that the framework holds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arguments.interface import Interface
from ..arguments.options import Ops, Options, debug_level, may_debug
from ..compiler.rewrite.clean import drop_dead, map_subgraphs, simplify
from ..compiler.rewrite.facts import Facts
from ..compiler.rewrite.pattern import rewrite
from ..errors import NodeError
from ..loading import load
from ..model import Model, share
from ..ops.lib.primitives import dtype_of
from ..parse import dtypes
from ..parse.graph import Definition, Graph, Node, Value, ValueInfo
from ..registry import SMALL, Operators
from ..runtime.constants import Constants
from ..runtime.engine import Engine
from ..walk import Values
from .retyping import Retyped
from .roles import Roles
from .rules import PASSES
from .walk import FrameworkWalk

Held = dict[str, tuple[str, tuple[int, ...]]]  # the declared type and shape of each weight that the framework holds
Names = Sequence[str] | None


class Conversion:
    """It never changes, so the copies of a module share it. Stored pickles name this class and its arguments."""

    def __init__(self, model: Model, held: Held, outputs: Sequence[str], for_tinygrad: Collection[str]) -> None:
        """`model` lacks the `held` weights, but may have the scalars among them. Those that a rewrite reads, such as an
        epsilon, are not held after all. `for_tinygrad` are the keys of its `ops` that take tinygrad's Tensors."""
        definition, ops = model._instance.definition, model._instance.options.ops or {}
        graph, self._assumed = _rewritten(model, outputs)
        graph, self.literals = _without_constant_nodes(graph, model)
        self.model, self.outputs, self.for_tinygrad = model, tuple(outputs), {key: ops[key] for key in for_tinygrad}
        self.held = {name: layout for name, layout in held.items() if name not in self._assumed}
        self.constants = {name: array for name, array in definition.weights.items() if name not in self.held}
        weights = self.constants | {
            name: np.broadcast_to(np.zeros((), dtypes.BY_NAME[kind]), shape)
            for name, (kind, shape) in self.held.items()
        }
        self._plain = Interface(replace(definition, weights=weights))
        self._fast = Interface(replace(definition, graph=graph, weights=self.literals | weights))
        types = {x.dtype for x in weights.values()} | {x.dtype for x in model.inputs.values() if x.dtype is not None}
        self._float_types = {dtype for dtype in types if dtype in dtypes.NATIVE and dtypes.is_float(dtype)}
        self._held_floats = {name: weights[name].dtype for name in self.held if dtypes.is_float(weights[name].dtype)}

    def __reduce__(self) -> tuple[Any, ...]:
        model = _model(self._plain.definition, self.constants, self.model._instance.options.ops)
        return Conversion, (model, self.held, self.outputs, tuple(self.for_tinygrad))

    def __deepcopy__(self, memo: object) -> Conversion:
        return self

    def retyped(
        self, held: Values, stored_as: Callable[[np.dtype], np.dtype], asked: np.dtype | None = None
    ) -> Retyped:
        """The model computes in the float type that its weights were cast to, or else in the one that was `asked`."""
        now = {(dtype_of(held[name]), declared) for name, declared in self._held_floats.items()}
        changed = {dtype for dtype, declared in now if dtype != stored_as(declared) and dtypes.is_float(dtype)}
        target = changed.pop() if len(changed) == 1 else asked
        return {} if target is None else dict.fromkeys(self._float_types - {target}, target)

    def call(
        self, walk_type: type[FrameworkWalk], inputs: Any, watched: bool = True, **options: Any
    ) -> dict[str, Value]:
        """The outputs by name. `options` are the walk's. The debugger, if `watched`, sees the model's own nodes."""
        debugged = watched and may_debug()
        overrides = isinstance(inputs, Mapping) and not self._assumed.isdisjoint(inputs)
        interface = self._plain if debugged or overrides else self._fast
        graph, weights = interface.definition.graph, interface.definition.weights
        walk = walk_type(graph, self.model._instance.shared.operators, weights, **options)
        return walk.call(interface, inputs, self.outputs, debug_level(0) if debugged else None)


class Parts:
    """A model taken apart: the arrays that a framework is to hold, by name, and a `Conversion` for the rest."""

    def __init__(
        self, definition: Definition, own: Ops, outputs: Names, ops: Ops | None, buffer_types: Collection[np.dtype]
    ) -> None:
        """`own` are the functions on tinygrad's Tensors that it was loaded with, and `ops` those of the framework.
        The framework holds the parameters, and any other data of `buffer_types`."""
        ops, interface, weights = Options(ops=ops).ops or {}, Interface(definition), definition.weights
        interface.select(outputs := interface.names(outputs))  # to refuse an unknown name now
        roles = Roles(definition.graph, Operators({**own, **ops}))

        def is_buffer(name: str, array: np.ndarray) -> bool:
            return array.dtype in buffer_types and roles.is_data(name, array)

        trained = {name for name, array in weights.items() if roles.is_parameter(name, array)}
        held = {name: (x.dtype.name, x.shape) for name, x in weights.items() if name in trained or is_buffer(name, x)}
        rest = {name: array.copy() for name, array in weights.items() if name not in held or array.size == 1}
        model = _model(definition, rest, {**own, **ops})
        self.conversion = Conversion(model, held, outputs, [key for key in own if key not in ops])
        self.parameters = {name: weights[name] for name in self.conversion.held if name in trained}
        self.buffers = {name: weights[name] for name in self.conversion.held if name not in trained}
        self.literals = {
            name: x for name, x in self.conversion.literals.items() if x.size > SMALL and is_buffer(name, x)
        }


def take_apart(source: Any, outputs: Names, ops: Ops | None, buffer_types: Collection[np.dtype] = ()) -> Parts:
    """`source` is a Model, or what `load` takes."""
    if not isinstance(source, Model):
        definition = load(source, device="CPU", jit=False, ops=ops)._instance.definition
        return Parts(definition, {}, outputs, ops, buffer_types)
    source._instance.refuse_unpad("a converted model")
    return Parts(source._instance.definition, source._instance.options.ops or {}, outputs, ops, buffer_types)


def _model(definition: Definition, weights: Mapping[str, np.ndarray], ops: Ops | None) -> Model:
    options = Options("CPU", jit=False, ops=ops, cache=False)
    return Model(Engine(share(definition, options), weights), options, "CPU")


def _rewritten(model: Model, outputs: Sequence[str]) -> tuple[Graph, frozenset[str]]:
    """A graph that keeps these values too, and the weights whose elements the rewrite relied on."""
    shared = model._instance.shared
    graph, constants = shared.definition.graph, Constants(model._instance.definition.weights, {}, shared.fold)
    if any(node.op == "Gradient" for node in graph.all_nodes()):  # it names inner values in its attributes
        return graph, frozenset()
    graph = replace(
        graph, outputs=(*graph.outputs, *(ValueInfo(name) for name in outputs if name not in model.outputs))
    )
    facts = Facts(graph, constants, shared.operators)
    graph = simplify(graph, facts)
    for rules in PASSES:
        graph = drop_dead(rewrite(graph, rules, facts)[0])
    return graph, frozenset(constants.sources(facts.assumed))


def _without_constant_nodes(graph: Graph, model: Model) -> tuple[Graph, dict[str, np.ndarray]]:
    """They are up to half of an exported graph, and each would cost time in every call."""
    shared, literals = model._instance.shared, dict[str, np.ndarray]()

    def stays(node: Node) -> bool:
        if (node.domain, node.op) != ("", "Constant") or shared.operators[node].custom:
            return True
        try:
            (literals[node.outputs[0]],) = shared.fold(node, ())
        except NodeError:  # it reports itself if it runs
            return True
        return False

    def visit(graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(map_subgraphs(node, visit) for node in graph.nodes if stays(node)))

    return visit(graph), literals
