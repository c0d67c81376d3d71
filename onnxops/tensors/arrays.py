"""The primitives on numpy arrays. They serve shape arithmetic, folding, strings and the types that tinygrad lacks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..ops import linalg
from ..ops.cast import convert, widen
from ..ops.lib.elementwise import DERIVED
from ..ops.lib.primitives import limits_of
from ..parse.graph import Value
from ..primitives.protocol import Accumulation, Function, Kind, Reduction, register
from ..registry import Forms


def _in_python(function: Function) -> Function:
    """A function on Python floats as one on arrays, for what numpy lacks."""
    return lambda x: np.vectorize(function, [np.float64])(x).astype(x.dtype)


_ELEMENTWISE: dict[str, Function] = {
    "Where": np.where,
    "Equal": np.equal,
    "LessOrEqual": np.less_equal,
    "GreaterOrEqual": np.greater_equal,
    "IsNaN": np.isnan,
    "Max": np.maximum,
    "Min": np.minimum,
    "Sub": np.subtract,
    "Div": np.divide,
    "Quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "Remainder": np.fmod,
    "Modulo": np.mod,
    "Pow": lambda x, y: np.power(x.astype(np.float64), y.astype(np.float64)).astype(x.dtype),
    "Abs": np.abs,
    "Sign": np.sign,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.rint,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Erf": _in_python(math.erf),
    "Relu": lambda x: np.where(x < 0, 0, x),
    "Sigmoid": lambda x: np.where(x < 0, np.exp(x), 1) / (1 + np.exp(-np.abs(x))),
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Gelu": _in_python(lambda x: x * math.erfc(-x * math.sqrt(0.5)) / 2),
}
_UFUNCS = {"sum": np.add, "product": np.multiply, "log_sum_exp": np.logaddexp}
_COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


class Arrays(Kind):
    types = (np.ndarray, np.generic)
    priority = 0

    def dtype(self, x: Value) -> np.dtype:
        return x.dtype

    def constant(self, array: np.ndarray, beside: Value) -> Value:
        return array

    def read(self, x: Value) -> np.ndarray:
        return np.asarray(x)

    def apply(self, name: str, *operands: Value) -> Value:
        return (_ELEMENTWISE.get(name) or DERIVED[name])(*operands)

    def cast(self, x: Value, dtype: np.dtype) -> Value:
        return x.astype(dtype, copy=False)

    def bitcast(self, x: Value, dtype: np.dtype) -> Value:
        return x.view(dtype)

    def permute(self, x: Value, order: tuple[int, ...]) -> Value:
        return x.transpose(order)

    def expand(self, x: Value, shape: tuple[int, ...]) -> Value:
        return np.broadcast_to(x, shape, subok=not shape)  # a scalar keeps its type: see tensors/scalars.py

    def unfold(self, x: Value, axis: int, size: int, step: int) -> Value:
        windows = np.lib.stride_tricks.sliding_window_view(x, size, axis)
        return windows[(slice(None),) * axis + (slice(None, None, step),)]

    def concat(self, xs: Sequence[Value], axis: int) -> Value:
        return np.concatenate(xs, axis)

    def pad(self, x: Value, borders: Sequence[tuple[int, int]], value: Value) -> Value:
        shape = [before + size + after for size, (before, after) in zip(x.shape, borders)]
        result = np.full(shape, ("" if x.dtype.hasobject else 0) if value is None else value, x.dtype)
        result[tuple(slice(before, before + size) for size, (before, _) in zip(x.shape, borders))] = x
        return result

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        taken = x[(slice(None),) * axis + (np.reshape(indices, -1),)]  # flat, so that one string stays in an array
        return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def take_along(self, x: Value, indices: Value, axis: int) -> Value:
        return np.take_along_axis(x, indices, axis)

    def put(self, x: Value, rows: Value, updates: Value, reduction: str, lines: tuple[int, int]) -> Value:
        result = x.copy()
        if reduction == "none":
            result[rows] = updates
        else:
            _COMBINE[reduction].at(result, rows, updates)
        return result

    def reduce(self, name: Reduction, x: Value, axes: tuple[int, ...]) -> Value:
        wide, (lowest, highest) = widen(x), limits_of(x.dtype)
        if name == "max":
            result = wide.max(axes, keepdims=True, initial=lowest)
        elif name == "min":
            result = wide.min(axes, keepdims=True, initial=highest)
        else:
            result = _UFUNCS[name].reduce(wide, axes, _accumulator(name, wide), keepdims=True)
        return convert(np.asarray(result), x.dtype)

    def accumulate(self, name: Accumulation, x: Value) -> Value:
        return _UFUNCS[name].accumulate(x, -1, _accumulator(name, x)).astype(x.dtype)

    def matmul(self, a: Value, b: Value) -> Value:
        return convert(widen(a) @ widen(b), a.dtype)

    def top_indices(self, rows: Value, k: int, largest: bool) -> Value:
        """Only the best `k` are sorted."""
        rows, size = widen(rows), rows.shape[1]
        rank = size - k if largest else k - 1
        bar = np.partition(rows, rank)[:, rank : rank + 1]
        tied = (rows == bar) | (rows != rows) & (bar != bar)
        better = ((rows > bar) | (rows != rows) if largest else (rows < bar) | (bar != bar)) & ~tied
        wanted = k - better.sum(1, keepdims=True)
        if (tied.sum(1, keepdims=True) > wanted).any():
            tied &= tied.cumsum(1) <= wanted
        chosen = (np.flatnonzero(better | tied) % size).reshape(-1, k)
        step = -1 if largest else 1  # a stable sort, run from the end and read from the end, descends
        chosen = chosen[:, ::step]
        order = np.argsort(np.take_along_axis(rows, chosen, 1), kind="stable")[:, ::step]
        return np.take_along_axis(chosen, order, 1)


def without_repeats(array: np.ndarray) -> np.ndarray:
    """What a broadcast array repeats: each axis with a stride of 0 is cut to one element."""
    return array[tuple(slice(None if stride else 1) for stride in array.strides)]


def _accumulator(name: str, x: np.ndarray) -> type | None:
    """A running sum in float32 would drift."""
    return np.float64 if name == "sum" and x.dtype.kind == "f" else None


ARRAYS = register(Arrays())
FORMS = Forms()


@FORMS.of(linalg.det)
def det(x: np.ndarray) -> np.ndarray:
    linalg.check_square(x)
    return np.linalg.det(widen(x)).astype(x.dtype)
