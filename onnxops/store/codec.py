"""Values as JSON and blobs. Unlike unpickling, decoding calls nothing, and makes only our own dataclasses.

Every JSON object has one key, which says what it stands for. The keys of plain values are part of format version 1.
Dataclasses are stored by position, so only the release that wrote them can read them.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..parse import graph
from ..parse.dtypes import BY_NAME, name_of
from ..runtime import plan
from .container import Reader, Writer

Json = None | bool | int | float | str | Sequence["Json"] | Mapping[str, "Json"]
_CLASSES: dict[str, type] = {
    name: value
    for module in (graph, plan)
    for name, value in vars(module).items()
    if isinstance(value, type) and dataclasses.is_dataclass(value)
}
_FIELDS = {kind: [field.name for field in dataclasses.fields(kind)] for kind in _CLASSES.values()}
_SCALARS = {type(None), bool, int, float}
_LONG = 256  # a longer text is stored once; a longer list of numbers is stored as an array


def encode(writer: Writer, section: str, root: object) -> None:
    """Adds a section. Raises TypeError for what it cannot hold."""
    encoder = _Encoder(writer)
    document = [encoder.encode(root)]
    for number, value in enumerate(encoder.shared):  # it grows meanwhile; recursion would not reach a long chain's end
        document.append({"fill": [type(value).__name__, number, encoder.fields(value)]})
    writer.section(section, document)


class _Encoder:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self.shared: list[object] = []  # the objects that are compared by identity, and must keep it
        self._done: dict[str | int, tuple[object, Json]] = {}  # holding a value keeps its id from being reused

    def encode(self, value: Any) -> Json:
        kind = type(value)
        if kind in _SCALARS or kind is str and len(value) < _LONG:
            return value
        if kind is tuple or kind is frozenset or kind is set:
            return {kind.__name__: [self.encode(item) for item in value]}
        if kind is list:
            if len(value) >= _LONG and set(map(type, value)) in ({int}, {float}):
                return {"numbers": self.encode(np.array(value, type(value[0])))}
            return [self.encode(item) for item in value]
        if kind in _FIELDS and kind.__eq__ is not object.__eq__:  # type: ignore[comparison-overlap]
            return {kind.__name__: self.fields(value)}
        if isinstance(value, Mapping):
            return {"dict": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
        identity = value if kind is str else id(value)
        if identity not in self._done:
            self._done[identity] = value, self._once(value)
        return self._done[identity][1]

    def fields(self, value: object) -> list[Json]:
        return [self.encode(getattr(value, name)) for name in _FIELDS[type(value)]]

    def _once(self, value: object) -> Json:
        """The form of a value that is stored only once, however often it is met."""
        if type(value) in _FIELDS:
            self.shared.append(value)
            return {"shared": [type(value).__name__, len(self.shared) - 1]}
        if isinstance(value, np.generic):
            return {"scalar": self._once(np.array(value))}
        if isinstance(value, str):
            return {"text": self._writer.blob(value.encode(errors="surrogatepass"))}
        if isinstance(value, bytes):
            return {"bytes": self._writer.blob(value)}
        if isinstance(value, np.dtype):
            return {"dtype": _name(value)}
        if isinstance(value, np.ndarray):
            if value.dtype.hasobject:
                return {"objects": [value.shape, [self.encode(item) for item in value.flat]]}
            return {"array": [_name(value.dtype), value.shape, self._writer.blob(value)]}
        raise TypeError(f"a {type(value).__name__} cannot be stored")


def _name(dtype: np.dtype) -> str:
    if name_of(dtype) not in BY_NAME:
        raise TypeError(f"the dtype {dtype} cannot be stored")
    return name_of(dtype)


def decode(reader: Reader, section: str) -> Any:
    shared: dict[int, object] = {}

    def shell(name: str, number: int) -> object:
        """A shared object. It is made empty where it is first named, and filled at the end of the section."""
        return shared[number] if number in shared else shared.setdefault(number, object.__new__(_CLASSES[name]))

    def fill(target: object, values: list[object]) -> object:
        for name, value in zip(_FIELDS[type(target)], values):
            object.__setattr__(target, name, value)
        return target

    def objects(shape: list[int], items: list[object]) -> np.ndarray:
        array = np.fromiter(items, object, len(items))
        array.flags.writeable = False
        return array.reshape(shape)

    text = functools.cache(lambda *place: reader.blob(place).tobytes().decode(errors="surrogatepass"))
    makers: dict[str, Callable[[Any], object]] = {
        "tuple": tuple,
        "frozenset": frozenset,
        "set": set,
        "dict": dict,
        "dtype": BY_NAME.__getitem__,
        "numbers": np.ndarray.tolist,
        "scalar": lambda array: array[()],
        "text": lambda place: text(*place),
        "bytes": lambda place: reader.blob(place).tobytes(),
        "objects": lambda parts: objects(*parts),
        "array": lambda parts: reader.blob(parts[2]).view(BY_NAME[parts[0]]).reshape(parts[1]),
        "shared": lambda parts: shell(*parts),
        "fill": lambda parts: fill(shell(parts[0], parts[1]), parts[2]),
    }

    def make(pairs: list[tuple[str, Any]]) -> object:
        ((tag, content),) = pairs
        return makers[tag](content) if tag in makers else fill(object.__new__(_CLASSES[tag]), content)

    return reader.section(section, make)[0]
