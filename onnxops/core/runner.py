"""The walk: runs a graph node by node."""
from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..errors import OnnxError
from . import dtypes
from .consts import ConstCache
from .debug import Debug
from .draws import Draws
from .graph import Graph, Node, Value
from .registry import SMALL, Context, Form, Op, Operators
from .weights import Weights

REALIZE_EVERY = 32  # nodes; tinygrad's time to schedule grows faster than the length of a lazy chain


@dataclass(frozen=True)
class Subgraph:
    """How a subgraph reaches an op: call it with its inputs, and get the list of its outputs."""
    graph: Graph
    run: Callable[[dict[str, Value]], list[Value]]

    def __call__(self, *args: Value) -> list[Value]:
        if len(args) != len(self.graph.inputs):
            raise ValueError(f"the subgraph takes {len(self.graph.inputs)} inputs, got {len(args)}")
        return self.run({info.name: arg for info, arg in zip(self.graph.inputs, args)})


@dataclass
class Walk:
    """One call of a model. The caller holds tinygrad's lock."""
    model: Graph
    operators: Operators
    shape_like: frozenset[str]
    weights: Weights
    draws: Draws
    device: str
    lazy: bool = False  # realise nothing unasked, so that gradients and TinyJit see the whole model
    debug: Debug | None = None
    placement: Counter[str] = field(default_factory=Counter)
    consts: ConstCache = field(default_factory=lambda: ConstCache(tiny.to_numpy))

    def run(self, graph: Graph, feeds: Mapping[str, Value]) -> list[Value]:
        """The outputs of `graph`: Tensors, or arrays where they were computed on the host."""
        with tiny.keeping_gradients() if self.lazy else tiny.session():
            results = self._run(graph, {name: self._enter(name, value) for name, value in feeds.items()}, {})
            if self.lazy:
                tiny.hand_out(results)
            return results

    def _enter(self, name: str, value: Value) -> Value:
        return value if self._stays_on_host(name, value) else tiny.to_tensor(value, self.device)

    def _stays_on_host(self, name: str, value: Value) -> bool:
        return name in self.shape_like and isinstance(value, np.ndarray) and value.size <= SMALL

    def _run(self, graph: Graph, values: dict[str, Value], outer: Mapping[str, Value]) -> list[Value]:
        scope = ChainMap(values, outer)  # type: ignore[arg-type]
        for index, node in enumerate(graph.nodes):
            args = [self._look_up(name, scope) for name in node.inputs]
            if self.debug:
                self.debug.before(index, node, args, self.operators[node])
            results = self.apply(node, args, lambda body, feeds: self._run(body, feeds, scope))
            if self.debug:
                self.debug.after(node, results, self.consts)
            values.update((name, result) for name, result in zip(node.outputs, results) if name)
            for name in (*node.reads, *node.outputs):
                if graph.last_use.get(name, index) == index and name in values:
                    self.consts.forget(values.pop(name))
            if not self.lazy and self.placement.total() % REALIZE_EVERY == 0:
                tiny.realize(list(values.values()))
        return [self._look_up(info.name, scope) for info in graph.outputs]

    def _look_up(self, name: str, scope: Mapping[str, Value]) -> Value:
        if not name or name in scope:
            return scope.get(name)
        array = self.weights.arrays[name]
        if self._stays_on_host(name, array) or array.dtype not in dtypes.NATIVE:
            return array
        tensor = self.weights[name].to(self.device)
        if not dtypes.is_float(array.dtype):  # an optimiser may have changed a float Tensor in place
            self.consts.remember(tensor, array)
        return tensor

    def apply(self, node: Node, args: Sequence[Value],
              run_body: Callable[[Graph, dict[str, Value]], list[Value]], host: bool = False) -> Sequence[Value]:
        """One node's outputs. `host` prefers its numpy form, whatever the inputs."""
        op = self.operators[node]
        try:
            results = NotImplemented
            if op.tensor and not (op.host and (host or _belongs_on_host(op, args))):
                results = self._call_on_device(op.tensor, node, args, run_body)
                where = "walk" if any(map(_holds_tensor, () if results is NotImplemented else results)) else "host"
            if results is NotImplemented:
                if not op.host:
                    raise TypeError("it has no form for these types")
                with np.errstate(all="ignore"):
                    results, where = self._call(op.host, node, args, run_body, self._to_host), "host"
            if any(node.outputs[len(results):]):
                raise ValueError(f"it gives {len(results)} outputs, and the node asks for {len(node.outputs)}")
        except OnnxError:
            raise
        except Exception as error:
            raise node.error(args, error) from error
        self.placement[where] += 1
        return [np.asarray(result) if isinstance(result, np.generic) else result for result in results]

    def _call_on_device(self, form: Form, node: Node, args: Sequence[Value],
                        run_body: Callable[[Graph, dict[str, Value]], list[Value]]) -> Any:
        device = tiny.device_for(args, self.device)
        results = self._call(form, node, args, run_body, lambda value: tiny.to_tensor(value, device))
        if results is NotImplemented:
            return results
        if not form.structural and tiny.device_for(results, device) != device:
            results = self._call(form, node, args, run_body, lambda value: tiny.to_tensor(value, "CPU"))
        return [tiny.isolated(result) for result in results]

    def _call(self, form: Form, node: Node, args: Sequence[Value],
              run_body: Callable[[Graph, dict[str, Value]], list[Value]], move: Callable[[Value], Value]) -> Any:
        def prepare(position: int, value: Value) -> Value:
            if value is not None and (convert := form.const(position)):
                return convert(self.consts.array(value))
            return value if form.structural else move(value)

        extra: dict[str, Any] = {key: Subgraph(body, lambda feeds, body=body: run_body(body, feeds))  # type: ignore[misc]
                                 for key, body in node.graphs.items()}
        if "ctx" in form.parameters:
            extra["ctx"] = Context(node, self.device, lambda: self.draws.generator(node), self._recompute)
        return form.call(node, [prepare(position, value) for position, value in enumerate(args)], extra)

    def _to_host(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self._to_host(item) for item in value]
        return self.consts.array(value) if isinstance(value, Tensor) else value

    def _recompute(self, feeds: Mapping[str, Value], outputs: Sequence[str]) -> list[Value]:
        was_lazy, self.lazy = self.lazy, True
        try:
            with tiny.keeping_gradients():
                return self._run(self.model.select(outputs, feeds), dict(feeds), {})
        finally:
            self.lazy = was_lazy


def _belongs_on_host(op: Op, args: Sequence[Value]) -> bool:
    """The one rule: numpy computes what is on the host already, and what tinygrad cannot hold."""
    data = [value for position, value in enumerate(args) if not op.main.const(position)]
    return not any(map(_holds_tensor, data)) or any(
        isinstance(value, np.ndarray) and value.dtype not in dtypes.NATIVE for value in data)


def _holds_tensor(value: Value) -> bool:
    return isinstance(value, Tensor) or isinstance(value, list) and any(map(_holds_tensor, value))
