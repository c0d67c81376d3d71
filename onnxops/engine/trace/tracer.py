"""Applies one node to traced values, in the cheapest way that fits.

In order: fold it; compute it on symbolic integers; make a view; lower it to our kernels; expand it into other ops;
have tinygrad generate kernels from its Tensor form; or leave it to Python.
"""
from __future__ import annotations

import functools
import inspect
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from ...core import dtypes
from ...core.graph import NEWEST, Graph, Node, Value
from ...core.registry import SMALL, Context, Form, Op, Operators
from ...errors import OnnxError
from ...ops.shape import VIEWS
from ..constants import Constants, digest
from ..cpu import generic
from ..cpu.target import Target
from ..plan import Input, Program, Stage
from . import integers
from .emitter import Emitter, Ints, Opaque
from .symbols import Dim, Sym, formula, hint
from .views import View

_F = TypeVar("_F", bound=Callable[..., Any])
LOWERINGS: dict[tuple[str, str], dict[int, Form]] = defaultdict(dict)
LOG = logging.getLogger("onnxops")
MOST_SPECIALISED = 3  # plans for one node's exact sizes or values; after that it runs on the host
BEST_ON_HOST = {"DFT"}  # numpy's is quicker than generated kernels, and serves any length
_MEASURES = ("Shape", "Size")  # folded, they would seem to depend on a weight's values
ONE = 1 << 40  # in fixed point
_LEAST = 2.0**-16  # from here on, that holds a float32 exactly


def lowers(*names: str, since: int = 1, domain: str = "", raw: bool = False) -> Callable[[_F], _F]:
    """Registers `function(tracer, *inputs, **attrs)`, written like an op but on Views, whose dims may be Syms.

    It returns NotImplemented for what it does not cover, as it is taken to for attributes that it does not name.
    A `raw` one also gets Ints as they are, and constants of types that no kernel computes in.
    """
    def register(function: _F) -> _F:
        for name in names:
            LOWERINGS[domain, name][since] = Form(function, structural=raw)
        return function
    return register


class NeedsValue(Exception):
    """The node needs a value in Python that this plan's kernels have yet to compute."""


class NeedsHost(Exception):
    """No kernel can compute the node."""


class Tracer(Emitter):
    def __init__(self, program: Program, stage: Stage, given: dict[str, Value], operators: Operators,
                 constants: Constants, target: Target, precision: str | None, cache: Any) -> None:
        super().__init__(constants, target, precision)
        self.program, self.stage, self.given, self.cache = program, stage, given, cache
        self.specialised: dict[tuple[str, ...], str] = {}  # as in `Program`, for this trace
        self.why_on_host: dict[Node, str] = {}
        self.inputs: dict[str, Input] = {}
        self.operators, self._standard = operators, Operators()
        self._labelled: dict[tuple[str, int], Dim] = {}
        self._merged: dict[tuple[str, int], tuple[str, int] | None] = {}  # None: it stays as it is now

    def with_equal_variables_merged(self) -> Tracer | None:
        """A fresh tracer, if this one found that variables must be equal. Knowing so from the start, more fuses."""
        fresh = Tracer(self.program, self.stage, self.given, self.operators, self.constants, self.target,
                       self.precision, self.cache)
        labels = {variable: label for label, variable in self._labelled.items()}
        for a, b in self.symbols.equal.values():
            if a in labels and (not isinstance(b, Sym) or b in labels):
                first = fresh._merged_label(labels[a])
                second = fresh._merged_label(labels[b] if isinstance(b, Sym) else None)
                if first != second:
                    fresh._merged[first or second] = second if first else None  # type: ignore[index]
        return fresh if fresh._merged else None

    def _merged_label(self, label: tuple[str, int] | None) -> tuple[str, int] | None:
        while label in self._merged:
            label = self._merged[label]  # type: ignore[index]
        return label

    def input(self, name: str) -> View | Opaque:
        value = self.given[name]
        if not isinstance(value, np.ndarray) or value.dtype not in dtypes.NATIVE:
            self.inputs[name] = Input(name, None)
            return Opaque(input=name)
        self.inputs[name] = Input(name, value.dtype, value.ndim)
        usual = tuple(1 if size == 1 else None for size in value.shape)
        return self.outside(self._variables(name, 0, value.shape, self.stage.dims.get(name, usual)), value.dtype,
                            input=name)

    def _variables(self, name: str, part: int, values: Sequence[int], hints: Sequence[Any]) -> list[Dim]:
        """For an input's dims (part 0) or its elements (part 1)."""
        result: list[Dim] = []
        for index, value in enumerate(values):
            place = f"v[{list(self.inputs).index(name)}][{part}][{index}]"
            expected = hints[index] if len(hints) == len(values) else None
            own = expected if isinstance(expected, str) else repr((name, part, index))
            label = None if expected == value else self._merged_label((own, value))
            if label and label not in self._labelled:
                self._labelled[label] = self.symbols.atom(place, value, signed=bool(part))
            else:
                self.symbols.guard(f"{place} == {formula(self._labelled[label] if label else value)}")
            result.append(self._labelled[label] if label else value)
        return result

    def as_ints(self, value: Value) -> np.ndarray | None:
        """The elements of a small integer value, if they can be known without running a kernel."""
        if isinstance(value, Ints):
            return value.array
        if not self.is_natural(value) or value.dtype.kind not in "iub" or hint(value.size) > SMALL:
            return None
        if (name := value.buffer.input) is None:
            return np.array(self.peek(value), np.int64 if value.dtype.kind == "b" else None).astype(object)
        self.inputs[name] = replace(self.inputs[name], elements=True)
        shape = tuple(map(int, value.shape))
        numbers = [int(number) for number in self.given[name].flat]
        return np.array(self._variables(name, 1, numbers, self.stage.elements.get(name, ())), object).reshape(shape)

    def as_fixed_point(self, value: View) -> list[Dim] | None:
        """A few positive floats that this stage was given, as variables that count in steps of 1 / ONE."""
        name = value.buffer.input
        if name is None or not self.is_natural(value) or value.dtype != dtypes.FLOAT32 or hint(value.size) > SMALL:
            return None
        numbers = self.given[name].ravel().tolist()
        if not all(_LEAST <= number < 1 / _LEAST for number in numbers):
            return None
        tuple(map(int, value.shape))  # guards them
        self.inputs[name] = replace(self.inputs[name], elements=True)
        places = [f"v[{list(self.inputs).index(name)}][1][{index}]" for index in range(len(numbers))]
        for place in places:
            self.symbols.guard(f"{_LEAST} <= {place} < {1 / _LEAST}")
        return [self.symbols.atom(f"int({place} * {ONE})", int(number * ONE), signed=False)
                for place, number in zip(places, numbers)]

    def read(self, value: Value, symbolic: bool = True) -> np.ndarray:
        """The elements of an input that an op needs in Python. If `symbolic`, they may be Syms."""
        if (array := self.peek(value)) is not None:
            return array
        if (array := self.as_ints(value)) is not None:
            return array if symbolic else np.array([int(n) for n in array.flat], value.dtype).reshape(array.shape)
        if not self.is_natural(value):
            raise NeedsValue
        name = value.buffer.input
        tuple(map(int, value.shape))  # guards them
        self.inputs[name] = replace(self.inputs[name], content=self.given[name].tobytes())
        self.symbols.pinned.append(self.given[name].tobytes())
        return self.given[name]  # type: ignore[no-any-return]

    def apply(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        """The outputs of one of the model's nodes."""
        self.node, pinned = node, self.symbols.pinned
        pinned.clear()
        try:
            if len(self.program.specialised.get(node.outputs, ())) >= MOST_SPECIALISED:
                raise NeedsHost("it would need a plan for each size or value")
            results = self._apply(node, self.operators[node], args)
            if any(node.outputs[len(results):]) and not isinstance(results[0], Graph):
                raise ValueError(f"it gives {len(results)} outputs, and the node asks for {len(node.outputs)}")
        except NeedsHost as obstacle:
            self.why_on_host[node] = str(obstacle) or "no kernel takes these attributes or sizes"
            raise
        except (OnnxError, NeedsValue):
            raise
        except Exception as error:
            raise node.error([self.given.get(arg.input or "") if isinstance(arg, Opaque) else arg for arg in args],
                             error) from error
        if pinned:
            self.specialised[node.outputs] = digest(np.array(pinned, object))
        return results

    def dtype(self, value: Value) -> np.dtype:
        return value.dtype  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """`tracer.Add(a, b)` applies another op, as `ops.composite.Builder` describes."""
        if not name[0].isupper():
            raise AttributeError(name)
        return functools.partial(self._build, name)

    def _build(self, name: str, *inputs: Value, outputs: int = 1, domain: str = "", **attrs: Any) -> Any:
        args = [self.literal(arg) if isinstance(arg, int | Sym | list | np.ndarray | np.generic) else arg
                for arg in inputs]
        node = Node(name, tuple("" if arg is None else "input" for arg in args), ("output",) * outputs,
                    attrs, domain, NEWEST, self.node.label, self.node.place)
        results = self._apply(node, self._standard[node], args)
        return results[0] if outputs == 1 else tuple(results[:outputs])

    def _apply(self, node: Node, op: Op, args: Sequence[Value]) -> Sequence[Value]:
        given = [arg for arg in args if arg is not None]
        if op.main.random or node.op in BEST_ON_HOST and not op.custom:
            raise NeedsHost("it draws random numbers" if op.main.random else "numpy's is quicker")
        measures = node.op in _MEASURES and isinstance(args[0], View)
        if not (op.custom or node.graphs or measures or op.host and op.host.random) and all(map(self.key, given)):
            return self._fold(node, op, args)
        if any(isinstance(arg, Opaque) for arg in given):
            raise NeedsHost("no kernel reads strings, sequences, maps or types that tinygrad lacks")
        native = all(arg.dtype in dtypes.NATIVE for arg in given)
        results = NotImplemented if op.custom else self._lower(node, op, args, native)
        if results is NotImplemented and native and op.tensor and not op.tensor.structural:
            LOG.info("%s has no kernel of ours for these inputs, so tinygrad generates one for their shapes", node)
            results = generic.generate(self, node, op.tensor, args)
        if results is NotImplemented:
            raise NeedsHost("the op needs Python for these inputs")
        return results  # type: ignore[no-any-return]

    def _fold(self, node: Node, op: Op, args: Sequence[Value]) -> list[Value]:
        keys = [self.key(arg) or "" for arg in args]
        by_value = not op.tensor and node.domain != "onnxops"  # such as NonZero: the result's shape may depend on them
        self.baked.update(key for at, key in enumerate(keys) if key and (by_value or op.main.const(at)))
        return [self.constant(key) if key else None for key in self.constants.define(node, keys)]

    def _lower(self, node: Node, op: Op, args: Sequence[Value], native: bool) -> Any:
        if native and (results := integers.compute(self, node, op, args)) is not NotImplemented:
            return results
        if native and op.main.function in VIEWS:
            return self.invoke(node, op.main, args, self.view)
        versions = LOWERINGS.get((node.domain, node.op), {})
        form = versions.get(max((since for since in versions if since <= node.version), default=-1))
        if form and (native or form.structural) and _takes(form, node):
            results = self.invoke(node, form, args, (lambda value: value) if form.structural else self.view, self)
            if results is not NotImplemented:
                return results
        if expansion := getattr(op.main.function, "expansion", None):
            return self.invoke(node, _form_of(expansion), args, lambda value: value, self)
        return NotImplemented

    def invoke(self, node: Node, form: Form, args: Sequence[Value], move: Callable[[Value], Value], *first: Any) -> Any:
        """Calls `form` with `first` and then the inputs: its `Const`s read, and the others passed through `move`."""
        values = [arg if arg is None else convert(self.read(arg)) if (convert := form.const(at)) else move(arg)
                  for at, arg in enumerate(args, len(first))]
        while values and values[-1] is None:
            values.pop()
        result = form.function(*first, *values, **node.attrs, **self.context(node, form))
        if result is NotImplemented:
            return result
        return [self.literal(value) if isinstance(value, np.ndarray) else value
                for value in (result if isinstance(result, tuple) else (result,))]

    def context(self, node: Node, form: Form) -> dict[str, Context]:
        """The keyword `ctx`, if `form` takes it. Asking it for draws or other values sends the node to the host."""
        return {"ctx": Context(node, "CPU", _needs_host, _needs_host)} if "ctx" in form.parameters else {}


_form_of = functools.cache(Form)


def _takes(form: Form, node: Node) -> bool:
    return node.attrs.keys() <= form.parameters.keys() or any(
        parameter.kind == inspect.Parameter.VAR_KEYWORD for parameter in form.parameters.values())


def _needs_host(*args: Any) -> Any:
    raise NeedsHost
