"""The evaluator on torch's tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import UnsupportedError
from ..evaluators.draws import Draws
from ..evaluators.on_arrays import ArrayWalk
from ..frameworks.walk import FrameworkWalk, saturated
from ..parse.graph import Graph, Node, Value, leaves
from ..registry import Form, Operators
from ..system.imports import importing
from ..walk import Move, Observer, RunBody, Values
from . import recurrences as recurrences  # importing it registers its forms
from . import sizes
from .forms import FORMS, autocast_type
from .primitives import TENSORS, has_values
from .tensors import DTYPES, copied, numpy_dtype, torch_dtype


class TorchWalk(FrameworkWalk):
    kind, forms = TENSORS, FORMS

    def __init__(
        self,
        model: Graph,
        operators: Operators,
        arrays: Mapping[str, np.ndarray],
        *,
        held: Values,
        place: torch.device,
        retyped: Mapping[np.dtype, np.dtype],
        for_tinygrad: Collection[Callable[..., Any]],
        readable: bool,
        draws: Draws | None = None,
    ) -> None:
        """`retyped` maps each declared float type that `.to()` has changed to the new one. Without `draws`, random ops
        use torch's generator."""
        super().__init__(model, operators, arrays, held, draws)
        self.place, self._retyped, self._for_tinygrad = place, retyped, for_tinygrad
        self._own_draws, self._autocast, self.can_read = draws is not None, autocast_type(place), readable
        # "CPU" keeps float32 between the nodes of a half-precision model, as on our other paths.
        self.device = "CPU" if place.type == "cpu" and not retyped else str(place)
        self.observers += [_Retyper(operators, retyped)] if retyped else []

    def holds(self, dtype: np.dtype) -> bool:
        return dtype in DTYPES

    def actual_type(self, declared: np.dtype) -> np.dtype:
        return self._retyped.get(declared, declared)

    def from_host(self, array: np.ndarray) -> Tensor:
        return copied(array, self.place)

    def rounded(self, x: Tensor, dtype: np.dtype) -> Tensor:
        return x.to(torch_dtype(dtype))

    def as_tensor(self, value: Value) -> Value:
        return sizes.as_tensor(value, self.place) if isinstance(value, sizes.Sizes) else super().as_tensor(value)

    def for_caller(self, results: list[Value]) -> list[Value]:
        def finished(value: Value) -> Value:
            if isinstance(value, list):
                return list(map(finished, value))
            if isinstance(value, np.ndarray) and not isinstance(value, sizes.Sizes):
                retyped = self._retyped.get(value.dtype)
                value = copied(value if retyped is None else saturated(value, retyped), self.place)
            value = self.as_tensor(value)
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
                self._guard.note(node, args, on_host=False)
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
        if self._own_draws or "seed" in node.attrs and self.can_read:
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


class _Retyper(Observer):
    """After `.half()` and its like: the floats that a model's nodes make, and its constants, follow its weights."""

    def __init__(self, operators: Operators, retyped: Mapping[np.dtype, np.dtype]) -> None:
        self._operators, self._retyped = operators, retyped

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        op = self._operators[node]
        if not any(isinstance(x, Tensor) for x in leaves(list(args))):  # shapes keep their precision
            return args
        return [x if op.const(at) or at and op.passes_consts else self._follow(x) for at, x in enumerate(args)]

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        return [self._follow(x) if isinstance(x, Tensor) else x for x in results]

    def _follow(self, value: Value) -> Value:
        if isinstance(value, np.ndarray) and value.dtype in self._retyped:
            return saturated(value, self._retyped[value.dtype])
        if isinstance(value, Tensor) and (dtype := self._retyped.get(numpy_dtype(value.dtype))) is not None:
            return value.to(torch_dtype(dtype))
        return value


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
