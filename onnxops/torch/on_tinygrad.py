"""A function from `load(ops=...)`, which takes tinygrad's Tensors, as one step of torch's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from tinygrad import Tensor

from ..arguments.weights import Weights
from ..evaluators.on_tinygrad import TensorWalk
from ..frameworks.walk import FrameworkWalk
from ..ops.lib.primitives import to_host
from ..parse.graph import Graph, Node, Value, ValueInfo, detached, leaves
from ..tensors import tiny
from ..tensors.tiny.gradients import of_sum
from .tensors import copied, regrouped


def compute_node(outer: FrameworkWalk, node: Node, args: Sequence[Value]) -> list[Value]:
    given = {name: outer.look_up(name) for name in node.reads} | dict(zip(node.inputs, args))
    given.pop("", None)
    graph = Graph((node,), tuple(map(ValueInfo, given)), tuple(map(ValueInfo, node.outputs)))
    walk = TensorWalk(graph, outer.operators, Weights({}, "CPU"), outer.draws, "CPU", lazy=True)
    with tiny.keeping_gradients():
        feeds = {name: tiny.to_tensor(detached(to_host(value)), "CPU") for name, value in given.items()}
        results = walk.run(graph, feeds)
    pairs = [
        pair for pair in zip(leaves(list(given.values())), leaves(list(feeds.values()))) if torch.is_tensor(pair[0])
    ]
    made = _OnTinygrad.apply([x for _, x in pairs], leaves(results), *(x for x, _ in pairs))
    return regrouped(results, iter(made))


class _OnTinygrad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: list[Value], results: list[Value], *given: torch.Tensor) -> tuple[Value, ...]:
        ctx.set_materialize_grads(False)
        ctx.inputs, ctx.results, ctx.device = inputs, results, next((x.device for x in given), None)
        with tiny.keeping_gradients():
            return tuple(copied(tiny.to_numpy(results), ctx.device))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[Value, ...]:
        with tiny.keeping_gradients():
            terms = [
                (result * tiny.to_tensor(to_host(seed), "CPU")).sum()
                for result, seed in zip(ctx.results, seeds)
                if seed is not None and isinstance(result, Tensor)
            ]
            wanted = [x for x, needed in zip(ctx.inputs, ctx.needs_input_grad[2:]) if needed]
            found = iter(copied(tiny.to_numpy(of_sum(terms, wanted)), ctx.device))
        return None, None, *(next(found) if needed else None for needed in ctx.needs_input_grad[2:])
