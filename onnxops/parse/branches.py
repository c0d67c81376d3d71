"""Replaces an If by the branch that it is known to take."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from .graph import NEWEST, Graph, Node


def inlined(node: Node, branch: Graph) -> tuple[Node, ...]:
    """The branch's nodes, and then one for each output that gives it the name that others read."""
    links = (
        Node("Identity", (info.name,), (name,), version=NEWEST, name=node.label, place=node.place)
        for info, name in zip(branch.outputs, node.outputs)
        if name
    )
    return *branch.nodes, *links


def entering(graph: Graph, names: Collection[str]) -> Graph:
    """`graph` with the branches that compute any of these values in place of their Ifs."""
    wanted, nodes = set(names), list[Node]()
    for node in graph.nodes:
        branches = node.graphs.values() if node.op == "If" else ()
        taken = [branch for branch in branches if any(wanted.intersection(inner.outputs) for inner in branch.nodes)]
        nodes += inlined(node, taken[0]) if taken else [node]
    return graph if tuple(nodes) == graph.nodes else replace(graph, nodes=tuple(nodes))
