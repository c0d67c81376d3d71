"""JAX's own ops, for the nodes that mean the same. Each leaves all other cases to the op's function."""

from __future__ import annotations

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ..consts import Const
from ..ops import activation, conv, linalg, pool, signal
from ..ops.lib.common import axis_of, in_float32
from ..ops.lib.window import Axis, Convolution, Window
from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import Forms

FORMS = Forms()


def _is_usual(x: Array, window: Window = ()) -> bool:
    return dtypes.is_float(x.dtype) and x.size > 0 and all(axis.output for axis in window)


@FORMS.of(conv.conv)
def convolve(b: Builder, x: Array, w: Array, bias: Array | None, *, attrs: Convolution) -> Value:
    window = attrs.window(x.shape, w.shape)
    if not (_is_usual(x, window) and _is_usual(w)) or x.dtype != w.dtype:
        return NotImplemented
    y = lax.conv_general_dilated(
        x,
        w,
        [axis.stride for axis in window],
        [(axis.before, axis.after) for axis in window],
        rhs_dilation=[axis.dilation for axis in window],
        feature_group_count=attrs.group,
    )
    return conv.add_bias(b, y, bias)


@FORMS.of(pool.pool)
def pooled(x: Array, *, window: Window, sums: bool) -> Value:
    window = (*[Axis(1, 1, 1, 0, 0, size) for size in x.shape[:2]], *map(Axis._make, window))
    if not _is_usual(x, window) or any(axis.dilation > 1 for axis in window):  # JAX has no gradient for those
        return NotImplemented
    borders = [(axis.before, max(axis.past_end(size), 0)) for axis, size in zip(window, x.shape)]
    start, combine = (0.0, lax.add) if sums else (-np.inf, lax.max)
    kernel, strides = [axis.kernel for axis in window], [axis.stride for axis in window]
    return lax.reduce_window(x, start, combine, kernel, strides, borders)


@FORMS.of(activation.softmax)
@in_float32
def softmax(x: Array, *, axis: int) -> Value:
    return jax.nn.softmax(x, axis_of(axis, x.ndim)) if _is_usual(x) else NotImplemented


@FORMS.of(linalg.det)
@in_float32
def det(x: Array) -> Value:
    return jnp.linalg.det(x) if _is_usual(x) else NotImplemented


@FORMS.of(signal.dft)
@in_float32
def dft(x: Array, dft_length: Const[int | None], axis: Const[int], *, inverse: int, onesided: int) -> Value:
    n, axis = signal.dft_geometry(x, dft_length, axis, inverse, onesided)
    z = x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])
    z = getattr(jnp.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")(z, n, axis)
    return jnp.stack([z] if inverse and onesided else [z.real, z.imag], -1)
