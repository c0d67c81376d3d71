"""The training domain: gradients and optimisers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..parse.dtypes import FLOAT64
from ..parse.graph import Value
from ..registry import Context, op
from .lib.common import check_choice
from .lib.elementwise import where
from .lib.primitives import beside, cast, dtype_of
from .math import power, sqrt

TRAINING = "ai.onnx.preview.training"


@op("Gradient", domain=TRAINING, structural=True, reruns=True, halves="exact")
def gradient(*values: Value, xs: list[str], y: str, zs: Sequence[str] = (), ctx: Context) -> tuple[Value, ...]:
    if len(values) != len(xs) + len(zs):
        raise ValueError(f"xs and zs name {len(xs) + len(zs)} values, and it has {len(values)} inputs")
    return tuple(ctx.differentiate(dict(zip(xs, values)), dict(zip(zs, values[len(xs) :])), y))


def _update(tensors: Sequence[Value], kinds: int, step: Callable[..., tuple[Value, ...]]) -> tuple[Value, ...]:
    """Applies `step` to each weight, its gradient and its state. Inputs and outputs are both grouped by kind."""
    count = len(tensors) // kinds
    if not count or len(tensors) % kinds:
        raise ValueError(f"it needs {kinds} inputs for each weight, and has {len(tensors)}")
    results = [[cast(value, dtype_of(tensors[at])) for value in step(*tensors[at::count])] for at in range(count)]
    return tuple(value for kind in zip(*results) for value in kind)


@op("Momentum", domain=TRAINING)
def momentum(
    rate: Value, steps: Value, *tensors: Value, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Value, ...]:
    check_choice("mode", mode, ("standard", "nesterov"))

    def step(x: Value, g: Value, v: Value) -> tuple[Value, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + where(steps > 0, beta * g, g)
        return x - cast(rate, dtype_of(x)) * (v if mode == "standard" else g + alpha * v), v

    return _update(tensors, 3, step)


@op("Adagrad", domain=TRAINING)
def adagrad(
    rate: Value,
    steps: Value,
    *tensors: Value,
    decay_factor: float = 0.0,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
) -> tuple[Value, ...]:
    def step(x: Value, g: Value, h: Value) -> tuple[Value, ...]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - cast(rate, dtype_of(x)) / (1 + cast(steps, dtype_of(x)) * decay_factor) * g / (sqrt(h) + epsilon), h

    return _update(tensors, 3, step)


@op("Adam", domain=TRAINING)
def adam(
    rate: Value,
    steps: Value,
    *tensors: Value,
    alpha: float = 0.9,
    beta: float = 0.999,
    epsilon: float = 1e-6,
    norm_coefficient: float = 0.0,
    norm_coefficient_post: float = 0.0,
) -> tuple[Value, ...]:
    def step(x: Value, g: Value, v: Value, h: Value) -> tuple[Value, ...]:
        g = norm_coefficient * x + g
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        time = cast(steps, FLOAT64)  # in float32, 1 - beta**time loses most of its digits
        decayed = [power(beside(time, factor, FLOAT64), time) for factor in (alpha, beta)]
        correction = cast(where(steps > 0, sqrt(1 - decayed[1]) / (1 - decayed[0]), 1), dtype_of(x))
        return (1 - norm_coefficient_post) * (x - cast(rate, dtype_of(x)) * correction * v / (sqrt(h) + epsilon)), v, h

    return _update(tensors, 4, step)
