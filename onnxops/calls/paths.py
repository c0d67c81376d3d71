"""The ways to compute one call: the CPU's engine, TinyJit on other devices, and the walk."""
from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..core.graph import Graph, Value, ValueInfo, has_odd_bools
from ..core.options import output_names
from ..core.weights import Weights
from ..engine.cpu.replay import Bound
from ..engine.engine import Call, Engine, detached
from ..errors import InputError
from ..system import forking
from ..system.limits import setting

if TYPE_CHECKING:
    from ..core.runner import Walk

_MAX_SELECTIONS = 32
_MAX_SHORTCUTS = 256


class Version:
    """A model under one version of its weights. A call keeps the one that it began with."""

    def __init__(self, weights: Weights, engine: Engine, jits: dict[tuple[str, ...], Any] | None = None) -> None:
        self.weights, self.engine, self.device = weights, engine, weights.device
        self.jits = {} if jits is None else jits  # they take any version of the weights
        self._shared, self._definition = engine.shared, engine.shared.definition
        self._inputs = {info.name for info in self._definition.graph.inputs}
        self._outputs = tuple(dict.fromkeys(info.name for info in self._definition.graph.outputs))
        self._selections: dict[tuple[str, ...], Graph] = {}

    def names(self, outputs: Any) -> tuple[str, ...]:
        return self._outputs if outputs is None else output_names(outputs)

    def select(self, names: tuple[str, ...]) -> Graph:
        if not (graph := self._selections.get(names)):
            whole = self._definition.graph
            known = {*self._inputs, *self.weights, *(name for node in whole.nodes for name in node.outputs)}
            if unknown := [name for name in names if not name or name not in known]:
                raise InputError(f"the model has no value {', '.join(map(repr, unknown))}: its outputs are "
                                 f"{', '.join(map(repr, self._outputs))}")
            if len(self._selections) >= _MAX_SELECTIONS:
                self._selections, self.jits = {}, {}
            graph = self._selections[names] = whole.select(names)
        return graph

    def check(self, inputs: Any, names: tuple[str, ...], keep_tensors: bool = False) -> dict[str, Value]:
        needed = None if names == self._outputs else self.select(names).last_use
        declared = self._definition.graph.inputs
        # The full checks import ml_dtypes, which takes longer than a whole warm start.
        if type(inputs) in (dict, list) and len(inputs) == len(declared):
            given = inputs if type(inputs) is dict else {info.name: value for info, value in zip(declared, inputs)}
            if all(_is_ready(info, given.get(info.name)) for info in declared):
                return {info.name: given[info.name] for info in declared}
        return forking.imported("core.inputs").check_inputs(self._definition, inputs, needed, keep_tensors)

    def compiled(self, inputs: Any, names: tuple[str, ...], call: Call) -> dict[str, Value]:
        feeds = self.check(inputs, names)
        if self.device != "CPU":
            return self._jitted(feeds, names, call)
        overridden = tuple(name for name in feeds if name not in self._inputs) if self._definition.overridable else ()
        results = self.engine.run(self.engine.program(names, overridden, call), feeds, call)
        bound, call.whole = call.whole, None  # a call is kept for the report, and must not keep the weights
        if bound and names is self._outputs and not call.compiled:
            self._add_shortcut(inputs, feeds, bound, call)
        return results

    def _add_shortcut(self, inputs: Any, feeds: dict[str, Value], bound: Bound, call: Call) -> None:
        """Later inputs with the same `layout` need no checks, if these needed no conversion."""
        if type(inputs) is dict and all(type(value) is np.ndarray and not value.dtype.hasobject
                                        and value is inputs.get(name) for name, value in feeds.items()):
            if len(self.engine.shortcuts) >= _MAX_SHORTCUTS:
                self.engine.shortcuts.clear()
            self.engine.shortcuts[layout(inputs)] = bound, call

    def _jitted(self, feeds: dict[str, Value], names: tuple[str, ...], call: Call) -> dict[str, Value]:
        tiny, jit = forking.imported("tiny"), forking.imported("engine.device")
        if call.stop:
            call.stop()
        with tiny.session(self._shared.cache):
            graph = self.select(names)
            if names not in self.jits:
                self.jits[names] = jit.JitProgram(self._walker(call, self.device), graph, self._shape_like())
            program = self.jits[names]
            before = program.compiles, tiny.kernels_compiled()
            results = program.run(feeds, self.weights)
            call.compiled, call.placement = (program.compiles, tiny.kernels_compiled()) != before, program.placement
            call.kernels = program.kernels
        return dict(zip(names, results))

    def walk(self, inputs: Any, names: tuple[str, ...], call: Call, level: int = 0,
             lazy: bool = False) -> dict[str, Value]:
        """Lazy Tensors, or else arrays that nothing else holds."""
        tiny, debugging = forking.imported("tiny"), forking.imported("core.debug")
        whole = self._definition.graph
        feeds = self.check(inputs, names, keep_tensors=lazy)
        graph = whole if names is self._outputs else self.select(names)
        if (limit := setting("ONNXLIMIT")) is not None and limit < len(whole.nodes):
            graph = debugging.limited(whole, limit)
            feeds = forking.imported("core.inputs").check_inputs(self._definition, feeds, graph.last_use, lazy)
        device = next((value.device for value in feeds.values() if tiny.is_tensor(value) and value.device), self.device)
        debug = debugging.Debug(level, replace(self._definition, weights=self.weights.arrays)) if level else None
        walk = self._walker(call, device)(self.weights, lazy=lazy, debug=debug)
        with tiny.session(self._shared.cache):
            before = tiny.kernels_compiled()
            if debug:
                debug.start(feeds)
            results = walk.run(graph, feeds)
            if not lazy:
                tiny.realize(results)
            results = detached(tiny.to_tensor(results, device) if lazy else tiny.to_numpy(results))
            call.compiled, call.placement = tiny.kernels_compiled() > before, walk.placement
        return {info.name: value for info, value in zip(graph.outputs, results)}

    def _shape_like(self) -> frozenset[str]:
        if self._shared.shape_like is None:
            self._shared.shape_like = self._shared.operators.shape_like(self._definition.graph)
        return self._shared.shape_like

    def _walker(self, call: Call, device: str) -> Callable[..., Walk]:
        """Takes the weights."""
        return functools.partial(forking.imported("core.runner").Walk, self._definition.graph, self._shared.operators,
                                 self._shape_like(), draws=call.draws, device=device)


def _is_ready(info: ValueInfo, value: Any) -> bool:
    """Whether `value` is an array that a kernel can take for that input, just as it is."""
    if type(value) is not np.ndarray or info.kind != "tensor" or info.dtype is None or info.dtype.hasobject:
        return False
    fits = info.shape is None or len(info.shape) == value.ndim and all(
        type(want) is not int or want == got for want, got in zip(info.shape, value.shape))
    return fits and value.dtype == info.dtype and value.flags.c_contiguous and value.flags.aligned \
        and not (value.dtype.kind == "b" and has_odd_bools(value))


def layout(inputs: dict[str, Any]) -> tuple[Any, ...] | None:
    """All that the checks and a plan look at, of arrays. The flags say whether one is contiguous and aligned."""
    try:
        return tuple([(name, type(a), a.shape, a.dtype, a.flags.num, a.dtype.kind == "b" and has_odd_bools(a))
                      for name, a in inputs.items()])
    except AttributeError:
        return None
