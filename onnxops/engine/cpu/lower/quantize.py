"""Linear quantization, as maps. They fuse with each other and into the integer kernels, so floats stay in registers."""
from __future__ import annotations

from typing import Any

import numpy as np

from ....core import dtypes
from ....core.dtypes import BY_NAME, FLOAT32
from ....ops.quantize import spread
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ..native import Unit
from .elementwise import convert
from .matmul import FLOATS

INT8, UINT8, INT32 = (BY_NAME[name] for name in ("int8", "uint8", "int32"))


def saturated(t: Tracer, steps: View, zero: View) -> View:
    """Rounds to even, adds `zero`, and clamps to its type. NaN becomes the lowest value."""
    bounds = np.iinfo(zero.dtype)
    return t.elementwise(f"quantized({{0}}, {{1}}, {bounds.min}, {bounds.max})", zero.dtype, steps, zero)


@lowers("QuantizeLinear")
def quantize_linear(t: Tracer, x: View, scale: View, zero: View | None = None, *, axis: int = 1, block_size: int = 0,
                    output_dtype: int = 0, precision: int = 0, saturate: int = 1) -> Any:
    dtype = dtypes.from_code(output_dtype or 2) if zero is None else zero.dtype
    exact = dtypes.from_code(precision) if precision else scale.dtype
    if dtype not in dtypes.NATIVE or dtype.kind not in "iu" or dtype.itemsize > 2 or exact not in FLOATS:
        return NotImplemented
    if output_dtype and dtype != dtypes.from_code(output_dtype) or np.float64 in (x.dtype, scale.dtype):
        return NotImplemented
    is_one = (key := t.key(scale)) and not t.constants.sources([key]) and (t.read(scale) == 1).all()
    scale, zero = (spread(part, x.shape, axis, block_size) for part in (scale, zero or t.literal(0, dtype)))
    steps = t.elementwise("{0}" if is_one else "{0} / {1}", exact, convert(t, x, exact), convert(t, scale, exact))
    return saturated(t, steps, zero)


@lowers("DequantizeLinear")
def dequantize_linear(t: Tracer, x: View, scale: View, zero: View | None = None, *, axis: int = 1, block_size: int = 0,
                      output_dtype: int = 0) -> Any:
    dtype = dtypes.from_code(output_dtype) if output_dtype else scale.dtype
    if x.dtype.kind not in "iu" or dtype not in FLOATS or scale.dtype not in FLOATS:
        return NotImplemented
    scale, zero = (spread(part, x.shape, axis, block_size) for part in (scale, zero or t.literal(0, x.dtype)))
    return t.elementwise("((float){0} - (float){1}) * {2}", dtype, x, zero, scale)


@lowers("DynamicQuantizeLinear")
def dynamic_quantize(t: Tracer, x: View) -> Any:
    if x.dtype != FLOAT32:
        return NotImplemented
    x, scale, zero = t.dense(x, x.memory_order()), t.new(()), t.new((), UINT8)
    t.call(Unit("quantize"), "choose_scale", dict(size=x.size, x=x, scale=scale, zero=zero), [scale, zero], x.size)
    return quantize_linear(t, x, scale, zero), scale, zero
