"""A short causal convolution as one map, laid out like its input. `Conv` would transpose it there and back."""

from __future__ import annotations

import numpy as np

from ...ops import conv as ops
from ...ops.lib.common import in_float32
from ...ops.lib.elementwise import multiply_add
from ...parse.dtypes import FLOAT32
from ...parse.graph import Value
from ...shapes.symbols import hint
from ..trace.expr import load
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

MAX_TAPS = 8


@lowers(ops.causal_conv_with_state)
@in_float32
def causal_conv(
    t: Tracer, x: View, w: View, bias: View | None, past: View | None, *, activation: str, dilation: int
) -> Value:
    if not past or x.ndim != 3 or w.ndim != 3 or not 1 <= hint(w.shape[2]) <= MAX_TAPS or dilation < 1:
        return NotImplemented
    (batch, channels, length), taps = x.shape, int(w.shape[2])
    history = (taps - 1) * dilation
    expected = [(x, x.shape), (w, (channels, 1, taps)), (bias, (channels,)), (past, (batch, channels, history))]
    if any(given and (given.shape != shape or given.dtype != FLOAT32) for given, shape in expected):
        return NotImplemented
    if activation not in ("none", "silu", "swish"):
        return NotImplemented
    signal = t.new((batch, channels, history + length), order=x.memory_order())
    t.map(load(past.expand((batch, channels, history))), signal.narrow(2, 0, history))
    t.map(load(x), signal.narrow(2, history, length))
    by_tap = t.Transpose(w, perm=[2, 0, 1])  # folded, so each tap's weights are adjacent
    total = load((bias.reshape((bias.size, 1)) if bias else t.literal(np.float32(0))).expand(x.shape))
    for tap in range(taps):
        weight = load(by_tap.narrow(0, tap, 1).expand(x.shape))
        total = multiply_add(load(signal.narrow(2, tap * dilation, length)), weight, total)
    y = t.map(total, t.new(x.shape, order=x.memory_order()))
    return y if activation == "none" else t.Swish(y), signal.narrow(2, length, history)
