"""Applies one node to padded values: by a rule of rules.py, or by its own function if that takes symbolic sizes.

It is to `Padded` what the tracer is to a view. Shapes are `Ints`, as there.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from tinygrad import Tensor

from ..compiler.trace.integers import Ints, integers
from ..evaluators.on_tinygrad import TensorWalk
from ..parse.dtypes import INT64
from ..parse.graph import Node, Value
from ..registry import SMALL, Form, Forms
from ..shapes.symbols import Dim, Sym
from ..tensors import tiny
from ..tensors.tiny.primitives import TENSORS
from ..walk import Evaluator, Move, RunBody
from .lengths import CannotPad, Lengths
from .padded import Padded, broadcast

_RULES = Forms()
pads = _RULES.of  # a rule gets a `Padder` and Padded values; with `ints`, it gets Ints if all its inputs can be


def is_open(value: Value) -> bool:
    """Whether its shape or its elements depend on a length that is padded."""
    return isinstance(value, Padded | Ints)


class Padder(Evaluator):
    def __init__(self, plain: TensorWalk, lengths: Lengths) -> None:
        """`plain` computes on Tensors as they are, padding and all."""
        super().__init__(plain.operators)
        self.plain, self.lengths, self.device = plain, lengths, plain.device
        self.symbols = lengths.symbols
        self._counts: dict[int, Tensor] = {}

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        """Some of `args` are open. Those of the results that are not are Tensors or arrays."""
        op, results = self.operators[node], list[Value]()
        forms, move_for = _RULES.then_own(op, op.symbolic), functools.partial(self._move_for, args)

        def attempt(device: str) -> tuple[Value, ...]:
            if device != self.device or (found := self.apply(node, args, forms, move_for)) is None:
                raise CannotPad
            results.extend(found)
            return tuple(x.stored for x in found if isinstance(x, Padded))

        tiny.with_fallback(attempt, [x.stored if isinstance(x, Padded) else x for x in args], self.device)
        if self.lengths.symbols.pinned:
            raise CannotPad
        return [_closed(x.holding(tiny.isolated(x.stored)) if isinstance(x, Padded) else x) for x in results]

    def _move_for(self, args: Sequence[Value], form: Form) -> Move:
        data = [arg for at, arg in enumerate(args) if arg is not None and not form.const(at)]
        on_ints = form.takes_ints and any(map(is_open, data)) and all(map(_is_like_a_shape, data))
        return self._as_ints if on_ints else self.view

    def keep(self, value: Value) -> None:
        """A check is recorded as it is made."""

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        given = [_closed(self.literal(x) if isinstance(x, int | Sym | list | np.generic) else x) for x in args]
        if not any(map(is_open, given)):
            results = self.plain.build(node, given)
        elif self.operators[node].rereads:
            stored = (x.holding(tiny.in_memory(x.tensor)) if isinstance(x, Padded) else x for x in given)
            results = self.compute(node, [tiny.in_memory(x) if isinstance(x, Tensor) else x for x in stored])
        else:
            results = self.compute(node, given)
        return [x if x is None or isinstance(x, Ints) else self.view(x) for x in results]

    def read(self, value: Value) -> np.ndarray:
        if isinstance(value := _closed(value), Padded):
            raise CannotPad
        return value.array if isinstance(value, Ints) else self.plain.read(value)

    def _as_ints(self, value: Value) -> Ints:
        return value if isinstance(value, Ints) else Ints(value.astype(object), value.dtype, self)

    def literal(self, values: ArrayLike | Dim | Sequence[Dim], dtype: DTypeLike | None = None) -> Value:
        value = integers(values, dtype, self)
        return value if isinstance(value, Ints) else self.view(value)

    def view(self, value: Value) -> Padded:
        if isinstance(value := _closed(value), Ints):
            places = self.counting(value.array.size).reshape(value.shape)
            fixed = [0 if isinstance(item, Sym) else item for item in value.array.flat]
            tensor = tiny.to_tensor(np.array(fixed, value.dtype).reshape(value.shape), self.device)
            for at, item in enumerate(value.array.flat):
                if isinstance(item, Sym):
                    tensor = places.eq(at).where(self.lengths.on_device(item).cast(tensor.dtype), tensor)
            value = tensor
        return value if isinstance(value, Padded) else Padded(value, value.shape, self)

    def counting(self, count: int) -> Tensor:
        """0, 1, ... in int32, which every device has."""
        if count not in self._counts:
            self._counts[count] = tiny.to_tensor(np.arange(count, dtype=np.int32), self.device)
        return self._counts[count]

    def number(self, size: Dim) -> Tensor | int:
        """To compute with beside `counting`."""
        return self.lengths.on_device(size).int() if isinstance(size, Sym) else size

    def positions(self, shape: Sequence[Dim], axis: int) -> Padded:
        """Counts along `axis`. The other sizes are 1."""
        buckets = tuple(map(self.lengths.bucket, shape))
        return Padded(self.counting(buckets[axis]).reshape(buckets), shape, self).cast(INT64)

    def elementwise(self, op: str, *operands: Value) -> Padded:
        """A Python number or a Sym takes the type of the other operands."""
        values = {at: self.view(x) for at, x in enumerate(operands) if hasattr(x, "dtype")}
        shape, tensors = broadcast(list(values.values()))
        given = dict(zip(values, tensors))
        typed = next(tensor for at, tensor in given.items() if at >= (op == "Where"))
        for at, number in enumerate(operands):
            if isinstance(number, Sym):
                given[at] = self.lengths.on_device(number).cast(typed.dtype)
            elif at not in given:  # tinygrad would multiply by a constant divisor's reciprocal
                given[at] = number if (op, at) == ("Div", 1) else typed.const_like(number)
        return Padded(TENSORS.apply(op, *(given[at] for at in sorted(given))), shape, self)


def _closed(value: Value) -> Value:
    """As the walk holds it: a Tensor or an array, if nothing in it is symbolic."""
    if isinstance(value, Ints) and not any(isinstance(item, Sym) for item in value.array.flat):
        return value.array.astype(value.dtype)
    return value.stored if isinstance(value, Padded) and not value.open_axes else value


def _is_like_a_shape(value: Value) -> bool:
    return isinstance(value, Ints) or isinstance(value, np.ndarray) and value.dtype.kind in "ib" and value.size <= SMALL
