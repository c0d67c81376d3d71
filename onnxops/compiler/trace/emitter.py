"""Collects the steps of a trace. This, with `Tracer`'s way to apply other ops, is all that a lowering uses."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...ops.shape import broadcast_shapes
from ...parse.dtypes import FLOAT32, HALVES, INT64, code_of
from ...parse.graph import NEWEST, Node, Value
from ...runtime.constants import Constants
from ...runtime.units import Unit
from ...shapes.symbols import Dim, Symbols, all_same, hint, same
from ...system.records import record
from .expr import RESULT, Check, Expr, load, size
from .integers import Ints, integers
from .steps import Field, KernelCall, Map, Output, Step, fields
from .views import POSITIONS, Buffer, View, count_of, dense_strides, inverse, row_major


@record(eq=False)
class Opaque:
    """What no kernel can read: a sequence, a map, an empty optional, or an input whose type tinygrad lacks."""

    input: str | None = None
    constant: str | None = None


class Emitter:
    def __init__(self, constants: Constants) -> None:
        self.constants = constants
        self.symbols = Symbols()
        self.steps: list[Step] = []
        self.required: list[View] = []  # to be computed for their checks, even if nothing reads them
        self.fusions: Counter[str] = Counter()
        self.assumed: set[str] = set()  # the keys of the constants whose values the trace relies on
        self.node = Node("", (), ())  # the model's node that is being traced
        self._from_kernels: set[Buffer] = set()  # their results, and the maps that are laid out like those
        self._copies: dict[Buffer, list[tuple[int, Map]]] = defaultdict(list)  # shared ones, with their places
        self._whole: dict[Buffer, View] = {}
        self._constant_views: dict[str, View | Opaque] = {}

    def new(
        self,
        shape: Sequence[Dim],
        dtype: np.dtype = FLOAT32,
        order: Sequence[int] | None = None,
        stored: np.dtype | None = None,
    ) -> View:
        """A new buffer, with its axes in `order` from the outermost. Halves are kept in float32 unless `stored`."""
        strides = dense_strides(tuple(range(len(shape)) if order is None else order), *shape)
        buffer = Buffer(stored or (FLOAT32 if dtype in HALVES else dtype), count_of(*shape))
        return View(buffer, dtype, tuple(shape), strides, 0, self)

    def outside(self, shape: Sequence[Dim], dtype: np.dtype, **origin: str) -> View:
        """The view of an `input` or a `constant`."""
        view = self.new(shape, dtype, stored=dtype)
        vars(view.buffer).update(origin)
        self._whole[view.buffer] = view
        return view

    def is_as_given(self, value: Value) -> bool:
        """Whether `value` is an input or a constant just as it is stored."""
        whole = self._whole.get(value.buffer) if isinstance(value, View) else None
        return whole is not None and whole.dtype == value.dtype and whole.same_as(value)

    def specialise(self, sizes: Sequence[Dim]) -> list[int]:
        """Makes the plan valid for these sizes alone. Plain ints are noted too: an earlier node may have fixed them."""
        self.symbols.pinned += map(hint, sizes)
        return list(map(int, sizes))

    def constant(self, key: str) -> Value:
        if key not in self._constant_views:
            value = self.constants[key]
            if isinstance(value, np.ndarray):
                self._constant_views[key] = self.outside(value.shape, value.dtype, constant=key)
            else:
                self._constant_views[key] = Opaque(constant=key)
        return self._constant_views[key]

    def key(self, value: Value) -> str | None:
        """The key of `value`, if it is a constant. One in half precision keeps its key when it is widened."""
        if isinstance(value, Opaque):
            return value.constant
        if isinstance(value, View) and value.buffer.constant and self._whole[value.buffer].same_as(value):
            return value.buffer.constant
        return None

    def peek(self, value: Value) -> np.ndarray | None:
        """A constant's elements. The plan then relies on them, so an update that changes them compiles again."""
        if not isinstance(value, View) or not (key := self.key(value)):
            return None
        self.assumed.add(key)
        return np.asarray(self.constants[key], value.dtype)

    def is_literal(self, value: Value) -> bool:
        """Whether it is a constant that no update of the weights can change."""
        return bool((key := self.key(value)) and not self.constants.from_weights(key))

    def literal(self, values: ArrayLike | Dim | Sequence[Dim], dtype: DTypeLike | None = None) -> Value:
        """A constant; or Ints, if there are Syms among `values`. Python's ints are int64 by default."""
        if isinstance(value := integers(values, dtype, self), Ints):
            return value
        (key,) = self.constants.define(Node("Constant", (), ("value",), {"value": value}), [])
        self.constants.values.setdefault(key, value)  # which saves running the node
        return self.constant(key)

    def view(self, value: Value) -> Value:
        """Ints as a View, in memory that a kernel can read. Any other value stays as it is."""
        if isinstance(value, Ints):
            value = self.literal(value.array, value.dtype)
        if not isinstance(value, Ints):
            return value
        out = self.new(value.shape, value.dtype)
        for index, item in enumerate(value.array.flat):
            self.map(size(item).cast(value.dtype), replace(out, shape=(), strides=(), offset=index))
        return out

    def positions(self, shape: Sequence[Dim], axis: int | None = None, start: Dim = 0, step: Dim = 1) -> View:
        """int64 values that count along `axis`, or that all are `start`. They take no memory."""
        strides = tuple(step if a == axis else 0 for a in range(len(shape)))
        return View(POSITIONS, INT64, tuple(shape), strides, start, self)

    def map(self, expr: Expr, out: View | None = None) -> View:
        """Computes `expr`, whose views all have one shape. A new result is laid out like the first full one, or
        rather like one from a kernel: then it can be that kernel's epilogue, and likely suits the next."""
        if out is None:
            model = min(expr.views(), key=lambda view: (_repetition(view), view.buffer not in self._from_kernels))
            out = self.new(model.shape, expr.dtype, model.memory_order())
            self._from_kernels.update([out.buffer] * (model.buffer in self._from_kernels))
        self.steps.append(Map(out, expr, [self.node]))
        return out

    def loads(self, *operands: Value) -> list[Value]:
        """An expression for an element of each, once they are broadcast. Numbers stay as they are."""
        operands = tuple(self.literal(x) if isinstance(x, np.ndarray | np.generic) else self.view(x) for x in operands)
        shape = broadcast_shapes(*(x.shape for x in operands if isinstance(x, View)))
        return [load(x.expand(shape)) if isinstance(x, View) else x for x in operands]

    def elementwise(self, op: str, *operands: Value) -> View:
        return self.map(RESULT.apply(op, *self.loads(*operands)))

    def converted(self, view: View, dtype: np.dtype) -> View:
        if view.dtype == dtype or view.dtype in HALVES and dtype == FLOAT32:  # every load gives float32 already
            return replace(view, dtype=dtype)
        if key := view.buffer.constant:  # the cast of the whole buffer is folded, and the strides are kept
            node = Node("Cast", ("input",), ("output",), {"to": code_of(dtype)}, version=NEWEST)
            return replace(view, buffer=self.constant(self.constants.define(node, [key])[0]).buffer, dtype=dtype)
        return self.map(load(view).cast(dtype))

    def checked(self, view: View, failed: Value, message: str, sizes: tuple[Dim, ...]) -> View:
        value, failed = self.loads(view, failed)
        return self.map(value.checked_for(value, failed, Check(self.node, message, sizes)))

    def keep(self, value: Value) -> None:
        self.required.append(self.view(value))

    def copy(self, view: View, order: Sequence[int] | None = None, stored: np.dtype | None = None) -> View:
        return self.map(load(view), self.new(view.shape, view.dtype, order, stored))

    def shifted(self, view: View, shift: Expr) -> View:
        """A copy of `view`, with each read moved by `shift` elements."""
        return self.map(load(view, shift), self.new(view.shape, view.dtype))

    def shared_copy(self, view: View, order: Sequence[int] | None = None, stored: np.dtype | None = None) -> View:
        """A copy that is only to be read, so that one serves all who ask for it."""
        out = self.new(view.shape, view.dtype, order, stored)
        for at, step in self._copies[view.buffer]:
            if self.steps[at : at + 1] == [step] and step.expr.view and step.expr.view.same_as(view):  # it is in scope
                if step.out.buffer.dtype == out.buffer.dtype and replace(out, buffer=step.out.buffer).same_as(step.out):
                    return replace(out, buffer=step.out.buffer)
        self._copies[view.buffer].append((len(self.steps), step := Map(out, load(view), [self.node])))
        self.steps.append(step)
        return out

    def dense(self, view: View, order: Sequence[int] | None = None, stored: np.dtype | None = None) -> View:
        """`view` in memory with no gaps, its axes in `order`, and halves in float32; copied only if it must be."""
        stored = stored or (FLOAT32 if view.dtype in HALVES else view.dtype)
        laid = view if order is None else view.permute(order)
        if view.buffer.dtype != stored or view.buffer is POSITIONS or not laid.contiguous:
            return self.shared_copy(view, order, stored)
        if not all_same(laid.strides, row_major(laid.shape)):
            laid = replace(laid, strides=row_major(laid.shape))
        return laid if order is None else laid.permute(inverse(order))

    def floats(self, view: View, adjacent: int | None = None, stored: np.dtype = FLOAT32) -> View:
        """`view` in `stored` with any strides, but for a stride of 1 along the axis `adjacent`."""
        if view.buffer.dtype == stored and (adjacent is None or view.adjacent(adjacent)):
            return view
        order = view.memory_order()
        if adjacent is not None:
            order.append(order.pop(order.index(adjacent % view.ndim)))
        return self.shared_copy(view, order, stored)

    def call(
        self,
        unit: Unit,
        args: dict[str, Field],
        results: Sequence[View] = (),
        flops: Dim = 0,
        faults: dict[int, str] | None = None,
    ) -> None:
        """Calls a kernel. It writes `results`, and the `Output` among `args` that has memory, if there is one."""
        output = next((x for x in fields(args) if isinstance(x, Output) and x.view.buffer is not POSITIONS), None)
        self.steps.append(KernelCall(unit, args, output, list(results), [self.node], flops, faults or {}))
        self._from_kernels.update([output.view.buffer] if output else [])


def _repetition(view: View) -> float:
    """Lowest for a view that is a good model for a result's layout: one that is computed, and not broadcast."""
    made_up = view.buffer.constant is not None or view.buffer is POSITIONS
    return sum(same(view.strides[axis], 0) for axis in view.axes) + 0.5 * made_up
