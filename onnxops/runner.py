"""The walk: runs a graph node by node."""

from __future__ import annotations

import functools
import math
import os
from collections import ChainMap, Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace

import numpy as np
from tinygrad import Tensor

from .arguments.inputs import check_inputs
from .arguments.interface import Inputs, Interface
from .arguments.weights import Weights
from .consts import ConstCache
from .debug import Watch, Watcher, limited
from .errors import OnnxError
from .parse import dtypes
from .parse.graph import Graph, Node, Value, detached, leaves
from .precision.halves import is_added, keep_float32
from .registry import SMALL, Context, Form, Op, Operators, as_outputs
from .system import limits
from .tensors import arrays, tiny
from .tensors.builder import Builder
from .tensors.draws import Draws
from .tensors.protocol import Declined
from .tensors.scalars import keeping_its_type, plain
from .tensors.tiny import primitives as primitives
from .tensors.tiny.checks import Checks
from .tensors.tiny.draws import replayable_draws
from .tensors.tiny.forms import FORMS
from .tensors.tiny.guard import GradientGuard

REALIZE_EVERY = 32  # nodes; tinygrad's time to schedule grows faster than the length of a lazy chain
RunBody = Callable[[Graph, dict[str, Value]], list[Value]]


@dataclass(frozen=True)
class Subgraph:
    """How a subgraph reaches an op: call it with its inputs, and get the list of its outputs."""

    graph: Graph
    run: RunBody
    read: Callable[[Value], np.ndarray]  # for a result that the op needs in Python

    def __call__(self, *args: Value) -> list[Value]:
        if len(args) != len(self.graph.inputs):
            raise ValueError(f"the subgraph takes {len(self.graph.inputs)} inputs, got {len(args)}")
        return self.run(self.graph, {info.name: arg for info, arg in zip(self.graph.inputs, args)})


class NoDraws(Draws):
    """For a walk that is only being recorded."""

    def generator(self, node: Node) -> np.random.Generator:
        raise tiny.Unreadable("a replay would repeat the same numbers")


@dataclass
class Walk:
    """One call of a model."""

    model: Graph
    operators: Operators
    weights: Weights
    draws: Draws
    device: str
    lazy: bool = False  # realise nothing unasked, so that gradients and TinyJit see the whole model
    cache: tiny.Cache = None  # where tinygrad's kernels are kept
    on_host: bool = False  # take and give arrays, and use numpy wherever an op can
    watcher: Watcher | None = None
    guard: GradientGuard | None = None  # these two are set while it runs lazily
    checks: Checks | None = None
    realize_every: int = REALIZE_EVERY
    placement: Counter[str] = field(default_factory=Counter)
    consts: ConstCache = field(default_factory=lambda: ConstCache(tiny.to_numpy))

    def call(
        self, interface: Interface, inputs: Inputs, names: tuple[str, ...], level: int = 0, watch: Watch | None = None
    ) -> dict[str, Value]:
        """From a caller's inputs to lazy Tensors, or else to arrays that nothing else holds."""
        feeds = interface.check(inputs, names, keep_tensors=self.lazy)
        graph = self.model if names is interface.outputs else interface.select(names)
        if (limit := os.environ.get("ONNXLIMIT")) and (part := limited(self.model, limit)):
            graph, feeds = part, check_inputs(interface.definition, feeds, part.last_use, self.lazy)
        self.device = next((str(x.device) for x in feeds.values() if isinstance(x, Tensor) and x.device), self.device)
        with self.session():
            if level or watch:
                self.watcher = Watcher(level, watch, replace(interface.definition, weights=self.weights.arrays), graph)
                self.watcher.start(feeds)
            results = self.run(graph, feeds)
            if not self.lazy:
                tiny.realize(results)
            results = detached(tiny.to_tensor(results, self.device) if self.lazy else tiny.to_numpy(results))
        return {info.name: value for info, value in zip(graph.outputs, results)}

    def session(self) -> AbstractContextManager[None]:
        return nullcontext() if self.on_host else tiny.session(self.cache)

    def run(self, graph: Graph, feeds: Mapping[str, Value]) -> list[Value]:
        """The outputs of `graph`: Tensors, or arrays where they were computed on the host."""
        if self.device == "CPU":
            graph = keep_float32(graph, self.model, self.weights.arrays, self.operators)
        with tiny.keeping_gradients() if self.lazy else self.session():
            values = {name: self._enter(name, value) for name, value in feeds.items()}
            if not self.lazy:
                return self._run(graph, values, {})
            self.guard, self.checks = GradientGuard(self.operators, self.weights, self.device, values), Checks()
            with self.checks.collecting():
                results = self._run(graph, values, {})
            results = self.checks.applied(self.guard.outputs(graph, results), self.device)
            tiny.hand_out(results)
            return results

    def _enter(self, name: str, value: Value) -> Value:
        return value if self._stays_on_host(name, value) else tiny.to_tensor(value, self.device)

    def _stays_on_host(self, name: str, value: Value) -> bool:
        small = isinstance(value, np.ndarray) and value.size <= SMALL
        return self.on_host or small and name in self.operators.shape_like(self.model)

    def _run(self, graph: Graph, values: dict[str, Value], outer: Mapping[str, Value]) -> list[Value]:
        scope = ChainMap(values, outer)  # type: ignore[arg-type]

        def run_body(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            if self.watcher:
                self.watcher.next_trip()
            return self._run(body, feeds, scope)

        for index, node in enumerate(graph.nodes):
            args = [self._look_up(name, scope) for name in node.inputs]
            if self.watcher:
                self.watcher.before(index, node, args, self.operators[node])
            apply = functools.partial(self.apply, node, run_body=run_body)
            results = self.guard.apply(node, args, apply) if self.guard else apply(args)
            if self.checks:
                self.checks.after(node)
            if self.watcher:
                self.watcher.after(args, results, self.consts)
            values.update((name, result) for name, result in zip(node.outputs, results) if name)
            for name in (*node.reads, *node.outputs):
                if graph.last_use.get(name, index) == index and name in values:
                    self.consts.forget(values.pop(name))
            if not self.lazy and self.placement.total() % self.realize_every == 0:
                self.realize(values.values())
        return [self._look_up(info.name, scope) for info in graph.outputs]

    def realize(self, values: Iterable[Value]) -> None:
        tiny.realize(values)

    def _look_up(self, name: str, scope: Mapping[str, Value]) -> Value:
        if not name or name in scope:
            return scope.get(name)
        array = self.weights.arrays[name]
        if self._stays_on_host(name, array) or array.dtype not in dtypes.NATIVE:
            return self.weights.array(name)
        tensor = self.weights.tensor(name).to(self.device)
        self.consts.remember(tensor, functools.partial(self.weights.array, name))
        return tensor

    def apply(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        """One node's outputs. Any failure becomes a NodeError that names it."""
        try:
            results = self.compute(node, args, run_body)
            node.check_results(results)
        except OnnxError:
            raise
        except Exception as error:
            raise node.error(args, error) from error
        in_tinygrad = self.operators[node].custom or any(map(_holds_tensor, results))
        if not is_added(node):
            self.placement["walk" if in_tinygrad else "host"] += 1
        return results

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> list[Value]:
        """On Tensors, unless numpy is the better choice or tinygrad declines."""
        op, results = self.operators[node], NotImplemented
        if op.structural:
            results = self._call([op], node, args, run_body, lambda value: value)
        elif not (op.on_arrays and (self.on_host or _belongs_on_host(op, args))):
            results = self.on_device(node, args, run_body)
        if results is NotImplemented and op.on_arrays:
            with np.errstate(all="ignore"):
                forms = arrays.FORMS.then_own(op)
                results = self._call(forms, node, args, run_body, lambda x: keeping_its_type(self._to_host(x)))
        if results is NotImplemented:
            raise TypeError(f"{node.op} has no form for these types")
        return list(map(plain, results))

    def on_device(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Value:
        op = self.operators[node]
        forms = FORMS.then_own(op, not op.host_only)

        def compute(device: str) -> Value:
            walk = self if device == self.device else replace(self, device=device)
            return walk._call(forms, node, args, run_body, functools.partial(tiny.to_tensor, device=device))

        with tiny.session(self.cache):
            results = tiny.with_fallback(compute, args, self.device)
            if results is NotImplemented:
                return results
            return tiny.to_numpy(list(results)) if self.on_host else [tiny.isolated(result) for result in results]

    def _call(
        self,
        forms: Sequence[Form],
        node: Node,
        args: Sequence[Value],
        run_body: RunBody | None,
        move: Callable[[Value], Value],
    ) -> Value:
        op, context = self.operators[node], Context(node, functools.partial(self._draw, node), self._differentiate)
        bodies = {key: Subgraph(body, run_body, self.consts.peek) for key, body in node.graphs.items() if run_body}
        with suppress(Declined):
            for form in forms:
                inputs = form.inputs(node, args, self.consts.array, move)
                results = form.bind(op, Eager(self), inputs, op.attributes(node) | bodies, context)()
                if results is not NotImplemented:
                    return as_outputs(results)
        return NotImplemented

    def _draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        limits.check_allocation(8 * math.prod(shape))
        generator = self.draws.generator(node)
        if tiny.capturing() and 0 not in shape:
            return replayable_draws(generator, shape, normal, self.device)
        return (generator.standard_normal if normal else generator.random)(tuple(shape))

    def _to_host(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self._to_host(item) for item in value]
        return self.consts.array(value) if isinstance(value, Tensor) else value

    def _differentiate(self, variables: Mapping[str, Value], others: Mapping[str, Value], name: str) -> list[Value]:
        with tiny.session(self.cache):
            # Copies keep the variables apart, even where one was computed from another.
            variables = {key: tiny.to_tensor(value, self.device).clone() for key, value in variables.items()}
            feeds = variables | {key: tiny.to_tensor(value, self.device) for key, value in others.items()}
            (result,) = replace(self, lazy=True, on_host=False).run(self.model.select([name], feeds), feeds)
            wanted = [x for x in variables.values() if x.is_floating_point()]
            reached = isinstance(result, Tensor) and result.is_floating_point()
            found = dict(zip(map(id, wanted), result.sum().gradient(*wanted))) if reached else {}
            gradients = [found.get(id(x), x.const_like(0)) for x in variables.values()]
            return tiny.to_numpy(gradients) if self.on_host else gradients


@dataclass(frozen=True)
class Eager(Builder):
    walk: Walk

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        given = [
            np.array(arg, getattr(arg, "dtype", np.int64)) if isinstance(arg, int | list | np.generic) else arg
            for arg in args
        ]
        if self.walk.operators[node].rereads:  # or tinygrad would compute each element anew for every read
            given = [tiny.in_memory(arg) if isinstance(arg, Tensor) else arg for arg in given]
        return list(map(keeping_its_type, self.walk.compute(node, given)))


def _belongs_on_host(op: Op, args: Sequence[Value]) -> bool:
    """numpy computes what is on the host already, such as a shape, and what tinygrad cannot hold, such as strings."""
    if op.reads_values and not tiny.keeps_gradients() or op.host_only and op.function not in FORMS:
        return True
    data = [value for position, value in enumerate(args) if not op.const(position)]
    return not any(map(_holds_tensor, data)) or any(
        isinstance(value, np.ndarray) and value.dtype not in dtypes.NATIVE for value in data
    )


def _holds_tensor(value: Value) -> bool:
    return any(isinstance(leaf, Tensor) for leaf in leaves(value))
