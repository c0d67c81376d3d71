"""What the cache keeps of a model: its parsed form, its plans, its packed constants and its machine code."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..core.graph import Definition, Value
from ..engine.engine import Engine
from ..engine.shared import Shared
from ..errors import ModelError
from ..system import caching
from ..system.source import Source
from . import folder
from .container import MAPPED
from .identity import Fingerprint, fingerprint, library_versions, name_of, release, unchanged_since
from .memory import drop_pages, return_free_memory

Fingerprints = dict[str, Fingerprint]  # by path


def read_definition(root: Path, source: Source, parse: Callable[[Source], Definition]) -> tuple[Definition, str | None]:
    """The parsed model, and its key in the cache. It has no key if we cannot be sure which bytes it was parsed from."""
    manifest = _Manifest(root, source)
    before = manifest.current_files()
    key = manifest.key(before)
    if definition := folder.read(root, f"{key}.model"):
        manifest.save(before)
        external = [path for path in before if path not in manifest.model_paths]  # it may be cached from a copy
        return replace(definition, metadata={**definition.metadata, "external_files": external}), key
    # The key must name the bytes that the parser read. For an external file that was written a moment ago, and that
    # only parsing told us of, that takes a second attempt.
    for _ in range(2):
        started, fetched = time.time_ns(), list[Source]()
        definition = parse(_recording_fetches(source, fetched))
        paths = list(dict.fromkeys(manifest.model_paths + definition.metadata["external_files"]))
        after = _fingerprints(paths, manifest.files | before)
        if len(after) < len(paths) or not all(data.path for data in fetched):
            break  # a file has gone, or a download was kept in no file
        if all(_unchanged(path, before, after) if path in before else unchanged_since(path, started) for path in after):
            manifest.save(after)
            key = manifest.key(after)
            if folder.write(root, f"{key}.model", definition) >= MAPPED:
                definition = folder.read(root, f"{key}.model") or definition  # mapped, so that the parser's copy can go
            return definition, key
        before = after
    return definition, None


class _Manifest:
    """The files that a source was last parsed from. It lets a load find external data without parsing the model."""

    def __init__(self, root: Path, source: Source) -> None:
        self.model_paths = [str(source.path)] if source.path else []
        self._content_digests = [] if source.path else [hashlib.sha256(source.content).hexdigest()]
        self._root = root
        self._name = name_of(self.model_paths, self._content_digests, _data_location(source)) + ".files"
        self.files = {path: Fingerprint(*parts) for path, *parts in folder.read(root, self._name) or ()}

    def current_files(self) -> Fingerprints:
        """The model's file as it is now. If it is unchanged, it names the same external files, so those too."""
        model = _fingerprints(self.model_paths, self.files)
        if all(_unchanged(path, self.files, model) for path in self.model_paths):
            return _fingerprints(list(self.files), self.files | model) or model
        return model

    def key(self, files: Fingerprints) -> str:
        return name_of(release(), library_versions(), *self._content_digests, *(file.digest for file in files.values()))

    def save(self, files: Fingerprints) -> None:
        """With no warning if it fails: a read-only cache that has the model serves well enough without this."""
        if files != self.files:
            folder.write(self._root, self._name, [(path, *parts) for path, parts in files.items()], quiet=True)


def _unchanged(path: str, old: Fingerprints, new: Fingerprints) -> bool:
    return path in old and path in new and old[path].digest == new[path].digest


def _data_location(source: Source) -> list[object]:
    """All that decides which files the locations of external data lead to. Links may be pointed elsewhere."""
    place: list[object] = []
    with suppress(OSError, ValueError):
        place += [os.path.realpath(source.folder)] if source.folder else []
        if source.path and source.path.is_symlink():  # data beside the link comes before data beside the file
            place += [os.path.realpath(source.path), source.path.parent.stat().st_mtime_ns]
    return place


def _fingerprints(paths: list[str], known: Fingerprints) -> Fingerprints:
    """Empty if any file cannot be read. Parsing will say why."""
    with suppress(OSError, ModelError):
        return {path: fingerprint(path, known) for path in paths}
    return {}


def _recording_fetches(source: Source, fetched: list[Source]) -> Source:
    """The same source, which adds to `fetched` the external data that it downloads."""

    def fetch(location: str) -> Source:
        fetched.append(source.fetch(location))  # type: ignore[misc]
        return fetched[-1]

    return replace(source, fetch=fetch) if source.fetch else source


class Units(dict[str, bytes]):
    """A model's compiled C units, by key. It reads and writes through to the cache, where all models share them."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def get(self, key: str) -> bytes | None:  # type: ignore[override]
        if key not in self and (binary := folder.read(self._root, f"{key}.unit")):
            super().__setitem__(key, binary)
        return super().get(key)

    def __setitem__(self, key: str, binary: bytes) -> None:
        if self.get(key) is None:
            folder.write(self._root, f"{key}.unit", binary)
        super().__setitem__(key, binary)


class Entry:
    """The compiled form of one model under one set of options. Its constants are those of the original weights."""

    def __init__(self, root: Path, key: str, shared: Shared) -> None:
        self._root, self._key = root, name_of(key, shared.precision, shared.target, shared.target.key)
        self._packs: list[str] = []  # files of constants; none is ever rewritten, so a new plan adds only its own
        self.constants: dict[str, Value] = {}
        if stored := folder.read(root, f"{self._key}.code"):
            code, binaries, packs = stored
            for name in packs:
                if pack := folder.read(root, name):
                    self._packs.append(name)
                    self.constants |= pack
            if self._packs == packs:  # otherwise the model compiles again, which writes the missing constants
                shared.code = code
            dict.update(shared.binaries, binaries)  # type: ignore[arg-type]

    def variant(self, shared: Shared, *changes: str) -> Entry:
        """The entry of the same model after `changes`."""
        return Entry(self._root, name_of(self._key, changes), shared)

    def store(self, engine: Engine) -> None:
        """Called after each compile under the original weights, with the model's lock held."""
        shared, weights = engine.shared, engine.constants.weights
        drop_pages(weights)  # packing has read them, and most will not be read again
        if not self._store_new_constants(engine):
            return
        folder.write(self._root, f"{self._key}.code", (shared.code, dict(shared.binaries), self._packs))
        size = sum(getattr(value, "nbytes", 0) for value in (*weights.values(), *self.constants.values()))
        if size > caching.limit():  # each of its files fits, and evicts another
            caching.warn(self._root, f"this model takes {size:,} bytes, which is over ONNXOPS_CACHE_MB")

    def _store_new_constants(self, engine: Engine) -> bool:
        """Writes those that the plans use and no pack has yet, as a new pack. Returns False if it could not."""
        values = engine.constants.values.copy()  # other threads may change it
        unstored = engine.shared.code.constants() - self.constants.keys()
        if not (pack := {key: values[key] for key in sorted(unstored) if key in values}):
            return True
        name = name_of(self._key, list(pack)) + ".pack"
        if not (size := folder.write(self._root, name, pack)):
            return False
        if size >= MAPPED and (mapped := folder.read(self._root, name)):
            pack = mapped  # the copies in memory can go
            del values
            engine.replace_constants(mapped)
            return_free_memory()
        self._packs.append(name)
        self.constants |= pack
        return True
