"""The inside of a `Model`, which the adapters and the tools use too: its current weights, and how a call is run."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ..arguments.interface import Inputs, Interface
from ..arguments.options import Options, check_watch, debug_level, may_debug
from ..arguments.weights import Weights
from ..errors import InputError, NodeError, OnnxError, WatcherRaised
from ..evaluators.draws import Draws
from ..parse.graph import Definition, Value
from ..system import forking
from ..system.imports import importing
from .caches import Caches
from .destinations import check_destinations, fill, shared_buffers
from .engine import Call, Engine
from .prepared import prepare
from .replay import Bound

if TYPE_CHECKING:
    from ..shapes.equations import Equations
    from .unpad import Group, Unpadder

_T = TypeVar("_T")
Results = dict[str, Value]


class Instance:
    """An update of the weights replaces `engine`. A call keeps the engine that it began with."""

    def __init__(self, engine: Engine, options: Options, device: str, embedding: Callable[[], Any]) -> None:
        """`embedding` imports and returns the package of that name, which has the paths that need tinygrad."""
        self.shared, self.options, self.device, self._embedding = engine.shared, options, device, embedding
        self.threads, self.draws = options.choose_threads(), Draws(None if options.seed is None else int(options.seed))
        self.has_plans = options.jit and device == "CPU"  # the other paths compile for each shape
        names_only = dict.fromkeys(engine.weights, np.empty(0))  # so that `close` can free the weights
        self.interface = Interface(replace(self.shared.definition, weights=names_only))
        self.unpadder: Unpadder | None = None
        if options.unpad is not None:
            with importing():
                from . import unpad
            self.unpadder = unpad.Unpadder(self.shared.definition.graph, options.unpad, options.ops or ())
        self.engine: Engine | None = engine  # None while the model is closed
        self.lock = forking.Lock()  # for replacing the engine; calls only read it
        self.last: Call | None = None
        self.compiles = self.updates = 0
        self.after_update: Callable[[Instance], None] | None = None
        self.lent = False  # whether a caller has taken a Tensor of `run.weights`, and so may change it
        # These are filled by the paths on tinygrad.
        self.live: Any = None  # the `LiveWeights`
        self.tensors = Weights(engine.weights, device)  # for walks that must not see an update halfway
        self.recorders: dict[object, Any] = {}

    def check_open(self) -> Engine:
        """The engine, whose weights may be behind the Tensors of `run.weights`."""
        if not (engine := self.engine):
            raise OnnxError("the model is closed: call reload() to use it again")
        return engine

    def refuse_unpad(self, what: str) -> None:
        if self.unpadder:
            raise InputError(f"{what} cannot drop padding: pass numpy arrays to the model, or load it without unpad")

    def open(self) -> Engine:
        """The engine for the weights as they are now."""
        engine, live = self.engine or self.check_open(), self.live
        if self.lent and live is not None and (live.lent.any() or live.arrays is not engine.weights):
            with self.lock:
                self.use_weights(self.latest_weights().arrays)
                return self.check_open()
        return engine

    def live_weights(self) -> Any:
        self.check_open()
        if self.live is None:
            make = self._embedding().LiveWeights
            with self.lock:
                if self.live is None:
                    self.live = make(self.check_open().weights, self.device, self.lock)
        return self.live

    def latest_weights(self) -> Weights:
        """The present values, which the engine may not have packed yet. The caller holds the lock."""
        self.check_open()
        if self.live is None:
            return self.tensors
        self.live.refresh()
        return self.live

    def use_weights(self, arrays: Mapping[str, np.ndarray], assign: bool = False) -> None:
        """Makes these the weights of later calls, unless they cannot be packed. `assign` writes them to the Tensors of
        `run.weights` too. The caller holds the lock."""
        old = self.check_open()
        changed = [name for name, array in arrays.items() if array is not old.weights[name]]
        engine = old if arrays is old.weights else old.updated(arrays, changed)
        if assign and self.live is not None:
            self.live.assign(arrays)
        if engine is not old:
            self.updates += bool(changed)
            self.engine, self.tensors = engine, self.tensors.updated(arrays)
        if changed and self.after_update:
            self.after_update(self)

    @property
    def definition(self) -> Definition:
        """With the current weights."""
        return replace(self.shared.definition, weights=self.open().weights)

    def equations(self) -> Equations:
        """What the graph demands of its inputs' sizes."""
        with importing():
            from ..ops import equations_of
            from ..shapes.equations import Equations
        if Equations not in (derived := self.open().derived):
            derived[Equations] = equations_of(self.definition, self.shared.custom_ops or ())
        return derived[Equations]

    def goes_node_by_node(self, debug: int = 0) -> bool:
        debugged = (debug or may_debug()) and (debug_level(debug) or os.environ.get("ONNXLIMIT"))
        return bool(debugged) or not self.options.jit

    def new_call(self, debug: int = 0, watch: Any = None) -> Call:
        call = Call(self.threads, self.draws)
        if self.goes_node_by_node(debug) or watch is not None:
            check_watch(watch)
            call.node_by_node, call.debug, call.watch = True, debug_level(debug), watch
        return call

    def record(self, call: Call, function: Callable[..., _T], *args: Any) -> _T:
        """Returns `function(call, *args)`, and keeps the call for the report."""
        try:
            self.last, results = call, function(call, *args)
            return results
        except WatcherRaised as carrier:
            (raised,) = carrier.args
        except MemoryError as error:
            raise NodeError(f"the model ran out of memory: {error}") from None
        except RecursionError:
            raise OnnxError("the model is nested too deeply for Python's recursion limit") from None
        finally:
            self.compiles += call.compiled
            call.watch = None  # the report must not keep what it holds
        try:
            raise raised
        finally:
            del raised  # or it would hold itself, and the call's arrays, in a cycle

    def run(
        self,
        inputs: Inputs,
        outputs: Sequence[str] | None,
        call: Call,
        out: Mapping[str, np.ndarray] | None = None,
        engine: Engine | None = None,
    ) -> Results:
        """One whole call, from a caller's arguments to arrays. The caller can time or stop it through `call`."""
        engine, names = engine or self.open(), self.interface.names(outputs)
        return self.record(
            call, self._run, engine, inputs, names, {} if out is None else check_destinations(out, names)
        )

    def _run(
        self, call: Call, engine: Engine, inputs: Inputs, names: tuple[str, ...], out: Mapping[str, np.ndarray]
    ) -> Results:
        unpadder = self.unpadder
        if call.node_by_node and not unpadder:  # the walk checks the inputs, and looks at where Tensors among them lie
            return fill(out, self.compute(call, engine, inputs, names))
        feeds = self.interface.check(inputs, names)
        if unpadder and (groups := unpadder.groups(feeds)):
            return fill(out, self._run_groups(call, engine, unpadder, feeds, groups, names))
        if out and self.device == "CPU" and not call.node_by_node and (caches := shared_buffers(out, feeds)):
            with caches:
                return fill(out, self.compute(call, engine, feeds, names, caches), caches)
        results = self.compute(call, engine, feeds, names)
        if type(inputs) is dict and not call.compiled:
            outputs = None if names is self.interface.outputs else names
            check = partial(self.interface.check, names=names)
            prepare(engine, call, inputs, outputs, feeds, check, unpadder.is_full if unpadder else None)
        return fill(out, results) if out else results

    def _run_groups(
        self,
        call: Call,
        engine: Engine,
        unpadder: Unpadder,
        feeds: Results,
        groups: list[Group],
        names: tuple[str, ...],
    ) -> Results:
        def compute(part: Results) -> Results:
            call.plans, call.placement = {}, None  # the report describes one group
            return self.compute(call, engine, part, names)

        def trial(part: Results) -> Results:
            quiet = Call(self.threads, Draws(0))
            quiet.node_by_node, quiet.stop = call.node_by_node, call.stop
            results = self.compute(quiet, engine, part, names)
            call.compiled |= quiet.compiled
            return results

        return unpadder.run(replace(self.shared.definition, weights=engine.weights), feeds, groups, compute, trial)

    def compute(
        self,
        call: Call,
        engine: Engine,
        feeds: Any,
        names: tuple[str, ...],
        caches: Caches | None = None,
        kept: Collection[str] = (),
    ) -> Results:
        """Takes checked inputs down one of the three paths: the walk, another device, or the CPU's plans.

        Plans may write to the `caches` in place. A device may keep the outputs that `kept` names.
        """
        if call.node_by_node:
            return self._embedding().walk(call, self, engine, feeds, names)
        if self.device != "CPU":
            return self._embedding().replay(call, self, engine, feeds, names, kept)
        return engine.run(call, feeds, names, caches)

    def one_plan(self, call: Call, feeds: Results, unknown: Collection[str], names: tuple[str, ...]) -> Bound | None:
        """The plan that alone computes `names`, whatever elements the `unknown` inputs have; None if there is none."""
        if self.device != "CPU" or self.unpadder:
            return None
        try:
            bound = self.check_open().first_plan(call, feeds, names)
        except NodeError:  # perhaps only for the elements that stood in
            return None
        plan = bound.plan
        valued = any(spec.name in unknown and (spec.elements or spec.content is not None) for spec in plan.inputs)
        return None if plan.host or plan.rest or plan.fallback or valued else bound
