"""The functions that make a `Model`."""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .arguments.options import Ops, Options
from .errors import InputError, NotAModel
from .model import Model, restore, share, start_engine
from .parse.graph import Definition, ValueInfo
from .store import folder
from .store.cache import read_definition
from .store.container import MAGIC
from .store.entry import Entry
from .system.allocation import uncollected
from .system.imports import importing
from .system.model_file import Changed
from .system.source import CacheChoice, Source, cache_root, resolve
from .tensors.on_demand import tiny

if TYPE_CHECKING:
    from .registry import Operators


def load(
    source: Any,
    *,
    device: str | None = None,
    threads: int | None = None,
    jit: bool = True,
    precision: str | None = None,
    ops: Ops | None = None,
    cache: CacheChoice = None,
    seed: int | None = None,
    unpad: str | None = None,
) -> Model:
    """Loads an ONNX model from a path, a folder, a URL, an hf:// address, bytes, a binary file or a ModelProto."""
    options = Options(device, threads, jit, precision, ops, cache, seed, unpad=unpad)
    with suppress(Changed):  # a second attempt finds the server's new version whole
        return _load(resolve(source, cache_root(cache)), options)
    return _load(resolve(source, cache_root(cache)), options)


def _load(local: Source, options: Options) -> Model:
    options = replace(options, in_memory=local.in_memory)
    root = options.choose_cache()

    @functools.cache
    def operators() -> Operators:
        from .ops import Operators  # by now, another thread is reading the weights

        return Operators(options.ops)

    def shapes(definition: Definition) -> dict[str, tuple[int, ...]]:
        from .ops import body_shapes

        return body_shapes(definition, options.ops or ())

    def read(source: Source) -> Definition:
        with source.open() as file:  # before the parser is imported, which a small install cannot do
            if file.read(len(MAGIC)) == MAGIC:
                raise NotAModel("the source is a compiled model; open it with load_compiled, if you trust it")
        from .parse.model import parse

        definition = parse(source, lambda *key: operators().find(*key) is not None, shapes=shapes)
        operators().bind(definition.graph)
        return definition

    with importing(), uncollected():
        device = options.choose_device()
        if root and options.jit and device == "CPU" and not options.ops:
            definition, parsed = read_definition(root, local, read)
        else:
            definition, parsed = read(local), None
        if root and not parsed:
            folder.tidy(root)  # the walk's kernels and downloads count too
        if options.precision == "float32":
            from .precision.widen import widen

            definition = widen(definition)
        shared = share(definition, options)
        entry = Entry(parsed, shared) if parsed else None
        return Model(start_engine(shared, definition.weights, entry, options), options, device, entry)


def with_any_rank(model: Model, names: Collection[str]) -> Model:
    """The same model, in which these inputs declare no shape."""

    def opened(infos: Sequence[ValueInfo]) -> tuple[ValueInfo, ...]:
        return tuple(replace(info, shape=None) if info.name in names else info for info in infos)

    with importing():
        instance = model._instance
        old = instance.definition
        graph = replace(old.graph, inputs=opened(old.graph.inputs))
        shared = share(replace(old, graph=graph, overridable=opened(old.overridable)), instance.options)
        entry = model._entry and Entry(model._entry.parsed, shared, ("any rank", *names))
        return Model(
            start_engine(shared, old.weights, entry, instance.options), instance.options, instance.device, entry
        )


def load_compiled(
    path: str | os.PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    ops: Ops | None = None,
    cache: CacheChoice = None,
    seed: int | None = None,
) -> Model:
    """Loads what `Model.save` wrote. The file holds machine code: trust it as you would a program."""
    options = Options(device, threads, ops=ops, cache=cache, seed=seed)
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_compiled takes a path, got {type(path).__name__}")
    with Source(Path(os.fsdecode(path))).open() as file:
        return restore(file, os.fsdecode(path), options)


def devices() -> list[str]:
    """The devices that work here, the CPU first."""
    return tiny().devices()
