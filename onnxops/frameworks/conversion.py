"""A model as a framework runs it: a graph with larger ops, and weights that the framework holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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
from ..parse import dtypes
from ..parse.graph import Definition, Graph, Node, Value, ValueInfo
from ..registry import SMALL
from ..runtime.constants import Constants
from ..runtime.engine import Engine
from .roles import Roles
from .rules import RULES
from .walk import FrameworkWalk

Held = dict[str, tuple[str, tuple[int, ...]]]  # the declared type and shape of each weight that the framework holds


class Conversion:
    """It never changes, so the copies of a module share it. Stored pickles name this class and its arguments."""

    def __init__(self, model: Model, held: Held, outputs: Sequence[str], for_tinygrad: Collection[str]) -> None:
        """`model` lacks the `held` weights. `for_tinygrad` are the keys of its `ops` that take tinygrad's Tensors."""
        self.model, self.held, self.outputs = model, held, tuple(outputs)
        self.for_tinygrad = {key: (model._instance.options.ops or {})[key] for key in for_tinygrad}
        self.shared, definition = model._instance.shared, model._instance.definition
        self.constants = definition.weights
        stand_ins = {name: np.broadcast_to(np.zeros((), dtypes.BY_NAME[kind]), at) for name, (kind, at) in held.items()}
        types = [x.dtype for x in (*stand_ins.values(), *self.constants.values())]
        types += [info.dtype for info in model.inputs.values() if info.dtype is not None]
        self.float_types = {dtype for dtype in types if dtype in dtypes.NATIVE and dtypes.is_float(dtype)}
        graph, self._assumed = _rewritten(model, outputs)
        graph, literals = _without_constant_nodes(graph, model)
        self._plain = Interface(replace(definition, weights={**stand_ins, **self.constants}))
        self._fast = Interface(replace(definition, graph=graph, weights={**literals, **stand_ins, **self.constants}))

    def __reduce__(self) -> tuple[Any, ...]:
        return Conversion, (self.model, self.held, self.outputs, tuple(self.for_tinygrad))

    def __deepcopy__(self, memo: object) -> Conversion:
        return self

    def call(
        self, walk_type: type[FrameworkWalk], inputs: Any, watched: bool = True, **options: Any
    ) -> dict[str, Value]:
        """The outputs by name. `options` are the walk's. The debugger, if `watched`, sees the model's own nodes."""
        debugged = watched and may_debug()
        overrides = isinstance(inputs, Mapping) and not self._assumed.isdisjoint(inputs)
        interface = self._plain if debugged or overrides else self._fast
        graph, weights = interface.definition.graph, interface.definition.weights
        walk = walk_type(graph, self.shared.operators, weights, **options)
        return walk.call(interface, inputs, self.outputs, debug_level(0) if debugged else None)


class Parts:
    """A model taken apart for a framework."""

    def __init__(self, definition: Definition, own: Ops, outputs: Sequence[str] | None, ops: Ops | None = None) -> None:
        """`own` are the functions on tinygrad's Tensors that it was loaded with, and `ops` those of the framework."""
        ops = Options(ops=ops).ops or {}
        self._definition, self._ops = definition, {**own, **ops}
        self._for_tinygrad = [key for key in own if key not in ops]
        whole = self._model(definition.weights)
        self._outputs = whole._instance.interface.names(outputs)
        whole._instance.interface.select(self._outputs)  # to refuse an unknown name now
        roles = Roles(definition.graph, whole._instance.shared.operators)
        # The scalars that a rewrite read, such as an epsilon. It reads larger weights only to limit rounding errors.
        numbers = {name for name in _rewritten(whole, self._outputs)[1] if definition.weights[name].size == 1}
        numbers |= {name for name, array in definition.weights.items() if _is_untrainable(array, name, roles)}

        def is_data(name: str, array: np.ndarray) -> bool:
            counts = array.size <= SMALL and array.dtype in (dtypes.INT32, dtypes.INT64, dtypes.BOOL)
            return not (counts or name in roles.read_in_python or name in numbers) and array.dtype in dtypes.NATIVE

        data = {name: array for name, array in definition.weights.items() if is_data(name, array)}
        self.parameters = {
            name: array for name, array in data.items() if dtypes.is_float(array.dtype) and name not in roles.untrained
        }
        self.buffers = {name: array for name, array in data.items() if name not in self.parameters}
        literals = _without_constant_nodes(definition.graph, whole)[1]
        self.literals = {name: array for name, array in literals.items() if array.size > SMALL and is_data(name, array)}

    def conversion(self, held: Collection[str]) -> Conversion:
        """For a framework that holds the weights of these names."""
        weights = self._definition.weights
        layouts = {name: (array.dtype.name, array.shape) for name, array in weights.items() if name in held}
        rest = self._model({name: array.copy() for name, array in weights.items() if name not in held})
        return Conversion(rest, layouts, self._outputs, self._for_tinygrad)

    def _model(self, weights: Mapping[str, np.ndarray]) -> Model:
        options = Options("CPU", jit=False, ops=self._ops, cache=False)
        return Model(Engine(share(self._definition, options), weights), options, "CPU")


def _is_untrainable(array: np.ndarray, name: str, roles: Roles) -> bool:
    """Exporters store the scalars of a model's code as initializers. Training would turn two kinds into NaN: a whole
    exponent, whose base may be negative, and a mask's fill."""
    if array.ndim or array.dtype not in dtypes.NATIVE or not dtypes.is_float(array.dtype):
        return False
    return name in roles.exponents and float(array).is_integer() or abs(array) >= dtypes.info(array.dtype).max


def take_apart(source: Any, outputs: Sequence[str] | None, ops: Ops | None) -> Parts:
    """`source` is a Model, or what `load` takes."""
    if isinstance(source, Model):
        source._instance.refuse_unpad("a converted model")
        return Parts(source._instance.definition, source._instance.options.ops or {}, outputs, ops)
    return Parts(load(source, device="CPU", jit=False, ops=ops)._instance.definition, {}, outputs, ops)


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
    graph, _ = rewrite(simplify(graph, facts), RULES, facts)
    return drop_dead(graph), frozenset(constants.sources(facts.assumed))


def _without_constant_nodes(graph: Graph, model: Model) -> tuple[Graph, dict[str, np.ndarray]]:
    """They are up to half of an exported graph, and each would cost time in every call."""
    shared, literals = model._instance.shared, dict[str, np.ndarray]()

    def stays(node: Node) -> bool:
        if (node.domain, node.op) != ("", "Constant") or shared.operators[node].custom:
            return True
        try:
            (literals[node.outputs[0]],) = shared.fold(Graph((node,), (), (ValueInfo(node.outputs[0]),)), {})
        except NodeError:  # it reports itself if it runs
            return True
        return False

    def visit(graph: Graph) -> Graph:
        return replace(graph, nodes=tuple(map_subgraphs(node, visit) for node in graph.nodes if stays(node)))

    return visit(graph), literals
