"""What the cache keeps of a model: its parsed form, its plans, its packed constants and its machine code."""
from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..core.graph import Definition, Value
from ..engine.engine import Engine, Shared
from ..errors import ModelError
from ..system import caching
from ..system.source import Source
from . import folder
from .container import MAPPED
from .identity import Fingerprint, fingerprint, library_versions, name_of, release, unchanged_since
from .memory import drop_pages, return_free_memory


def read_definition(root: Path, source: Source, parse: Callable[[Source], Definition]) -> tuple[Definition, str | None]:
    """The parsed model, and the key of its content if that is certain."""
    own = [str(source.path)] if source.path else []
    content = "" if own else hashlib.sha256(source.content).hexdigest()
    listing = name_of(own, content, _place(source)) + ".files"  # only parsing tells which external files it has
    listed = {path: Fingerprint(*parts) for path, *parts in folder.read(root, listing) or ()}

    def key_of(files: dict[str, Fingerprint]) -> str:
        return name_of(release(), library_versions(), *filter(None, [content]), *(f.digest for f in files.values()))

    def remember(files: dict[str, Fingerprint]) -> None:
        if files != listed:  # a cache that is read-only, and has the model, serves well enough without this
            folder.write(root, listing, [(path, *parts) for path, parts in files.items()], quiet=True)

    before = _fingerprints(own, listed)
    if all(path in before and path in listed and before[path].digest == listed[path].digest for path in own):
        before = _fingerprints([*listed], listed | before) or before
    if definition := folder.read(root, key_of(before) + ".model"):
        remember(before)
        external = [path for path in before if path not in own]
        return replace(definition, metadata={**definition.metadata, "external_files": external}), key_of(before)
    for _ in range(2):  # an external file that is new to us, and has only just been written, takes a second round
        start, fetched = time.time_ns(), list[Source]()
        definition = parse(_recording(source, fetched))
        paths = list(dict.fromkeys(own + definition.metadata["external_files"]))
        after = _fingerprints(paths, listed | before)
        if len(after) < len(paths) or not all(other.path for other in fetched):
            break
        if all(before[path].digest == found.digest if path in before else unchanged_since(path, start)
               for path, found in after.items()):
            remember(after)
            return _stored(root, key_of(after) + ".model", definition), key_of(after)
        before = after
    return definition, None


def _place(source: Source) -> list[object]:
    """All that decides which files the locations of external data lead to. Links may be pointed elsewhere."""
    place: list[object] = []
    with suppress(OSError, ValueError):
        place += [os.path.realpath(source.folder)] if source.folder else []
        if source.path and source.path.is_symlink():  # data beside the link comes before data beside the file
            place += [os.path.realpath(source.path), source.path.parent.stat().st_mtime_ns]
    return place


def _fingerprints(paths: list[str], known: dict[str, Fingerprint]) -> dict[str, Fingerprint]:
    """None at all if one cannot be read. Parsing will say why."""
    with suppress(OSError, ModelError):
        return {path: fingerprint(path, known) for path in paths}
    return {}


def _recording(source: Source, fetched: list[Source]) -> Source:
    def fetch(location: str) -> Source:
        fetched.append(source.fetch(location))  # type: ignore[misc]
        return fetched[-1]
    return replace(source, fetch=fetch) if source.fetch else source


def _stored(root: Path, name: str, value: Any) -> Any:
    """Writes `value`. If it is large, returns it mapped from the file, so that its own memory can go."""
    return folder.write(root, name, value) >= MAPPED and folder.read(root, name) or value


class Units(dict[str, bytes]):
    """A model's machine code. What it lacks is looked for among that of all models."""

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
        self._packs: list[str] = []  # files that never change, so that a new plan adds only its own constants
        self.constants: dict[str, Value] = {}
        if stored := folder.read(root, f"{self._key}.code"):
            code, binaries, names = stored
            packs = {name: pack for name in names if (pack := folder.read(root, name))}
            self._packs = list(packs)
            self.constants = {key: value for pack in packs.values() for key, value in pack.items()}
            if len(packs) == len(names):  # else it compiles again, which writes what is lacking
                shared.code = code
            dict.update(shared.binaries, binaries)  # type: ignore[arg-type]

    def variant(self, shared: Shared, *changes: str) -> Entry:
        """The entry of the same model after `changes`."""
        return Entry(self._root, name_of(self._key, changes), shared)

    def store(self, engine: Engine) -> None:
        """Called after each compile under the original weights, with the model's lock held."""
        shared, values = engine.shared, engine.constants.values.copy()
        drop_pages(engine.constants.weights)  # packing has read them, and most will not be read again
        if new := {key: values[key] for key in sorted(shared.code.constants() & values.keys() - self.constants.keys())}:
            name = name_of(self._key, list(new)) + ".pack"
            if not (size := folder.write(self._root, name, new)):
                return
            if size >= MAPPED and (mapped := folder.read(self._root, name)):
                new = mapped
                del values
                engine.replace_constants(mapped)
                return_free_memory()
            self._packs.append(name)
            self.constants |= new
        folder.write(self._root, f"{self._key}.code", (shared.code, dict(shared.binaries), self._packs))
        size = sum(getattr(value, "nbytes", 0) for kept in (engine.constants.weights, self.constants)
                   for value in kept.values())
        if size > caching.limit():  # each of its files fits, and pushes out another
            caching.warn(self._root, f"this model takes {size:,} bytes, which is over ONNXOPS_CACHE_MB")
