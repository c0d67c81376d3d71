"""Tables that an op builds from its attributes, kept for as long as the node lives."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from ...parse.graph import Node

_T = TypeVar("_T")
_TABLES: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()


def once(node: Node, build: Callable[[], _T]) -> _T:
    if node not in _TABLES:
        _TABLES[node] = build()
    return _TABLES[node]
