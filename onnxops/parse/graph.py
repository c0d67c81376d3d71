"""A model as plain frozen data.

Parsing leaves it regular: nodes are in running order, functions are inlined, every value's name is unique
across all subgraphs, and all initializers stand in one table.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import NodeError, printable
from ..system.records import record

# What flows along an edge: a Tensor, a numpy array, a list (sequence), a dict (map) or None (empty optional).
Value = Any
NEWEST = 1 << 30  # the opset of nodes that onnxops adds; a user's op never replaces one
WIDENED = "\0widened"  # an attribute from precision/halves.py: the positions of the inputs that a node reads in float32


@dataclass(frozen=True)
class ValueInfo:
    """A declared type. For a sequence, `dtype` and `shape` describe its elements; for a map, its values."""

    name: str
    dtype: np.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None
    kind: str = "tensor"  # or "sequence", "map"
    optional: bool = False
    notation: str = ""  # the whole type as ONNX writes it, such as "seq(map(int64,tensor(float)))"

    def __str__(self) -> str:
        dims = "..." if self.shape is None else ", ".join("?" if d is None else printable(d) for d in self.shape)
        text = f"{'?' if self.dtype is None else type_name(self.dtype)}[{dims}]"
        layers = re.findall(r"seq\(|map\((\w+),", self.notation)  # the key's type for a map, and "" for a sequence
        if layers and layers[-1] and not self.shape:  # a map holds single values
            text = text.partition("[")[0]
        text = "".join(f"map from {key} to " if key else "sequence of " for key in layers) + text
        return f"optional {text}" if self.optional else text


@record(eq=False)
class Node:
    """One op. An omitted input or output is "". Attributes are int, float, str, arrays, Graphs or lists of them."""

    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ""
    version: int = 1  # the opset imported for `domain`
    name: str = ""
    place: str = ""  # the subgraphs and functions around it, for messages
    fused: tuple[str, ...] = ()  # labels of the model's nodes that a rewrite merged into this one

    @cached_property
    def graphs(self) -> dict[str, Graph]:
        return {key: value for key, value in self.attrs.items() if isinstance(value, Graph)}

    @cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and the outer values that its subgraphs use."""
        names = [*self.inputs, *(name for graph in self.graphs.values() for name in graph.captured)]
        return tuple(dict.fromkeys(filter(None, names)))

    @property
    def label(self) -> str:
        """Its name or, as names are optional, its first output's."""
        return self.name or next(filter(None, self.outputs), self.op)

    def __str__(self) -> str:
        return printable(f"node '{self.label}' ({self.op})" + (f" in {self.place}" if self.place else ""))

    def check_results(self, results: Sequence[Value]) -> None:
        if any(self.outputs[len(results) :]):
            raise ValueError(f"it gives {len(results)} outputs, and the node asks for {len(self.outputs)}")
        for result in results:
            getattr(result, "shape", None)  # tinygrad checks a broadcast only when it is asked for the shape

    def error(self, inputs: Sequence[Value], cause: object) -> NodeError:
        reason = printable(cause) or type(cause).__name__
        return NodeError(f"{self} failed on inputs ({', '.join(map(describe, inputs))}): {reason}")


@record(eq=False)
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[ValueInfo, ...]
    outputs: tuple[ValueInfo, ...]

    @cached_property
    def captured(self) -> tuple[str, ...]:
        """The names it reads but does not define: initializers and outer values."""
        defined = {info.name for info in self.inputs} | {name for node in self.nodes for name in node.outputs}
        return tuple(name for name in self.last_use if name not in defined)

    @cached_property
    def last_use(self) -> dict[str, int]:
        """The index of the last node to read each name. Outputs outlive every node."""
        last = {name: index for index, node in enumerate(self.nodes) for name in node.reads}
        return last | {info.name: len(self.nodes) for info in self.outputs}

    def all_nodes(self) -> Iterator[Node]:
        """Its nodes and those of its subgraphs, each subgraph before the node that holds it."""
        for node in self.nodes:
            for graph in node.graphs.values():
                yield from graph.all_nodes()
            yield node

    def select(self, outputs: Sequence[str], given: Collection[str] = ()) -> Graph:
        """The part that computes `outputs`, where the values in `given` need no computing."""
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if any(name in needed and name not in given for name in node.outputs):
                kept.append(node)
                needed.update(node.reads)
        declared = {info.name: info for info in self.outputs}
        return replace(self, nodes=tuple(kept[::-1]), outputs=tuple(declared.get(n, ValueInfo(n)) for n in outputs))


@record(eq=False)
class Definition:
    """All that a model file says."""

    graph: Graph  # its inputs leave out initializers
    weights: Mapping[str, np.ndarray]  # every initializer, read-only
    overridable: tuple[ValueInfo, ...] = ()  # initializers that are also inputs
    opsets: Mapping[str, int] = field(default_factory=dict)
    # ir_version, producer_name, producer_version, domain, model_version, description, graph_name,
    # graph_description, the model's own key-value pairs under "properties", and its serialised "functions" if the
    # user's ops kept any from being inlined
    metadata: Mapping[str, Any] = field(default_factory=dict)
    original: Graph | None = None  # the file's graph, if an option of `load` has rewritten `graph`


def has_odd_bools(array: np.ndarray) -> bool:
    """Whether a True is stored as more than 1, as in Pillow's 1-bit images. Kernels count on 0 or 1."""
    return bool(np.asarray(array).view(np.uint8).max(initial=0) > 1)


def detached(value: Value) -> Value:
    """An equal value that shares no array with this one."""
    if isinstance(value, list):
        return [detached(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value


def describe(value: Value) -> str:
    """A value's type and shape, such as `float32[2, 3]`."""
    if isinstance(value, list | dict):
        return f"{'sequence' if isinstance(value, list) else 'map'} of {len(value)}"
    if value is None:
        return "none"
    return f"{type_name(value.dtype)}{list(value.shape)}"


def type_name(dtype: Any) -> str:
    """Of any library's dtype. tinygrad names its types as C does, so its `struct` format is used."""
    name = np.dtype(dtype.fmt).name if getattr(dtype, "fmt", None) else getattr(dtype, "name", None)
    name = name or str(dtype).removeprefix("torch.")
    return {"__bf16": "bfloat16", "object": "string"}.get(name, name)


def leaves(value: Value) -> list[Value]:
    """The tensors of a sequence, or the value itself."""
    return [leaf for item in value for leaf in leaves(item)] if isinstance(value, list | tuple) else [value]
