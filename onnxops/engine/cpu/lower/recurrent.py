"""LSTM, GRU and RNN with their usual activations: one product for all the inputs, then one kernel for all steps."""
from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...trace.steps import load
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from .matmul import FLOATS, pack

_LSTM, _GRU_RESET_AFTER, _GRU_RESET_BEFORE, _RNN_TANH, _RNN_RELU = range(5)  # as in recurrent.c
_GATES = {_LSTM: 4, _GRU_RESET_AFTER: 3, _GRU_RESET_BEFORE: 3, _RNN_TANH: 1, _RNN_RELU: 1}


@lowers("LSTM")
def lstm(t: Tracer, x: View, w: View, r: View, bias: View | None = None, lengths: View | None = None,
         initial_h: View | None = None, initial_c: View | None = None, peepholes: View | None = None, *,
         hidden_size: int | None = None, direction: str = "forward", layout: int = 0,
         activations: Sequence[str] = (), input_forget: int = 0) -> Any:
    if peepholes or input_forget or not _usual(activations, ["sigmoid", "tanh", "tanh"], direction):
        return NotImplemented
    return _recurrent(t, _LSTM, x, w, r, bias, lengths, [initial_h, initial_c], hidden_size, direction, layout)


@lowers("GRU")
def gru(t: Tracer, x: View, w: View, r: View, bias: View | None = None, lengths: View | None = None,
        initial_h: View | None = None, *, hidden_size: int | None = None, direction: str = "forward", layout: int = 0,
        activations: Sequence[str] = (), linear_before_reset: int = 0) -> Any:
    if not _usual(activations, ["sigmoid", "tanh"], direction):
        return NotImplemented
    kind = _GRU_RESET_AFTER if linear_before_reset else _GRU_RESET_BEFORE
    results = _recurrent(t, kind, x, w, r, bias, lengths, [initial_h, None], hidden_size, direction, layout)
    return results if results is NotImplemented else results[:2]


@lowers("RNN")
def rnn(t: Tracer, x: View, w: View, r: View, bias: View | None = None, lengths: View | None = None,
        initial_h: View | None = None, *, hidden_size: int | None = None, direction: str = "forward", layout: int = 0,
        activations: Sequence[str] = ()) -> Any:
    if not any(_usual(activations, [name], direction) for name in ("tanh", "relu")):
        return NotImplemented
    kind = _RNN_TANH if _usual(activations, ["tanh"], direction) else _RNN_RELU
    results = _recurrent(t, kind, x, w, r, bias, lengths, [initial_h, None], hidden_size, direction, layout)
    return results if results is NotImplemented else results[:2]


def _usual(names: Sequence[str], defaults: list[str], direction: str) -> bool:
    return not names or [name.lower() for name in names] == defaults * (1 + (direction == "bidirectional"))


def _recurrent(t: Tracer, kind: int, x: View, w: View, r: View, bias: View | None, lengths: View | None,
               initial: list[View | None], hidden_size: int | None, direction: str, layout: int) -> Any:
    ways = {"forward": 1, "reverse": 1, "bidirectional": 2}.get(direction)
    if not ways or x.dtype not in FLOATS or not t.key(r) or x.ndim != 3 or r.ndim != 3:
        return NotImplemented
    if layout:
        x, initial = x.move(0, 1), [state and state.move(0, 1) for state in initial]
    (steps, batch, features), hidden = x.shape, hidden_size or r.shape[-1]
    width = _GATES[kind] * hidden
    expected = [(w, (ways, width, features)), (r, (ways, width, hidden)), (bias, (ways, 2 * width)),
                *((state, (ways, batch, hidden)) for state in initial)]
    if not hidden or any(given and (given.shape != shape or given.dtype != x.dtype) for given, shape in expected) \
            or lengths and (lengths.shape != (batch,) or lengths.dtype != np.int32):
        return NotImplemented

    def part(values: View, start: Any, end: Any) -> Any:
        return t.Slice(values, [start], [end], [1])

    given, new_bias = t.MatMul(x, t.Transpose(t.Reshape(w, [ways * width, -1]))), None
    if bias:
        bias = t.Cast(bias, to=1)
        recalled = part(bias, width, 2 * width)
        if kind == _GRU_RESET_AFTER:
            new_bias = t.dense(part(recalled, 2 * hidden, width))
            recalled = t.Pad(part(recalled, 0, 2 * hidden), [0, 0, 0, hidden])
        given = t.Add(t.Cast(given, to=1), t.Reshape(t.Add(part(bias, 0, width), recalled), [-1]))
    gates = [r] if _GATES[kind] != 3 else [part(r, 0, 2 * hidden), part(r, 2 * hidden, width)]
    packed, units = zip(*(pack(t, t.Transpose(weights, perm=[0, 2, 1]), "recurrent") for weights in gates))
    zero = t.literal(np.zeros((), x.dtype)).expand((ways, batch, hidden))
    h, c = (t.map(load((state or zero).expand(zero.shape)), t.new(zero.shape, x.dtype)) for state in initial)
    sums, y = t.new((ways, batch, width)), t.new((steps, batch, ways, hidden), x.dtype)
    t.call(units[0], "recurrent", dict(
        kind=kind, steps=steps, batch=batch, hidden=hidden, ways=ways, reverse=direction == "reverse",
        given=t.dense(given), r=packed[0], r_new=packed[-1], new_bias=new_bias, lengths=lengths and t.dense(lengths),
        h=h, c=c, sums=sums, y=y), [y, h, c, sums], 2 * y.size * width, {1: "a sequence length is out of range"})
    return (y.move(0, 1), h.move(0, 1), c.move(0, 1)) if layout else (y.move(2, 1), h, c)
