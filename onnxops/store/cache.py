"""What the cache keeps of a model as it was parsed, and how it is found again."""

from __future__ import annotations

import functools
import hashlib
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import ModelError
from ..parse.graph import Definition
from ..runtime import native
from ..system.parallel import Backlog
from ..system.source import Source
from . import folder
from .container import MAPPED
from .identity import Fingerprint, Stamp, fingerprint, library_versions, name_of, release, settled_stamp, watched_stamp

Fingerprints = dict[str, Fingerprint]  # by path


class Parsed:
    """A parsed model on its way into the cache. It has no `key` if we cannot be sure which bytes it came from."""

    def __init__(self, root: Path, definition: Definition, key: str | None, stored: bool) -> None:
        self.root, self.key, self.naming = root, key, Backlog()  # `naming` may set the key in the background
        self._unstored = None if stored else definition

    @property
    def unstored_bytes(self) -> int:
        definition = self._unstored
        return sum(array.nbytes for array in definition.weights.values()) if definition else 0

    def store(self) -> bool:
        """Writes the model. Returns whether its weights are now mapped from that file, which frees their memory."""
        self.naming.finish()
        definition, self._unstored, name = self._unstored, None, f"{self.key}.model"
        mapped = definition and self.key and folder.write(self.root, name, definition) >= MAPPED
        if definition and mapped and (copy := folder.read(self.root, name)):
            definition.weights.update(copy.weights)  # type: ignore[attr-defined]
            return True
        return False


def read_definition(root: Path, source: Source, parse: Callable[[Source], Definition]) -> tuple[Definition, Parsed]:
    """A large model that the cache has never seen is hashed while it compiles, and stored after its first call."""
    manifest = _Manifest(root, source)
    folder.writes.wait()
    stamps = {path: settled_stamp(path, time.time_ns()) for path in manifest.model_paths}
    before = {} if all(stamps.values()) and manifest.has_new_size(stamps) else manifest.current_files()
    if (key := manifest.key(before)) and (definition := folder.read(root, f"{key}.model")):
        source.confirm()
        manifest.save(before)
        external = [path for path in before if path not in manifest.model_paths]  # it may be cached from a copy
        definition = replace(definition, metadata={**definition.metadata, "external_files": external})
        return definition, Parsed(root, definition, key, stored=True)
    # The key must be the hash of the bytes that the parser read. Only parsing reveals the external files, and the times
    # of one that was written a moment ago do not prove it unchanged. It is then hashed, and the model parsed again.
    for _ in range(2):
        stamps = {path: stamp and watched_stamp(path, time.time_ns()) for path, stamp in stamps.items()}
        started, fetched = time.time_ns(), list[Source]()
        definition = parse(_recording_fetches(source, fetched))
        parsed = Parsed(root, definition, None, stored=False)
        if not all(data.path for data in fetched):
            break  # some downloaded data is only in memory
        stamps = {**{path: watched_stamp(path, started) for path in definition.metadata["external_files"]}, **stamps}
        stamps = {path: stamps[path] for path in (*manifest.model_paths, *stamps)}
        naming = functools.partial(manifest.name, parsed, before, stamps)
        if all(stamps.values()) and manifest.has_new_size(stamps):
            parsed.naming.add(naming)
            break
        before = naming()
        if parsed.key or not before:
            parsed.store()
            break
    return definition, parsed


class _Manifest:
    """The files that a source was last parsed from. It lets a load find external data without parsing the model."""

    def __init__(self, root: Path, source: Source) -> None:
        self.model_paths = [str(source.path)] if source.path else []
        self._content_digests = [] if source.path else [hashlib.sha256(source.content).hexdigest()]
        self._root = root
        self._downloads = {str(path) for path in (source.path, *source.fetched)} if source.downloaded else None
        self._name = name_of(self.model_paths, self._content_digests, _data_location(source)) + ".files"
        self.files = {path: Fingerprint(*parts) for path, *parts in folder.read(root, self._name) or ()}

    def current_files(self) -> Fingerprints:
        """The model's file as it is now. If it is unchanged, it names the same external files, so those too."""
        model = _fingerprints(self.model_paths, self.files)
        is_current = self._downloads is None or self._downloads >= self.files.keys()  # new data has a new name
        if is_current and all(_unchanged(path, self.files, model) for path in self.model_paths):
            return _fingerprints(list(self.files), self.files | model) or model
        return model

    def key(self, files: Fingerprints) -> str | None:
        if self.model_paths and not files:
            return None
        return name_of(release(), library_versions(), *self._content_digests, *(file.digest for file in files.values()))

    def name(self, parsed: Parsed, before: Fingerprints, stamps: Mapping[str, Stamp | None]) -> Fingerprints:
        """Gives `parsed` its key, if each file has the digest or the status that it had before it was parsed."""
        after = _fingerprints(list(stamps), self.files | before)
        if len(after) == len(stamps) and all(
            _unchanged(path, before, after) if path in before else stamp and after[path].stamp == stamp
            for path, stamp in stamps.items()
        ):
            self.save(after)
            parsed.key = self.key(after)
        return after

    def has_new_size(self, stamps: Mapping[str, Stamp | None]) -> bool:
        """Whether a large file has a size that none in the cache had. It need not be hashed to look for it."""
        return any(folder.read(self._root, name) is None for name in _size_marks(stamps.values()))

    def save(self, files: Fingerprints) -> None:
        """Records the files. A failure gives no warning, as a read-only cache that has the model still works."""
        if files != self.files:
            folder.write(self._root, self._name, [(path, *parts) for path, parts in files.items()], quiet=True)
            for name in _size_marks(settled_stamp(path) for path in files):
                folder.write(self._root, name, [], quiet=True)


def _size_marks(stamps: Iterable[Stamp | None]) -> list[str]:
    """The names of empty entries, each of which says that the cache has seen a large file of one size."""
    return [name_of("size", stamp.size) + ".files" for stamp in stamps if stamp and stamp.size >= MAPPED]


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
    """A model's compiled C units, by key. It reads and writes through to the cache, where all models share them,
    except for those that come with the package."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def copy(self) -> Units:
        return Units(self._root)  # the cache has them all

    def get(self, key: str) -> bytes | None:  # type: ignore[override]
        if key not in self and not (native.PREBUILT / key).exists():
            if binary := folder.read(self._root, f"{key}.unit"):
                super().__setitem__(key, binary)
        return super().get(key)

    def __setitem__(self, key: str, binary: bytes) -> None:
        if self.get(key) is None and not (native.PREBUILT / key).exists():
            folder.write(self._root, f"{key}.unit", binary)
        super().__setitem__(key, binary)
