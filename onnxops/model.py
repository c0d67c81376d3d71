"""`Model`: checks inputs and picks the path. tinygrad and onnx are imported only once something needs them."""
from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from . import limits
from .draws import Draws
from .engine.engine import Call, Engine, Shared
from .engine.plan import Kernel
from .errors import InputError
from .graph import Graph, Value, ValueInfo
from .inputs import check_array, check_inputs, holds_tensor
from .registry import Operators
from .weights import Weights

if TYPE_CHECKING:
    from .runner import Walk

Ops = Mapping[str, Callable[..., Any]]


@dataclass(frozen=True)
class Report:
    nodes: int
    kernels: list[Kernel]
    fusions: dict[str, int]
    placement: dict[str, int]
    compiles: int


class Model:
    """A loaded model. Call it with its inputs; docs/api.md has the rest."""

    def __init__(self, shared: Shared, device: str, threads: int, jit: bool, seed: int | None) -> None:
        self._shared, self._definition = shared, shared.definition
        self._device, self._threads, self._jit, self._draws = device, threads, jit, Draws(seed)
        self._state = Weights(shared.definition.weights, device), Engine(shared, shared.definition.weights)
        self._last = Call(threads, self._draws)
        self._compiles = 0
        self._lock = threading.Lock()
        self._graphs: dict[tuple[str, ...], Graph] = {}
        self._jits: dict[Graph, Any] = {}
        self.inputs: dict[str, ValueInfo] = {info.name: info for info in self._definition.graph.inputs}
        self.outputs: dict[str, ValueInfo] = {info.name: info for info in self._definition.graph.outputs}
        self._output_names = tuple(self.outputs)

    @property
    def weights(self) -> Weights:
        return self._state[0]

    def __call__(self, inputs: Any, *, outputs: Sequence[str] | None = None, debug: int = 0) -> dict[str, Value]:
        from . import tiny
        lazy = holds_tensor(inputs) or tiny.capturing()
        if lazy or self._walks(debug):
            return self._walk(inputs, outputs, debug, lazy, as_tensors=True)
        return {name: tiny.adopt(value, self._device) for name, value in self.arrays(inputs, outputs=outputs).items()}

    def arrays(self, inputs: Any, *, outputs: Sequence[str] | None = None, out: Mapping[str, np.ndarray] | None = None,
               debug: int = 0) -> dict[str, Value]:
        if self._walks(debug):
            return self._walk(inputs, outputs, debug, lazy=False, as_tensors=False)
        return self._compiled(inputs, outputs, Call(self._threads, self._draws))

    def _walks(self, debug: int) -> bool:
        return bool(debug or not self._jit or _setting("DEBUGONNX") or _setting("ONNXLIMIT") is not None)

    def _compiled(self, inputs: Any, outputs: Sequence[str] | None, call: Call) -> dict[str, Value]:
        weights, engine = self._state
        names = self._output_names if outputs is None else self._names(outputs)
        feeds = check_inputs(self._definition, inputs, None if outputs is None else self._graph(names).last_use)
        if self._device == "CPU":
            overridden = tuple(name for name in feeds if name not in self.inputs) if self._definition.overridable else ()
            results = engine.run(engine.program(names, overridden, call), feeds, call)
        else:
            results = self._jitted(self._graph(names), feeds, weights, call)
        self._last = call
        self._compiles += call.compiled
        return results

    def _jitted(self, graph: Graph, feeds: dict[str, Value], weights: Weights, call: Call) -> dict[str, Value]:
        from .engine.jit import JitProgram
        program = self._jits.get(graph) or self._jits.setdefault(graph, JitProgram(
            lambda weights: self._walker(weights, self._device), graph, self._shape_like))
        before = program.compiles
        results = program.run(feeds, weights)
        call.compiled, call.placement = program.compiles > before, program.placement
        return {info.name: value for info, value in zip(graph.outputs, results)}

    @cached_property
    def _shape_like(self) -> frozenset[str]:
        from . import ops  # noqa: F401
        return self._shared.operators.shape_like(self._definition.graph)

    def _walker(self, weights: Weights, device: str, **options: Any) -> Walk:
        from .runner import Walk
        return Walk(self._definition.graph, self._shared.operators, self._shape_like, weights, self._draws, device,
                    **options)

    def _walk(self, inputs: Any, outputs: Sequence[str] | None, debug: int, lazy: bool,
              as_tensors: bool) -> dict[str, Value]:
        from . import tiny
        from .debug import Debug, limited
        graph = self._definition.graph if outputs is None else self._graph(self._names(outputs))
        if (limit := _setting("ONNXLIMIT")) is not None and limit < len(self._definition.graph.nodes):
            graph = limited(self._definition.graph, limit)
        feeds = check_inputs(self._definition, inputs, None if outputs is None else graph.last_use, keep_tensors=lazy)
        level = debug or _setting("DEBUGONNX")
        device = next((value.device for value in feeds.values() if tiny.is_tensor(value) and value.device), self._device)
        with tiny.session(self._shared.cache):
            walk = self._walker(self.weights, device, lazy=lazy, debug=Debug(level, self._definition) if level else None)
            if walk.debug:
                walk.debug.start(feeds)
            results = walk.run(graph, feeds)
            if as_tensors:
                results = tiny.to_tensor(results, device)
            if not lazy:
                tiny.realize(results)
            results = [detached(value) for value in (results if as_tensors else tiny.to_numpy(results))]
        self._last = Call(self._threads, self._draws)
        self._last.placement = walk.placement
        self._compiles += 1
        return {info.name: value for info, value in zip(graph.outputs, results)}

    def _names(self, outputs: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([outputs] if isinstance(outputs, str) else outputs))

    def _graph(self, names: tuple[str, ...]) -> Graph:
        if not (graph := self._graphs.get(names)):
            whole = self._definition.graph
            known = {*self.inputs, *self._definition.weights, *(name for node in whole.nodes for name in node.outputs)}
            if unknown := [name for name in names if not name or name not in known]:
                raise InputError(f"the model has no value {', '.join(map(repr, unknown))}: its outputs are "
                                 f"{', '.join(map(repr, self.outputs))}")
            if len(self._graphs) >= 32:
                self._graphs, self._jits = {}, {}
            graph = self._graphs[names] = whole.select(names)
        return graph

    def update_weights(self, mapping: Mapping[str, Any]) -> None:
        with self._lock:
            weights, engine = self._state
            if unknown := [name for name in mapping if name not in weights]:
                raise InputError(f"the model has no initializer {', '.join(map(repr, unknown))}")
            new = {name: check_array(name, mapping[name], weights.arrays[name].dtype, weights.arrays[name].shape).copy()
                   for name in mapping}
            arrays = {**weights.arrays, **new}
            kept = {name: tensor for name, tensor in weights.tensors.items() if mapping.get(name, tensor) is tensor}
            self._state = Weights(arrays, self._device, kept), engine.updated(arrays, new)

    def report(self) -> Report:
        call, code = self._last, self._shared.code
        placement = Counter(call.placement or {})
        placement["compiled"] += sum(plan.nodes * count for plan, count in call.plans.items())
        plans = list(call.plans) or code.plans()
        fusions = sum((Counter(part.fusions) for part in (*code.programs[:1], *plans)), Counter[str]())
        return Report(sum(1 for _ in self._definition.graph.all_nodes()),
                      [kernel for plan in plans for kernel in plan.kernels], dict(fusions), dict(+placement),
                      self._compiles)


def detached(value: Value) -> Value:
    return value.copy() if isinstance(value, np.ndarray) else [*map(detached, value)] if isinstance(value, list) else value


def _setting(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not text.strip().isdecimal():
        raise InputError(f"{name} must be a whole number from 0 up, got {text!r}")
    return int(text)


def load(source: Any, *, device: str | None = None, threads: int | None = None, jit: bool = True,
         precision: str | None = None, ops: Ops | None = None, cache: Any = None, seed: int | None = None) -> Model:
    from . import ops as _ops  # noqa: F401
    from . import tiny
    from .parse import parse
    operators = Operators(ops)
    definition = parse(source, lambda *key: operators.find(*key) is not None)
    operators.bind(definition.graph)
    device = device or tiny.default_device()
    return Model(Shared(definition, operators, precision, cache), device if device == "CPU" else tiny.check_device(device),
                 threads or limits.cpu_count(), jit, seed)


def run_onnx(source: Any, inputs: Any, *, outputs: Sequence[str] | None = None, debug: int = 0) -> dict[str, Value]:
    """Loads a model and walks it once."""
    return load(source, jit=False)(inputs, outputs=outputs, debug=debug)
