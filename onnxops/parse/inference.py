"""The types of values, by ONNX's inference. Few function bodies and loops depend on them, so it runs once one asks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from .graph import Graph, Node, ValueInfo
from .protos import AttributeProto, TensorProto, TypeProto
from .schemas import as_proto, find_schema, newest_installed, refusals
from .values import read_type

Shapes = Mapping[str, tuple[int, ...]]
_SMALL = 64  # elements; a larger constant is no shape or list of axes


class Types:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        self.known: dict[str, TypeProto] = {}  # the declared types, refined by inference
        self._weights = weights
        self._literals: dict[str, object] = {}  # the values of Constant nodes
        self._attributes: dict[Node, Mapping[str, AttributeProto]] = {}
        self._pending: list[Node] = []

    def add(self, node: Node, attributes: Mapping[str, AttributeProto]) -> Node:
        """Takes the next node, after those of its subgraphs."""
        if not node.domain and node.op == "Constant":
            self._literals.update(zip(node.outputs, node.attrs.values()))
        self._attributes[node] = attributes
        self._pending.append(node)
        return node

    def with_scan_outputs(self, graph: Graph, shapes: Callable[[], Shapes]) -> Graph:
        """After zero iterations, only its declared type gives a scan output a dtype and a shape, so this fills those
        in. onnx, whose import is slow, is asked only for what `shapes` leaves open."""
        nodes = []
        for node in graph.nodes:
            bodies = {key: self.with_scan_outputs(body, shapes) for key, body in node.graphs.items()}
            if not node.domain and node.op in ("Loop", "Scan") and "body" in bodies:
                bodies["body"] = replace(bodies["body"], outputs=self._body_outputs(node, shapes))
            nodes.append(replace(node, attrs={**node.attrs, **bodies}) if bodies else node)
        return replace(graph, nodes=tuple(nodes))

    def of_inputs(self, node: Node) -> list[TypeProto]:
        self._infer(self._pending)
        self._pending.clear()
        return [self.known.get(name, TypeProto()) for name in node.inputs]

    def _infer(self, nodes: Iterable[Node]) -> None:
        from onnx import helper, numpy_helper, shape_inference

        for node in nodes:
            version = min(node.version, newest_installed(node.domain, node.version))
            schema = find_schema(node.domain, node.op, version)
            if node not in self._attributes or not schema or not all(n in self.known for n in node.inputs if n):
                continue
            values = {name: self._weights.get(name, self._literals.get(name)) for name in node.inputs}
            with suppress(*refusals()):
                inferred = shape_inference.infer_node_outputs(
                    schema,
                    as_proto(node, self._attributes[node]),
                    {name: self.known[name] for name in node.reads if name in self.known},
                    {
                        name: numpy_helper.from_array(array)
                        for name, value in values.items()
                        if (array := np.asarray(value)).size <= _SMALL and array.dtype.kind in "if"
                    },
                    opset_imports=[helper.make_opsetid(node.domain, version)],
                )
                for name, kind in inferred.items():
                    if name and kind.ByteSize():
                        self.known[name] = _filled(kind, self.known.get(name, TypeProto()))

    def _body_outputs(self, loop: Node, shapes: Callable[[], Shapes]) -> tuple[ValueInfo, ...]:
        body, scanned = loop.graphs["body"], loop.attrs.get("num_scan_inputs", 0)
        carried = max(len(body.inputs) - (scanned if loop.op == "Scan" else 1), 0)
        state, rows = body.outputs[:carried], body.outputs[carried:]
        shaped = [info if _is_static(info) else replace(info, shape=shapes().get(info.name)) for info in rows]
        if all(map(_is_static, shaped)):
            return *state, *shaped
        for info, passed in zip(body.inputs, _passed_to_body(loop, self.of_inputs(loop))):
            self.known[info.name] = _filled(self.known.get(info.name, TypeProto()), passed)
        self._infer(body.all_nodes())
        return *state, *map(self._inferred, rows)

    def _inferred(self, info: ValueInfo) -> ValueInfo:
        return info if _is_static(info) or info.name not in self.known else read_type(info.name, self.known[info.name])


def tensor_type(code: int, shape: Iterable[int] | None = None) -> TypeProto:
    dims = None if shape is None else {"dim": [{"dim_value": size} for size in shape]}
    return TypeProto(tensor_type={"elem_type": code, "shape": dims})


def _is_static(info: ValueInfo) -> bool:
    return info.dtype is not None and info.shape is not None and all(isinstance(size, int) for size in info.shape)


def _filled(kind: TypeProto, other: TypeProto) -> TypeProto:
    """`kind`, with what it leaves open of a tensor taken from `other`."""
    if not other.HasField("tensor_type") or kind.WhichOneof("value") not in (None, "tensor_type"):
        return kind
    result = TypeProto(tensor_type=kind.tensor_type)
    own, spare = result.tensor_type, other.tensor_type
    own.elem_type = own.elem_type or spare.elem_type
    if spare.HasField("shape") and not own.HasField("shape"):
        own.shape.CopyFrom(spare.shape)
    elif len(own.shape.dim) == len(spare.shape.dim):
        for dim, known in zip(own.shape.dim, spare.shape.dim):
            if dim.dim_value <= 0 < known.dim_value:
                dim.CopyFrom(known)
    return result


def _passed_to_body(node: Node, given: list[TypeProto]) -> list[TypeProto]:
    """What the types of a loop's inputs say of its body's."""
    if node.op == "Loop":  # its state may change shape
        codes = [TensorProto.INT64, TensorProto.BOOL, *(kind.tensor_type.elem_type for kind in given[2:])]
        return [tensor_type(code) if code else TypeProto() for code in codes]
    batched = node.version < 9
    passed = [TypeProto.FromString(kind.SerializeToString()) for kind in given[batched:]]
    scanned = passed[len(passed) - node.attrs.get("num_scan_inputs", 0) :]
    dropped = [(kind, 0) for kind in passed if batched]
    for kind, axis in (*dropped, *zip(scanned, node.attrs.get("scan_input_axes") or [0] * len(scanned))):
        if -len(dims := kind.tensor_type.shape.dim) <= axis < len(dims):
            del dims[axis]
    return passed
