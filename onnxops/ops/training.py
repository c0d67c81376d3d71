"""The training domain: gradients and optimisers."""
from __future__ import annotations

from collections.abc import Callable, Sequence

from tinygrad import Tensor, dtypes

from ..core.registry import Context, op

TRAINING = "ai.onnx.preview.training"


@op("Gradient", domain=TRAINING)
def gradient(*values: Tensor, xs: list[str], y: str, zs: Sequence[str] = (), ctx: Context) -> tuple[Tensor, ...]:
    if len(values) != len(xs) + len(zs):
        raise ValueError(f"xs and zs name {len(xs) + len(zs)} values, and it has {len(values)} inputs")
    # Copies keep the variables apart, even where one was computed from another.
    variables = [value.clone() for value in values[:len(xs)]]
    (result,) = ctx.recompute(dict(zip([*xs, *zs], [*variables, *values[len(xs):]])), [y])
    wanted = [x for x in variables if dtypes.is_float(x.dtype)]
    reached = isinstance(result, Tensor) and dtypes.is_float(result.dtype)
    found = dict(zip(map(id, wanted), result.sum().gradient(*wanted))) if reached else {}
    return tuple(found.get(id(x), x.const_like(0)) for x in variables)


def _update(tensors: Sequence[Tensor], kinds: int, step: Callable[..., tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    """Applies `step` to each weight, its gradient and its state. Inputs and outputs are both grouped by kind."""
    count = len(tensors) // kinds
    if not count or len(tensors) % kinds:
        raise ValueError(f"it needs {kinds} inputs for each weight, and has {len(tensors)}")
    results = [[value.cast(tensors[at].dtype) for value in step(*tensors[at::count])] for at in range(count)]
    return tuple(value for kind in zip(*results) for value in kind)


@op("Momentum", domain=TRAINING)
def momentum(rate: Tensor, steps: Tensor, *tensors: Tensor, alpha: float, beta: float, mode: str,
             norm_coefficient: float) -> tuple[Tensor, ...]:
    if mode not in ("standard", "nesterov"):
        raise ValueError(f"mode '{mode}' is unknown")

    def step(x: Tensor, g: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        v = alpha * v + (steps > 0).where(beta * g, g)
        return x - rate * (v if mode == "standard" else g + alpha * v), v
    return _update(tensors, 3, step)


@op("Adagrad", domain=TRAINING)
def adagrad(rate: Tensor, steps: Tensor, *tensors: Tensor, decay_factor: float = 0.0, epsilon: float = 1e-6,
            norm_coefficient: float = 0.0) -> tuple[Tensor, ...]:
    def step(x: Tensor, g: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        h = h + g * g
        return x - rate / (1 + steps.cast(x.dtype) * decay_factor) * g / (h.sqrt() + epsilon), h
    return _update(tensors, 3, step)


@op("Adam", domain=TRAINING)
def adam(rate: Tensor, steps: Tensor, *tensors: Tensor, alpha: float = 0.9, beta: float = 0.999, epsilon: float = 1e-6,
         norm_coefficient: float = 0.0, norm_coefficient_post: float = 0.0) -> tuple[Tensor, ...]:
    def step(x: Tensor, g: Tensor, v: Tensor, h: Tensor) -> tuple[Tensor, ...]:
        g = norm_coefficient * x + g
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        time = steps.double()  # in float32, 1 - beta**time loses most of its digits
        correction = (steps > 0).where((1 - beta**time).sqrt() / (1 - alpha**time), 1).cast(x.dtype)
        return (1 - norm_coefficient_post) * (x - rate * correction * v / (h.sqrt() + epsilon)), v, h
    return _update(tensors, 4, step)
