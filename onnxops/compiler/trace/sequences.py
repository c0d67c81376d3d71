"""A traced sequence, whose items have one shape."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ...parse.graph import NEWEST, Graph, Node
from ...shapes.symbols import known_equal
from ...system.records import record
from .emitter import Opaque
from .views import View


@record(eq=False)
class Stack(Opaque):
    """A sequence whose items have one type and shape: those along the first axis of each of `parts`."""

    parts: tuple[View, ...] = ()

    def plus(self, part: View) -> Stack | None:
        for first in self.parts[:1]:
            alike = (first.dtype, first.ndim) == (part.dtype, part.ndim)
            if not (alike and all(map(known_equal, first.shape[1:], part.shape[1:]))):
                return None
        return replace(self, parts=(*self.parts, part))


def join_axes(nodes: Sequence[Node], outputs: Sequence[str]) -> dict[str, int]:
    """The sequences whose items nothing sees until they are concatenated, each with that axis. It does not matter where
    one of their items ends, so items of any length can be held as slices of length 1."""
    sources: dict[str, list[str]] = defaultdict(list)
    uses: list[tuple[str, int | None]] = [(name, None) for name in outputs]
    for node in Graph(tuple(nodes), (), ()).all_nodes():
        op, results = node.domain or node.op, [[info.name for info in body.outputs] for body in node.graphs.values()]
        if op == "Identity" or op == "SequenceInsert" and not any(node.inputs[2:]):
            links = [(node.inputs[0], node.outputs[0])]
        elif op == "If":
            links = [pair for names in results for pair in zip(names, node.outputs)]
        elif op == "Loop":
            targets = [info.name for body in node.graphs.values() for info in body.inputs[2:]], node.outputs
            links = [pair for old in (node.inputs[2:], results[0][1:]) for new in targets for pair in zip(old, new)]
        else:
            links, joins = [], op == "ConcatFromSequence" and not node.attrs.get("new_axis")
            uses += [(name, node.attrs["axis"] if joins else None) for name in itertools.chain(node.inputs, *results)]
        for old, new in links:
            sources[new].append(old)
    axes: dict[str, set[int | None]] = defaultdict(set)
    for name, axis in uses:  # it grows meanwhile
        if axis not in axes[name]:
            axes[name].add(axis)
            uses += [(source, axis) for source in sources[name]]
    return {name: axis for name, (axis, *others) in axes.items() if axis is not None and not others}


def unstacking(rows: str, sequence: str, owner: Node) -> Node:
    """The node that makes a sequence of an array's rows."""
    attrs = {"keepdims": 0}
    return Node("SplitToSequence", (rows,), (sequence,), attrs, version=NEWEST, name=owner.label, place=owner.place)
