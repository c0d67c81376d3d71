"""`Model`: what `load` returns. tinygrad and onnx are imported only once something needs them."""
from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .calls.destinations import check_destinations, fill
from .calls.paths import Version, layout
from .core.draws import Draws
from .core.graph import Definition, Value, ValueInfo
from .core.options import Options, debug_level, may_debug
from .core.registry import Operators
from .core.weights import Weights
from .engine.cpu import replay, target
from .engine.engine import Call, Engine, Shared, detached
from .errors import InputError, NodeError, OnnxError, printable
from .store import memory
from .store.cache import Entry, Units
from .system import forking
from .system.limits import setting
from .system.source import cache_root

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .calls.report import Report
    from .store.container import Writer

Results = dict[str, Value]
_SAMPLE_SIZES = (None, 64, 512, 1)  # for open dims: a model may need a least size, or fit only one


class Model:
    """A loaded model. Call it with its inputs; docs/api.md has the rest."""

    def __init__(self, engine: Engine, options: Options, device: str, entry: Entry | None = None) -> None:
        self._shared, self._options, self._device, self._entry = engine.shared, options, device, entry
        self._threads, self._jit = options.choose_threads(), options.jit
        if "tinygrad" in sys.modules:  # a warm start does not import it just to lend it a compiler
            forking.imported("tiny").lend_compiler()
        self._draws = Draws(None if options.seed is None else int(options.seed))
        self._version: Version | None = Version(Weights(engine.constants.weights, device), engine)
        self._closed_weights: Weights | None = None
        self._lock = forking.Lock()  # for changing `_version`; calls only read it
        self._submitted = False
        self._last: Call | None = None
        self._compiles = 0
        graph = self._shared.definition.graph
        self.inputs: dict[str, ValueInfo] = {info.name: info for info in graph.inputs}
        self.outputs: dict[str, ValueInfo] = {info.name: info for info in graph.outputs}

    @property
    def weights(self) -> Weights:
        return self._open().weights

    @property
    def _definition(self) -> Definition:
        """With the current weights."""
        return replace(self._shared.definition, weights=self.weights.arrays)

    def _open(self) -> Version:
        if not (version := self._version):
            raise OnnxError("the model is closed: call reload() to use it again")
        return version

    def __call__(self, inputs: Any, *, outputs: Sequence[str] | None = None, debug: int = 0) -> Results:
        """The outputs by name, as Tensors."""
        tiny = forking.imported("tiny")
        try:
            lazy = forking.imported("core.inputs").holds_tensor(inputs) or tiny.capturing()
        except RecursionError:
            raise InputError("the inputs are nested too deeply") from None
        if lazy:
            version = self._open()
            names, level = version.names(outputs), debug_level(debug)
            return self._record(lambda call: version.walk(inputs, names, call, level, lazy=True))
        results = self.arrays(inputs, outputs=outputs, debug=debug)
        return {name: tiny.adopt(value, self._device) for name, value in results.items()}

    def arrays(self, inputs: Any, *, outputs: Sequence[str] | None = None, out: Mapping[str, np.ndarray] | None = None,
               debug: int = 0) -> Results:
        """The outputs by name, as numpy arrays. Those that `out` names are written into its arrays."""
        version = self._version or self._open()
        if outputs is None and out is None and type(inputs) is dict and not debug and not may_debug():
            inputs = inputs.copy()  # kernels read these arrays while other threads run, and may change the dict
            if shortcut := version.engine.shortcuts.get(layout(inputs)):
                bound, self._last = shortcut
                return bound.run(inputs, self._threads)
        return self._prepare(version, outputs, out, debug)(inputs)

    def submit(self, inputs: Any, *, outputs: Sequence[str] | None = None, out: Mapping[str, np.ndarray] | None = None,
               debug: int = 0) -> Future[Results]:
        """As `arrays`, on another thread. It uses the inputs and the weights as they are now."""
        def prepare() -> Callable[[], Results]:
            names = version.names(outputs)
            job = self._prepare(version, None if outputs is None else names, out, debug)
            feeds = {name: detached(value) for name, value in version.check(inputs, names).items()}
            return lambda: job(feeds)

        version = self._open()
        self._submitted = True
        return forking.imported("system.background").submit(self, prepare, in_order=self._draws.seed is not None)

    def _prepare(self, version: Version, outputs: Any, out: Any, debug: Any) -> Callable[[Any], Results]:
        """Checks all the arguments but the inputs, and returns the function of those."""
        names, walks = version.names(outputs), self._walks(debug)
        level = debug_level(debug) if walks else 0
        destinations = None if out is None else check_destinations(out, names)

        def run(inputs: Any) -> Results:
            results = self._record(lambda call: version.walk(inputs, names, call, level) if walks
                                   else version.compiled(inputs, names, call))
            return fill(destinations, results) if destinations else results
        return run

    def _walks(self, debug: Any) -> bool:
        if debug or may_debug():
            return bool(debug_level(debug) or setting("ONNXLIMIT") is not None or not self._jit)
        return not self._jit

    def _compiled(self, inputs: Any, outputs: Sequence[str] | None, call: Call) -> Results:
        """The compiled path, under a `call` that the caller can time or stop."""
        version = self._open()
        return self._record(lambda call: version.compiled(inputs, version.names(outputs), call), call)

    def _record(self, compute: Callable[[Call], Results], call: Call | None = None) -> Results:
        call = call or Call(self._threads, self._draws)
        try:
            results = compute(call)
        except MemoryError as error:
            raise NodeError(f"the model ran out of memory: {error}") from None
        except RecursionError:
            raise OnnxError("the model is nested too deeply for Python's recursion limit") from None
        finally:
            self._compiles += call.compiled
        self._last = call
        return results

    def compile(self, inputs: Any = None, *, dims: Mapping[str, int | tuple[int, int]] | None = None) -> Model:
        """Compiles now, by running the model on `inputs`, and on made-up ones that span the ranges in `dims`."""
        from .calls.samples import corners, has_open_dims, sample_inputs
        version, definition = self._open(), self._definition
        names = version.names(None)

        def run(feeds: Any) -> None:
            self._record(lambda call: version.compiled(feeds, names, call) if self._jit
                         else version.walk(feeds, names, call),
                         Call(self._threads, Draws(0)))  # the model's own series of draws is left alone

        def run_samples(sizes: dict[str, int]) -> None:
            failure = None
            for size in _SAMPLE_SIZES:
                try:
                    run(sample_inputs(definition, sizes, size=size))
                except NodeError as error:
                    failure = failure or error
                else:
                    if not dims and has_open_dims(definition):
                        with suppress(NodeError):  # many models take only a batch of one
                            run(sample_inputs(definition, sizes, batch=2, size=size))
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
            old = self._open()
            changed = old.weights.changes(mapping)
            weights = old.weights.updated(mapping, changed)
            engine = old.engine.updated(weights.arrays, changed) if changed else old.engine
            self._version, self._entry = Version(weights, engine, old.jits), None if changed else self._entry

    def report(self) -> Report:
        from .calls.report import make_report
        return make_report(self._shared, self._last, self._compiles)

    def clone(self) -> Model:
        """Another runner on the same code and weights. An update of either leaves the other as it is."""
        with self._lock:
            return Model(self._open().engine, self._options, self._device, self._entry)

    def close(self) -> None:
        """Finishes what was submitted, and frees the memory."""
        with self._lock:
            if not (version := self._version):
                return
            weights, edited = version.weights, version.weights.edited()
            self._closed_weights = Weights(memory.put_away(weights.arrays, self._shared.cache or None), self._device,
                                           edited)
            self._version = None
            del version, weights
        if self._submitted:
            forking.imported("system.background").finish(self)
        if self._entry:
            memory.drop_pages(self._entry.constants)
        replay.idle.clear()
        memory.return_free_memory()

    def reload(self) -> Model:
        """Comes back after `close`, with the weights as they last were, and without a compile."""
        with self._lock:
            if (weights := self._closed_weights) is not None:
                self._version = Version(weights, start_engine(self._shared, weights.arrays, self._entry))
                self._closed_weights = None
        return self

    def __enter__(self) -> Model:
        self._open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the current weights, from which `load_compiled` starts without compiling."""
        from .store.container import replace_file
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise InputError(f"save takes a path, got {path!r}")
        version, file = self._open(), Path(os.path.realpath(os.fsdecode(path)))
        if self._jit and self._device == "CPU" and not version.engine.plans():
            with suppress(OnnxError):  # the file works all the same, and compiles where it is run
                self.compile()
        try:
            if file.exists() and not file.is_file():
                raise OSError("it is not a regular file")
            replace_file(file, self._pack(with_constants=True), durable=True)
        except OSError as error:
            raise OnnxError(printable(f"cannot save {file}: {error.strerror or error}")) from error

    def _pack(self, with_constants: bool) -> Writer:
        from .store import saved
        version = self._open()
        with self._shared.lock:
            constants = version.engine.used_constants() if with_constants else {}
            return saved.pack(replace(self._shared.definition, weights=version.weights.arrays), self._shared,
                              None if _uses_custom_ops(self._shared, self._options) else constants)

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        self._pack(with_constants=False).write(content)  # packing them again is quicker than sending them
        return _unpickle, (content.getvalue(), vars(self._options))

    def __repr__(self) -> str:
        from .calls.report import signature
        return f"<{self._title()}: {signature(self._shared.definition.graph)}>"

    def _repr_html_(self) -> str:
        from .calls.report import table
        return table(self._shared.definition.graph, self._title())

    def _title(self) -> str:
        return f"onnxops.Model on {self._device}" + ", closed" * (not self._version)


def share(definition: Definition, operators: Operators, options: Options) -> Shared:
    """The weights are left out, so that they can be freed."""
    root = cache_root(options.cache)
    return Shared(replace(definition, weights={}), operators, options.precision, root or False,
                  binaries=Units(root) if root else {})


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
        device, operators = options.choose_device(), Operators(options.ops)
        definition, precision, compiled = saved.unpack(file, title, target.host())
        options = replace(options, precision=precision)
        shared = share(definition, operators, options)
        if not compiled or _uses_custom_ops(shared, options):
            operators.bind(definition.graph)
            return Model(Engine(shared, definition.weights), options, device)
        shared.code = compiled.code
        dict.update(shared.binaries, compiled.binaries)  # type: ignore[arg-type]
        engine = Engine(shared, definition.weights)
        engine.constants.values.update(compiled.constants)
        return Model(engine, options, device)


def _unpickle(content: bytes, options: dict[str, Any]) -> Model:
    return restore(io.BytesIO(content), "the pickled model", Options(**options))


def _uses_custom_ops(shared: Shared, options: Options) -> bool:
    """A plan holds what such a function did when it was traced, and nothing tells whether it is still the same."""
    names = {key.rpartition(":")[2] for key in options.ops or ()}
    return bool(names) and any(node.op in names for node in shared.definition.graph.all_nodes())
