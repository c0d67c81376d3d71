"""Collects the steps of a trace. This, with `Tracer`'s way to apply other ops, is all that a lowering uses."""
from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.dtypes import FLOAT32, HALVES, INT64
from ...core.graph import Node, Value
from ...ops.shape import broadcast_shapes
from ..constants import Constants
from ..cpu.native import Unit
from ..cpu.target import Target
from .steps import Call, Expr, Map, Step, load
from .symbols import Dim, Sym, Symbols, all_same, hint, product, same
from .views import POSITIONS, Buffer, View, inverse, row_major


@dataclass(frozen=True, eq=False)
class Ints:
    """A few integers or bools, such as a shape, that are computed from the plan's variables and not by a kernel."""
    array: np.ndarray  # of ints and Syms
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim


@dataclass(frozen=True, eq=False)
class Opaque:
    """What no kernel can read: a sequence, a map, an empty optional, or an input whose type tinygrad lacks."""
    input: str | None = None
    constant: str | None = None


class Emitter:
    def __init__(self, constants: Constants, target: Target, precision: str | None) -> None:
        self.constants, self.target, self.precision = constants, target, precision
        self.symbols = Symbols()
        self.steps: list[Step] = []
        self.fusions: Counter[str] = Counter()
        self.baked: set[str] = set()
        self.node = Node("", (), ())  # the model's node that is being lowered
        self._natural: dict[Buffer, View] = {}
        self._constant_views: dict[str, View | Opaque] = {}

    def new(self, shape: Sequence[Dim], dtype: np.dtype = FLOAT32, order: Sequence[int] | None = None,
            stored: np.dtype | None = None) -> View:
        """A new buffer, with its axes in `order` from the outermost. Halves are kept in float32 unless `stored`."""
        order = range(len(shape)) if order is None else order
        laid = tuple(shape[axis] for axis in order)
        buffer = Buffer(stored or (FLOAT32 if dtype in HALVES else dtype), product(shape))
        return View(buffer, dtype, laid, row_major(laid), 0, self.copy).permute(inverse(order))

    def outside(self, shape: Sequence[Dim], dtype: np.dtype, **origin: str) -> View:
        """The view of an `input` or a `constant`."""
        view = self.new(shape, dtype, stored=dtype)
        vars(view.buffer).update(origin)
        self._natural[view.buffer] = view
        return view

    def specialise(self, sizes: Sequence[Dim]) -> list[int]:
        """Makes the plan valid for these sizes alone. Ints count too, as an earlier node may have fixed them."""
        self.symbols.pinned += map(hint, sizes)
        return list(map(int, sizes))

    def is_natural(self, value: Value) -> bool:
        """Whether `value` is an input or a constant just as it is stored."""
        natural = self._natural.get(value.buffer) if isinstance(value, View) else None
        return natural is not None and natural.dtype == value.dtype and natural.same_as(value)

    def constant(self, key: str) -> Value:
        if key not in self._constant_views:
            value = self.constants[key]
            is_array = isinstance(value, np.ndarray)
            self._constant_views[key] = self.outside(value.shape, value.dtype, constant=key) if is_array \
                else Opaque(constant=key)
        return self._constant_views[key]

    def key(self, value: Value) -> str | None:
        """Its key, if it is a constant."""
        if isinstance(value, Opaque):
            return value.constant
        return value.buffer.constant if self.is_natural(value) else None

    def peek(self, value: Value) -> np.ndarray | None:
        """A constant's elements. The plan then relies on them, so an update that changes them compiles again."""
        if not isinstance(value, View) or not (key := self.key(value)):
            return None
        self.baked.add(key)
        return self.constants[key]  # type: ignore[no-any-return]

    def literal(self, values: Any, dtype: np.dtype | None = None) -> Any:
        """A constant; or Ints, if there are Syms among `values`."""
        array = np.asarray(values, object) if not isinstance(values, np.ndarray | np.generic) else np.asarray(values)
        if array.dtype.hasobject and any(isinstance(item, Sym) for item in array.flat):
            return Ints(array, dtype or INT64)
        array = array.astype(dtype or (array.dtype if isinstance(values, np.ndarray | np.generic) else INT64))
        return self.constant(self.constants.define(Node("Constant", (), ("value",), {"value": array}), [])[0])

    def view(self, value: Value) -> Any:
        """Puts Ints where a kernel can read them."""
        if not isinstance(value, Ints):
            return value
        out = self.new(value.shape, value.dtype)
        for index, item in enumerate(value.array.flat):
            self.map(Expr("{0}", value.dtype, (load(self.positions((), start=item)),)),
                     replace(out, shape=(), strides=(), offset=index))
        return out

    def positions(self, shape: Sequence[Dim], axis: int | None = None, start: Dim = 0, step: Dim = 1) -> View:
        """int64 values that count along `axis`, or that all are `start`. They take no memory."""
        strides = tuple(step if a == axis else 0 for a in range(len(shape)))
        return View(POSITIONS, INT64, tuple(shape), strides, start, self.copy)

    def map(self, expr: Expr, out: View | None = None) -> View:
        """Computes `expr`, whose views all have one shape. A new result is laid out like the first full one."""
        if out is None:
            views = expr.views()
            model = min(views, key=lambda view: sum(same(view.strides[axis], 0) for axis in view.axes)
                        + 0.5 * (view.buffer.constant is not None or view.buffer is POSITIONS))
            out = self.new(model.shape, expr.dtype, model.memory_order())
        self.steps.append(Map(out, expr, [self.node]))
        return out

    def elementwise(self, code: str, dtype: np.dtype, *operands: View, **more: Any) -> View:
        """`code` is C for one element, with {0}, {1}... for the operands, which broadcast."""
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return self.map(Expr(code, dtype, tuple(load(operand.expand(shape)) for operand in operands), **more))

    def copy(self, view: View, order: Sequence[int] | None = None, stored: np.dtype | None = None) -> View:
        return self.map(load(view), self.new(view.shape, view.dtype, order, stored))

    def dense(self, view: View, order: Sequence[int] | None = None, stored: np.dtype | None = None) -> View:
        """`view` in memory with no gaps, its axes in `order`, and halves in float32; copied only if it must be."""
        stored = stored or (FLOAT32 if view.dtype in HALVES else view.dtype)
        laid = view if order is None else view.permute(order)
        if view.buffer.dtype != stored or view.buffer is POSITIONS or not laid.contiguous:
            return self.copy(view, order, stored)
        if not all_same(laid.strides, row_major(laid.shape)):
            laid = replace(laid, strides=row_major(laid.shape))
        return laid if order is None else laid.permute(inverse(order))

    def floats(self, view: View, unit: int | None = None) -> View:
        """`view` stored in float32 with any strides, but for adjacent elements along the axis `unit`."""
        if view.buffer.dtype == FLOAT32 and (unit is None or view.unit(unit)):
            return view
        order = view.memory_order()
        if unit is not None:
            order.append(order.pop(order.index(unit % view.ndim)))
        return self.copy(view, order, FLOAT32)

    def call(self, unit: Unit, name: str, args: dict[str, Any], results: Sequence[View] = (), flops: Dim = 0,
             faults: dict[int, str] | None = None) -> None:
        """Calls a kernel. It writes `results`, and the `Output` under "out" in `args` if there is one."""
        self.steps.append(Call(unit, name, args, list(results), [self.node], flops, faults or {}))
