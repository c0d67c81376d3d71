"""The debugger's path on the CPU: the walk, with each node run by itself on the engine's kernels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

import numpy as np

from ..errors import NodeError
from ..evaluators.on_host import HostWalk
from ..ops.shape import concat
from ..parse.graph import Node, Value, describe
from ..precision.halves import is_added
from ..registry import SMALL, Op
from ..runtime.constants import digest, weight_key
from ..runtime.engine import Call, Engine
from ..runtime.host import laid_out
from ..runtime.plan import Code, Program
from ..runtime.shared import Shared
from ..walk import RunBody, Values
from .compile import program_for_node
from .fold import fold


class NodeEngine(Engine):
    """Has a program for each node. They are kept apart from the model's own, and are never stored."""

    def __init__(self, shared: Shared, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__(replace(shared, code=Code(), binaries=shared.binaries.copy()), weights)
        self.by_node: dict[tuple[object, ...], Program] = {}
        self.first_alike: dict[tuple[object, ...], Node] = {}  # by node, and by kind: like nodes share its program


class Stepper(HostWalk):
    def __init__(self, engine: NodeEngine, call: Call) -> None:
        shared, arrays = engine.shared, engine.constants.weights
        super().__init__(shared.definition.graph, shared.operators, arrays, call.draws, shared.cache)
        self.engine, self._call = engine, call
        self._host = shared.host_walk(arrays, call.draws)
        call.placement = self.placement = self._host.placement
        self.keys: dict[str, str] = {}  # of the values that are constants, which kernels take packed

    def entering(self, feeds: Mapping[str, Value]) -> AbstractContextManager[Values]:
        self.keys = {name: weight_key(name) for name in self.arrays if name not in feeds}
        return super().entering(feeds)

    def count(self, node: Node, results: Sequence[Value]) -> None:
        """Each way of computing a node has counted it."""

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        op, keys = self.operators[node], [self.keys.get(name, "") for name in node.inputs]
        if node.graphs or not op.foldable:
            return self._host.run_node(node, args, run_body)
        if folded := fold(node, op, keys, self.engine.constants):
            self.keys.update(zip(node.outputs, folded.keys))
            self.placement["compiled"] += not is_added(node)
            return [self.engine.constants[key] for key in folded.keys]
        if _needs_no_kernel(op, args):
            return list(map(laid_out, self._host.run_node(node, args)))
        if op.takes_ints:  # it packs nothing, so its weights can be inputs like any other
            keys = ["" if np.size(arg) > SMALL else key for key, arg in zip(keys, args)]
        if not (first := self.engine.first_alike.get((node, *keys))):
            first = self.engine.first_alike.setdefault(_kind(node, keys, args), node)
            self.engine.first_alike[node, *keys] = first
        if first is not node:
            with suppress(NodeError):  # it would name the wrong node
                return self._as_node(first, keys, args)
        return self._as_node(node, keys, args)

    def _as_node(self, node: Node, keys: Sequence[str], args: Sequence[Value]) -> Sequence[Value]:
        if not (program := self.engine.by_node.get((node, *keys))):
            constants = {name: key for name, key in zip(node.inputs, keys) if key}
            program = program_for_node(node, constants, self.operators.shape_like(self.model))
            self.engine.by_node[node, *keys] = program
        given = {name: laid_out(arg) for name, arg in zip(node.inputs, args) if name in program.root.needs}
        results = self.engine.run_stage(program, program.root, given, self._call, {})
        return [results.get(name) for name in node.outputs]


def _kind(node: Node, keys: Sequence[str], args: Sequence[Value]) -> tuple[object, ...]:
    """Equal for nodes that do the same work, as in the layers of a model."""
    attrs = tuple((name, digest(value)) for name, value in sorted(node.attrs.items()))
    wiring = tuple(map(node.inputs.index, node.inputs)), tuple(map(bool, (*node.inputs, *node.outputs)))
    return node.domain, node.op, node.version, attrs, wiring, *keys, *map(describe, args)


def _needs_no_kernel(op: Op, args: Sequence[Value]) -> bool:
    """numpy is as quick and as exact at moving elements about, and at the arithmetic of shapes."""
    if op.prefers_host or op.structural or op.view or op.function is concat:
        return True
    given = [arg for arg in args if arg is not None]
    return op.on_arrays and all(isinstance(x, np.ndarray) and x.dtype.kind in "iub" and x.size <= SMALL for x in given)
