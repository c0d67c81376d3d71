"""Removes the nodes that do nothing, that repeat an earlier one, or whose results nothing reads."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.graph import Graph, Node
from ...registry import SMALL
from .facts import Facts


def map_subgraphs(node: Node, change: Callable[[Graph], Graph]) -> Node:
    if not node.graphs:
        return node
    return replace(node, attrs={**node.attrs, **{key: change(body) for key, body in node.graphs.items()}})


def drop_dead(graph: Graph) -> Graph:
    nodes = tuple(map_subgraphs(node, drop_dead) for node in graph.nodes)
    return replace(graph, nodes=replace(graph, nodes=nodes).select([info.name for info in graph.outputs]).nodes)


def simplify(model: Graph, facts: Facts) -> Graph:
    """Makes every reader use the first name of a value, and tells `facts` of the nodes that stay."""
    same: dict[str, str] = {}

    def visit(graph: Graph) -> Graph:
        results = {info.name for info in graph.outputs}
        seen: dict[Hashable, Node] = {}
        kept = []
        for node in graph.nodes:
            node = map_subgraphs(node, visit)
            if not same.keys().isdisjoint(node.inputs):
                node = replace(node, inputs=tuple(same.get(name, name) for name in node.inputs))
            if _copies_input(node, facts):
                earlier = node.inputs[:1]
            elif node.graphs or not facts.is_ours(node) or facts.operators[node].random:
                earlier = ()
            else:
                first = seen.setdefault(_computation(node), node)
                earlier = () if first is node else first.outputs
            if earlier and results.isdisjoint(node.outputs):
                same.update((name, source) for name, source in zip(node.outputs, earlier) if name)
                if not any(node.outputs[len(earlier) :]):
                    continue
            facts.learn(node)
            kept.append(node)
        outputs = tuple(replace(info, name=same.get(info.name, info.name)) for info in graph.outputs)
        return replace(graph, nodes=tuple(kept), outputs=outputs)

    return visit(model)


def _copies_input(node: Node, facts: Facts) -> bool:
    """Whether the node's first output is its first input."""
    if node.op not in ("Identity", "Cast", "Dropout") or not facts.is_standard(node):
        return False
    if node.op == "Cast":
        source = facts.dtypes.get(node.inputs[0])
        return source in dtypes.NATIVE and dtypes.BY_CODE.get(node.attrs["to"], dtypes.STRING) == source
    if node.op == "Dropout" and any(node.inputs[2:]):
        if (training := facts.array(node.inputs[2])) is None or training.any():
            return False
        facts.assumed.add(facts.keys[node.inputs[2]])
    return node.op == "Identity" or node.version >= 7 or bool(node.attrs.get("is_test"))


def _computation(node: Node) -> Hashable:
    attrs = tuple((key, _exactly(node.attrs[key])) for key in sorted(node.attrs))
    return node.domain, node.op, node.version, node.inputs, attrs, tuple(map(bool, node.outputs))


def _exactly(value: Any) -> Hashable:
    """A key that tells 0.0 from -0.0, and that does not read a large attribute."""
    if isinstance(value, np.ndarray):
        return (value.dtype, value.shape, value.tobytes()) if value.size <= SMALL else id(value)
    if isinstance(value, list | tuple):
        return tuple(map(_exactly, value)) if len(value) <= SMALL else id(value)
    return repr(value) if isinstance(value, float) else value
