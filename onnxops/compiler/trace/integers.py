"""Shape arithmetic on symbolic integers. It launches no kernel: a plan computes the results among its sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ...ops.index import gather
from ...parse.dtypes import BOOL, INT64
from ...parse.graph import Value
from ...registry import SMALL
from ...shapes.symbols import Dim, Sym, Symbols, fits, largest, smallest, without_guessing
from ...system.records import record
from ...tensors import arrays as arrays  # `take` computes on numpy's arrays, so their kind must be registered
from ...tensors.symbolic import Traced


class IntsEmitter(Protocol):
    """Computes what cannot stay symbolic: the compiler's `Emitter`, or a device's `Padder`."""

    symbols: Symbols

    def view(self, value: Value) -> Value: ...
    def elementwise(self, op: str, *operands: Value) -> Value: ...


def _quotient(a: Dim, b: Dim) -> Dim:
    return a // b if bool(a < 0) == bool(b < 0) else -(-a // b)


PREDICATES: dict[str, Callable[..., Dim]] = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}
ON_BOOLS: dict[str, Callable[..., Dim]] = {
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.not_,
}
PRIMITIVES: dict[str, Callable[..., Dim]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Quotient": _quotient,
    "Modulo": operator.mod,
    "Neg": operator.neg,
    "Abs": abs,
    "Max": largest,
    "Min": smallest,
    "AtLeast": largest,
    "AtMost": smallest,
    "Where": lambda test, a, b: a if test else b,
    **PREDICATES,
}


@record(eq=False)
class Ints(Traced):
    """A few integers or bools, such as a shape. What cannot be done on them symbolically is done by a kernel."""

    array: np.ndarray  # of ints and Syms
    dtype: np.dtype
    emitter: IntsEmitter

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def ndim(self) -> int:
        return self.array.ndim

    def reshape(self, shape: Sequence[int]) -> Ints:
        return replace(self, array=self.array.reshape(shape))

    def permute(self, order: Sequence[int]) -> Ints:
        return replace(self, array=self.array.transpose(order))

    def __getitem__(self, pieces: tuple[slice, ...]) -> Ints:
        return replace(self, array=self.array[pieces])

    def take(self, indices: Ints, axis: int) -> Ints | None:
        """None if an index is symbolic."""
        if any(isinstance(index, Sym) for index in indices.array.flat):
            return None
        return replace(self, array=np.asarray(gather(self.array, indices.array.astype(INT64), axis=axis), object))

    def expand(self, shape: Sequence[int]) -> Value:
        if any(isinstance(size, Sym) for size in shape) or np.prod(shape, dtype=float) > SMALL:
            return self.emitter.view(self).expand(shape)
        return replace(self, array=np.broadcast_to(self.array, shape))

    def apply(self, op: str, *operands: Value) -> Value:
        dtype = next((x.dtype for x in operands[op == "Where" :] if isinstance(x, Traced)), self.dtype)
        function = PRIMITIVES.get(op) or (ON_BOOLS.get(op) if dtype == BOOL else None)
        if function and all(isinstance(x, Ints | int | Sym) for x in operands):
            grids = [x.array if isinstance(x, Ints) else np.array(x, object) for x in operands]
            if np.broadcast(*grids).size <= SMALL:
                with without_guessing(self.emitter.symbols):
                    items = np.frompyfunc(function, len(grids), 1)(*grids)
                    if result := self.holding(items, BOOL if op in PREDICATES else dtype):
                        return result
        return self.emitter.elementwise(op, *operands)

    def cast(self, dtype: np.dtype) -> Value:
        with without_guessing(self.emitter.symbols):
            items = np.frompyfunc(bool, 1, 1)(self.array) if dtype == BOOL else self.array
            if dtype.kind in "iub" and (result := self.holding(items, dtype)):
                return result
        return self.emitter.view(self).cast(dtype)

    def checked(self, failed: Value, message: str, *sizes: Dim) -> Value:
        if isinstance(failed, Ints) and not any(failed.array.flat):
            return self
        return self.emitter.view(self).checked(failed, message, *sizes)

    def holding(self, items: Value, dtype: np.dtype) -> Ints | None:
        """`items` as Ints of `dtype`; or None if they would wrap around in it, as only a kernel does that."""
        array = np.array(np.frompyfunc(lambda item: item if isinstance(item, Sym) else int(item), 1, 1)(items), object)
        return Ints(array, dtype, self.emitter) if all(fits_in(item, dtype) for item in array.flat) else None


def fits_in(item: Dim, dtype: np.dtype) -> bool:
    return fits(item, *_bounds(dtype))


@functools.cache
def _bounds(dtype: np.dtype) -> tuple[int, int]:
    return (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1))


def integers(values: ArrayLike | Dim | Sequence[Dim], dtype: DTypeLike | None, emitter: IntsEmitter) -> Value:
    """An array; or Ints, if there are Syms among `values`. Python's ints are int64 by default."""
    typed = isinstance(values, np.ndarray | np.generic)
    array = np.asarray(values, None if typed else object)
    dtype = np.dtype(dtype or (array.dtype if typed else INT64))
    if array.dtype.hasobject and any(isinstance(item, Sym) for item in array.flat):
        return Ints(array, dtype, emitter)
    return array.astype(dtype)
