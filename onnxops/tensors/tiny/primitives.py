"""The primitives on tinygrad's Tensors."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor

from ...ops.lib.elementwise import DERIVED
from ...ops.lib.primitives import offsets_along, take
from ...ops.reduce import NEUTRAL
from ...parse import dtypes
from ...parse.graph import Value
from ...primitives.protocol import Accumulation, Declined, Function, Kind, Reduction, register
from ..arrays import ARRAYS
from . import reductions, special
from .arithmetic import opaque
from .rows import argsort_rows, put_rows, take_rows
from .state import can_read, defer_check, must_stay_lazy
from .tensors import numpy_dtype, realize, tiny_dtype, to_numpy, to_tensor

_MOST_JOINED = 8  # one kernel reads all of its inputs for every element
_ELEMENTWISE: dict[str, Function] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Less": operator.lt,
    "Greater": operator.gt,
    "And": operator.and_,
    "Or": operator.or_,
    "Xor": operator.xor,
    "Not": operator.invert,
    "BitwiseNot": operator.invert,
    "ShiftLeft": operator.lshift,
    "ShiftRight": operator.rshift,
    "Where": Tensor.where,
    "Equal": Tensor.eq,
    "IsNaN": Tensor.isnan,
    "LessOrEqual": lambda a, b: (a < b) | a.eq(b),  # tinygrad's own <= and >= are true for NaN
    "GreaterOrEqual": lambda a, b: (a > b) | a.eq(b),
    "Sub": special.subtract,
    "Div": special.divide,
    "Quotient": functools.partial(Tensor.div, rounding_mode="trunc"),
    "Remainder": functools.partial(special.remainder, floored=False),
    "Modulo": functools.partial(special.remainder, floored=True),
    "Pow": special.power,
    "Abs": special.absolute,
    "Sign": special.sign,
    "Ceil": Tensor.ceil,
    "Floor": Tensor.floor,
    "Round": special.round_to_even,
    "Reciprocal": lambda x: opaque(x).reciprocal(),
    "Sqrt": Tensor.sqrt,
    "Exp": Tensor.exp,
    "Log": Tensor.log,
    "Relu": lambda x: ((x > 0) | x.isnan()).where(x, 0),
    **{
        name: getattr(special, name.lower())
        for name in "Expm1 Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf".split()
    },
    "Sigmoid": special.sigmoid,
    "Softplus": special.softplus,
    "Gelu": special.gelu,
}


class Tensors(Kind):
    types = (Tensor,)
    differentiable = True

    def dtype(self, x: Tensor) -> np.dtype:
        return numpy_dtype(x.dtype)

    def constant(self, array: np.ndarray, beside: Tensor) -> Value:
        return to_tensor(array, beside.device)

    def positions(self, shape: Sequence[int], axis: int, beside: Tensor) -> Value:
        if not shape[axis]:
            return super().positions(shape, axis, beside)
        return Tensor.arange(shape[axis], dtype="int64").reshape(shape)

    def read(self, x: Tensor) -> np.ndarray:
        return to_numpy(x)

    def checked(self, x: Tensor, is_wrong: Function, message: str, *sizes: int) -> Value:
        if can_read():
            return super().checked(x, is_wrong, message, *sizes)
        defer_check(is_wrong(x))
        return x

    def apply(self, name: str, *operands: Value) -> Value:
        return (_ELEMENTWISE.get(name) or DERIVED[name])(*operands)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        source = self.dtype(x)
        if dtype not in dtypes.NATIVE:
            raise Declined
        if dtypes.is_float(source) and dtype.kind in "iu":
            x = x.trunc()  # or tinygrad would push the cast into a `where`, and fail on a NaN constant there
        if source != dtype and (dtypes.is_bfloat16(source) or dtypes.is_bfloat16(dtype)):
            x = x.float()
        return x.cast(tiny_dtype(dtype))

    def bitcast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if dtype not in dtypes.NATIVE:
            raise Declined
        if dtypes.BOOL in (self.dtype(x), dtype):
            return self.cast(x, dtype).contiguous()
        return x.bitcast(tiny_dtype(dtype))

    def unfold(self, x: Tensor, axis: int, size: int, step: int) -> Tensor:
        return x.unfold(axis, size, step)

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        parts = [x for x in xs if x.shape[axis]] or [xs[0]]
        while len(parts) > 1:
            groups = [parts[start : start + _MOST_JOINED] for start in range(0, len(parts), _MOST_JOINED)]
            parts = [Tensor.cat(*group, dim=axis).contiguous() for group in groups]
        return parts[0]

    def pad(self, x: Tensor, borders: Sequence[tuple[int, int]], value: Tensor | None) -> Tensor:
        padded = x.pad(tuple(borders))
        return padded if value is None else x.const_like(1).bool().pad(tuple(borders)).where(padded, value)

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        before, after = x.shape[:axis], x.shape[axis + 1 :]
        rows = take_rows(x.reshape(math.prod(before), x.shape[axis], math.prod(after)), indices.reshape(-1))
        return rows.reshape((*before, *indices.shape, *after))

    def take_along(self, x: Value, indices: Tensor, axis: int) -> Tensor:
        return take(x.reshape(math.prod(x.shape)), offsets_along(x.shape, indices, axis, x.shape))

    def put(self, x: Tensor, rows: Tensor, updates: Tensor, reduction: str, lines: tuple[int, int]) -> Tensor:
        return put_rows(x[None], rows, updates[None], reduction, (1, 1) if x.device == "CPU" else lines)[0]

    def reduce(self, name: Reduction, x: Value, axes: tuple[int, ...]) -> Tensor:
        if not x.numel():  # the result follows from the shape alone
            return self.constant(ARRAYS.reduce(name, np.empty(x.shape, self.dtype(x)), axes), x)
        return reductions.BY_NAME[name](x, axes)

    def accumulate(self, name: Accumulation, x: Tensor) -> Tensor:
        return reductions.scan(x, reductions.BY_NAME[name], NEUTRAL[name])

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if (dtype := self.dtype(a)) not in dtypes.HALVES:
            return reductions.dot(a, b)
        return self.cast(reductions.dot(a.float(), b.float()), dtype).contiguous()

    def top_indices(self, rows: Tensor, k: int, largest: bool) -> Tensor:
        if can_read():
            return self.constant(ARRAYS.top_indices(to_numpy(rows), k, largest), rows)
        return argsort_rows(rows, largest)[:, :k]

    def detached(self, x: Tensor) -> Tensor:
        return x.detach()

    def stored(self, x: Tensor) -> Tensor:
        return x.contiguous()

    def compute(self, xs: Sequence[Value]) -> None:
        if not must_stay_lazy():
            realize(xs)

    def for_slicing(self, x: Tensor) -> Value:
        """tinygrad compiles a kernel for each offset that it slices at, and slows down with many live Tensors."""
        return x if must_stay_lazy() else to_numpy(x)


TENSORS = register(Tensors())
