"""The inside of a `Model`, as the adapters and the command line use it, and the ways to compute one call: the CPU's
engine, recorded kernels on other devices, and the walk."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from ..arguments.inputs import holds_tensor
from ..arguments.interface import Inputs, Interface
from ..arguments.options import Options, debug_level, may_debug
from ..arguments.weights import Weights
from ..errors import NodeError, OnnxError, WatcherRaised
from ..parse.graph import Definition, Value, has_odd_bools
from ..runtime.caches import Caches
from ..runtime.destinations import check_destinations, fill, shared_buffers
from ..runtime.engine import Call, Engine
from ..runtime.replay import Bound
from ..runtime.route import Route, has_route, make_route
from ..store.entry import Entry
from ..system import forking
from ..tensors.draws import Draws

if TYPE_CHECKING:
    from ..compiler.stepper import NodeEngine
    from ..debug import Watch
    from ..gpu.recorder import Recorder
    from ..runner import Walk
    from ..shapes.equations import Equations
    from ..tensors.tiny.live import LiveWeights
    from .frozen import Frozen

_T = TypeVar("_T")
Results = dict[str, Value]
_MAX_RECORDERS = 32
_MAX_SHORTCUTS = 256


@dataclass(eq=False)
class Snapshot:
    """A model under one set of weights. A call keeps the one that it began with."""

    weights: Weights
    engine: Engine
    recorders: dict[object, Recorder] = field(default_factory=dict)  # by outputs and fed weights; they take any others
    node_engine: NodeEngine | None = None  # for the debugger
    equations: Equations | None = None


class ModelWeights(Weights):
    """`run.weights`. Only taking a Tensor imports tinygrad, and has later calls look for changes."""

    def __init__(self, inner: Instance) -> None:
        self._inner, self.device = inner, inner.device

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:  # type: ignore[override]
        with self._inner.lock:
            return self._inner.latest_weights().arrays

    @property
    def tensors(self) -> dict[str, Value]:  # type: ignore[override]
        return {} if self._inner.live is None else dict(self._inner.live.tensors)

    def __getitem__(self, name: str) -> Value:
        self._inner.lent = True
        return self._inner.live_weights()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._inner.interface.definition.weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner.interface.definition.weights)

    def __len__(self) -> int:
        return len(self._inner.interface.definition.weights)


class Instance:
    def __init__(self, engine: Engine, options: Options, device: str, entry: Entry | None) -> None:
        self.shared, self.options, self.device, self.entry = engine.shared, options, device, entry
        self.threads, self.draws = options.choose_threads(), Draws(None if options.seed is None else int(options.seed))
        names_only = dict.fromkeys(engine.constants.weights, np.empty(0))  # so that `close` can free the weights
        self.interface = Interface(replace(self.shared.definition, weights=names_only))
        self.current: Snapshot | None = Snapshot(Weights(engine.constants.weights, device), engine)
        self.last: Call | None = None
        self.compiles = self.updates = 0
        self.frozen: Frozen | None = None
        self.live: LiveWeights | None = None  # made when Tensors are first needed
        self.lent = False  # whether a caller has taken a Tensor of `run.weights`, and so may change it
        self.lock = forking.Lock()  # for changing the snapshot; calls only read it

    def check_open(self) -> Snapshot:
        """The snapshot, which may be behind the Tensors of `run.weights`."""
        if not (snapshot := self.current):
            raise OnnxError("the model is closed: call reload() to use it again")
        return snapshot

    def open(self) -> Snapshot:
        """The snapshot of the weights as they are now."""
        snapshot, live = self.current or self.check_open(), self.live
        if self.lent and live is not None and (live.lent.any() or live.arrays is not snapshot.weights.arrays):
            with self.lock:
                self.move_to(self.latest_weights().arrays)
                return self.check_open()
        return snapshot

    def live_weights(self) -> LiveWeights:
        self.check_open()
        if self.live is None:
            with forking.postponed():
                from ..tensors.tiny.live import LiveWeights
            with self.lock:
                if self.live is None:
                    self.live = LiveWeights(self.check_open().weights.arrays, self.device, self.lock)
        return self.live

    def latest_weights(self) -> Weights:
        """Their arrays have the present values, for which nothing need be packed yet."""
        snapshot = self.check_open()
        if self.live is None:
            return snapshot.weights
        self.live.refresh()
        return self.live

    def move_to(self, arrays: Mapping[str, np.ndarray], assign: bool = False) -> None:
        """Makes these the weights of later calls, unless they cannot be packed. `assign` writes them to the Tensors of
        `run.weights` too. The caller holds the lock."""
        old = self.check_open()
        changed = [name for name, array in arrays.items() if array is not old.weights.arrays[name]]
        engine = old.engine.updated(arrays, changed) if changed else old.engine
        if assign and self.live is not None:
            self.live.assign(arrays)
        if changed:
            self.entry, self.updates = None, self.updates + 1
        if arrays is not old.weights.arrays:
            self.current = Snapshot(old.weights.updated(arrays), engine, old.recorders)
        if changed and self.frozen:
            self.frozen.update(self)

    @property
    def definition(self) -> Definition:
        """With the current weights."""
        return replace(self.shared.definition, weights=self.open().weights.arrays)

    @property
    def has_plans(self) -> bool:
        """Whether calls run on the CPU's engine. The other paths compile for each shape."""
        return self.options.jit and self.device == "CPU"

    def prepare(self, snapshot: Snapshot, feeds: dict[str, Value], caches: Caches | None = None) -> None:
        """Compiles what a call with `feeds` needs, and runs as little of it as it can."""
        call, engine = Call(self.threads, Draws(0)), snapshot.engine
        call.caches = caches
        try:
            engine.prepare(engine.program(self.interface.outputs, (), call), feeds, call)
        finally:
            self.compiles += call.compiled

    def equations(self) -> Equations:
        """What the graph demands of its inputs' sizes."""
        with forking.postponed():
            from ..ops import equations_of
        snapshot = self.open()
        snapshot.equations = snapshot.equations or equations_of(self.definition, self.shared.custom_ops or ())
        return snapshot.equations

    def new_call(self) -> Call:
        return Call(self.threads, self.draws)

    def goes_node_by_node(self, debug: int = 0) -> bool:
        debugged = (debug or may_debug()) and (debug_level(debug) or os.environ.get("ONNXLIMIT"))
        return bool(debugged) or not self.options.jit

    def record(self, compute: Callable[[Call], _T], call: Call | None = None) -> _T:
        """Computes one call, and keeps what it did for the report."""
        call = call or self.new_call()
        try:
            self.last, results = call, compute(call)
            return results
        except WatcherRaised as carrier:
            (raised,) = carrier.args
        except MemoryError as error:
            raise NodeError(f"the model ran out of memory: {error}") from None
        except RecursionError:
            raise OnnxError("the model is nested too deeply for Python's recursion limit") from None
        finally:
            self.compiles += call.compiled
        try:
            raise raised
        finally:
            del raised  # or it would hold itself, and the call's arrays, in a cycle

    def run(
        self, inputs: Inputs, outputs: Sequence[str] | None, call: Call, out: Mapping[str, np.ndarray] | None = None
    ) -> Results:
        """The compiled path, under a `call` that the caller can time or stop."""
        names = self.interface.names(outputs)
        destinations = check_destinations(out, names) if out else {}
        return self.record(lambda call: self.compiled(self.open(), inputs, names, call, destinations), call)

    def compiled(
        self, snapshot: Snapshot, inputs: Inputs, names: tuple[str, ...], call: Call, out: Mapping[str, np.ndarray] = {}
    ) -> Results:
        feeds, engine = self.interface.check(inputs, names), snapshot.engine
        if self.device != "CPU":
            return fill(out, self.recorded(snapshot, feeds, names, call))
        if out and (caches := shared_buffers(out, feeds)):
            with caches:
                return fill(out, self.on_engine(snapshot, feeds, names, call, caches), caches)
        results = self.on_engine(snapshot, feeds, names, call)
        bound, call.whole = call.whole, None  # a call is kept for the report, and must not keep the weights
        if type(inputs) is dict and not call.compiled:
            self._add_shortcut(engine, inputs, feeds, names, call, bound)
        return fill(out, results) if out else results

    def _add_shortcut(
        self, engine: Engine, inputs: Results, feeds: Results, names: tuple[str, ...], call: Call, whole: Bound | None
    ) -> None:
        """Later inputs with the same layout need no search for a plan; nor checks, if these needed no conversion."""
        if not call.program or not has_route(plans := list(call.plans)):
            return
        key = layout(inputs, None if names is self.interface.outputs else names)
        if key in engine.shortcuts and engine.shortcuts.get(key, (None, call))[1].plans == call.plans:
            return
        same = _unconverted(inputs, feeds)
        way: Bound | Route | None = whole
        if not (whole and same) or any(value.dtype.hasobject for value in feeds.values()):
            way = make_route(engine, call.program, plans, feeds, partial(self.interface.check, names=names), same)
        if way:
            if len(engine.shortcuts) >= _MAX_SHORTCUTS:
                engine.shortcuts.clear()
            engine.shortcuts[key] = way, call

    def on_engine(
        self,
        snapshot: Snapshot,
        feeds: dict[str, Value],
        names: tuple[str, ...],
        call: Call,
        caches: Caches | None = None,
    ) -> Results:
        """`feeds` have been checked."""
        overridden = tuple(name for name in feeds if name not in self.interface.inputs)
        try:
            call.caches = caches
            return snapshot.engine.run(snapshot.engine.program(names, overridden, call), feeds, call)
        finally:
            if caches:  # a call is kept for the report, and must not keep the buffers
                call.caches = call.whole = None

    def one_plan(
        self, feeds: dict[str, Value], unknown: Collection[str], names: tuple[str, ...], call: Call
    ) -> Bound | None:
        """The plan that alone computes `names`, whatever elements the `unknown` inputs have; None if there is none."""
        if self.device != "CPU":
            return None
        engine = self.check_open().engine
        overridden = tuple(name for name in feeds if name not in self.interface.inputs)
        try:
            bound = engine.bind(engine.program(names, overridden, call), feeds, call)
        except NodeError:  # perhaps only for the elements that stood in
            return None
        plan = bound.plan
        valued = any(spec.name in unknown and (spec.elements or spec.content is not None) for spec in plan.inputs)
        return None if plan.host or plan.rest or plan.piles or valued else bound

    def recorded(
        self,
        snapshot: Snapshot,
        feeds: dict[str, Value],
        names: tuple[str, ...],
        call: Call,
        kept: Collection[str] = (),
    ) -> Results:
        """On another device. `feeds` have been checked, and the outputs that are `kept` may stay there."""
        with forking.postponed():
            from ..gpu.recorder import Recorder
            from ..tensors import tiny
        if call.stop:
            call.stop()
        overridden = tuple(info for info in self.shared.definition.overridable if info.name in feeds)
        key = names, tuple(info.name for info in overridden)
        with tiny.session(self.shared.cache):
            if key not in snapshot.recorders:
                if len(snapshot.recorders) >= _MAX_RECORDERS:
                    snapshot.recorders.clear()
                graph = self.interface.select(names)
                graph = replace(graph, inputs=(*graph.inputs, *overridden))
                snapshot.recorders[key] = Recorder(self.shared, graph, snapshot.weights)
            return dict(zip(names, snapshot.recorders[key].run(feeds, snapshot.weights, call, kept)))

    def new_walk(self, snapshot: Snapshot, call: Call, lazy: bool = False) -> Walk:
        """Only a lazy one uses `run.weights`. Any other must not see an update halfway."""
        with forking.postponed():
            from ..runner import Walk
        shared, weights = self.shared, self.live_weights() if lazy else snapshot.weights
        return Walk(shared.definition.graph, shared.operators, weights, call.draws, self.device, lazy, shared.cache)

    def walked(
        self,
        snapshot: Snapshot,
        inputs: Inputs,
        names: tuple[str, ...],
        call: Call,
        level: int = 0,
        watch: Watch | None = None,
        lazy: bool = False,
    ) -> Results:
        """Node by node: on the engine's kernels where it may, and else on tinygrad's."""
        walk = self.new_walk(snapshot, call, lazy)
        from ..tensors import tiny

        if self.options.jit and self.device == "CPU" and not lazy and not holds_tensor(inputs):
            with forking.postponed():
                from ..compiler.stepper import NodeEngine, Stepper
            snapshot.node_engine = snapshot.node_engine or NodeEngine(self.shared, snapshot.weights.arrays)
            walk.on_host = True
            walk = Stepper(**vars(walk), engine=snapshot.node_engine, this_call=call)
        with walk.session():
            before = tiny.kernels_compiled()
            results = walk.call(self.interface, inputs, names, level, watch)
            call.compiled, call.placement = call.compiled or tiny.kernels_compiled() > before, walk.placement
        return results


def _unconverted(inputs: Results, feeds: Results) -> bool:
    return all(type(value) is np.ndarray and value is inputs.get(name) for name, value in feeds.items())


def layout(inputs: Mapping[str, np.ndarray], outputs: Sequence[str] | None) -> tuple[object, ...]:
    """All that the checks and a plan look at, of arrays. The flags say whether one is contiguous and aligned."""
    key: list[object] = [None if outputs is None else repr(list(outputs))]
    try:
        for name, a in inputs.items():
            key += name, type(a), a.shape, (dtype := a.dtype), a.flags.num, dtype.kind == "b" and has_odd_bools(a)
    except AttributeError:  # a map or a list, which is checked at each call
        key[1:] = inputs
    return tuple(key)
