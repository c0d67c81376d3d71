"""`Model`: what `load` returns. tinygrad and onnx are imported only once something needs them."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .arguments.inputs import holds_tensor
from .arguments.interface import Inputs
from .arguments.options import Options, check_watch, debug_level, may_debug
from .arguments.weights import Weights
from .calls.instance import Instance, ModelWeights, Results, Snapshot, layout
from .errors import InputError, NodeError, OnnxError, printable
from .gpu.resident import Resident
from .parse.graph import Definition, ValueInfo, detached
from .runtime import replay, target
from .runtime.destinations import check_destinations, fill
from .runtime.engine import Call, Engine
from .runtime.shared import Shared
from .store import folder, memory
from .store.cache import Units
from .store.entry import Entry
from .system import forking
from .system.files import replacing
from .system.memory import uncollected
from .tensors.draws import Draws

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .calls.stream import Stream
    from .debug import Watch
    from .runtime.report import Report
    from .store.container import Writer

_SAMPLE_SIZES = (None, 64, 512, 1)  # for open dims: a model may need a least size, or fit only one


class Model:
    """A loaded model. Call it with its inputs; docs/api.md has the rest."""

    def __init__(self, engine: Engine, options: Options, device: str, entry: Entry | None = None) -> None:
        self._inner = Instance(engine, options, device, entry)
        self._closed_weights: Mapping[str, np.ndarray] | None = None
        self._lock = self._inner.lock
        self._submitted = False
        graph = engine.shared.definition.graph
        self.inputs: dict[str, ValueInfo] = {info.name: info for info in graph.inputs}
        self.outputs: dict[str, ValueInfo] = {info.name: info for info in graph.outputs}
        self.metadata: dict[str, str] = dict(engine.shared.definition.metadata.get("properties", {}))
        if "tinygrad" in sys.modules:  # a warm start does not import it just to lend it a compiler
            _tiny().lend_compiler()

    @property
    def weights(self) -> Weights:
        self._inner.check_open()
        return ModelWeights(self._inner)

    def __call__(
        self, inputs: Inputs, *, outputs: Sequence[str] | None = None, debug: int = 0, watch: Watch | None = None
    ) -> Results:
        """The outputs by name, as Tensors."""
        tiny, inner, live = _tiny(), self._inner, self._inner.live_weights()
        if holds_tensor(inputs) or tiny.capturing():
            snapshot, names, level = inner.check_open(), inner.interface.names(outputs), debug_level(debug)
            check_watch(watch)
            return inner.record(lambda call: inner.walked(snapshot, inputs, names, call, level, watch, lazy=True))
        if inner.device == "CPU" or inner.goes_node_by_node(debug) or watch is not None:
            results = self.arrays(inputs, outputs=outputs, debug=debug, watch=watch)
        else:
            snapshot, names = inner.open(), inner.interface.names(outputs)
            results = inner.record(
                lambda call: inner.recorded(snapshot, inner.interface.check(inputs, names), names, call, kept=names)
            )
            results = {name: x.whole() if isinstance(x, Resident) else x for name, x in results.items()}
        results = {name: tiny.adopt(value, inner.device) for name, value in results.items()}
        live.precomputed.mark(results.values())
        return results

    def arrays(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, np.ndarray] | None = None,
        debug: int = 0,
        watch: Watch | None = None,
    ) -> Results:
        """The outputs by name, as numpy arrays. Those that `out` names are written into its arrays."""
        inner = self._inner
        snapshot = inner.open() if inner.lent else inner.current or inner.open()
        plain = out is watch is None and (outputs is None or type(outputs) in (list, tuple))
        if plain and type(inputs) is dict and not debug and not may_debug():
            inputs = inputs.copy()  # kernels read these arrays while other threads run, and may change the dict
            if shortcut := snapshot.engine.shortcuts.get(layout(inputs, outputs)):
                way, inner.last = shortcut
                if (results := way.run(inputs, inner.threads)) is not None:
                    return results
        return self._prepare(snapshot, outputs, out, debug, watch)(inputs)

    def frozen(self, inputs: Inputs, *, outputs: Sequence[str] | None = None) -> Results:
        """As a call on Tensors, with the weights as constants. On the CPU it is one step of tinygrad's graph."""
        with forking.postponed():
            from .calls.frozen import Frozen
        inner = self._inner
        with self._lock:  # an update must not come between making a step and listing it
            inner.frozen = inner.frozen or Frozen()
            results = inner.frozen.call(inner, inputs, inner.interface.names(outputs))
        return self(inputs, outputs=outputs) if results is None else results

    def stream(self, state: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> Stream:
        """A series of calls that keeps state. `state` maps an input's name to the output that is its next value."""
        with forking.postponed():
            from .calls.stream import Stream
        self._inner.check_open()
        return Stream(self._inner, state, initial)

    def submit(
        self,
        inputs: Inputs,
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, np.ndarray] | None = None,
        debug: int = 0,
    ) -> Future[Results]:
        """As `arrays`, on another thread. It uses the inputs and the weights as they are now."""

        def prepare() -> Callable[[], Results]:
            names = inner.interface.names(outputs)
            job = self._prepare(snapshot, None if outputs is None else names, out, debug)
            feeds = {name: detached(value) for name, value in inner.interface.check(inputs, names).items()}
            return lambda: job(feeds)

        with forking.postponed():
            from .system import background
        inner, snapshot, self._submitted = self._inner, self._inner.open(), True
        return background.submit(self, prepare, in_order=inner.draws.seed is not None)

    def _prepare(
        self,
        snapshot: Snapshot,
        outputs: Sequence[str] | None,
        out: Mapping[str, np.ndarray] | None,
        debug: int,
        watch: Watch | None = None,
    ) -> Callable[[Inputs], Results]:
        """Checks all the arguments but the inputs, and returns the function of those."""
        inner = self._inner
        names, walks = inner.interface.names(outputs), inner.goes_node_by_node(debug) or watch is not None
        check_watch(watch)
        level = debug_level(debug) if walks else 0
        destinations = {} if out is None else check_destinations(out, names)

        def run(inputs: Inputs, call: Call) -> Results:
            if walks:
                return fill(destinations, inner.walked(snapshot, inputs, names, call, level, watch))
            return inner.compiled(snapshot, inputs, names, call, destinations)

        return lambda inputs: inner.record(functools.partial(run, inputs))

    def compile(
        self, inputs: Inputs | None = None, *, dims: Mapping[str, int | tuple[int, int]] | None = None
    ) -> Model:
        """Compiles now, by running the model on `inputs`, and on made-up ones that span the ranges in `dims`."""
        from .arguments.samples import Sampler, corners, has_open_dims
        from .calls.stream import prepare_in_place

        inner = self._inner
        snapshot, definition = inner.open(), inner.definition
        path = inner.compiled if inner.options.jit else inner.walked
        sampler = Sampler(definition, inner.options.ops or ())

        def run(feeds: Inputs) -> None:
            call, names = Call(inner.threads, Draws(0)), inner.interface.outputs  # the model's own draws are left alone
            inner.record(lambda call: path(snapshot, feeds, names, call), call)
            for turn in sampler.conversation(inner.interface.check(feeds, names)) if inner.has_plans else ():
                with suppress(NodeError):  # many decoders take only some kinds of call
                    inner.prepare(snapshot, turn)
                    prepare_in_place(inner, snapshot, turn)

        def run_samples(sizes: dict[str, int]) -> None:
            failure = None
            for size in _SAMPLE_SIZES:
                try:
                    run(sampler.inputs(sizes, size=size))
                except NodeError as error:
                    failure = failure or error
                else:
                    if not dims and has_open_dims(definition):
                        with suppress(NodeError):  # many models take only a batch of one
                            run(sampler.inputs(sizes, batch=2, size=size))
                    return
            raise InputError(f"the model does not run on made-up inputs, so pass real ones to compile(): {failure}")

        choices = list(corners({} if dims is None else dims)) if inputs is None or dims else []
        if inputs is not None:
            run(inputs)
        for sizes in choices:
            run_samples(sizes)
        return self

    def update_weights(self, mapping: Mapping[str, Any]) -> None:
        """Gives initializers new values: all of them, or none if one does not fit."""
        with self._lock:
            latest = self._inner.latest_weights()
            changed = latest.changes(mapping)
            self._inner.move_to({**latest.arrays, **changed} if changed else latest.arrays, assign=True)

    def report(self) -> Report:
        from .runtime.report import make_report

        return make_report(self._inner.shared, self._inner.last, self._inner.compiles)

    def clone(self) -> Model:
        """Another runner on the same code and weights. An update of either leaves the other as it is."""
        with self._lock:
            return Model(self._inner.open().engine, self._inner.options, self._inner.device, self._inner.entry)

    def close(self) -> None:
        """Finishes what was submitted, and frees the memory."""
        with self._lock:
            if not self._inner.current:
                return
            arrays = self._inner.latest_weights().arrays
            try:
                self._inner.move_to(arrays)
            except OnnxError:  # weights that cannot be packed are kept all the same
                self._inner.entry = None
            folder.finish_writing()
            if self._inner.entry and self._inner.entry.parsed.store():
                self._inner.current.engine.replace_constants({})
            cache, in_memory = self._inner.shared.cache or None, self._inner.options.in_memory
            self._closed_weights = memory.put_away(arrays, cache, in_memory)
            self._inner.current = None
            if self._inner.frozen:
                self._inner.frozen.release()
            if self._inner.live is not None:
                self._inner.live.release(self._closed_weights)
            del arrays
        if self._submitted:
            from .system import background

            background.finish(self)
        if self._inner.entry:
            memory.drop_pages(self._inner.entry.constants)
        replay.idle.clear()
        memory.return_free_memory()

    def reload(self) -> Model:
        """Comes back after `close`, with the weights as they last were, and without a compile."""
        with self._lock:
            if (arrays := self._closed_weights) is not None:
                engine = start_engine(self._inner.shared, arrays, self._inner.entry)
                self._inner.current = Snapshot(Weights(arrays, self._inner.device), engine)
                self._closed_weights = None
        return self

    def __enter__(self) -> Model:
        self._inner.check_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the current weights, from which `load_compiled` starts without compiling."""
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise InputError(f"save takes a path, got {path!r}")
        snapshot, file = self._inner.open(), Path(os.path.realpath(os.fsdecode(path)))
        if self._inner.has_plans and not snapshot.engine.plans():
            with suppress(OnnxError):  # the file works all the same, and compiles where it is run
                self.compile()
        try:
            if file.exists() and not file.is_file():
                raise OSError("it is not a regular file")
            writer = self._pack(with_constants=True)
            with replacing(file, durable=True) as draft:
                writer.write(draft)
        except OSError as error:
            raise OnnxError(printable(f"cannot save {file}: {error.strerror or error}")) from error

    def _pack(self, with_constants: bool) -> Writer:
        from .store import saved

        snapshot = self._inner.open()
        with self._inner.shared.lock:
            constants = snapshot.engine.used_constants() if with_constants else {}
            return saved.pack(
                replace(self._inner.shared.definition, weights=snapshot.weights.arrays),
                self._inner.shared,
                None if _uses_custom_ops(self._inner.shared, self._inner.options) else constants,
            )

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        self._pack(with_constants=False).write(content)  # packing them again is quicker than sending them
        return _unpickle, (content.getvalue(), vars(self._inner.options))

    def __repr__(self) -> str:
        from .runtime.report import signature

        return f"<{self._title()}: {signature(self._inner.shared.definition.graph)}>"

    def _repr_html_(self) -> str:
        from .runtime.report import table

        return table(self._inner.shared.definition.graph, self._title())

    def _title(self) -> str:
        return f"onnxops.Model on {self._inner.device}" + ", closed" * (not self._inner.current)


@functools.cache
def _tiny() -> ModuleType:
    with forking.postponed(), uncollected():
        from .tensors import tiny
    return tiny


def inner_of(model: Model) -> Instance:
    return model._inner


def share(definition: Definition, options: Options) -> Shared:
    """The weights are left out, so that they can be freed."""
    root = options.choose_cache()
    return Shared(
        replace(definition, weights={}),
        options.ops,
        options.precision,
        root or False,
        binaries=Units(root) if root else {},
    )


def start_engine(shared: Shared, weights: Mapping[str, np.ndarray], entry: Entry | None) -> Engine:
    engine = Engine(shared, weights)
    if entry:
        engine.constants.values.update(entry.constants)
        engine.after_compile = entry.store
    return engine


def restore(file: BinaryIO, title: str, options: Options) -> Model:
    """The model in a saved file."""
    with forking.postponed():
        from .store import saved

        device = options.choose_device()
        definition, precision, compiled = saved.unpack(file, title, target.best())
        options = replace(options, precision=precision)
        shared = share(definition, options)
        if not compiled or _uses_custom_ops(shared, options):
            shared.operators.bind(definition.graph)
            return Model(Engine(shared, definition.weights), options, device)
        shared.code = compiled.code
        dict.update(shared.binaries, compiled.binaries)  # type: ignore[arg-type]
        engine = Engine(shared, definition.weights)
        engine.constants.values.update(compiled.constants)
        return Model(engine, options, device)


def _unpickle(content: bytes, options: dict[str, Any]) -> Model:
    return restore(io.BytesIO(content), "the pickled model", replace(Options(**options), in_memory=True))


def _uses_custom_ops(shared: Shared, options: Options) -> bool:
    """A plan holds what such a function did when it was traced, and nothing tells whether it is still the same."""
    names = {key.rpartition(":")[2] for key in options.ops or ()}
    return bool(names) and any(node.op in names for node in shared.definition.graph.all_nodes())
