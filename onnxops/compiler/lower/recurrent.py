"""LSTM, GRU and RNN with their usual activations: one product for all the inputs, then one kernel for all steps."""

from __future__ import annotations

import numpy as np

from ...ops import recurrent as ops
from ...ops.lib.common import in_float32
from ...ops.recurrent import Recurrence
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
def lstm(t: Tracer, *inputs: View | None, attrs: Recurrence, input_forget: int) -> Value:
    *others, peepholes = inputs
    return _recurrent(t, {} if peepholes or input_forget else {"sigmoid tanh tanh": _LSTM}, others, attrs)


@lowers(ops.gru)
@in_float32
def gru(t: Tracer, *inputs: View | None, attrs: Recurrence, linear_before_reset: int) -> Value:
    kinds = {"sigmoid tanh": _GRU_RESET_AFTER if linear_before_reset else _GRU_RESET_BEFORE}
    return _recurrent(t, kinds, [*inputs, None], attrs)


@lowers(ops.rnn)
@in_float32
def rnn(t: Tracer, *inputs: View | None, attrs: Recurrence) -> Value:
    return _recurrent(t, {"tanh": _RNN_TANH, "relu": _RNN_RELU}, [*inputs, None], attrs)


def _recurrent(t: Tracer, kinds: dict[str, int], inputs: list[View | None], attrs: Recurrence) -> Value:
    """`kinds` has the kernel's modes by their activations, the op's default first. `inputs` end with h and c."""
    ways, names = attrs.ways, [name.lower() for name in attrs.activations or ()]
    kind = next((kind for usual, kind in kinds.items() if names in ([], usual.split() * ways)), None)
    if kind is None or attrs.clip is not None or attrs.activation_alpha or attrs.activation_beta:
        raise NeedsHost(_UNUSUAL)
    x, w, r, bias, lengths, *initial = attrs.time_first(_GATES[kind], inputs)
    floats = all(given.dtype == FLOAT32 for given in (x, w, r, bias, *initial) if given)
    if not floats or not t.key(r) or not r.shape[-1] or lengths and lengths.dtype != np.int32:
        raise NeedsHost(_UNUSUAL)
    (steps, batch, _), (_, width, hidden) = x.shape, r.shape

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
            reverse=attrs.direction == "reverse",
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
    return (y.move(0, 1), h.move(0, 1), c.move(0, 1)) if attrs.layout else (y.move(2, 1), h, c)
