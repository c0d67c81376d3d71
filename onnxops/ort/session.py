"""`InferenceSession`: onnxruntime's calls, on a `Model`."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from numpy import ndarray

from ..arguments.options import Options
from ..errors import OnnxError
from ..loading import load, with_any_rank
from ..model import Model, restore
from ..parse.dtypes import STRING
from ..parse.graph import Value, ValueInfo
from ..store.container import MAGIC
from ..system import forking
from ..system.source import Source, resolve
from . import errors
from .allocators import CPU_MEMORY, OrtMemoryInfo
from .binding import IOBinding
from .descriptions import ModelMetadata, NodeArg, describe_model, describe_outputs, with_onnx
from .options import RunOptions, SessionOptions
from .profile import Profile
from .providers import CPU, CUDA, Providers, choose_device
from .values import OrtValue, placeholder, to_feed

Buffers = Mapping[str, ndarray]
Feed = Mapping[str, object]
Names = Iterable[str] | None


@dataclass
class _Defaults:
    """For the sessions made from now on."""

    seed: int | None = None
    shared_threads: int = 0


_defaults = _Defaults()


def set_seed(seed: int) -> None:
    _defaults.seed = operator.index(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    _defaults.shared_threads = intra_op_num_threads


class InferenceSession:
    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Providers = None,
        provider_options: Sequence[Mapping[str, object]] | None = None,
        **kwargs: object,
    ) -> None:
        """The keywords, and all `provider_options` except `device_id`, only tune onnxruntime, and are ignored."""
        if not isinstance(path_or_bytes, str | bytes | os.PathLike):
            raise TypeError(f"a model is a path or bytes, got {type(path_or_bytes).__name__}")
        if sess_options and not isinstance(sess_options, SessionOptions):
            raise TypeError(f"sess_options must be onnxops.ort's SessionOptions, got {type(sess_options)}")
        self._model_bytes = path_or_bytes if isinstance(path_or_bytes, bytes) else None
        self._model_path = None if isinstance(path_or_bytes, bytes) else os.fsdecode(path_or_bytes)
        self._sess_options = options = sess_options or SessionOptions()
        self._device = device = choose_device(options._providers if providers is None else providers, provider_options)
        self._providers = [CPU] if device == "CPU" else [CUDA, CPU]
        threads = options.intra_op_num_threads if options.use_per_session_threads else _defaults.shared_threads
        try:
            source = _prepared(_source(path_or_bytes), options, device)
            self._runner = runner = _load(source, options, device, max(int(threads), 0) or None)
            self._shared = {name: x.numpy() for name, x in options._initializers.items() if name in runner.weights}
            if self._shared:
                runner.update_weights(self._shared)
            if options.optimized_model_filepath:
                with_onnx().save(runner, source, options)
        except OnnxError as error:
            raise errors.translated(error) from None
        definition = runner._instance.definition
        self._inputs_meta = [NodeArg(info) for info in definition.graph.inputs]
        self._outputs_meta = describe_outputs(definition.graph.outputs, source)
        self._overridable_initializers = [NodeArg(info) for info in definition.overridable]
        self._model_meta = describe_model(definition.metadata)
        self._feedable = {info.name: info for info in (*definition.graph.inputs, *definition.overridable)}
        # An array of one of these dtypes needs no conversion.
        self._ready = {name: x.dtype for name, x in self._feedable.items() if x.dtype is not None and x.dtype != STRING}
        self._scalars = [name for name, info in self._feedable.items() if info.shape == () and info.kind == "tensor"]
        self._any_rank: Model | None = None
        self._lock = forking.Lock()
        self._output_names = [info.name for info in definition.graph.outputs]
        self._profile = Profile(options.profile_file_prefix) if options.enable_profiling else None

    def run(self, output_names: Names, input_feed: Feed, run_options: RunOptions | None = None) -> list[Value]:
        return self._run(output_names, input_feed, run_options)

    def _run(
        self, output_names: Names, input_feed: Feed, run_options: RunOptions | None, out: Buffers | None = None
    ) -> list[Value]:
        """The work of `run`. The other ways to run call this, since a client's subclass may override `run`."""
        names, selected = self._output_names, None
        if output_names is not None and (names := self._check_outputs(output_names)) != self._output_names:
            selected = None if len(set(names)) == len(self._runner.outputs) else names
        feeds, ready, runner = dict(input_feed), self._ready, self._runner
        for name, value in feeds.copy().items():
            if value is None and name not in runner.inputs:  # as if it were left out
                del feeds[name]
            elif type(value) is not ndarray or value.dtype is not ready.get(name):
                feeds[name] = self._feed(name, value)
        try:
            for name in self._scalars:
                if getattr(feeds.get(name), "ndim", 0):
                    runner = self._any_rank_runner()
            if self._shared:  # the caller may have written to them; those that are unchanged are only compared
                runner.update_weights(self._shared)
            if run_options is None and self._profile is None:
                results = runner.arrays(feeds, outputs=selected, out=out)
            else:
                results = self._watched(runner, feeds, selected, run_options, out)
        except OnnxError as error:
            raise errors.translated(error) from None
        return [results[name] for name in names]

    def _feed(self, name: str, value: Any) -> Value:
        info = self._input_info(name)
        if value is None and not info.optional and name not in self._runner._instance.shared.definition.graph.last_use:
            return placeholder(info)
        return to_feed(value, info)

    def _any_rank_runner(self) -> Model:
        """onnxruntime takes any shape for an input that is declared as a scalar, and so does a second runner."""
        with self._lock:
            self._any_rank = self._any_rank or with_any_rank(self._runner, self._scalars)
            return self._any_rank

    def _watched(
        self,
        runner: Model,
        feeds: Feed,
        selected: list[str] | None,
        run_options: RunOptions | None,
        out: Buffers | None,
    ) -> dict[str, Value]:
        """A run that can be stopped or timed."""
        profile = self._profile
        call = runner._instance.new_call()
        if run_options is not None:
            run_options._stop_if_asked()
            call.stop = run_options._stop_if_asked
        if profile is None or call.node_by_node:
            return runner._instance.run(feeds, selected, call, out)
        with profile.timing(call):
            return runner._instance.run(feeds, selected, call, out)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> list[OrtValue]:
        names = self._check_outputs(output_names)
        results = self._run(names, input_dict_ort_values, run_options)
        return [OrtValue(value, self._runner.outputs[name].notation) for name, value in zip(names, results)]

    def run_async(
        self,
        output_names: Names,
        input_feed: Feed,
        callback: Callable[[list[Value], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Calls `callback(results, user_data, error)` on another thread. `error` is a message, or ""."""
        from ..system import background

        names, feeds = self._listed(output_names), dict(input_feed)

        def job() -> None:
            try:
                results, message = self._run(names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error) or type(error).__name__
            callback(results, user_data, message)

        future = background.submit(self, lambda: job, in_order=self._runner._instance.draws.seed is not None)
        future.add_done_callback(lambda done: done.result())  # logs what the callback raised

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not (names := list(iobinding._outputs)):
            raise errors.InvalidArgument("no output is bound: call bind_output first")
        for name, value in zip(names, self._run(names, iobinding._inputs, run_options, iobinding._buffers or None)):
            if name not in iobinding._buffers:
                iobinding._outputs[name] = OrtValue(value, self._runner.outputs[name].notation)

    def _input_info(self, name: str) -> ValueInfo:
        if name not in self._feedable:
            raise errors.InvalidArgument(f"the model has no input {name!r}: it takes {list(self._runner.inputs)}")
        return self._feedable[name]

    def _listed(self, names: Names) -> list[str]:
        """The output names in any iterable, such as an array. None or an empty one means all the outputs."""
        if isinstance(names, str) and names:
            raise TypeError(f"output_names must be a list or None, got {names!r}")
        given = names if isinstance(names, Iterable) else names or ()
        return [name.decode() if isinstance(name, bytes) else str(name) for name in given] or self._output_names

    def _check_outputs(self, names: Names) -> list[str]:
        if type(names) is list and names == self._output_names:
            return names
        for name in (names := self._listed(names)):
            if name not in self._runner.outputs:
                raise errors.InvalidArgument(f"the model has no output {name!r}: it gives {self._output_names}")
        return names

    def get_inputs(self) -> list[NodeArg]:
        return self._inputs_meta[:]

    def get_outputs(self) -> list[NodeArg]:
        return self._outputs_meta[:]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._overridable_initializers[:]

    def get_modelmeta(self) -> ModelMetadata:
        return self._model_meta

    def get_input_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._inputs_meta)

    def get_output_memory_infos(self) -> list[OrtMemoryInfo]:
        return [CPU_MEMORY] * len(self._outputs_meta)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return self._providers[:]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {
            name: {"device_id": self._device.partition(":")[2] or "0"} if name == CUDA else {}
            for name in self._providers
        }

    def set_providers(
        self, providers: Providers = None, provider_options: Sequence[Mapping[str, object]] | None = None
    ) -> None:
        if (device := choose_device(providers, provider_options)) != self._device:
            chosen = CPU if device == "CPU" else (CUDA, {"device_id": device.partition(":")[2] or "0"})
            vars(self).update(
                vars(InferenceSession(self._model_path or self._model_bytes or b"", self._sess_options, [chosen]))
            )

    def disable_fallback(self) -> None:
        """A device that fails is an error, and no other takes its place."""

    enable_fallback = disable_fallback

    def get_tuning_results(self) -> list[object]:
        return []

    def get_profiling_start_time_ns(self) -> int:
        return self._profile.start if self._profile else 0

    def end_profiling(self) -> str:
        """Writes the profile and returns its path, or "" if there is none."""
        profile, self._profile = self._profile, None
        return profile.write() if profile else ""


def _source(path_or_bytes: str | bytes | os.PathLike[str]) -> Source:
    """onnxruntime takes neither a URL nor a folder."""
    if isinstance(path_or_bytes, bytes):
        return resolve(path_or_bytes)
    path = Path(os.fsdecode(path_or_bytes)).absolute()
    return Source(path, folder=path.parent)


def _load(source: Source, options: SessionOptions, device: str, threads: int | None) -> Model:
    cache, seed = options._own("cache"), _defaults.seed
    built_in = {name: options._own(name) for name in ("precision", "unpad")}  # a saved file has its own
    if not _is_saved(source, options):
        return load(source, device=device, threads=threads, cache=cache, seed=seed, **built_in)
    with source.open() as file:
        chosen = Options(device, threads, cache=cache, seed=seed, in_memory=source.in_memory)
        model = restore(file, str(source.path or "the source"), chosen)
    for name, value in built_in.items():
        if value not in (None, saved := getattr(model._instance.options, name)):
            raise errors.InvalidArgument(f"onnxops.{name} is {value!r}, and the file was saved with {saved!r}")
    return model


def _is_saved(source: Source, options: SessionOptions) -> bool:
    """Whether it is a file from `Model.save`, and the user has allowed its machine code."""
    if not options._own("compiled"):
        return False
    with source.open() as file:
        return file.read(len(MAGIC)) == MAGIC


def _prepared(source: Source, options: SessionOptions, device: str) -> Source:
    """Applies the options that come before the load."""
    entries = options._entries
    if options._cancelled:
        raise errors.ModelLoadCanceled("the load was cancelled by set_load_cancellation_flag")
    if entries.get("session.disable_cpu_ep_fallback") == "1" and device == "CPU":
        raise errors.NotImplemented("session.disable_cpu_ep_fallback is set, and the CPU is the only provider")
    if options.optimized_model_filepath and entries.get("session.save_model_format") == "ORT":
        raise errors.NotImplemented("session.save_model_format is ORT, and only ONNX can be written")
    edits = options._dims or options._external or options._files
    if edits and _is_saved(source, options):
        raise errors.NotImplemented("a saved file takes no dimension overrides or external initializers")
    if folder := entries.get("session.model_external_initializers_file_folder_path"):
        source = replace(source, folder=Path(folder).absolute())
    if edits:
        source = with_onnx().edited(source, options)
    return source
