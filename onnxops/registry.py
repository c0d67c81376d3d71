"""Which function computes a node: for each domain and op name, {opset: function}.

An op is one function. Its signature says what it takes: inputs are positional, attributes are keywords, and
`Const[...]` marks an input that is needed in Python. `Literal[...]` lists the values of an attribute that we implement,
and a model with any other is refused at load.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, TypeVar, dataclass_transform, get_args, get_origin

import numpy as np

from .consts import Const, Converter, converter
from .errors import ModelError, UnsupportedError, printable
from .parse.graph import NEWEST, WIDENED, Graph, Node, Value
from .primitives.builder import Builder
from .primitives.conversions import widened
from .shapes.equations import Rule
from .system.records import record

OpFunction = Callable[..., Value]
_F = TypeVar("_F", bound=OpFunction)
SMALL = 64  # a shape-like value has at most this many elements
_FOR_ONE_CPU = (
    "the ops of com.microsoft.nchwc, which onnxruntime writes when it optimises a file for one CPU: load "
    "the original model instead"
)
_SEARCHES = ("BeamSearch", "GreedySearch", "Sampling", "WhisperBeamSearch")
_INSTEAD_OF_SEARCH = ", which generates text inside the model: export the decoder alone, and drive it with run.stream"


@record()
class Context:
    """What an op gets through a keyword named `ctx`."""

    node: Node
    draw: Callable[[Sequence[int], bool], Value]  # (shape, normal): standard normal draws, or uniform ones in [0, 1)
    # (variables, others, name): the gradients of the model's value `name`, when those values replace the model's own
    differentiate: Callable[[dict[str, Value], dict[str, Value], str], Sequence[Value]]


@dataclass_transform(kw_only_default=True, frozen_default=True, field_specifiers=(dataclasses.field,))
class Attributes:
    """Declares attributes that several functions share, as the fields of a record.

    A keyword annotated with a subclass gets all of them at once, and `**vars(attrs)` passes them on to another op.
    """

    def __init_subclass__(cls) -> None:
        record(eq=False, kw_only=True)(cls)


@record(eq=False)
class Form:
    """A function that computes an op, and what its signature asks for."""

    function: OpFunction
    structural: bool = False  # takes values as they are, of any kind, and reads no elements but `Const`s
    passes_consts: bool = False  # its later inputs become another op's `Const`s
    ints: bool = False  # also takes shapes whose elements are symbolic

    @cached_property
    def _parameters(self) -> list[inspect.Parameter]:
        return _parameters_of(self.function)

    @cached_property
    def composite(self) -> bool:
        """Whether it takes a `Builder` before its inputs, to apply other ops with."""
        return bool(self._parameters) and _is_subclass(self._parameters[0].annotation, Builder)

    @property
    def takes_ints(self) -> bool:
        return self.ints

    @cached_property
    def _groups(self) -> dict[str, Any]:
        return {p.name: p.annotation for p in self._parameters if _is_subclass(p.annotation, Attributes)}

    @cached_property
    def signature(self) -> inspect.Signature:
        """As a node sees it: with no builder, and with a keyword for each attribute."""
        parameters: list[inspect.Parameter] = []
        for p in self._parameters[self.composite :]:
            parameters += _parameters_of(self._groups[p.name]) if p.name in self._groups else [p]
        return inspect.Signature(parameters)

    @cached_property
    def _converters(self) -> list[Converter | None]:
        return [converter(p.annotation) for p in self.signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]

    def const(self, position: int) -> Converter | None:
        """The converter for an input that is needed in Python."""
        return self._converters[min(position, len(self._converters) - 1)] if self._converters else None

    def attributes(self, node: Node) -> dict[str, Any]:
        """The node's, but for `consumed_inputs`, a hint to the first runtimes that means nothing now."""
        return {
            key: value
            for key, value in node.attrs.items()
            if key not in ("consumed_inputs", WIDENED) or key in self.signature.parameters
        }

    def inputs(
        self, node: Node, args: Sequence[Value], read: Callable[[Value], np.ndarray], move: Callable[[Value], Value]
    ) -> list[Value]:
        """As the function takes them: `read` fetches each `Const`, and `move` any other input."""
        values, wide = [], node.attrs.get(WIDENED, ())
        for position, arg in enumerate(args):
            if arg is not None and (convert := self.const(position)):
                arg = convert(read(arg))
            elif arg is not None and not (position and self.passes_consts):
                arg = arg if self.structural else move(arg)
                arg = widened(arg) if position in wide else arg
            values.append(arg)
        while values and not node.inputs[len(values) - 1]:
            values.pop()
        return values

    def bind(
        self, op: Op, builder: Builder | None, inputs: Sequence[Value], attributes: Mapping[str, Any], context: Context
    ) -> Callable[..., Value]:
        """The function with all its arguments. A form of `op` gets the defaults of the op's own function."""
        keywords = dict(attributes)
        if self is not op:
            inputs, keywords = op.with_defaults(inputs, keywords)
        for name, group in self._groups.items():
            given = [field.name for field in dataclasses.fields(group) if field.name in keywords]
            keywords[name] = group(**{key: keywords.pop(key) for key in given})
        if "ctx" in self.signature.parameters:
            keywords["ctx"] = context
        return functools.partial(self.function, *[builder] * self.composite, *inputs, **keywords)


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Of a function or a dataclass, with their annotations evaluated."""
    source = function.__init__ if _is_subclass(function, Attributes) else inspect.unwrap(function)  # type: ignore[misc]
    scope = {"Const": Const, "np": np} | getattr(source, "__globals__", {})
    return [
        p.replace(annotation=_evaluate(p.annotation, scope)) for p in inspect.signature(function).parameters.values()
    ]


def _is_subclass(hint: object, base: type) -> bool:
    return isinstance(hint, type) and issubclass(hint, base)


def _evaluate(hint: Any, scope: dict[str, Any]) -> Any:
    if not isinstance(hint, str):
        return hint
    try:
        return eval(hint, scope)  # an annotation in Python source, never text from a model
    except Exception:  # such as a name that is imported only for type checkers
        if "Const" in hint:
            raise
        return None


@record(eq=False)
class Op(Form):
    """An op's own function, and where it can run."""

    symbolic: bool = True  # its sizes may be symbols; if not, compiling it takes a lowering, or kernels for each shape
    host_only: bool = False  # it is written with numpy, and not with the primitives
    reads_values: bool = False  # its sizes depend on its inputs' elements, so it leaves the host only for gradients
    on_arrays: bool = True  # it computes its results' elements, and can do so in numpy
    random: bool = False
    reruns: bool = False  # it computes other nodes of the model again
    repeats: bool = False  # it runs its body again for as long as the body's first output is true
    rereads: bool = False  # it reads each element of its inputs many times
    custom: bool = False  # it is from `load(ops=...)`
    view: bool = False  # it only changes strides, so compiled it launches no kernel
    shape: Rule | None = None  # its outputs' shapes, and what it demands of its inputs': see shapes/rules.py
    # For each output, the input whose type it has, or None if it is never half precision. The last entry repeats.
    typed_like: tuple[int | None, ...] = (0,)
    # In a half-precision graph, it reads its inputs "widened" to float32; or they are only "moved", so that 16 bits
    # stay so; or it takes "any" float type; or it needs the "exact" declared one. See precision/halves.py.
    halves: Literal["widened", "moved", "any", "exact"] = "widened"
    flat_from: int | None = None  # the true gradient of its inputs is zero, from this position on
    lacks: Mapping[str, Callable[[Node], object]] = dataclasses.field(default_factory=dict)  # see `gaps`

    @property
    def takes_ints(self) -> bool:
        return self.symbolic and not self.composite

    @cached_property
    def gaps(self) -> Mapping[str, Callable[[Node], object]]:
        """The features that we do not implement, each with a test of whether a node uses it."""

        def has_other_value(name: str, covered: Sequence[object], node: Node) -> bool:
            return name in node.attrs and node.attrs[name] not in covered

        parameters = () if self.custom else self.signature.parameters.values()
        limited = {p.name: get_args(p.annotation) for p in parameters if get_origin(p.annotation) is Literal}
        return {**self.lacks, **{name: functools.partial(has_other_value, name, limited[name]) for name in limited}}

    def with_defaults(self, inputs: Sequence[Value], attributes: dict[str, Any]) -> tuple[list[Value], dict[str, Any]]:
        """As `Signature.bind_partial` with its defaults applied, which would take longer than a small op."""
        positional, keywords = self._defaults
        attributes = keywords | attributes
        # Old opsets give as an attribute what later became an input.
        rest = [attributes.pop(name, default) for name, default in positional[len(inputs) :]]
        return [*inputs, *rest], attributes

    @cached_property
    def _defaults(self) -> tuple[list[tuple[str, Any]], dict[str, Any]]:
        parameters = self.signature.parameters.values()
        positional = [(p.name, p.default) for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        keywords = [p for p in parameters if p.kind == p.KEYWORD_ONLY and p.default is not p.empty]
        return positional, {p.name: p.default for p in keywords}

    @property
    def prefers_host(self) -> bool:
        return self.host_only or self.reads_values

    @property
    def foldable(self) -> bool:
        """Whether constant inputs give constant outputs."""
        return not (self.custom or self.random or self.reruns)


OPS: dict[tuple[str, str], dict[int, Op]] = defaultdict(dict)


def op(*names: str, since: int = 1, domain: str = "", **traits: Any) -> Callable[[_F], _F]:
    """Registers a function as these ops, from an opset on. `traits` are fields of `Op`."""
    if traits.get("structural"):
        traits = {"symbolic": False, "on_arrays": False} | traits
    if traits.get("view"):
        traits = {"halves": "moved"} | traits
    if traits.get("host_only") or traits.get("reads_values"):
        traits = {"symbolic": False} | traits

    def register(function: _F) -> _F:
        entry = Op(function, **traits)
        for name in names:
            assert since not in OPS[domain, name], f"{name} since {since} is registered twice"
            OPS[domain, name][since] = entry
        return function

    return register


host_op = functools.partial(op, host_only=True)  # it never writes to its inputs


class Forms(dict[OpFunction, Form]):
    """One kind of tensor's own versions of whole ops, by the op's function."""

    def of(self, *functions: OpFunction, **traits: bool) -> Callable[[_F], _F]:
        """Registers a form. It gets every input and attribute of the op, with the defaults filled in, and returns
        NotImplemented to leave a node to the op's own function. `traits` are fields of `Form`."""

        def register(form: _F) -> _F:
            self.update(dict.fromkeys(functions, Form(form, **traits)))
            return form

        return register

    def then_own(self, op: Op, own: bool = True) -> list[Form]:
        """What to try for `op`, in order."""
        return [form for form in (self.get(op.function), own and op) if form]


class Operators:
    """The ops of one model: those registered so far, under the user's own."""

    def __init__(self, custom: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self._custom: dict[tuple[str, str], Op] = {}
        self._found: dict[tuple[str, str, int], Op | None] = {}
        self._shape_like: weakref.WeakKeyDictionary[Graph, frozenset[str]] = weakref.WeakKeyDictionary()
        for key, function in (custom or {}).items():
            domain, colon, name = key.rpartition(":")
            scope = "*" if not colon else "" if domain == "ai.onnx" else domain
            self._custom[scope, name] = Op(function, symbolic=False, on_arrays=False, custom=True)

    def find(self, domain: str, name: str, version: int) -> Op | None:
        """The newest at or below `version`."""
        if (domain, name, version) not in self._found:
            versions = OPS.get((domain, name), {})
            newest = versions.get(max((since for since in versions if since <= version), default=-1))
            custom = version != NEWEST and (self._custom.get((domain, name)) or self._custom.get(("*", name)))
            self._found[domain, name, version] = custom or newest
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
            form = self[node]
            problems += [f"this {feature} of {title}" for feature, uses in form.gaps.items() if uses(node)]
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
            form = self[node]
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
        nodes = list(graph.all_nodes())
        names = self._reaching(nodes, set())
        for loop in (node for node in nodes if self[node].repeats and node.graphs):
            more = self._deciding(nodes, loop, names)
            # A condition that reads no input only counts. It stays on the host, so TinyJit can record the loop.
            if (more - names).isdisjoint(info.name for info in graph.inputs):
                names = more
        return self._shape_like.setdefault(graph, frozenset(names))

    def _deciding(self, nodes: Sequence[Node], loop: Node, names: set[str]) -> set[str]:
        """`names`, and those whose elements reach a Loop's condition, in the same iteration or in a later one."""
        body = next(iter(loop.graphs.values()))
        variables = list(zip(body.inputs[2:], loop.inputs[2:], body.outputs[1:]))
        wanted = {info.name for info in body.outputs[:1]}
        while not wanted <= names:
            names = self._reaching(nodes, names | wanted)
            wanted = {name for old, first, new in variables if old.name in names for name in (first, new.name) if name}
        return names

    def _reaching(self, nodes: Sequence[Node], names: set[str]) -> set[str]:
        """Adds to `names` those whose elements reach one of them, or a `Const` input."""
        for node in reversed(nodes):
            found = self[node]
            names.update(name for position, name in enumerate(node.inputs) if found.const(position))
            names.update(node.inputs[1:] if found.passes_consts else ())
            if found.on_arrays and not names.isdisjoint(node.outputs):
                names.update(node.inputs)
            for body in node.graphs.values():  # both lists end with the values that the body hands out
                names.update(b.name for a, b in zip(node.outputs[::-1], body.outputs[::-1]) if a in names)
            names.discard("")
        return names
