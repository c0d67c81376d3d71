"""Puts a graph's nodes in running order."""
from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from onnx import GraphProto, NodeProto

from ...errors import ModelError, printable
from .values import text


def initializer_names(graph: GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [sparse.values.name for sparse in graph.sparse_initializer]


def defined_names(graph: GraphProto) -> set[str]:
    return {*(info.name for info in graph.input), *initializer_names(graph),
            *(name for node in graph.node for name in node.output)}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def running_order(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Each node comes after those that it reads from, and otherwise as early as the file has it."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{producers[name] for name in _reads(node) if name in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, earlier in enumerate(needs):
        for producer in earlier:
            readers[producer].append(index)
    ready, ordered = [index for index, earlier in enumerate(needs) if not earlier], []
    while ready:
        index = heapq.heappop(ready)
        ordered.append(nodes[index])
        for reader in readers[index]:
            needs[reader].remove(index)
            if not needs[reader]:
                heapq.heappush(ready, reader)
    if len(ordered) < len(nodes):
        node = nodes[_on_cycle(needs)]
        raise ModelError(printable(f"the graph has a cycle through '{text(next(filter(None, node.output)))}', "
                                   f"the output of a {text(node.op_type)}"))
    return ordered


def _reads(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for graph in subgraphs(node):
        read = {name for inner in graph.node for name in _reads(inner)} | {info.name for info in graph.output}
        yield from read - defined_names(graph)


def _on_cycle(needs: list[set[int]]) -> int:
    index, seen = next(index for index, earlier in enumerate(needs) if earlier), set()
    while index not in seen:
        seen.add(index)
        index = min(needs[index])
    return index
