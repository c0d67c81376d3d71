"""Builds a regular `Graph`: nodes in order, functions inlined, names unique, initializers in one table."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace

import numpy as np

from ..errors import ModelError, printable
from ..system import limits
from ..system.records import record
from .files import Files
from .functions import HasOp, Key, OwnFunctions, key_of, standard_body
from .graph import NEWEST, Graph, Node, ValueInfo
from .inference import Types, tensor_type
from .order import defined_names, initializer_names, running_order
from .protos import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
)
from .schemas import ATTRIBUTE_FIELDS, attribute_type, check_node, find_signature
from .tensors import read_tensor, stored_part
from .values import read_domain, read_opsets, read_type, text

Attributes = Mapping[str, tuple[AttributeProto, "Scope"]]  # each with the scope in which it was written


@record()
class Scope:
    """The surroundings of a node."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # the file's name -> ours; "" for an omitted input
    reserved: Mapping[str, str] = field(default_factory=dict)  # our names for values that are yet to be defined
    prefix: str = ""  # of the names defined in a function
    attributes: Attributes = field(default_factory=dict)  # of the function call
    calls: tuple[Key, ...] = ()  # the model's functions that are being inlined
    place: str = ""
    depth: int = 0

    def inside(self, place: str) -> Scope:
        if self.depth >= limits.MAX_DEPTH:
            raise ModelError(f"subgraphs and functions are nested deeper than the limit of {limits.MAX_DEPTH}")
        return replace(
            self,
            names=self.names.new_child(),
            reserved={},
            depth=self.depth + 1,
            place=f"{place} in {self.place}" if self.place else place,
        )

    def look_up(self, name: str, reader: object) -> str:
        try:
            return name and self.names[name]
        except KeyError:
            raise ModelError(printable(f"{reader} reads '{text(name)}', which is undefined")) from None


class GraphReader:
    def __init__(self, model: ModelProto, has_op: HasOp, files: Files, read_weights: bool) -> None:
        self.weights: dict[str, np.ndarray] = {}
        self._model, self._has_op, self._files, self._read_weights = model, has_op, files, read_weights
        self._functions = OwnFunctions(model.functions, has_op)
        self.replaced_functions = self._functions.replaced
        self.types = Types(self.weights)
        self._taken = Counter(map(text, defined_names(model.graph)))
        self._node_count = 0

    def build(self) -> tuple[Graph, tuple[ValueInfo, ...]]:
        """The main graph, and those of its inputs that have an initializer."""
        proto = self._model.graph
        opsets = ({"": 1} if self._model.ir_version < 3 else {}) | read_opsets(self._model)
        scope = Scope(opsets, reserved={name: text(name) for name in defined_names(proto)})
        stored = set(initializer_names(proto))
        overridable = tuple(read_type(text(info.name), info.type) for info in proto.input if info.name in stored)
        _check_node_count(self._functions.count_nodes(proto.node))  # refuses at once what would take long to inline
        return self._graph(proto, scope, stored), overridable

    def _graph(self, proto: GraphProto, scope: Scope, stored: set[str]) -> Graph:
        """The inputs in `stored` are left to their initializers."""
        inputs = []
        for info in proto.input:
            if info.name not in stored:
                inputs.append(read_type(self._define(info.name, scope), info.type))
                self.types.known[inputs[-1].name] = info.type
        given = set(scope.names.maps[0])
        tensors: list[TensorProto | SparseTensorProto] = [*proto.initializer, *proto.sparse_initializer]
        for local, tensor in dict(zip(initializer_names(proto), tensors)).items():  # of repeats, the last counts
            if local and local not in given:
                name = self._define(local, scope)
                is_shape = math.prod(tensor.dims) <= 16 and stored_part(tensor).data_location != TensorProto.EXTERNAL
                self.weights[name] = self._tensor(tensor, f"initializer '{name}'", not (self._read_weights or is_shape))
                self.types.known[name] = tensor_type(stored_part(tensor).data_type, tensor.dims)
        nodes = tuple(self._nodes(proto.node, scope, [*proto.value_info, *proto.output]))
        reader = f"an output of {scope.place or 'the graph'}"
        outputs = tuple(read_type(scope.look_up(info.name, reader), info.type) for info in proto.output)
        if not all(info.name for info in (*inputs, *outputs)):
            raise ModelError(printable(f"an input or {reader} has no name"))
        return Graph(nodes, tuple(inputs), outputs)

    def _define(self, local: str, scope: Scope) -> str:
        """Our name for a new value: the file's, unless another value has it."""
        if not local:
            return ""
        if local in scope.names.maps[0]:
            raise ModelError(printable(f"'{text(local)}' is defined twice in {scope.place or 'the graph'}"))
        if not (name := scope.reserved.get(local)):
            name = stem = scope.prefix + text(local)
            while name in self._taken:
                self._taken[stem] += 1
                name = f"{stem}_{self._taken[stem]}"
            self._taken[name] = 1
        scope.names[local] = name
        return name

    def _nodes(self, protos: Sequence[NodeProto], scope: Scope, declared: Iterable[ValueInfoProto]) -> Iterator[Node]:
        hints = {info.name: info.type for info in declared}
        self._node_count += len(protos)
        _check_node_count(self._node_count)
        for proto in running_order(protos):
            domain = read_domain(proto.domain)
            node = Node(
                text(proto.op_type),
                (),
                tuple(self._define(name, scope) for name in proto.output),
                {},
                domain,
                scope.opsets.get(domain, 1 if domain else 0),
                text(proto.name),
                scope.place,
            )
            if node.version < 1:
                raise ModelError(f"the model imports no opset for {node}")
            self.types.known.update((b, hints[a]) for a, b in zip(proto.output, node.outputs) if a in hints)
            node = replace(node, inputs=tuple([scope.look_up(name, node) for name in proto.input]))
            yield from self._expand(node, proto, scope)

    def _expand(self, node: Node, proto: NodeProto, scope: Scope) -> Iterable[Node]:
        """The node with its attributes, or the nodes of its function."""
        attributes = _attributes(node, proto, scope)
        protos = {key: attribute for key, (attribute, _) in attributes.items()}
        if function := self._functions.get(key := key_of(proto)):
            if key in scope.calls:
                raise ModelError(printable(f"function '{node.op}' calls itself"))
            return self._inline(node, function, attributes, replace(scope, calls=(*scope.calls, key)))
        # A user's op may have any signature.
        if not self._has_op(node.domain, node.op, 0):
            if takes := find_signature(node.domain, node.op, node.version):
                check_node(node, protos, takes)
                if len(node.inputs) > takes.max_input or len(node.outputs) > takes.max_output:
                    inputs, outputs = node.inputs[: takes.max_input], node.outputs[: takes.max_output]
                    node = replace(node, inputs=inputs, outputs=outputs)
            if not self._has_op(node.domain, node.op, node.version) and (
                body := standard_body(node, protos, self.types)
            ):
                return self._inline(node, body, attributes, scope)
        attrs = {name: self._attribute(node, name, value, home, scope) for name, (value, home) in attributes.items()}
        return [self.types.add(replace(node, attrs=attrs) if attrs else node, protos)]

    def _inline(self, call: Node, function: FunctionProto, attributes: Attributes, outer: Scope) -> Iterator[Node]:
        if any(call.inputs[len(function.input) :]) or any(call.outputs[len(function.output) :]):
            raise ModelError(f"{call} has more inputs or outputs than its function")
        arguments = dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs))
        wanted = [(formal, actual) for formal, actual in zip(function.output, call.outputs) if actual]
        scope = replace(
            outer.inside(f"function {call.op} of '{_short(call.label)}'"),
            names=ChainMap(arguments),
            reserved=dict(wanted),
            prefix=f"{_short(call.label)}/",
            attributes={},
            opsets={**outer.opsets, **read_opsets(function)},
        )
        defaults = {text(attribute.name): (attribute, scope) for attribute in function.attribute_proto}
        scope = replace(scope, attributes={**defaults, **attributes})
        yield from self._nodes(function.node, scope, function.value_info)
        for formal, actual in wanted:
            if not (name := scope.look_up(formal, f"an output of {scope.place}")):
                raise ModelError(f"{call} asks for an output that is an omitted input")
            if name != actual:  # the function hands back an input, or one value twice
                copy = Node("Identity", (name,), (actual,), version=NEWEST, place=scope.place)
                self.types.add(copy, {})
                yield copy

    def _attribute(self, node: Node, key: str, attribute: AttributeProto, home: Scope, scope: Scope) -> object:
        def convert(value: object) -> object:
            if isinstance(value, GraphProto):
                inner = replace(home, place=scope.place, depth=scope.depth)
                inner = inner.inside(f"{key} of '{_short(node.label)}'")
                # Before IR 4, every initializer had to be listed as an input.
                return self._graph(value, inner, set(initializer_names(value) if self._model.ir_version < 4 else ()))
            if isinstance(value, TensorProto | SparseTensorProto):
                skip = not self._read_weights and stored_part(value).data_location == TensorProto.EXTERNAL
                return self._tensor(value, f"attribute '{key}' of {node}", skip)
            if isinstance(value, TypeProto):
                return read_type("", value)
            return text(value) if isinstance(value, bytes) else value

        if (kind := attribute_type(attribute)) not in ATTRIBUTE_FIELDS:
            raise ModelError(printable(f"attribute '{key}' of {node} has no type that any op takes"))
        value = getattr(attribute, ATTRIBUTE_FIELDS[kind])
        if kind in (AttributeProto.INTS, AttributeProto.FLOATS):
            return list(value)
        return [convert(item) for item in value] if hasattr(value, "append") else convert(value)

    def _tensor(self, proto: TensorProto | SparseTensorProto, title: str, placeholder: bool) -> np.ndarray:
        try:
            return read_tensor(proto, self._files, placeholder)
        except (ValueError, MemoryError, ModelError) as error:
            raise ModelError(printable(f"{title}: {error}")) from None


def _attributes(node: Node, proto: NodeProto, scope: Scope) -> Attributes:
    """A reference takes the value that the function was called with. If there is none, it is as if not written."""
    found = {}
    for attribute in proto.attribute:
        if (key := text(attribute.name)) in found:
            raise ModelError(printable(f"{node} has attribute '{key}' twice"))
        if not attribute.ref_attr_name:
            found[key] = attribute, scope
        elif not scope.prefix:
            raise ModelError(printable(f"attribute '{key}' of {node} is a reference, outside any function"))
        elif passed := scope.attributes.get(text(attribute.ref_attr_name)):
            found[key] = passed
    return found


def _check_node_count(count: int) -> None:
    if count > limits.MAX_NODES:
        raise ModelError(f"with its functions inlined, the model is past the limit of {limits.MAX_NODES:,} nodes")


def _short(label: str) -> str:
    """A label is repeated in every name and place under it, so a long one would multiply."""
    return label[-100:]
