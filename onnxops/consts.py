"""Values that an op needs in Python, such as a shape or an axis, and the cache that reads each only once."""

from __future__ import annotations

import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from .parse.graph import Value

_T = TypeVar("_T")
_MARK = "onnxops.Const"
# Marks an op's input as needed in Python: Const[int], Const[float], Const[bool], Const[list[int]],
# Const[list[float]] or Const[np.ndarray], each with an optional `| None`.
Const: TypeAlias = Annotated[_T, _MARK]
Converter = Callable[[np.ndarray], Any]


def converter(annotation: Any) -> Converter | None:
    """What turns an array into the value that `annotation` asks for, or None if it is not a `Const`."""
    if annotation is Const:
        return np.ndarray.tolist
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        return next(filter(None, map(converter, typing.get_args(annotation))), None)
    if _MARK not in getattr(annotation, "__metadata__", ()):
        return None
    kind = annotation.__origin__
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    if kind in (int, float, bool, str):
        return np.ndarray.item
    kind = typing.get_origin(kind) or kind
    if kind in (list, tuple):
        return lambda array: kind(array.ravel().tolist())
    return np.asarray if kind is np.ndarray else np.ndarray.tolist


class ConstCache:
    """The host copies of one call's values. Reading a Tensor runs its kernels, so it is done late and once."""

    def __init__(self, read: Callable[[Value], Value]) -> None:
        self._read = read
        self._arrays: dict[int, tuple[Value, Callable[[], np.ndarray]]] = {}  # the value keeps its id in use
        self.misses = 0

    def array(self, value: Value) -> np.ndarray:
        if isinstance(value, np.ndarray):
            return value
        if id(value) not in self._arrays:
            self.misses += 1
            array = self._read(value)
            self.remember(value, lambda: array)
        return self._arrays[id(value)][1]()

    def peek(self, value: Value) -> np.ndarray:
        """As `array`, but it keeps nothing new, since a loop reads a new value in each iteration."""
        return self.array(value) if id(value) in self._arrays else self._read(value)

    def remember(self, value: Value, source: Callable[[], np.ndarray]) -> None:
        """`source` gives the elements of `value`, with no kernel."""
        self._arrays[id(value)] = value, source

    def forget(self, value: Value) -> None:
        self._arrays.pop(id(value), None)
