"""The evaluator on torch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..evaluators.on_arrays import ArrayWalk
from ..frameworks.retyping import saturated
from ..frameworks.walk import FrameworkWalk
from ..ops.control import if_
from ..parse.graph import Node, Value, leaves
from ..registry import Form
from ..system.imports import importing
from ..walk import Move, RunBody, Values
from . import recurrences as recurrences  # importing it registers its forms
from . import sizes
from .branching import branch, can_branch
from .forms import FORMS, autocast_type
from .primitives import TENSORS, has_values, is_batched
from .tensors import DTYPES, copied, numpy_dtype, torch_dtype


class TorchWalk(FrameworkWalk):
    kind, forms = TENSORS, FORMS

    def __init__(
        self,
        *args: Any,
        place: torch.device,
        for_tinygrad: Collection[Callable[..., Any]],
        readable: bool,
        only_draws: bool = False,
        **options: Any,
    ) -> None:
        """Unless `only_draws`, a random op that has no seed uses torch's generator, and not the walk's `draws`."""
        super().__init__(*args, on_cpu=place.type == "cpu", **options)
        self.place, self._for_tinygrad, self.can_read = place, for_tinygrad, readable
        self._only_draws, self._autocast = only_draws, autocast_type(place)

    def holds(self, dtype: np.dtype) -> bool:
        return dtype in DTYPES

    def from_host(self, array: np.ndarray) -> Tensor:
        return copied(array, self.place)

    def rounded(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x.to(torch_dtype(dtype))

    def as_tensor(self, value: Value) -> Value:
        return sizes.as_tensor(value, self.place) if isinstance(value, sizes.Sizes) else super().as_tensor(value)

    def described(self, value: Value) -> Value:
        return np.empty(value.shape, np.int64) if isinstance(value, sizes.Sizes) else value

    def for_caller(self, results: list[Value]) -> list[Value]:
        def finished(value: Value) -> Value:
            if isinstance(value, list):
                return list(map(finished, value))
            value = copied(self.as_tensor(value), self.place)  # also what torch only stores, such as uint32
            return value.contiguous() if isinstance(value, Tensor) else value

        return finished(results)

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        op = self.operators[node]
        if op.custom and op.function in self._for_tinygrad:
            with importing():
                from .on_tinygrad import compute_node
            return compute_node(self, node, args)
        if self.can_read or op.custom:
            return super().compute(node, args, run_body)
        if op.function is if_ and run_body and _is_traced(args[0]) and can_branch(self, node):
            return branch(self, node, args[0], run_body)
        if (node.domain, node.op) == ("", "Shape"):
            return [sizes.sizes(args[0].shape[node.attrs.get("start", 0) : node.attrs.get("end")])]
        if not any(isinstance(x, sizes.Sizes) for x in args):
            return super().compute(node, args, run_body)
        return self._with_symbols(node, args, run_body)

    def _with_symbols(self, node: Node, args: Sequence[Value], run_body: RunBody | None) -> Sequence[Value]:
        op, on_host = self.operators[node], not any(isinstance(x, Tensor) for x in leaves(list(args)))
        if on_host and not node.domain:
            if symbolic := sizes.compute(node, args, functools.partial(ArrayWalk.compute, self, node)):
                return symbolic
        makes_a_shape = on_host and not self.operators.shape_like(self.model).isdisjoint(node.outputs)
        if not (makes_a_shape or op.structural):
            forms = FORMS.then_own(op, own=not op.host_only)
            if results := self.apply(node, args, forms, lambda form: self.move_for(form, node, args)):
                self.guard.note(node, args, on_host=False)
                return results
        return super().compute(node, list(map(sizes.settled, args)), run_body)

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        if not self.can_read:
            args = [sizes.sizes(arg) if isinstance(arg, list | torch.SymInt) else arg for arg in args]
        return super().build(node, args)

    def move_for(self, form: Form, node: Node, args: Sequence[Value]) -> Move:
        """Under autocast, torch's ops take float32 beside the shorter type. Our own functions need one type."""
        op = self.operators[node]
        if self._autocast is None or form is not op or op.custom or op.halves in ("any", "exact"):
            return self.as_tensor
        types = {x.dtype for x in args if isinstance(x, Tensor)}
        if self._autocast not in types:
            return self.as_tensor
        common = torch.float32 if torch.float32 in types else self._autocast

        def move(value: Value) -> Value:
            if isinstance(value, np.ndarray) and value.dtype == np.float32:
                return self.from_host(saturated(value, numpy_dtype(common)))
            is_short = isinstance(value, Tensor) and value.dtype == self._autocast
            return value.to(common) if is_short else self.as_tensor(value)

        return move

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        if self._only_draws or "seed" in node.attrs and self.can_read:
            return self.from_host(np.asarray(super().draw(node, shape, normal)))
        return (torch.randn if normal else torch.rand)(tuple(shape), dtype=torch.float32, device=self.place)

    def gradients(self, function: Callable[[Values], Value], variables: Values) -> Values:
        return torch.func.grad(function)(variables)

    def wants_gradient(self, x: Tensor) -> bool:
        return wants_gradient(x)

    def refusing_gradients(self, sources: Sequence[Tensor], message: str) -> Tensor:
        return _Mark.apply(message, *sources)


def wants_gradient(x: Tensor) -> bool:
    if torch.is_grad_enabled() and (x.requires_grad or torch.func.debug_unwrap(x).requires_grad):
        return True
    return torch.autograd.forward_ad.unpack_dual(x).tangent is not None


def is_readable(values: Sequence[Value]) -> bool:
    return all(has_values(x) for x in values if isinstance(x, Tensor))


def _is_traced(value: Value) -> bool:
    return isinstance(value, Tensor) and not (has_values(value) or value.is_meta or is_batched(value))


@torch.library.custom_op("onnxops::refuse", mutates_args=())
def _refuse(gradient: Tensor, message: str) -> Tensor:
    """An op, so that torch.compile can trace a backward pass that may never run."""
    raise UnsupportedError(f"{message}: detach the tensors before it, or freeze them")


_refuse.register_fake(lambda gradient, message: torch.empty_like(gradient))


class _Mark(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(message: str, *sources: Tensor) -> Tensor:
        return sources[0].new_ones(())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.message, ctx.shapes = inputs[0], [x.shape for x in inputs[1:]]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        refused = _refuse(gradient.detach(), ctx.message)
        return None, *(refused.expand(shape) for shape in ctx.shapes)
