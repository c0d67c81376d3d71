"""LSTM, GRU and RNN with their usual activations: one product for all the inputs, then one kernel for all steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...ops import recurrent as ops
from ...ops.lib.common import in_float32
from ...parse.dtypes import FLOAT32
from ...parse.graph import Value
from ...shapes.symbols import Dim
from ..trace.expr import load
from ..trace.tracer import NeedsHost, Tracer, lowers
from ..trace.views import View
from .weights import pack

_LSTM, _GRU_RESET_AFTER, _GRU_RESET_BEFORE, _RNN_TANH, _RNN_RELU = range(5)  # as in recurrent.c
_GATES = {_LSTM: 4, _GRU_RESET_AFTER: 3, _GRU_RESET_BEFORE: 3, _RNN_TANH: 1, _RNN_RELU: 1}
_UNUSUAL = "the kernel takes float32, constant weights and the usual activations"  # generated ones would unroll time


@lowers(ops.lstm)
@in_float32
def lstm(
    t: Tracer,
    x: View,
    w: View,
    r: View,
    bias: View | None,
    lengths: View | None,
    initial_h: View | None,
    initial_c: View | None,
    peepholes: View | None,
    *,
    input_forget: int,
    **attrs: Any,
) -> Value:
    kinds = {} if peepholes or input_forget else {"sigmoid tanh tanh": _LSTM}
    return _recurrent(t, kinds, x, w, r, bias, lengths, [initial_h, initial_c], **attrs)


@lowers(ops.gru)
@in_float32
def gru(
    t: Tracer,
    x: View,
    w: View,
    r: View,
    bias: View | None,
    lengths: View | None,
    initial_h: View | None,
    *,
    linear_before_reset: int,
    **attrs: Any,
) -> Value:
    kinds = {"sigmoid tanh": _GRU_RESET_AFTER if linear_before_reset else _GRU_RESET_BEFORE}
    return _recurrent(t, kinds, x, w, r, bias, lengths, [initial_h, None], **attrs)


@lowers(ops.rnn)
@in_float32
def rnn(
    t: Tracer, x: View, w: View, r: View, bias: View | None, lengths: View | None, initial_h: View | None, **attrs: Any
) -> Value:
    return _recurrent(t, {"tanh": _RNN_TANH, "relu": _RNN_RELU}, x, w, r, bias, lengths, [initial_h, None], **attrs)


def _recurrent(
    t: Tracer,
    kinds: dict[str, int],
    x: View,
    w: View,
    r: View,
    bias: View | None,
    lengths: View | None,
    initial: list[View | None],
    *,
    hidden_size: int | None,
    direction: str,
    layout: int,
    activations: Sequence[str] | None,
    activation_alpha: Sequence[float],
    activation_beta: Sequence[float],
    clip: float | None,
    output_sequence: int,
) -> Value:
    """`kinds` has the kernel's modes by their activations, the op's default first."""
    ways = {"forward": 1, "reverse": 1, "bidirectional": 2}.get(direction)
    names = [name.lower() for name in activations or ()]
    kind = next((kind for usual, kind in kinds.items() if names in ([], usual.split() * (ways or 1))), None)
    if kind is None or clip is not None or activation_alpha or activation_beta:
        raise NeedsHost(_UNUSUAL)
    if not ways or x.dtype != FLOAT32 or not t.key(r) or x.ndim != 3 or r.ndim != 3:
        raise NeedsHost(_UNUSUAL)
    if layout:
        x, initial = x.move(0, 1), [state and state.move(0, 1) for state in initial]
    (steps, batch, features), hidden = x.shape, hidden_size or r.shape[-1]
    width = _GATES[kind] * hidden
    expected = [
        (w, (ways, width, features)),
        (r, (ways, width, hidden)),
        (bias, (ways, 2 * width)),
        *((state, (ways, batch, hidden)) for state in initial),
    ]
    if (
        not hidden
        or any(given and (given.shape != shape or given.dtype != x.dtype) for given, shape in expected)
        or lengths
        and (lengths.shape != (batch,) or lengths.dtype != np.int32)
    ):
        raise NeedsHost(_UNUSUAL)

    def part(values: View, start: Dim, end: Dim) -> Value:
        return t.Slice(values, [start], [end], [1])

    given, new_bias = t.MatMul(x, t.Transpose(t.Reshape(w, [ways * width, -1]))), None
    if bias:
        recalled = part(bias, width, 2 * width)
        if kind == _GRU_RESET_AFTER:
            new_bias = t.dense(part(recalled, 2 * hidden, width))
            recalled = t.Pad(part(recalled, 0, 2 * hidden), [0, 0, 0, hidden])
        given = t.Add(given, t.Reshape(t.Add(part(bias, 0, width), recalled), [-1]))
    gates = [r] if _GATES[kind] != 3 else [part(r, 0, 2 * hidden), part(r, 2 * hidden, width)]
    packed, units = zip(*(pack(t, t.Transpose(weights, perm=[0, 2, 1]), "recurrent") for weights in gates))
    zero = t.literal(np.zeros((), x.dtype)).expand((ways, batch, hidden))
    h, c = (t.map(load((state or zero).expand(zero.shape)), t.new(zero.shape, x.dtype)) for state in initial)
    sums, y = t.new((ways, batch, width)), t.new((steps, batch, ways, hidden), x.dtype)
    t.call(
        units[0],
        dict(
            kind=kind,
            steps=steps,
            batch=batch,
            hidden=hidden,
            ways=ways,
            reverse=direction == "reverse",
            given=t.dense(given),
            r=packed[0],
            r_new=packed[-1],
            new_bias=new_bias,
            lengths=lengths and t.dense(lengths),
            h=h,
            c=c,
            sums=sums,
            y=y,
        ),
        [y, h, c, sums],
        2 * y.size * width,
        {1: "a sequence length is out of range"},
    )
    return (y.move(0, 1), h.move(0, 1), c.move(0, 1)) if layout else (y.move(2, 1), h, c)
