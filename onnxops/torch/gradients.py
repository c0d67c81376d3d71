"""Gradients of a compiled model's inputs. `backward` runs the model again, converted, and lets autograd do the rest."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..frameworks.conversion import Parts
from ..model import Model
from ..parse.graph import Value, detached, leaves
from ..runtime.engine import Engine
from .converted import Converted
from .tensors import DTYPES, regrouped, to_torch
from .walk import wants_gradient

Names = tuple[str, ...] | None


def wants_any_gradient(values: Iterable[Value]) -> bool:
    return any(isinstance(x, Tensor) and wants_gradient(x) for x in leaves(list(values)))


def differentiable(model: Model, inputs: dict[str, Value], names: Names, device: Any, draws: bool) -> list[Value]:
    """The results, as part of torch's graph. A model that `draws` random numbers cannot run twice, so it runs converted
    at once."""
    instance = model._instance
    instance.refuse_unpad("a gradient")
    engine, call = instance.open(), instance.new_call()
    inputs = {name: _mapped(_own_copy, value) for name, value in inputs.items()}
    if draws:
        results = _walk(engine, inputs, names, draws=call.draws, only_draws=True)
        return _mapped(lambda x: x.to(device) if isinstance(x, Tensor) else x, results)
    results = list(instance.run(inputs, names, call, engine=engine).values())
    made = _Compiled.apply(engine, inputs, names, leaves(results), device, *leaves(list(inputs.values())))
    return regrouped(results, iter(made))


def _mapped(function: Callable[[Value], Value], value: Value) -> Value:
    is_sequence = isinstance(value, list | tuple) and any(isinstance(x, Tensor) for x in leaves(value))
    return regrouped(value, map(function, leaves(value))) if is_sequence else function(value)


def _own_copy(value: Value) -> Value:
    """On the CPU. The caller may write to its own before `backward`."""
    return value.to("cpu", copy=True) if isinstance(value, Tensor) else detached(value)


def _walk(engine: Engine, inputs: dict[str, Value], names: Names, **options: Any) -> list[Value]:
    if names not in (converted := engine.derived.setdefault(Converted, {})):
        definition = replace(engine.shared.definition, weights=engine.weights)
        parts = Parts(definition, engine.shared.custom_ops or {}, names, None, DTYPES)
        converted[names] = Converted(parts).requires_grad_(False)
    with torch.autocast("cpu", enabled=False):
        return converted[names].walk(inputs, **options)


def backward(engine: Engine, inputs: dict[str, Value], names: Names, seeds: Sequence[Tensor | None]) -> list[Value]:
    """From the gradients of the outputs' `leaves` to those of the inputs'. None stands for zeros."""
    sources, keeps_graph = leaves(list(inputs.values())), torch.is_grad_enabled()
    wanted = [x for x in sources if isinstance(x, Tensor) and x.requires_grad]
    # torch's fused attention has no gradient of its gradient.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH) if keeps_graph else nullcontext():
        results = leaves(_walk(engine, inputs, names, watched=False))
    pairs = [(result, seed.cpu()) for result, seed in zip(results, seeds) if seed is not None and result.requires_grad]
    if not pairs:
        return [None] * len(sources)
    results, seeds = map(list, zip(*pairs))
    found = torch.autograd.grad(results, wanted, seeds, create_graph=keeps_graph, allow_unused=True)
    by_source = dict(zip(map(id, wanted), found))
    return [by_source.get(id(x)) for x in sources]


class _Compiled(torch.autograd.Function):
    """Joins finished results to torch's graph, which sees tensors only outside of lists."""

    @staticmethod
    def forward(
        ctx: Any, engine: Engine, inputs: dict[str, Value], names: Names, results: list[Value], device: Any, *_: Value
    ) -> tuple[Value, ...]:
        ctx.set_materialize_grads(False)  # an output that is not used needs no gradient
        ctx.call = engine, inputs, names
        return tuple(to_torch(results, device))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        engine, inputs, names = ctx.call
        return *[None] * 5, *backward(engine, inputs, names, seeds)
