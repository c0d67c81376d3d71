"""RNN, GRU and LSTM. Each gives a function for one step; the loop over time and directions is shared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..parse.graph import Node, Value
from ..primitives.protocol import kind_of
from ..registry import Attributes, op
from ..shapes.equations import Equations, Known
from . import activation
from .lib.common import in_float32
from .lib.elementwise import at_least, at_most, where
from .lib.primitives import beside, check_range, filled, product, sliced, stored, swapped, take
from .math import tanh
from .sequence import join
from .shape import transpose

Activation = Callable[[Value], Value]
# Takes the direction, its activations, its input times W plus the biases, and the states. Gives the next states.
Step = Callable[..., list[Value]]

_ACTIVATIONS: dict[str, tuple[Callable[..., Value], dict[str, float]]] = {
    "relu": (activation.relu, {}),
    "tanh": (tanh, {}),
    "sigmoid": (activation.sigmoid, {}),
    "softplus": (activation.softplus, {}),
    "softsign": (activation.softsign, {}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (activation.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (activation.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: where(x < alpha, 0, x), {"alpha": 1.0}),
    "elu": (activation.elu, {"alpha": 1.0}),
}
_FAN_IN = 8


class _Joiner:
    """Concatenates values a few at a time. In tinygrad, one Concat of n values takes time in n squared."""

    def __init__(self) -> None:
        self.levels: list[list[Value]] = []

    def add(self, value: Value, level: int = 0) -> Value:
        """Returns `value` or, if it filled a group, the join that now holds it."""
        if level == len(self.levels):
            self.levels.append([])
        self.levels[level].append(value)
        if len(self.levels[level]) < _FAN_IN:
            return value
        full, self.levels[level] = self.levels[level], []
        return self.add(join(full, 0), level + 1)

    def joined(self) -> Value:
        return join([value for level in reversed(self.levels) for value in level], 0)


class Recurrence(Attributes):
    """The attributes that RNN, GRU and LSTM share."""

    hidden_size: int | None = None
    direction: str = "forward"
    layout: int = 0
    activations: Sequence[str] | None = None
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float | None = None
    output_sequence: int = 0

    @property
    def ways(self) -> int:
        if self.direction not in ("forward", "reverse", "bidirectional"):
            raise ValueError(f"direction {self.direction!r} is unknown")
        return 1 + (self.direction == "bidirectional")

    def functions(self, defaults: list[str]) -> list[Activation]:
        """The activations of all directions. Only those that take an alpha or a beta use up the next in its list."""
        given, functions = {"alpha": iter(self.activation_alpha), "beta": iter(self.activation_beta)}, []
        for name in self.activations or defaults * self.ways:
            if name.lower() not in _ACTIVATIONS:
                raise ValueError(f"activation {name!r} is unknown")
            function, usual = _ACTIVATIONS[name.lower()]
            functions.append(functools.partial(function, **{key: next(given[key], usual[key]) for key in usual}))
        if len(functions) not in (len(defaults) * self.ways, len(defaults) * 2):
            raise ValueError(f"it needs {len(defaults) * self.ways} activations, got {len(functions)}")
        return list(functions)

    def clipped(self, x: Value) -> Value:
        return x if self.clip is None else at_most(at_least(x, -self.clip), self.clip)

    def time_first(self, gates: int, inputs: Sequence[Value]) -> list[Value]:
        """Checks the shapes of X, W, R, B, sequence_lens and the initial states. Returns them in layout 0."""
        x, w, r, bias, lengths, *initial = inputs
        ways, hidden = self.ways, self.hidden_size or r.shape[-1]
        if self.layout:
            x, initial = swapped(x, 0, 1), [None if state is None else swapped(state, 0, 1) for state in initial]
        _, batch, width = x.shape
        for name, given, shape in [
            ("W", w, (ways, gates * hidden, width)),
            ("R", r, (ways, gates * hidden, hidden)),
            ("B", bias, (ways, 2 * gates * hidden)),
            ("sequence_lens", lengths, (batch,)),
            *(("an initial state", state, (ways, batch, hidden)) for state in initial),
        ]:
            if given is not None and given.shape != shape:
                raise ValueError(f"{name} has shape {given.shape}, not {shape}")
        return [x, w, r, bias, lengths, *initial]


def _linear(x: Value, weights: Value) -> Value:
    return product(x, swapped(weights, 0, 1))


def over_time(
    step: Callable[..., list[Value]], inputs: Value, states: list[Value], lengths: Value, backward: bool
) -> list[Value]:
    """Returns all hidden states, then the last of each state. The time index is a tensor, so that every step runs
    the same kernels."""

    def advance(now: Value, states: list[Value]) -> list[Value]:
        new = step(take(inputs, now)[0], *states)
        if lengths is None:
            return list(map(stored, new))
        return [stored(where((now < lengths)[:, None], *pair)) for pair in zip(new, states)]

    times, order = np.arange(inputs.shape[0], dtype=np.int32)[:, None], slice(None, None, -1 if backward else 1)
    y, states = kind_of(inputs).scan(advance, times[order], states) or _unrolled(advance, times[order], states, inputs)
    y = sliced(y, 0, order)
    if lengths is None:
        return [y, *states]
    within = beside(inputs, times) < lengths
    return [where(within[..., None], y, 0), *(where((lengths > 0)[:, None], state, 0) for state in states)]


def _unrolled(advance: Step, times: np.ndarray, states: list[Value], like: Value) -> tuple[Value, list[Value]]:
    joiner = _Joiner()
    for time in times:
        states = advance(beside(like, time), states)
        held = joiner.add(states[0][None])
        kind_of(held).compute([held, *states])
    return joiner.joined(), states


def _run(step: Step, gates: int, defaults: list[str], given: list[Value], attrs: Recurrence) -> tuple[Value, ...]:
    x, w, r, bias, lengths, *initial = attrs.time_first(gates, given)
    (count, batch, _), hidden = x.shape, r.shape[-1]
    if lengths is not None:
        check_range(lengths, 0, count, "sequence length")
    functions, each = attrs.functions(defaults), len(defaults)
    runs = []
    for way in range(attrs.ways):
        states = [filled(x, (batch, hidden)) if state is None else state[way] for state in initial]
        if 0 in (count, batch, hidden):
            runs.append([filled(x, (count, batch, hidden)), *states])
            continue
        inputs = _linear(x, w[way])
        if bias is not None:
            inputs = inputs + (bias[way, : gates * hidden] + bias[way, gates * hidden :])
        own_step = functools.partial(step, way, functions[way * each :][:each])
        backward = way == 1 or attrs.direction == "reverse"
        runs.append(over_time(own_step, stored(inputs), list(map(stored, states)), lengths, backward))
    y, *last = (join(values, 0, new_axis=True) for values in zip(*runs))
    if attrs.layout:
        return transpose(y, perm=[2, 1, 0, 3]), *(swapped(state, 0, 1) for state in last)
    return swapped(y, 0, 1), *last


def recurrent_shape(e: Equations, node: Node, x: Known, w: Known, r: Known, *rest: Known) -> list[Known]:
    plain, batch_first = not node.domain, node.attrs.get("layout")
    e.equate(x[-1], w[2] if plain else w[1])
    ways, hidden = r[0], r[2] if plain else r[1]
    state = (x[0], ways, hidden) if batch_first else (ways, x[1], hidden)
    for initial in rest[2:4]:
        e.fit(initial, *state)
    return [Known((x[0], x[1], ways, hidden) if batch_first else (x[0], *state)), Known(state), Known(state)]


@op("RNN", symbolic=False, shape=recurrent_shape)
@in_float32
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    initial_h: Value = None,
    *,
    attrs: Recurrence,
) -> tuple[Value, ...]:
    def step(way: int, functions: list[Activation], given: Value, h: Value) -> list[Value]:
        return [functions[0](attrs.clipped(given + _linear(h, r[way])))]

    return _run(step, 1, ["Tanh"], [x, w, r, bias, lengths, initial_h], attrs)


@op("GRU", symbolic=False, shape=recurrent_shape)
@in_float32
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    initial_h: Value = None,
    *,
    attrs: Recurrence,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    def step(way: int, functions: list[Activation], given: Value, h: Value) -> list[Value]:
        (f, g), size = functions, h.shape[1]
        gates = stored(f(attrs.clipped(given[:, : 2 * size] + _linear(h, r[way, : 2 * size]))))
        update, reset = gates[:, :size], gates[:, size:]
        if linear_before_reset:  # the reset gate also scales this bias, which `given` holds once already
            own: Any = 0 if bias is None else bias[way, 5 * size :]
            recalled = reset * (_linear(h, r[way, 2 * size :]) + own) - own
        else:
            recalled = _linear(reset * h, r[way, 2 * size :])
        return [(1 - update) * g(attrs.clipped(given[:, 2 * size :] + recalled)) + update * h]

    return _run(step, 3, ["Sigmoid", "Tanh"], [x, w, r, bias, lengths, initial_h], attrs)


@op("LSTM", symbolic=False, shape=recurrent_shape)
@in_float32
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    initial_h: Value = None,
    initial_c: Value = None,
    peepholes: Value = None,
    *,
    attrs: Recurrence,
    input_forget: int = 0,
) -> tuple[Value, ...]:
    if peepholes is not None and peepholes.shape != (r.shape[0], 3 * r.shape[-1]):
        raise ValueError(f"P has shape {peepholes.shape}, not {(r.shape[0], 3 * r.shape[-1])}")

    def step(way: int, functions: list[Activation], given: Value, h: Value, c: Value) -> list[Value]:
        sums = stored(given + _linear(h, r[way])).reshape((h.shape[0], 4, -1))  # input, output, forget, cell

        def gate(index: int, cell: Value) -> Value:
            total = (
                sums[:, index] if peepholes is None else sums[:, index] + peepholes[way].reshape((3, -1))[index] * cell
            )
            return functions[0](attrs.clipped(total))

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = stored(keep * c + admit * functions[1](attrs.clipped(sums[:, 3])))
        return [gate(1, c) * functions[2](c), c]

    return _run(step, 4, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, bias, lengths, initial_h, initial_c], attrs)
