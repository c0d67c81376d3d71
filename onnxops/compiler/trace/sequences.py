"""Traced values that are not one view: a sequence of items of one shape, and a loop's growing scan outputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...parse.graph import NEWEST, Node
from ...shapes.symbols import known_equal
from .emitter import Opaque
from .views import View


@dataclass(frozen=True, eq=False)
class Stack(Opaque):
    """A sequence whose items have one type and shape: those along the first axis of each of `parts`."""

    parts: tuple[View, ...] = ()
    after: object = None  # in a loop's body, this stands for the items before them, which cannot be read
    latest: View | None = None  # but for the last of them, if the loop carries it

    def plus(self, part: View) -> Stack | None:
        for first in self.parts[:1]:
            alike = (first.dtype, first.ndim) == (part.dtype, part.ndim)
            if not (alike and all(map(known_equal, first.shape[1:], part.shape[1:]))):
                return None
        return replace(self, parts=(*self.parts, part))


@dataclass(frozen=True)
class Later:
    """A node's output that the next stage gets, or makes with `nodes`."""

    nodes: tuple[Node, ...] = ()


@dataclass(frozen=True)
class TracedPiles:
    """As the plan's `Piles`. Each view holds what one trip adds."""

    name: str
    counter: View
    views: dict[str, View]
    empty: dict[str, np.ndarray]


def unstacking(rows: str, sequence: str, owner: Node) -> Node:
    """The node that makes a sequence of an array's rows."""
    attrs = {"keepdims": 0}
    return Node("SplitToSequence", (rows,), (sequence,), attrs, version=NEWEST, name=owner.label, place=owner.place)
