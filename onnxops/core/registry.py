"""Which function computes a node: for each domain, op name -> {opset: function}.

An op has up to two forms. `@op` registers the one on Tensors and `@host_op` the one on numpy arrays, which
serves shape arithmetic, constant folding, strings and the types that tinygrad lacks.
"""

from __future__ import annotations

import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from ..errors import ModelError, UnsupportedError, printable
from .consts import Const, Converter, converter
from .conversions import widened
from .graph import NEWEST, WIDENED, Graph, Node, Value

OpFunction = Callable[..., Value]
_F = TypeVar("_F", bound=OpFunction)
SMALL = 64  # a shape-like value has at most this many elements
_FOR_ONE_CPU = (
    "the ops of com.microsoft.nchwc, which onnxruntime writes when it optimises a file for one CPU: load "
    "the original model instead"
)
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
_INSTEAD_OF_SEARCH = ", which generates text inside the model: export the decoder alone, and drive it with run.stream"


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

    function: OpFunction
    structural: bool = False  # takes values as they are, on the host or not, and reads no elements but `Const`s
    random: bool = False
    rereads: bool = False  # reads each element of its inputs many times
    passes_consts: bool = False  # a composite whose later inputs become another op's `Const`s
    algebra: bool = False  # also takes the values that the compiled path traces
    composite: bool = False  # takes a `Builder` before its inputs

    @cached_property
    def signature(self) -> inspect.Signature:
        whole = inspect.signature(self.function)
        return whole.replace(parameters=list(whole.parameters.values())[self.composite :])

    @cached_property
    def _converters(self) -> list[Converter | None]:
        scope = {"Const": Const, "np": np} | getattr(inspect.unwrap(self.function), "__globals__", {})
        hints = [p.annotation for p in self.signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
        return [converter(_evaluate(hint, scope)) for hint in hints]

    def const(self, position: int) -> Converter | None:
        """The converter for an input that is needed in Python."""
        return self._converters[min(position, len(self._converters) - 1)] if self._converters else None

    def attributes(self, node: Node) -> dict[str, Any]:
        """The node's, but for a hint to the first runtimes that means nothing now."""
        return {
            key: value
            for key, value in node.attrs.items()
            if key not in ("consumed_inputs", WIDENED) or key in self.signature.parameters
        }

    def call(
        self,
        node: Node,
        args: Sequence[Value],
        read: Callable[[Value], np.ndarray],
        move: Callable[[Value], Value],
        context: Context,
        builder: object = None,
        bodies: Mapping[str, Callable[..., list[Value]]] | None = None,
        defaults: Form | None = None,
    ) -> Value:
        """Its outputs as a tuple, or NotImplemented. `read` fetches each `Const`, and `move` any other input.
        What the node leaves out comes from the signature of `defaults`, if that is given."""
        values = [
            arg
            if arg is None
            else convert(read(arg))
            if (convert := self.const(at))
            else arg
            if self.structural or at and self.passes_consts
            else move(arg)
            for at, arg in enumerate(args)
        ]
        for at in node.attrs.get(WIDENED, ()):
            values[at] = values[at] if self.const(at) or at and self.passes_consts else widened(values[at])
        while values and not node.inputs[len(values) - 1]:
            values.pop()
        keywords = self.attributes(node) | dict(bodies or {})
        if defaults:
            bound = defaults.signature.bind_partial(*values, **keywords)
            bound.apply_defaults()
            values, keywords = list(bound.args), bound.kwargs
        if "ctx" in self.signature.parameters:
            keywords["ctx"] = context
        result = self.function(*[builder] * self.composite, *values, **keywords)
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

    @property
    def random(self) -> bool:
        return any(form.random for form in (self.tensor, self.host) if form)


Table = dict[tuple[str, str], dict[int, Form]]
TENSOR_FORMS: Table = defaultdict(dict)
HOST_FORMS: Table = defaultdict(dict)
GAPS: dict[tuple[str, str], Mapping[str, Callable[[Node], object]]] = {}


def _registrar(
    table: Table, names: Sequence[str], since: int, domain: str, traits: Mapping[str, Any]
) -> Callable[[_F], _F]:
    def register(function: _F) -> _F:
        for name in names:
            assert since not in table[domain, name], f"{name} since {since} is registered twice"
            table[domain, name][since] = Form(function, **traits)
        return function

    return register


def op(*names: str, since: int = 1, domain: str = "", **traits: bool) -> Callable[[_F], _F]:
    """Registers an op on Tensors. It returns a value, a tuple of them, or NotImplemented to use its host form."""
    return _registrar(TENSOR_FORMS, names, since, domain, traits)


def host_op(*names: str, since: int = 1, domain: str = "", **traits: bool) -> Callable[[_F], _F]:
    """Registers an op on numpy arrays. It never writes to its inputs."""
    return _registrar(HOST_FORMS, names, since, domain, traits)


def both(*names: str, since: int = 1, domain: str = "", **traits: bool) -> Callable[[_F], _F]:
    """Registers one function as an op's Tensor form and its host form."""
    return lambda function: op(*names, since=since, domain=domain, **traits)(
        host_op(*names, since=since, domain=domain, **traits)(function)
    )


algebra = partial(both, algebra=True)  # written with ops/lib's primitives and shape methods, it serves every path
composite = partial(both, composite=True)  # written as other ops, whose kernels it then gets


def lacks(name: str, domain: str, **features: Callable[[Node], object]) -> None:
    """Registers what an op of ours cannot do. Each function tells whether a node uses that feature."""
    GAPS[domain, name] = features


class Operators:
    """The ops of one model: those registered so far, under the user's own."""

    def __init__(self, custom: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self._custom: dict[tuple[str, str], Op] = {}
        self._found: dict[tuple[str, str, int], Op | None] = {}
        self._shape_like: weakref.WeakKeyDictionary[Graph, frozenset[str]] = weakref.WeakKeyDictionary()
        for key, function in (custom or {}).items():
            domain, colon, name = key.rpartition(":")
            scope = "*" if not colon else "" if domain == "ai.onnx" else domain
            self._custom[scope, name] = Op(Form(function), None, custom=True)

    def find(self, domain: str, name: str, version: int) -> Op | None:
        """The newest forms at or below `version`."""
        if (domain, name, version) not in self._found:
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
                advice = _INSTEAD_OF_SEARCH if node.domain == "com.microsoft" and node.op in _SEARCHES else ""
                problems.append(_FOR_ONE_CPU if node.domain == "com.microsoft.nchwc" else title + advice)
                continue
            gaps = {} if self[node].custom else GAPS.get((node.domain, node.op), {})
            problems += [f"this {feature} of {title}" for feature, uses in gaps.items() if uses(node)]
            form = self[node].main
            if all(p.kind != p.VAR_KEYWORD for p in form.signature.parameters.values()):
                known = form.signature.parameters.keys() - {"ctx"}
                problems += [f"attribute '{key}' of {title}" for key in form.attributes(node) if key not in known]
        return [printable(problem) for problem in dict.fromkeys(problems)]

    def bind(self, graph: Graph) -> None:
        """Checks that every node has a function, and fits its signature."""
        if problems := self.missing(graph):
            raise UnsupportedError("the model needs what onnxops lacks: " + "; ".join(problems))
        checked = set()
        for node in graph.all_nodes():
            form = self[node].main
            count = max((i + 1 for i, name in enumerate(node.inputs) if name), default=0)
            keywords = (*form.attributes(node), *({"ctx"} & form.signature.parameters.keys()))
            if (form, count, keywords) not in checked:
                checked.add((form, count, keywords))
                try:
                    form.signature.bind(*range(count), **dict.fromkeys(keywords))
                except TypeError as error:
                    raise ModelError(f"{node} has the wrong inputs or attributes: {error}") from None

    def shape_like(self, graph: Graph) -> frozenset[str]:
        """The names whose elements reach a `Const` input, directly or through ops that can run on the host."""
        if graph in self._shape_like:
            return self._shape_like[graph]
        names: set[str] = set()
        for node in reversed(list(graph.all_nodes())):
            found = self[node]
            names.update(name for position, name in enumerate(node.inputs) if found.main.const(position))
            names.update(node.inputs[1:] if found.main.passes_consts else ())
            if found.host and not names.isdisjoint(node.outputs):
                names.update(node.inputs)
            for body in node.graphs.values():  # both lists end with the values that the body hands out
                names.update(b.name for a, b in zip(node.outputs[::-1], body.outputs[::-1]) if a in names)
            names.discard("")
        return self._shape_like.setdefault(graph, frozenset(names))
