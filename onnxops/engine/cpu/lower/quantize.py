"""Linear quantization, as maps. They fuse with each other and into the integer kernels, so floats stay in registers."""
from __future__ import annotations

import numpy as np

from ....core import dtypes
from ....core.dtypes import FLOAT32, HALVES, INT32, UINT8
from ....core.graph import Value
from ....ops import quantize as ops
from ....ops.quantize import spread
from ...trace.expr import Expr, as_expr
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ...units import Unit


def saturated(t: Tracer, steps: View, zero: View) -> View:
    """Rounds to even, adds `zero`, and clamps to its type. NaN becomes the lowest value."""
    bounds = np.iinfo(zero.dtype)
    value, offset = t.loads(steps, zero)
    return t.map(Expr("Quantized", zero.dtype, (value, offset, as_expr(bounds.min, INT32), as_expr(bounds.max, INT32))))


@lowers(ops.quantize_linear)
def quantize_linear(t: Tracer, x: View, scale: View, zero: View | None, *, axis: int, block_size: int,
                    output_dtype: int, precision: int, saturate: int) -> Value:
    dtype = dtypes.from_code(output_dtype or 2) if zero is None else zero.dtype
    exact = dtypes.from_code(precision) if precision else scale.dtype
    if dtype not in dtypes.NATIVE or dtype.kind not in "iu" or dtype.itemsize > 2 or exact not in (FLOAT32, *HALVES):
        return NotImplemented
    if output_dtype and dtype != dtypes.from_code(output_dtype) or np.float64 in (x.dtype, scale.dtype):
        return NotImplemented
    scale, zero = (spread(part, x.shape, axis, block_size) for part in (scale, zero or t.literal(0, dtype)))
    steps = x.cast(exact).cast(FLOAT32) / scale.cast(exact).cast(FLOAT32)
    return saturated(t, steps.cast(exact), zero)


@lowers(ops.dynamic_quantize)
def dynamic_quantize(t: Tracer, x: View) -> Value:
    if x.dtype != FLOAT32:
        return NotImplemented
    x, scale, zero = t.dense(x, x.memory_order()), t.new(()), t.new((), UINT8)
    t.call(Unit.of("quantize", "choose_scale"), dict(size=x.size, x=x, scale=scale, zero=zero), [scale, zero], x.size)
    return t.QuantizeLinear(x, scale, zero), scale, zero
