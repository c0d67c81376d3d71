"""A model at a URL: its files, all of one version, and their copies in the cache."""

from __future__ import annotations

import hashlib
import io
import json
import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

from ..errors import ModelError, printable, without_secrets
from . import caching
from .download import Client, Unreachable, Version
from .model_file import Changed, Source

_MODEL = ""  # the location of the model's own file, among those of its external data


@dataclass(frozen=True)
class _File:
    source: Source
    digest: str
    version: Version | None


class Remote:
    """Each copy is named by its digest. `version.json` lists those that last loaded together, and holds no address."""

    def __init__(self, url: str, root: Path | None) -> None:
        self._client, self._root, self._title = Client(url), root, printable(without_secrets(url))
        self._folder = Path(root or "", "downloads", _digest(io.BytesIO(url.encode(errors="replace"))))
        self._stored = self._read_record()
        self._files: dict[str, _File] = {}  # by location, in the order of the requests
        self._unconfirmed = False  # whether a downloaded file differs from the stored version
        self._offline = False

    def source(self) -> Source:
        """The model as the server has it now, or as it was stored if the server cannot be reached."""
        try:
            self._fetch(_MODEL)
            if self._is_as_stored(_MODEL):
                for location in self._stored:
                    self._fetch(location)
        except Unreachable as error:
            if not self._stored or not all(map(self._is_as_stored, self._files)):
                raise
            logging.getLogger("onnxops").warning(
                "onnxops %s. It uses its stored copy, which may be out of date.", error
            )
            self._files, self._offline = dict(self._stored), True
        data = tuple(file.source.path for location, file in self._files.items() if location and file.source.path)
        return replace(self._files[_MODEL].source, fetch=self._fetch, fetched=data, confirm=self._confirm)

    def _is_as_stored(self, location: str) -> bool:
        return location in self._stored and self._stored[location].digest == self._files[location].digest

    def _fetch(self, location: str) -> Source:
        if location not in self._files:
            if self._offline:
                raise ModelError(f"cannot reach {self._title}, and its stored copy lacks '{printable(location)}'")
            self._files[location] = self._current(location, self._stored.get(location))
            self._unconfirmed |= not self._is_as_stored(location)
        return self._files[location].source

    def _current(self, location: str, known: _File | None) -> _File:
        content, version = self._client.get(location, known.version if known else None)
        if content is None:
            assert known
            return known
        digest = _digest(io.BytesIO(content))
        if known and known.digest == digest:
            return replace(known, version=version)
        if self._write(name := f"{digest}.bin", content):
            return _File(Source(self._folder / name, downloaded=True), digest, version)
        return _File(Source(content=content), digest, version)

    def _confirm(self) -> None:
        """Checks that the server replaced no file while the later ones were downloaded, and records them all."""
        if self._unconfirmed:
            for location, file in list(self._files.items())[:-1]:
                # Data that has no version would have to be downloaded a second time.
                if (file.version or location == _MODEL) and self._current(location, file).digest != file.digest:
                    raise Changed(f"{self._title} changed while it was being downloaded")
            self._unconfirmed = False
        if self._files != self._stored:
            record = {location: (file.digest, file.version) for location, file in self._files.items()}
            if not self._write("version.json", json.dumps(record).encode()) and self._stored:
                with suppress(OSError):  # the older version must not come back
                    (self._folder / "version.json").unlink()
            self._stored = dict(self._files)

    def _read_record(self) -> dict[str, _File]:
        """Empty unless every file is there and whole."""
        if not self._root:
            return {}
        files = {}
        try:
            with caching.open_file(self._root, self._folder / "version.json") as record:
                listed = dict(json.load(record))
            for location, (digest, version) in listed.items():
                with caching.open_file(self._root, path := self._folder / f"{digest}.bin") as file:
                    if _digest(file) != digest:
                        return {}
                files[location] = _File(Source(path, downloaded=True), digest, version and Version(*version))
        except (OSError, ValueError, TypeError):
            return {}
        return files if _MODEL in files else {}

    def _write(self, name: str, content: bytes) -> bool:
        if self._root:
            with caching.writing(self._root):
                with caching.new_file(self._root, self._folder / name, len(content)) as file:
                    file.write(content)
                return True
        return False


def _digest(file: BinaryIO) -> str:
    return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[call-overload]
