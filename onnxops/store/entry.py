"""What the cache keeps of a compiled model: its plans, its packed constants and its machine code."""

from __future__ import annotations

from collections.abc import Iterable

from ..parse.graph import Value
from ..runtime.engine import Engine
from ..runtime.shared import Shared
from ..system import caching, forking
from ..system.paging import return_free_memory
from . import folder
from .cache import Parsed
from .container import MAPPED
from .identity import name_of
from .pages import drop_pages

_MANY_NODES, _MANY_BYTES = 100, 1 << 20  # either takes some milliseconds to write


class Entry:
    """The compiled form of one model under one set of options. Its constants are those of the original weights."""

    def __init__(self, parsed: Parsed, shared: Shared, changes: tuple[str, ...] = ()) -> None:
        self.parsed, self._root = parsed, parsed.root
        self._options = shared.precision, shared.target, shared.target.key, changes
        self._packs: list[str] = []  # files of constants; none is ever rewritten, so a new plan adds only its own
        self._writing = forking.Lock()
        self.constants: dict[str, Value] = {}
        if parsed.key and (stored := folder.read(self._root, self._name("code"))):
            code, binaries, packs = stored
            for name in packs:
                if pack := folder.read(self._root, name):
                    self._packs.append(name)
                    self.constants |= pack
            if self._packs == packs:  # otherwise the model compiles again, which writes the missing constants
                shared.code = code
            dict.update(shared.binaries, binaries)  # type: ignore[arg-type]

    def _name(self, kind: str, *parts: object) -> str:
        return f"{name_of(self.parsed.key, self._options, parts)}.{kind}"

    def store(self, engine: Engine) -> None:
        """Called after each compile under the original weights. Large files are written in the background."""
        with engine.shared.lock:
            bulk = _size(self._unstored(engine).values()) + self.parsed.unstored_bytes
        if bulk >= _MANY_BYTES or len(engine.shared.definition.graph.nodes) >= _MANY_NODES or folder.writes.busy:
            folder.writes.add(lambda: self._store(engine))
        else:
            self._store(engine)

    def _unstored(self, engine: Engine) -> dict[str, Value]:
        """The constants that the plans use, and that no pack has yet."""
        values = engine.constants.values.copy()  # other threads may change it
        return {
            key: values[key] for key in sorted(engine.shared.code.constants() - self.constants.keys()) if key in values
        }

    def _store(self, engine: Engine) -> None:
        shared, weights = engine.shared, engine.weights
        with self._writing:
            swapped = self.parsed.store()
            with shared.lock:
                pack = self._unstored(engine)
            if not self.parsed.key or (mapped := self._store_pack(pack)) is None:
                return
            del pack
            with shared.lock:
                if swapped or mapped:  # the copies in memory can go
                    engine.replace_constants(mapped)
                folder.write(self._root, self._name("code"), (shared.code, dict(shared.binaries), self._packs))
        drop_pages(weights)  # packing has read them, and most will not be read again
        if swapped or mapped:
            return_free_memory()
        if (
            size := _size([*weights.values(), *self.constants.values()])
        ) > caching.limit():  # its own files evict each other
            caching.warn(self._root, f"this model takes {size:,} bytes, which is over ONNXOPS_CACHE_MB")

    def _store_pack(self, pack: dict[str, Value]) -> dict[str, Value] | None:
        """Writes the constants. Returns their mapped copies if they are large, else {}; or None if the write failed."""
        if not pack:
            return {}
        if not (size := folder.write(self._root, name := self._name("pack", *pack), pack)):
            return None
        mapped = size >= MAPPED and folder.read(self._root, name) or {}
        self._packs.append(name)
        self.constants = self.constants | (mapped or pack)
        return mapped


def _size(values: Iterable[Value]) -> int:
    return sum(getattr(value, "nbytes", 0) for value in values)
