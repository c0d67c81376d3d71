"""Puts a graph's nodes in running order."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from ..errors import ModelError, printable
from .protos import GraphProto, NodeProto
from .values import text


def initializer_names(graph: GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [sparse.values.name for sparse in graph.sparse_initializer]


def defined_names(graph: GraphProto) -> set[str]:
    return {
        *(info.name for info in graph.input),
        *initializer_names(graph),
        *(name for node in graph.node for name in node.output),
    }


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node comes after those that it reads from, and otherwise as early as the file has it."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = [[producers[name] for name in _reads(node) if name in producers] for node in nodes]
    if all(source < index for index, read in enumerate(sources) for source in read):
        return nodes
    sorter = TopologicalSorter(dict(enumerate(sources)))
    try:
        sorter.prepare()
    except CycleError as error:
        node = nodes[min(error.args[1])]
        name, op = text(next(filter(None, node.output))), text(node.op_type)
        raise ModelError(printable(f"the graph has a cycle through '{name}', the output of a {op}")) from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for index in sorter.get_ready():
            heapq.heappush(ready, index)
        earliest = heapq.heappop(ready)
        ordered.append(nodes[earliest])
        sorter.done(earliest)
    return ordered


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        read = {name for inner in graph.node for name in _reads(inner)} | {info.name for info in graph.output}
        yield from read - defined_names(graph)
