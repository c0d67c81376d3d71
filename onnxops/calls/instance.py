"""The inside of a `Model`, as the adapters and the command line use it, and the ways to compute one call: the CPU's
engine, recorded kernels on other devices, and the walk."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ..core.draws import Draws
from ..core.graph import Definition, Value, has_odd_bools
from ..core.interface import Inputs, Interface
from ..core.options import Options, debug_level, may_debug
from ..core.weights import Weights
from ..engine.engine import Call, Engine
from ..errors import NodeError, OnnxError
from ..store.cache import Entry
from ..system import forking
from ..system.limits import setting

if TYPE_CHECKING:
    from ..core.runner import Walk
    from ..engine.device import Recorder

Results = dict[str, Value]
_MAX_RECORDERS = 32
_MAX_SHORTCUTS = 256


@dataclass(frozen=True)
class Snapshot:
    """A model under one set of weights. A call keeps the one that it began with."""

    weights: Weights
    engine: Engine
    recorders: dict[tuple[str, ...], Recorder] = field(default_factory=dict)  # by outputs; they take any weights


class Instance:
    def __init__(self, engine: Engine, options: Options, device: str, entry: Entry | None) -> None:
        self.shared, self.options, self.device, self.entry = engine.shared, options, device, entry
        self.threads, self.draws = options.choose_threads(), Draws(None if options.seed is None else int(options.seed))
        names_only = dict.fromkeys(engine.constants.weights, np.empty(0))  # so that `close` can free the weights
        self.interface = Interface(replace(self.shared.definition, weights=names_only))
        self.current: Snapshot | None = Snapshot(Weights(engine.constants.weights, device), engine)
        self.last: Call | None = None
        self.compiles = 0

    def open(self) -> Snapshot:
        if not (snapshot := self.current):
            raise OnnxError("the model is closed: call reload() to use it again")
        return snapshot

    @property
    def definition(self) -> Definition:
        """With the current weights."""
        return replace(self.shared.definition, weights=self.open().weights.arrays)

    def new_call(self) -> Call:
        return Call(self.threads, self.draws)

    def must_walk(self, debug: int = 0) -> bool:
        debugged = (debug or may_debug()) and (debug_level(debug) or setting("ONNXLIMIT") is not None)
        return bool(debugged) or not self.options.jit

    def record(self, compute: Callable[[Call], Results], call: Call | None = None) -> Results:
        """Computes one call, and keeps what it did for the report."""
        call = call or self.new_call()
        try:
            results = compute(call)
        except MemoryError as error:
            raise NodeError(f"the model ran out of memory: {error}") from None
        except RecursionError:
            raise OnnxError("the model is nested too deeply for Python's recursion limit") from None
        finally:
            self.compiles += call.compiled
        self.last = call
        return results

    def run(self, inputs: Inputs, outputs: Sequence[str] | None, call: Call) -> Results:
        """The compiled path, under a `call` that the caller can time or stop."""
        return self.record(lambda call: self.compiled(self.open(), inputs, self.interface.names(outputs), call), call)

    def compiled(self, snapshot: Snapshot, inputs: Inputs, names: tuple[str, ...], call: Call) -> Results:
        feeds, engine = self.interface.check(inputs, names), snapshot.engine
        if self.device != "CPU":
            return self._recorded(snapshot, feeds, names, call)
        overridden = tuple(name for name in feeds if name not in self.interface.inputs)
        results = engine.run(engine.program(names, overridden, call), feeds, call)
        bound, call.whole = call.whole, None  # a call is kept for the report, and must not keep the weights
        # Later inputs with the same layout need no checks, if these needed no conversion.
        if bound and names is self.interface.outputs and not call.compiled and _unconverted(inputs, feeds):
            if len(engine.shortcuts) >= _MAX_SHORTCUTS:
                engine.shortcuts.clear()
            engine.shortcuts[layout(inputs)] = bound, call  # type: ignore[arg-type]
        return results

    def _recorded(self, snapshot: Snapshot, feeds: dict[str, Value], names: tuple[str, ...], call: Call) -> Results:
        with forking.postponed():
            from .. import tiny
            from ..engine.device import Recorder
        if call.stop:
            call.stop()
        with tiny.session(self.shared.cache):
            if names not in snapshot.recorders:
                if len(snapshot.recorders) >= _MAX_RECORDERS:
                    snapshot.recorders.clear()
                snapshot.recorders[names] = Recorder(self.shared, self.interface.select(names))
            return dict(zip(names, snapshot.recorders[names].run(feeds, snapshot.weights, call)))

    def new_walk(self, snapshot: Snapshot, call: Call, lazy: bool = False) -> Walk:
        with forking.postponed():
            from ..core.runner import Walk
        shared = self.shared
        return Walk(
            shared.definition.graph, shared.operators, snapshot.weights, call.draws, self.device, lazy, shared.cache
        )

    def walked(
        self, snapshot: Snapshot, inputs: Inputs, names: tuple[str, ...], call: Call, level: int = 0, lazy: bool = False
    ) -> Results:
        walk = self.new_walk(snapshot, call, lazy)
        from .. import tiny

        with tiny.session(walk.cache):
            before = tiny.kernels_compiled()
            results = walk.call(self.interface, inputs, names, level)
            call.compiled, call.placement = tiny.kernels_compiled() > before, walk.placement
        return results


def _unconverted(inputs: Inputs, feeds: Mapping[str, Value]) -> bool:
    return type(inputs) is dict and all(
        type(value) is np.ndarray and not value.dtype.hasobject and value is inputs.get(name)
        for name, value in feeds.items()
    )


def layout(inputs: Mapping[str, np.ndarray]) -> tuple[object, ...] | None:
    """All that the checks and a plan look at, of arrays. The flags say whether one is contiguous and aligned."""
    try:
        return tuple(
            [
                (name, type(a), a.shape, a.dtype, a.flags.num, a.dtype.kind == "b" and has_odd_bools(a))
                for name, a in inputs.items()
            ]
        )
    except AttributeError:
        return None
