"""Which function computes a node: for each domain, op name -> {opset: function}.

An op has up to two forms. `@op` registers the one on Tensors and `@host_op` the one on numpy arrays, which
serves shape arithmetic, constant folding, strings and the types that tinygrad lacks.
"""
from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from ..errors import InputError, ModelError, UnsupportedError, printable
from ..system import forking
from .consts import Const, Converter, converter
from .graph import NEWEST, Graph, Node, Value

_F = TypeVar("_F", bound=Callable[..., Any])
SMALL = 64  # a shape-like value has at most this many elements
_FOR_ONE_CPU = ("the ops of com.microsoft.nchwc, which onnxruntime writes when it optimises a file for one CPU: load "
                "the original model instead")


@dataclass(frozen=True)
class Context:
    """What an op gets through a keyword named `ctx`."""
    node: Node
    device: str
    rng: Callable[[], np.random.Generator]  # a generator for this node, with new draws at each call
    recompute: Callable[[Mapping[str, Value], Sequence[str]], list[Value]]  # the model's values, given others


@dataclass(frozen=True, eq=False)
class Form:
    """One function for an op, and what its signature asks for."""
    function: Callable[..., Any]
    structural: bool = False  # takes values as they are, on the host or not, and reads no elements but `Const`s
    random: bool = False

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    @cached_property
    def _converters(self) -> list[Converter | None]:
        scope = {"Const": Const, "np": np} | getattr(inspect.unwrap(self.function), "__globals__", {})
        hints = [p.annotation for p in self.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        return [converter(_evaluate(hint, scope)) for hint in hints]

    def const(self, position: int) -> Converter | None:
        """The converter for an input that is needed in Python."""
        return self._converters[min(position, len(self._converters) - 1)] if self._converters else None

    def call(self, node: Node, args: Sequence[Value], extra: Mapping[str, Any]) -> Any:
        """Its outputs as a tuple, or NotImplemented. `extra` holds the subgraphs' callables and `ctx`."""
        args = list(args)
        while args and not node.inputs[len(args) - 1]:
            args.pop()
        result = self.function(*args, **{**node.attrs, **extra})
        return result if isinstance(result, tuple) or result is NotImplemented else (result,)


def _evaluate(hint: Any, scope: dict[str, Any]) -> Any:
    if not isinstance(hint, str):
        return hint
    try:
        return eval(hint, scope)  # an annotation in Python source, never text from a model
    except NameError:
        if "Const" in hint:
            raise
        return None


@dataclass(frozen=True)
class Op:
    tensor: Form | None
    host: Form | None
    custom: bool = False

    @property
    def main(self) -> Form:
        form = self.tensor or self.host
        assert form
        return form


Table = dict[tuple[str, str], dict[int, Form]]
TENSOR_FORMS: Table = defaultdict(dict)
HOST_FORMS: Table = defaultdict(dict)
GAPS: dict[tuple[str, str], Mapping[str, Callable[[Node], object]]] = {}


def _registrar(table: Table, names: Sequence[str], since: int, domain: str, **traits: bool) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for name in names:
            assert since not in table[domain, name], f"{name} since {since} is registered twice"
            table[domain, name][since] = Form(function, **traits)
        return function
    return register


def op(*names: str, since: int = 1, domain: str = "", structural: bool = False,
       random: bool = False) -> Callable[[_F], _F]:
    """Registers an op on Tensors. It returns a value, a tuple of them, or NotImplemented to use its host form."""
    return _registrar(TENSOR_FORMS, names, since, domain, structural=structural, random=random)


def host_op(*names: str, since: int = 1, domain: str = "", random: bool = False) -> Callable[[_F], _F]:
    """Registers an op on numpy arrays. It never writes to its inputs."""
    return _registrar(HOST_FORMS, names, since, domain, random=random)


def lacks(name: str, domain: str, **features: Callable[[Node], object]) -> None:
    """Registers what an op of ours cannot do. Each function tells whether a node uses that feature."""
    GAPS[domain, name] = features


class Operators:
    """The ops of one model: ours, under the user's own."""

    def __init__(self, custom: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self._custom: dict[tuple[str, str], Op] = {}
        self._found: dict[tuple[str, str, int], Op | None] = {}
        for key, function in (custom or {}).items():
            if not isinstance(key, str) or not callable(function):
                raise InputError(f"ops maps 'Name' or 'domain:Name' to a function, got {key!r}: {function!r}")
            domain, colon, name = key.rpartition(":")
            scope = "*" if not colon else "" if domain == "ai.onnx" else domain
            self._custom[scope, name] = Op(Form(function), None, custom=True)

    def find(self, domain: str, name: str, version: int) -> Op | None:
        """The newest forms at or below `version`."""
        if (domain, name, version) not in self._found:
            forking.imported("ops")  # importing them registers them; a warm start may never need to
            tables = [table.get((domain, name), {}) for table in (TENSOR_FORMS, HOST_FORMS)]
            tensor, host = (t.get(max((since for since in t if since <= version), default=-1)) for t in tables)
            custom = version != NEWEST and (self._custom.get((domain, name)) or self._custom.get(("*", name)))
            self._found[domain, name, version] = custom or (Op(tensor, host) if tensor or host else None)
        return self._found[domain, name, version]

    def __getitem__(self, node: Node) -> Op:
        found = self.find(node.domain, node.op, node.version)
        assert found, f"{node} was not bound"
        return found

    def missing(self, graph: Graph) -> list[str]:
        """The ops and attributes in `graph` that nothing here handles."""
        problems = []
        for node in graph.all_nodes():
            title = f"{node.domain + ':' if node.domain else ''}{node.op} (opset {node.version})"
            if not self.find(node.domain, node.op, node.version):
                problems.append(_FOR_ONE_CPU if node.domain == "com.microsoft.nchwc" else title)
                continue
            gaps = {} if self[node].custom else GAPS.get((node.domain, node.op), {})
            problems += [f"this {feature} of {title}" for feature, uses in gaps.items() if uses(node)]
            if all(p.kind != p.VAR_KEYWORD for p in self[node].main.parameters.values()):
                known = self[node].main.parameters.keys() - {"ctx"}
                problems += [f"attribute '{key}' of {title}" for key in node.attrs if key not in known]
        return [printable(problem) for problem in dict.fromkeys(problems)]

    def bind(self, graph: Graph) -> None:
        """Checks that every node has a function, and fits its signature."""
        if problems := self.missing(graph):
            raise UnsupportedError("the model needs what onnxops lacks: " + "; ".join(problems))
        checked = set()
        for node in graph.all_nodes():
            form = self[node].main
            count = max((i + 1 for i, name in enumerate(node.inputs) if name), default=0)
            keywords = (*node.attrs, *({"ctx"} & form.parameters.keys()))
            if (form, count, keywords) not in checked:
                checked.add((form, count, keywords))
                try:
                    inspect.signature(form.function).bind(*range(count), **dict.fromkeys(keywords))
                except TypeError as error:
                    raise ModelError(f"{node} has the wrong inputs or attributes: {error}") from None

    def shape_like(self, graph: Graph) -> frozenset[str]:
        """The names whose elements reach a `Const` input, directly or through ops that can run on the host."""
        names: set[str] = set()
        for node in reversed(list(graph.all_nodes())):
            found = self[node]
            names.update(name for position, name in enumerate(node.inputs) if found.main.const(position))
            if found.host and not names.isdisjoint(node.outputs):
                names.update(node.inputs)
            for body in node.graphs.values():  # both lists end with the values that the body hands out
                names.update(b.name for a, b in zip(node.outputs[::-1], body.outputs[::-1]) if a in names)
            names.discard("")
        return frozenset(names)
