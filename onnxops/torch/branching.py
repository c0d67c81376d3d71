"""An If as `torch.cond`, for a condition that torch is only tracing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils import _pytree as pytree

from ..frameworks.walk import FrameworkWalk, Unreadable
from ..ops.quantize import quantises
from ..parse.graph import Graph, Node, Value
from ..walk import RunBody
from .sizes import Sizes, sizes


def can_branch(walk: FrameworkWalk, node: Node) -> bool:
    """`torch.cond` runs its branch again for the gradient, so it would draw other numbers, and miss a lost gradient."""
    inner = [one for body in node.graphs.values() for one in body.all_nodes()]
    is_plain = not any(walk.operators[one].random or quantises(one) for one in inner)
    return is_plain and all(walk.guard.mark_of(name) is None for name in node.reads)


def branch(walk: FrameworkWalk, node: Node, condition: Tensor, run_body: RunBody) -> Sequence[Value]:
    outer = {name: walk.look_up(name) for body in node.graphs.values() for name in body.captured}
    items, layout = pytree.tree_flatten({name: x.tolist() if isinstance(x, Sizes) else x for name, x in outer.items()})
    traced = {at: x for at, x in enumerate(items) if isinstance(x, Tensor | torch.SymInt)}

    def function_of(body: Graph) -> Callable[..., tuple[Tensor, ...]]:
        def run(*operands: Value) -> tuple[Tensor, ...]:
            """torch calls it many times, also after the walk has ended."""
            given, values = dict(zip(traced, map(_with_dense_gradient, operands))), walk.values
            found = pytree.tree_unflatten([given.get(at, x) for at, x in enumerate(items)], layout)
            walk.values = {name: sizes(x) if isinstance(outer[name], Sizes) else x for name, x in found.items()}
            try:
                return tuple(map(_unshared, walk.as_tensor(run_body(body, {}))))
            finally:
                walk.values = values

        return run

    operands = tuple(
        _unshared(x) if isinstance(x, Tensor) and (x._is_view() or not x.is_contiguous()) else x
        for x in traced.values()
    )
    branches = function_of(node.graphs["then_branch"]), function_of(node.graphs["else_branch"])
    try:
        results = torch.ops.higher_order.cond(condition.reshape(()), *branches, operands)
    except Exception as error:  # even a node's own failure, as its branch may never be taken
        raise Unreadable(f"as torch.cond cannot take its branches: {str(error).splitlines()[0]}") from error
    if has_free_unbacked_symbols(results):
        raise Unreadable("as its branches give different shapes")
    return results


def _with_dense_gradient(x: Value) -> Value:
    """Both branches must give an operand's gradient the same strides."""
    return (x.flatten() * 1).view(x.shape) if isinstance(x, Tensor) and x.requires_grad else x


def _unshared(x: Value) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError("a result is not a tensor")
    return x.clone(memory_format=torch.contiguous_format)
