"""RNN, GRU and LSTM. Each gives a function for one step; the loop over time and directions is shared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..parse.graph import Value
from ..registry import op
from ..tensors.protocol import kind_of
from . import activation
from .lib.common import in_float32
from .lib.elementwise import at_least, at_most, where
from .lib.primitives import beside, check_range, filled, product, stored, swapped, take
from .math import tanh
from .sequence import join
from .shape import transpose

Activation = Callable[[Value], Value]
# Takes the direction, its activations, its input times W plus the biases, and the states. Gives the next states.
Step = Callable[..., list[Value]]
Names = Sequence[str] | None
Floats = Sequence[float]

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


class _Pile:
    """Joins values a few at a time: one wide cat costs the square of its width, and so do many live Tensors."""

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


def _activations(names: Sequence[str], alphas: Floats, betas: Floats) -> list[Activation]:
    """The function for each name. Only those that take an alpha or a beta use up the next in its list."""
    given, functions = {"alpha": iter(alphas), "beta": iter(betas)}, list[Activation]()
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise ValueError(f"activation {name!r} is unknown")
        function, defaults = _ACTIVATIONS[name.lower()]
        functions.append(functools.partial(function, **{key: next(given[key], defaults[key]) for key in defaults}))
    return functions


def _linear(x: Value, weights: Value) -> Value:
    return product(x, swapped(weights, 0, 1))


def _clipped(x: Value, clip: float | None) -> Value:
    return x if clip is None else at_most(at_least(x, -clip), clip)


def over_time(
    step: Callable[..., list[Value]], inputs: Value, states: list[Value], lengths: Value, backward: bool
) -> list[Value]:
    """All hidden states, then the last of each state. Time is data, so that every step runs the same kernels."""
    count, pile = inputs.shape[0], _Pile()
    for time in reversed(range(count)) if backward else range(count):
        now = beside(inputs, [time], np.int32)
        new = step(take(inputs, now)[0], *states)
        if lengths is None:
            states = list(map(stored, new))
        else:
            states = [stored(where((now < lengths)[:, None], *pair)) for pair in zip(new, states)]
        held = pile.add(states[0][None])
        kind_of(held).compute([held, *states])
    y = pile.joined()[:: -1 if backward else 1]
    if lengths is None:
        return [y, *states]
    within = beside(inputs, np.arange(count).reshape(count, 1), np.int32) < lengths
    return [where(within[..., None], y, 0), *(where((lengths > 0)[:, None], state, 0) for state in states)]


def _run(
    step: Step,
    gates: int,
    defaults: list[str],
    x: Value,
    w: Value,
    r: Value,
    bias: Value,
    lengths: Value,
    initial: list[Value],
    hidden_size: int | None,
    direction: str,
    layout: int,
    activations: Names,
    alphas: Floats,
    betas: Floats,
) -> tuple[Value, ...]:
    if direction not in ("forward", "reverse", "bidirectional"):
        raise ValueError(f"direction {direction!r} is unknown")
    ways, hidden = 1 + (direction == "bidirectional"), hidden_size or r.shape[-1]
    if layout:
        x, initial = swapped(x, 0, 1), [None if state is None else swapped(state, 0, 1) for state in initial]
    count, batch, width = x.shape
    for name, given, shape in [
        ("W", w, (ways, gates * hidden, width)),
        ("R", r, (ways, gates * hidden, hidden)),
        ("B", bias, (ways, 2 * gates * hidden)),
        ("sequence_lens", lengths, (batch,)),
        *(("an initial state", state, (ways, batch, hidden)) for state in initial),
    ]:
        if given is not None and given.shape != shape:
            raise ValueError(f"{name} has shape {given.shape}, not {shape}")
    if lengths is not None:
        check_range(lengths, 0, count, "sequence length")
    functions, each = _activations(activations or defaults * ways, alphas, betas), len(defaults)
    if len(functions) not in (each * ways, each * 2):
        raise ValueError(f"it needs {each * ways} activations, got {len(functions)}")
    runs = []
    for way in range(ways):
        states = [filled(x, (batch, hidden)) if state is None else state[way] for state in initial]
        if 0 in (count, batch, hidden):
            runs.append([filled(x, (count, batch, hidden)), *states])
            continue
        inputs = _linear(x, w[way])
        if bias is not None:
            inputs = inputs + (bias[way, : gates * hidden] + bias[way, gates * hidden :])
        runs.append(
            over_time(
                functools.partial(step, way, functions[way * each :][:each]),
                stored(inputs),
                list(map(stored, states)),
                lengths,
                way == 1 or direction == "reverse",
            )
        )
    y, *last = (join(values, 0, new_axis=True) for values in zip(*runs))
    return (
        (transpose(y, perm=[2, 1, 0, 3]), *(swapped(state, 0, 1) for state in last))
        if layout
        else (swapped(y, 0, 1), *last)
    )


@op("RNN", symbolic=False)
@in_float32
def rnn(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    initial_h: Value = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Names = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    def step(way: int, functions: list[Activation], given: Value, h: Value) -> list[Value]:
        return [functions[0](_clipped(given + _linear(h, r[way]), clip))]

    return _run(
        step,
        1,
        ["Tanh"],
        x,
        w,
        r,
        bias,
        lengths,
        [initial_h],
        hidden_size,
        direction,
        layout,
        activations,
        activation_alpha,
        activation_beta,
    )


@op("GRU", symbolic=False)
@in_float32
def gru(
    x: Value,
    w: Value,
    r: Value,
    bias: Value = None,
    lengths: Value = None,
    initial_h: Value = None,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Names = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    linear_before_reset: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    def step(way: int, functions: list[Activation], given: Value, h: Value) -> list[Value]:
        (f, g), size = functions, h.shape[1]
        gates = stored(f(_clipped(given[:, : 2 * size] + _linear(h, r[way, : 2 * size]), clip)))
        update, reset = gates[:, :size], gates[:, size:]
        if linear_before_reset:  # the reset gate also scales this bias, which `given` holds once already
            own: Any = 0 if bias is None else bias[way, 5 * size :]
            recalled = reset * (_linear(h, r[way, 2 * size :]) + own) - own
        else:
            recalled = _linear(reset * h, r[way, 2 * size :])
        return [(1 - update) * g(_clipped(given[:, 2 * size :] + recalled, clip)) + update * h]

    return _run(
        step,
        3,
        ["Sigmoid", "Tanh"],
        x,
        w,
        r,
        bias,
        lengths,
        [initial_h],
        hidden_size,
        direction,
        layout,
        activations,
        activation_alpha,
        activation_beta,
    )


@op("LSTM", symbolic=False)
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
    hidden_size: int | None = None,
    direction: str = "forward",
    layout: int = 0,
    activations: Names = None,
    activation_alpha: Floats = (),
    activation_beta: Floats = (),
    clip: float | None = None,
    input_forget: int = 0,
    output_sequence: int = 0,
) -> tuple[Value, ...]:
    if peepholes is not None and peepholes.shape != (r.shape[0], 3 * r.shape[-1]):
        raise ValueError(f"P has shape {peepholes.shape}, not {(r.shape[0], 3 * r.shape[-1])}")

    def step(way: int, functions: list[Activation], given: Value, h: Value, c: Value) -> list[Value]:
        sums = stored(given + _linear(h, r[way])).reshape(
            (h.shape[0], 4, -1)
        )  # the gates' order: input, output, forget, cell

        def gate(index: int, cell: Value) -> Value:
            total = (
                sums[:, index] if peepholes is None else sums[:, index] + peepholes[way].reshape((3, -1))[index] * cell
            )
            return functions[0](_clipped(total, clip))

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = stored(keep * c + admit * functions[1](_clipped(sums[:, 3], clip)))
        return [gate(1, c) * functions[2](c), c]

    return _run(
        step,
        4,
        ["Sigmoid", "Tanh", "Tanh"],
        x,
        w,
        r,
        bias,
        lengths,
        [initial_h, initial_c],
        hidden_size,
        direction,
        layout,
        activations,
        activation_alpha,
        activation_beta,
    )
