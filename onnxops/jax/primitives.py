"""The primitives on JAX's arrays. Unless 64-bit types are enabled, each stands for the type of half its width."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ..frameworks.walk import Unreadable
from ..ops.lib.elementwise import DERIVED
from ..ops.lib.primitives import limits_of
from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.protocol import Accumulation, Declined, Function, Kind, Reduction, register
from ..tensors.arrays import without_repeats
from . import checks

_SAME_NAME = """Abs Sign Ceil Floor Round Reciprocal Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh
    Asinh Acosh Atanh Where IsNaN Equal""".split()
_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(jnp, name.lower()) for name in _SAME_NAME},
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
    "Sub": operator.sub,
    "Div": operator.truediv,
    "Pow": lambda x, y: jnp.pow(jnp.where((x == 0) & (y == 0), 1, x), y),  # JAX's gradient of 0 ** 0 is NaN
    "Quotient": lambda a, b: (a - jnp.fmod(a, b)) // b,
    "Remainder": jnp.fmod,
    "Modulo": jnp.mod,
    "Erf": lax.erf,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Gelu": functools.partial(jax.nn.gelu, approximate=False),
}
_COMBINE = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def actual_type(dtype: np.dtype) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype)


def from_host(array: np.ndarray) -> Array:
    """An integer that does not fit in 32 bits is an error, unless it only means "no limit"."""
    if (dtype := actual_type(array.dtype)) != array.dtype and dtype.kind in "iu":
        low, high = limits_of(dtype)
        outside = array[(array < low) | (array > high)]
        if (wrong := outside[np.abs(outside.astype(float)) < 2**62]).size:
            raise OverflowError(f"{wrong[0]} does not fit {dtype.name}: enable jax_enable_x64")
        array = array.clip(low, high)
    if array.size and not all(array.strides):  # a fill, which a trace should not hold whole
        return jnp.broadcast_to(jnp.asarray(without_repeats(array), dtype), array.shape)
    return jnp.asarray(array, dtype)


def concrete(x: Value) -> Value:
    """None if JAX only traces it. Under `jax.grad` alone, values are known."""
    return x.to_concrete_value() if isinstance(x, jax.core.Tracer) else x


def is_traced(*values: Value) -> bool:
    return any(x is not None and concrete(x) is None for x in values)


class Arrays(Kind):
    types = (Array, jax.core.Tracer)
    differentiable = True

    def dtype(self, x: Array) -> np.dtype:
        return x.dtype

    def constant(self, array: np.ndarray, beside: Array) -> Array:
        if array.dtype not in dtypes.NATIVE:
            raise Declined
        return from_host(array)

    def read(self, x: Array) -> np.ndarray:
        if is_traced(x):
            raise Unreadable("and there are none under jax.jit, jax.vmap or a lax loop: run the model without them")
        return np.asarray(concrete(x))

    def checked(self, x: Array, is_wrong: Function, message: str, *sizes: int) -> Array:
        if not is_traced(wrong := is_wrong(x)):
            return super().checked(x, is_wrong, message, *sizes)
        checks.defer(wrong.any())
        return x

    def apply(self, name: str, *operands: Value) -> Array:
        return (_ELEMENTWISE.get(name) or DERIVED[name])(*operands)

    def cast(self, x: Array, dtype: np.dtype) -> Array:
        if dtype not in dtypes.NATIVE:
            raise Declined
        return x.astype(actual_type(dtype))

    def bitcast(self, x: Array, dtype: np.dtype) -> Array:
        if dtype not in dtypes.NATIVE:
            raise Declined
        return x.view(dtype)

    def permute(self, x: Array, order: tuple[int, ...]) -> Array:
        return x.transpose(order)

    def expand(self, x: Array, shape: tuple[int, ...]) -> Array:
        return jnp.broadcast_to(x, shape)

    def unfold(self, x: Array, axis: int, size: int, step: int) -> Array:
        places = np.arange(0, x.shape[axis] - size + 1, step)[:, None] + np.arange(size)
        return jnp.moveaxis(self.take(x, places, axis), axis + 1, -1)

    def concat(self, xs: Sequence[Array], axis: int) -> Array:
        return jnp.concatenate(xs, axis)

    def pad(self, x: Array, borders: Sequence[tuple[int, int]], value: Array | None) -> Array:
        return lax.pad(x, jnp.zeros((), x.dtype) if value is None else value, [(*border, 0) for border in borders])

    def take(self, x: Array, indices: Value, axis: int) -> Array:
        return jnp.take(x, indices, axis, mode="clip")

    def take_along(self, x: Array, indices: Array, axis: int) -> Array:
        return jnp.take_along_axis(x, indices, axis, mode="clip")

    def put(self, x: Array, rows: Array, updates: Array, reduction: str, lines: tuple[int, int]) -> Array:
        return getattr(x.at[rows], _COMBINE[reduction])(updates)

    def reduce(self, name: Reduction, x: Array, axes: tuple[int, ...]) -> Array:
        if name in ("sum", "product"):
            return (x.sum if name == "sum" else x.prod)(axes, x.dtype, keepdims=True)
        initial = limits_of(x.dtype)[name == "min"] if 0 in x.shape else None
        result = getattr(x, name)(axes, keepdims=True, initial=initial)
        # XLA's reductions on the CPU can lose a NaN.
        return jnp.where(jnp.isnan(x).any(axes, keepdims=True), np.nan, result) if dtypes.is_float(x.dtype) else result

    def accumulate(self, name: Accumulation, x: Array) -> Array:
        return {"sum": lax.cumsum, "product": lax.cumprod, "log_sum_exp": lax.cumlogsumexp}[name](x, x.ndim - 1)

    def matmul(self, a: Array, b: Array) -> Array:
        wide = np.float32 if a.dtype in dtypes.HALVES else a.dtype
        return jnp.matmul(a, b, preferred_element_type=wide).astype(a.dtype)

    def top_indices(self, rows: Array, k: int, largest: bool) -> Array:
        order = jnp.argsort(lax.stop_gradient(rows), 1, stable=True, descending=largest)
        return self.cast(order[:, :k], dtypes.INT64)

    def scan(self, step: Function, times: Value, states: list[Value]) -> tuple[Value, list[Value]]:
        states, stacked = lax.scan(lambda old, time: (new := step(time, old), new[0]), states, times)
        return stacked, states

    def detached(self, x: Array) -> Array:
        return lax.stop_gradient(x)


ARRAYS = register(Arrays())
