"""`Model`: what `load` returns. tinygrad and onnx are imported only once something needs them."""

from __future__ import annotations

import functools
import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from .arguments.inputs import holds_tensor
from .arguments.interface import Inputs
from .arguments.options import Options, may_debug
from .arguments.weights import Weights
from .compiler import on_demand
from .errors import InputError, OnnxError, printable
from .parse.graph import Definition, Value, ValueInfo, detached
from .runtime import replay, report
from .runtime.destinations import check_destinations
from .runtime.engine import Engine
from .runtime.instance import Instance, Results
from .runtime.prepared import layout
from .runtime.shared import Shared
from .store import folder, pages, saved
from .store.cache import Units
from .store.entry import Entry
from .system import paging
from .system.allocation import uncollected
from .system.files import replacing
from .system.imports import importing
from .tensors.on_demand import tiny

if TYPE_CHECKING:
    from concurrent.futures import Future

    from .debug import Watch
    from .parse.protos import ModelProto
    from .runtime.stream import Stream


class Model:
    """A loaded model. Call it with its inputs; docs/api.md has the rest."""

    def __init__(self, engine: Engine, options: Options, device: str, entry: Entry | None = None) -> None:
        self._instance = Instance(engine, options, device, _embedding)  # the adapters and tools use it too
        self._lock, self._cached = self._instance.lock, entry
        self._closed_weights: Mapping[str, np.ndarray] | None = None
        self._frozen: Any = None
        self._finish_submitted: Callable[[Model], None] | None = None
        definition = engine.shared.definition
        self.inputs: dict[str, ValueInfo] = {info.name: info for info in definition.graph.inputs}
        self.outputs: dict[str, ValueInfo] = {info.name: info for info in definition.graph.outputs}
        self.metadata: dict[str, str] = dict(definition.metadata.get("properties", {}))
        if "tinygrad" in sys.modules:  # a warm start does not import it just to lend it a compiler
            tiny().lend_compiler()

    @property
    def weights(self) -> _ModelWeights:
        self._instance.check_open()
        return _ModelWeights(self._instance)

    def __call__(
        self, inputs: Inputs, *, outputs: Sequence[str] | None = None, debug: int = 0, watch: Watch | None = None
    ) -> Results:
        """The outputs by name, as Tensors."""
        instance, embedding, live = self._instance, _embedding(), self._instance.live_weights()
        if holds_tensor(inputs) or tiny().capturing():
            return embedding.lazily(instance, inputs, outputs, debug, watch)
        if instance.device == "CPU" or instance.goes_node_by_node(debug) or watch is not None or instance.unpadder:
            results = self.arrays(inputs, outputs=outputs, debug=debug, watch=watch)
        else:
            results = embedding.on_device(instance, inputs, outputs)
        results = {name: tiny().adopt(value, instance.device) for name, value in results.items()}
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
        instance = self._instance
        engine = instance.open() if instance.lent else instance.engine or instance.open()
        plain = out is watch is None and (outputs is None or type(outputs) in (list, tuple))
        if plain and type(inputs) is dict and not debug and not may_debug():
            inputs = inputs.copy()  # kernels read these arrays while other threads run, and may change the dict
            if prepared := engine.prepared.get(layout(inputs, outputs)):
                run, instance.last = prepared
                if (results := run(inputs, instance.threads)) is not None:
                    return results
        return instance.run(inputs, outputs, instance.new_call(debug, watch), out, engine)

    def frozen(self, inputs: Inputs, *, outputs: Sequence[str] | None = None) -> Results:
        """As a call on Tensors, with the weights as constants. On the CPU it is one step of tinygrad's graph."""
        instance, embedding = self._instance, _embedding()
        with self._lock:  # an update must not come between making a step and listing it
            self._frozen = self._frozen or embedding.Frozen()
            instance.after_update = self._frozen.update
            results = self._frozen.call(instance, inputs, instance.interface.names(outputs))
        return self(inputs, outputs=outputs) if results is None else results

    def stream(self, state: Mapping[str, str] | None = None, initial: Mapping[str, Any] | None = None) -> Stream:
        """A series of calls that keeps state. `state` maps an input's name to the output that is its next value."""
        with importing():
            from .runtime.stream import Stream
        self._instance.check_open()
        self._instance.refuse_unpad("a stream")
        return Stream(self._instance, state, initial)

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
            names, call = instance.interface.names(outputs), instance.new_call(debug)
            destinations = None if out is None else check_destinations(out, names)
            feeds = {name: detached(value) for name, value in instance.interface.check(inputs, names).items()}
            return lambda: instance.run(feeds, None if outputs is None else names, call, destinations, engine)

        with importing():
            from .system import background
        instance, engine, self._finish_submitted = self._instance, self._instance.open(), background.finish
        return background.submit(self, prepare, in_order=instance.draws.seed is not None)

    def compile(
        self, inputs: Inputs | None = None, *, dims: Mapping[str, int | tuple[int, int]] | None = None
    ) -> Model:
        """Compiles now, by running the model on `inputs`, and on made-up ones that span the ranges in `dims`."""
        with importing():
            from .runtime.warmup import warm_up
        warm_up(self._instance, inputs, dims)
        return self

    def update_weights(self, mapping: Mapping[str, Any]) -> None:
        """Gives initializers new values: all of them, or none if one does not fit."""
        with self._lock:
            latest = self._instance.latest_weights()
            changed = latest.changes(mapping)
            self._instance.use_weights({**latest.arrays, **changed} if changed else latest.arrays, assign=True)

    def report(self) -> report.Report:
        return report.make_report(self._instance.shared, self._instance.last, self._instance.compiles)

    @property
    def _entry(self) -> Entry | None:
        """The model in the disk cache, which holds only the original weights."""
        return None if self._instance.updates else self._cached

    def clone(self) -> Model:
        """Another runner on the same code and weights. An update of either leaves the other as it is."""
        with self._lock:
            return Model(self._instance.open(), self._instance.options, self._instance.device, self._entry)

    def close(self) -> None:
        """Finishes what was submitted, and frees the memory."""
        instance = self._instance
        with self._lock:
            if not instance.engine:
                return
            arrays = instance.latest_weights().arrays
            try:
                instance.use_weights(arrays)
            except OnnxError:  # weights that cannot be packed are kept all the same
                self._cached = None
            folder.writes.wait()
            if self._entry and self._entry.parsed.store():
                instance.engine.replace_constants({})
            self._closed_weights = pages.put_away(arrays, instance.shared.cache or None, instance.options.in_memory)
            instance.engine, instance.tensors = None, Weights(self._closed_weights, instance.device)
            if self._frozen:
                self._frozen.release()
            if instance.live is not None:
                instance.live.release(self._closed_weights)
            del arrays
        if self._finish_submitted:
            self._finish_submitted(self)
        if self._entry:
            pages.drop_pages(self._entry.constants)
        instance.recorders = {}
        replay.idle.clear()
        paging.return_free_memory()

    def reload(self) -> Model:
        """Comes back after `close`, with the weights as they last were, and without a compile."""
        with self._lock:
            if self._closed_weights is not None:
                instance = self._instance
                instance.engine = start_engine(instance.shared, self._closed_weights, self._entry, instance.options)
                self._closed_weights = None
        return self

    def __enter__(self) -> Model:
        self._instance.check_open()
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, with the current weights, from which `load_compiled` starts without compiling."""
        if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
            raise InputError(f"save takes a path, got {path!r}")
        saved.check_name(os.fsdecode(path))
        engine, file = self._instance.open(), Path(os.path.realpath(os.fsdecode(path)))
        if self._instance.has_plans and not engine.plans():
            with suppress(OnnxError):  # the file works all the same, and compiles where it is run
                self.compile()
        try:
            if file.exists() and not file.is_file():
                raise OSError("it is not a regular file")
            writer = saved.pack(self._instance.open(), self._instance.options.unpad, with_constants=True)
            with replacing(file, durable=True) as draft:
                writer.write(draft)
        except OSError as error:
            raise OnnxError(printable(f"cannot save {file}: {error.strerror or error}")) from error

    def to_onnx(self) -> ModelProto:
        """The model as ONNX, with the current weights."""
        with importing():
            from .parse.writer import write_model

            return write_model(self._instance.definition)

    def __reduce__(self) -> tuple[Any, ...]:
        content = io.BytesIO()
        # Packing the weights again is quicker than sending them.
        saved.pack(self._instance.open(), self._instance.options.unpad, with_constants=False).write(content)
        return _unpickle, (content.getvalue(), vars(self._instance.options))

    def __repr__(self) -> str:
        return f"<{self._title()}: {report.signature(self._instance.shared.definition.graph)}>"

    def _repr_html_(self) -> str:
        return report.table(self._instance.shared.definition.graph, self._title())

    def _title(self) -> str:
        return f"onnxops.Model on {self._instance.device}" + ", closed" * (not self._instance.engine)


class _ModelWeights(Weights, Mapping[str, Value]):
    """`run.weights`. Only taking a Tensor imports tinygrad, and has later calls look for changes."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self._names, self.device = instance, instance.interface.definition.weights, instance.device

    @property
    def arrays(self) -> Mapping[str, np.ndarray]:  # type: ignore[override]
        with self._instance.lock:
            return self._instance.latest_weights().arrays

    @property
    def tensors(self) -> dict[str, Value]:  # type: ignore[override]
        return {} if self._instance.live is None else dict(self._instance.live.tensors)

    def __getitem__(self, name: str) -> Value:
        self._instance.lent = True
        return self._instance.live_weights()[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<{len(self)} weights on {self.device}>"


@functools.cache
def _embedding() -> ModuleType:
    with importing(), uncollected():
        from . import embedding
    return embedding


def share(definition: Definition, options: Options) -> Shared:
    """The weights are left out, so that they can be freed."""
    root, definition = options.choose_cache(), replace(definition, weights={})
    binaries = Units(root) if root else {}
    return Shared(definition, on_demand, options.ops, options.precision, root or False, binaries=binaries)


def start_engine(shared: Shared, weights: Mapping[str, np.ndarray], entry: Entry | None, options: Options) -> Engine:
    engine = Engine(shared, weights)
    may_use_disk = shared.cache or not options.in_memory
    if may_use_disk and isinstance(weights, dict) and sum(x.nbytes for x in weights.values()) >= paging.LARGE_MODEL:
        engine.constants.spill = paging.Spill(weights, shared.cache or None)
    if entry:
        engine.constants.values.update(entry.constants)
        engine.after_compile = entry.store
    return engine


def restore(file: BinaryIO, title: str, options: Options) -> Model:
    """The model in a saved file."""
    with importing():
        device = options.choose_device()
        engine, unpad = saved.unpack(
            file, title, lambda model, precision: share(model, replace(options, precision=precision))
        )
        return Model(engine, replace(options, precision=engine.shared.precision, unpad=unpad), device)


def _unpickle(content: bytes, options: dict[str, Any]) -> Model:
    """Stored pickles name this function."""
    return restore(io.BytesIO(content), "the pickled model", replace(Options(**options), in_memory=True))
