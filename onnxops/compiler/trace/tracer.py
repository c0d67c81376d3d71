"""Applies one node to traced values, in the cheapest way that fits.

In order: fold it; lower it to our kernels; run its own function, if that takes symbolic sizes; have tinygrad
generate kernels from that function; or leave it to the host.
"""

from __future__ import annotations

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self, TypeVar

import numpy as np

from ...errors import OnnxError
from ...ops import shape
from ...parse import dtypes
from ...parse.graph import NEWEST, Graph, Node, Value
from ...registry import SMALL, Form, Forms, Op, OpFunction
from ...runtime.constants import Constants, packs
from ...runtime.plan import FIXED_POINT, Input, Program, Stage
from ...runtime.shared import Shared
from ...shapes.size_program import Opcode
from ...shapes.symbols import INT32_MAX, Dim, NeedsValue, Sym, fits, hint, level
from ...walk import Evaluator, Move, run_graph
from ..fold import fold
from .caches import TracedCaches
from .emitter import Emitter, Opaque
from .floats import from_measures, from_sizes
from .integers import Ints
from .sequences import join_axes
from .steps import Measure, Step
from .views import Buffer, View, row_major

_F = TypeVar("_F", bound=OpFunction)
LOG = logging.getLogger("onnxops")
LOWERINGS = Forms()
_ON_SEQUENCES: set[OpFunction] = set()
_SHAPE_OPS = (shape.shape_of, shape.size_of)  # not folded, or they would seem to depend on a weight's values
_LEAST = 2.0**-16  # from here on, fixed point holds a float32 exactly
_USUAL = 7  # the made-up value of a measured size, which only guides guesses
Label = tuple[str, int]  # a dim's name, and its size in this call


def lowers(function: OpFunction, raw: bool = False, ints: bool = False, sequences: bool = False) -> Callable[[_F], _F]:
    """Registers `lowering(tracer, *inputs, **attrs)` for the op that `function` computes, in the opsets that it does.

    It gets Views, whose dims may be Syms, and every input and attribute of `function`, with the defaults filled in.
    It returns NotImplemented for what it does not cover. With `ints`, it gets Ints if all its inputs can be. A `raw`
    one gets every value as it is, constants of any type too; and with `sequences`, even `Opaque` ones.
    """
    _ON_SEQUENCES.update([function] * sequences)
    return LOWERINGS.of(function, structural=raw, ints=ints)


class NeedsHost(OnnxError):
    """No kernel can compute the node."""


class Tracer(Emitter, Evaluator):
    def __init__(
        self,
        shared: Shared,
        constants: Constants,
        program: Program,
        stage: Stage,
        given: dict[str, Value],
        generate: Callable[[Tracer, Node, Sequence[Value]], Value],
        read_only: frozenset[str] = frozenset(),
    ) -> None:
        """`read_only` are the caches that an earlier trace of this stage could not safely overwrite."""
        Emitter.__init__(self, constants)
        Evaluator.__init__(self, shared.operators)
        self.shared, self.program, self.stage, self.given, self._generate = shared, program, stage, given, generate
        self.target = shared.target
        self.inputs: dict[str, Input] = {}
        self._outermost = self.values  # those outside any block
        self.measures = False  # whether any step measures a size
        self.count = 0  # of the model's nodes that were traced
        self.depth = 0  # of the blocks around the node
        self._limits: dict[Buffer, Value] = {}  # for the counter of each loop around the node, its most trips
        self.caches = TracedCaches(program, stage.writable - read_only)
        self._labelled: dict[Label, Dim] = {}
        self._merged: dict[Label, Label | None] = {}  # None: the dim stays as it is in this call

    def with_equal_variables_merged(self) -> Self | None:
        """A fresh tracer, if this one found that variables must be equal. Knowing so from the start, more fuses."""
        fresh = type(self)(self.shared, self.constants, self.program, self.stage, self.given, self._generate)
        fresh.caches.writable = self.caches.writable
        labels = {variable: label for label, variable in self._labelled.items()}
        for a, b in self.symbols.equal.values():
            if a in labels and (not isinstance(b, Sym) or b in labels):
                first, second = fresh._merged_label(labels[a]), fresh._merged_label(labels.get(b))
                if first != second and (merged := first or second):
                    fresh._merged[merged] = second if first else None
        return fresh if fresh._merged else None

    def _merged_label(self, label: Label | None) -> Label | None:
        while label in self._merged:
            label = self._merged[label]  # type: ignore[index]
        return label

    @functools.cached_property
    def join_axes(self) -> dict[str, int]:
        return join_axes(self.stage.nodes, self.stage.outputs)

    def captured(self, name: str) -> Value:
        if name not in self._outermost:
            key = self.stage.constants.get(name)
            self._outermost[name] = self.constant(key) if key else self.input(name)
        return self._outermost[name]

    @contextmanager
    def block(
        self, limits: Mapping[Buffer, Value] = {}, scope: int = 0, speculates: bool = False
    ) -> Iterator[list[Step]]:
        """Collects steps apart from the others, for a `Block`. `scope` and `speculates` are as in `Symbols`."""
        symbols = self.symbols
        outer = self.steps, self.required, self.values, self.caches.writable, self.depth, self._limits
        guessing = symbols.scope, symbols.speculates
        self.steps, self.required, self.values, self.caches.writable = [], [], self.values.copy(), frozenset()
        self.depth, self._limits = self.depth + 1, {**self._limits, **limits}
        symbols.scope, symbols.speculates = scope or symbols.scope, speculates or symbols.speculates
        try:
            yield self.steps
        finally:
            self.steps, self.required, self.values, self.caches.writable, self.depth, self._limits = outer
            symbols.scope, symbols.speculates = guessing

    def checkpoint(self) -> Callable[[], None]:
        """A function that takes back all that is traced from now on, in this block."""
        steps, required, written = len(self.steps), len(self.required), len(self.caches.written)
        assumptions, totals = len(self.symbols.assumptions), (self.count, dict(self.fusions), self.measures)

        def undo() -> None:
            del self.steps[steps:], self.required[required:]
            self.caches.written = dict(list(self.caches.written.items())[:written])
            self.symbols.assumptions = dict(list(self.symbols.assumptions.items())[:assumptions])
            self.count, self.fusions, self.measures = totals[0], Counter(totals[1]), totals[2]

        return undo

    def measure(self, source: View, least: int | None = None, usual: int = _USUAL) -> Dim:
        """The integer that a kernel has written to `source`, as a size. If it is below `least`, the fallback runs."""
        if not self.stage.measures:
            raise NeedsHost("a size depends on data")
        if source.buffer.dtype not in (dtypes.INT32, dtypes.INT64):
            raise NeedsValue
        for step in self.steps:
            if isinstance(step, Measure) and step.source.same_as(source):
                step.nodes.append(self.node)
                return step.size
        least = 0 if source.buffer in self._limits else least
        size = self.symbols.measured(usual, signed=least != 0)
        if (limit := self.as_ints(self._limits.get(source.buffer))) and hint(limit.array.item()) <= INT32_MAX:
            self.symbols.last_trips[level(size)] = limit.array.item() - 1
        if least:  # written as `least` plus a size, so that comparisons know its lower bound
            size = least + self.symbols.atom(Opcode.ADD, size, -least, usual - least, signed=False)
        self.steps.append(step := Measure(source, size, level(size), least, self.new((0,)), [self.node]))
        self.required.append(step.done)
        self.measures = True
        return size

    def inline(self, body: Graph, args: Sequence[Value]) -> list[Value]:
        """The outputs of a subgraph, in a block."""
        owner = self.node
        try:
            return run_graph(body, dict(zip((info.name for info in body.inputs), args, strict=True)), self)
        except NeedsHost as obstacle:
            raise NeedsHost(f"it holds {self.node}, and {obstacle}") from None
        finally:
            self.node = owner
            self.symbols.pinned.clear()

    def input(self, name: str) -> View | Opaque:
        value = self.given[name]
        if not isinstance(value, np.ndarray) or value.dtype not in dtypes.NATIVE:
            self.inputs[name] = Input(name, None)
            return Opaque(input=name)
        self.inputs[name] = Input(name, value.dtype, value.ndim)
        usual = tuple(1 if size == 1 else None for size in value.shape)
        dims = self._variables(name, "dim", value.shape, self.stage.dims.get(name, usual))
        cache = self.caches.by_name.get(name)
        if not cache or cache.axis is None and not cache.shared:
            view = self.outside(dims, value.dtype, input=name)
        else:  # Python must not read it. If it is the start of a longer buffer, one of its strides is a run-time size
            strides = list(row_major(dims))
            if axis := cache.axis:
                self.inputs[name] = replace(self.inputs[name], spaced=axis - 1)
                (step,) = self._variables(name, "stride", [value.strides[axis - 1] // value.itemsize], ["room"])
                strides[:axis] = [outer * step for outer in row_major(dims[:axis])]
            view = View(Buffer(value.dtype, -1, input=name), cache.dtype, tuple(dims), tuple(strides), 0, self)
        if cache and name == cache.input:
            self.caches.given[view.buffer] = cache, view
        return view

    def overwrite(self, view: View, shape: Sequence[Dim]) -> View | None:
        """`view` in `shape`, if it is a cache that this node may change in place. Its kernel must `remember` what it
        changes, and read the old contents through the result."""
        return self.caches.take(view, shape, overwrites=True)

    def _variables(self, name: str, part: str, values: Sequence[int], hints: Sequence[int | str | None]) -> list[Dim]:
        """Symbols for an input's dims or elements. Those that `hints` calls fixed, or equal to others, get a guard."""
        result: list[Dim] = []
        for index, value in enumerate(values):
            variable = self.symbols.variable((name, part, index), value, signed=part == "element")
            expected = hints[index] if len(hints) == len(values) else None
            own = expected if isinstance(expected, str) else repr((name, part, index))
            label = None if expected == value else self._merged_label((own, value))
            result.append(self._labelled.setdefault(label, variable) if label else value)
            self.symbols.guard(variable - result[-1], "==")
        return result

    def _elements(self, name: str, view: View, numbers: list[int]) -> np.ndarray:
        self.inputs[name] = replace(self.inputs[name], elements=len(numbers))
        variables = self._variables(name, "element", numbers, self.stage.elements.get(name, ()))
        return np.array(variables, object).reshape(tuple(map(int, view.shape)))

    def as_ints(self, value: Value) -> Ints | None:
        """A small integer value, if its elements can be known without running a kernel."""
        if isinstance(value, Ints):
            return value
        if not isinstance(value, View) or value.dtype.kind not in "iub" or hint(value.size) > SMALL:
            return None
        if not self.is_as_given(value):
            return None if (known := from_sizes(self, value)) is None else Ints(known, value.dtype, self)
        name = value.buffer.input
        numbers = [int(number) for number in (self.given[name] if name else self.read(value)).flat]
        if max(numbers, default=0) >= 2**63:
            return None
        array = np.array(numbers, object).reshape(value.shape) if name is None else self._elements(name, value, numbers)
        return Ints(array, value.dtype, self)

    def all_as_ints(self, values: Sequence[Value]) -> list[Ints] | None:
        """All of `values` as Ints, or None. Inputs and initializers count only if the node makes a shape of them:
        otherwise they are data, and may often change."""
        makes_a_shape = not self.program.shape_like.isdisjoint(self.node.outputs)
        for value in values:
            if isinstance(value, Ints):
                continue
            if not self.is_as_given(value) or value.dtype.kind not in "iub" or hint(value.size) > SMALL:
                return None
            like_a_shape = self.key(value) or value.ndim < 2 and hint(value.size) <= 16
            if not (self.is_literal(value) or makes_a_shape and like_a_shape):
                return None
        known = [ints for value in values if (ints := self.as_ints(value))]
        return known if len(known) == len(values) else None

    def as_fixed_point(self, value: View) -> list[Dim] | None:
        """A few positive floats that this stage was given, or that follow from sizes, in steps of 1 / FIXED_POINT."""
        if self.key(value) or value.dtype != dtypes.FLOAT32 or hint(value.size) > SMALL:
            return None
        name, least = value.buffer.input, int(_LEAST * FIXED_POINT)
        if name is None or not self.is_as_given(value):
            known = from_sizes(self, (value * FIXED_POINT).cast(dtypes.INT64))
            usable = known is not None and all(fits(item, least, int(FIXED_POINT / _LEAST) - 1) for item in known.flat)
            return known.ravel().tolist() if usable else None  # type: ignore[union-attr]
        numbers = self.given[name].ravel().tolist()
        if not all(_LEAST <= number < 1 / _LEAST for number in numbers):
            return None
        variables = self._elements(name, value, [int(number * FIXED_POINT) for number in numbers]).ravel().tolist()
        for variable in variables:
            self.symbols.guard(variable - least, ">=")
        return variables

    def read(self, value: Value, symbolic: bool = True, measuring: bool = False) -> np.ndarray:
        """The elements of an input that an op needs in Python. If `symbolic`, they may be Syms. Those that a kernel
        computes are measured in a loop, or with `measuring`; elsewhere a next stage, which knows them, is as quick."""
        if (array := self.peek(value)) is not None:
            return array
        if ints := self.as_ints(value):
            return ints.array if symbolic else np.array(list(map(int, ints.array.flat)), ints.dtype).reshape(ints.shape)
        if not self.is_as_given(value):
            is_cache = isinstance(value, View) and value.buffer.input in self.caches.by_name
            if is_cache:
                raise NeedsHost("it reads a cache in Python")
            if symbolic and (measuring or self.symbols.speculates) and isinstance(value, View):
                return from_measures(self, value, self._integer_at)
            raise NeedsValue
        name = value.buffer.input
        self.specialise(value.shape)
        self.inputs[name] = replace(self.inputs[name], content=self.given[name].tobytes())
        self.symbols.pinned.append(self.given[name].tobytes())
        return np.asarray(self.given[name])

    def _integer_at(self, element: View) -> Dim:
        name = element.buffer.input
        if name and isinstance(element.offset, int) and self.is_as_given(whole := self.look_up(name)):
            if ints := self.as_ints(whole):
                return ints.array.flat[element.offset]  # type: ignore[no-any-return]
        return self.measure(element)

    def described(self, value: Value) -> Value:
        return self.given.get(value.input or "") if isinstance(value, Opaque) else value

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        given = [
            self.literal(arg) if isinstance(arg, int | Sym | list | np.ndarray | np.generic) else arg for arg in args
        ]
        return self.trace_node(replace(node, name=self.node.label, place=self.node.place), given)

    def trace_node(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        op, given = self.operators[node], [arg for arg in args if arg is not None]
        reads_shape = op.function in _SHAPE_OPS and isinstance(args[0], View)
        if not reads_shape and all(map(self.key, given)) and (folded := self._fold(node, op, args)) is not None:
            return folded
        opaque = any(isinstance(arg, Opaque) for arg in given)
        if opaque and op.function not in _ON_SEQUENCES:
            raise NeedsHost("no kernel reads strings, sequences, maps or types that tinygrad lacks")
        native = not opaque and all(arg.dtype in dtypes.NATIVE for arg in given)
        forms = LOWERINGS.then_own(op, op.symbolic)
        usable = [form for form in forms if native or (form.composite if form is op else form.structural)]
        results = self.apply(node, args, usable, functools.partial(self._move_for, args))
        if results is None and native and not (op.structural or op.prefers_host):
            results = self._generate(self, node, args)
        if results is None:
            raise NeedsHost("the op needs Python for these inputs")
        return [self._traced(result) for result in results]

    def _traced(self, result: Value) -> Value:
        if isinstance(result, Ints):
            return self.literal(result.array, result.dtype)  # a constant, if no Sym is left in it
        return self.literal(result) if isinstance(result, np.ndarray) else result

    def _move_for(self, args: Sequence[Value], form: Form) -> Move:
        data = [arg for at, arg in enumerate(args) if arg is not None and not form.const(at)]
        return self.as_ints if form.takes_ints and self.all_as_ints(data) else self.view

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        raise NeedsHost("it draws random numbers")

    def _fold(self, node: Node, op: Op, args: Sequence[Value]) -> list[Value] | None:
        keys = [self.key(arg) or "" for arg in args]
        widened = [isinstance(arg, View) and arg.dtype != arg.buffer.dtype for arg in args]
        # Weights that are only rearranged stay in half precision, so that they can be packed so.
        rearranges = any(widened[:1]) and (op.view or packs(node))
        if any(widened) and not rearranges:
            cast = Node("Cast", ("input",), ("output",), {"to": dtypes.code_of(dtypes.FLOAT32)}, version=NEWEST)
            keys = [self.constants.define(cast, [key])[0] if wide else key for key, wide in zip(keys, widened)]
        if not (folded := fold(node, op, keys, self.constants)):
            return None
        self.assumed |= folded.shaped_by
        keys = folded.keys
        if packs(node):  # a kernel takes only their addresses, so tracing need not wait for them
            self.constants.pack_ahead(keys[0])
            return [self.outside((), dtypes.UINT8, constant=key) for key in keys]
        results = [self.constant(key) if key else None for key in keys]
        return [result and result.cast(dtypes.FLOAT32) for result in results] if rearranges else results
