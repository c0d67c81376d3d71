"""One op on our own kernels, as a kernel of a tinygrad graph. Each input's gradient is another such kernel."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tinygrad import Tensor

from ..arguments.weights import Weights
from ..errors import NodeError
from ..evaluators.on_tinygrad import NoDraws, TensorWalk
from ..ops.lib.primitives import permute
from ..parse.dtypes import FLOAT32
from ..parse.graph import NEWEST, Definition, Graph, Node, Value, ValueInfo
from ..primitives.builder import Builder
from ..registry import Operators, op
from ..runtime.engine import Call, Engine
from ..runtime.shared import Shared
from ..tensors import tiny
from ..tensors.tiny import gradients
from ..tensors.tiny.native import PythonKernel, View
from .derivatives import RULES

Shape = tuple[int, ...]
_KEPT = 1024  # kernels for one model; past it the oldest goes, unless a graph holds it


@op("Apply", domain="onnxops")
def _apply(b: Builder, *inputs: Value, function: Callable[..., Value]) -> Value:
    return function(b, *inputs)


@dataclass(frozen=True)
class Forward:
    """An op on inputs that it reads through reshapes and transposes, which then cost no copy."""

    domain: str
    op: str
    views: tuple[tuple[View, ...], ...]  # for each input
    attrs: dict[str, Any] = field(compare=False)  # as a form gets them
    spelling: str  # of `attrs`, which cannot be hashed

    def __call__(self, b: Builder, *stored: Value) -> Value:
        return getattr(b, self.op)(*self.viewed(stored), domain=self.domain, **self.attrs)

    def viewed(self, stored: Sequence[Value]) -> list[Value]:
        inputs = []
        for x, views in zip(stored, self.views):
            for view in views:
                x = permute(x, view.order).reshape(view.result)
            inputs.append(x)
        return inputs


@dataclass(frozen=True)
class Backward:
    """The gradient of one stored input, from the result's."""

    forward: Forward
    at: int

    def __call__(self, b: Builder, g: Value, *stored: Value) -> Value:
        forward = self.forward
        g = RULES[forward.domain, forward.op](b, self.at, g, *forward.viewed(stored), **forward.attrs)
        for view in reversed(forward.views[self.at]):
            g = permute(g.reshape(tuple(view.source[axis] for axis in view.order)), np.argsort(view.order).tolist())
        return g


class OpKernels:
    """A model's kernels, by function and shapes. They hold no weights. A session of tinygrad guards them."""

    def __init__(self, shared: Shared, threads: int) -> None:
        self._compiler, self._binaries = shared.compiler, shared.binaries.copy()
        self.cache, self.threads, self.compiles = shared.cache, threads, 0
        self._kernels: dict[object, _OpKernel] = {}

    def __call__(self, function: Forward | Backward, inputs: Sequence[Tensor]) -> Tensor:
        """Raises a NodeError if the inputs do not fit, or if the function needs the host."""
        shapes = tuple(tuple(map(int, x.shape)) for x in inputs)
        with tiny.session(self.cache):
            kernel = self._kernels.pop((function, shapes), None) or _OpKernel(self, function, shapes)
            self._kernels[function, shapes] = kernel
            if len(self._kernels) > _KEPT:
                del self._kernels[next(iter(self._kernels))]
            return kernel(inputs)

    def engine(self, graph: Graph) -> Engine:
        self.compiles += 1
        return Engine(Shared(Definition(graph, {}), self._compiler, cache=self.cache, binaries=self._binaries), {})


class _OpKernel:
    def __init__(self, kernels: OpKernels, function: Forward | Backward, shapes: Sequence[Shape]) -> None:
        self._kernels, self._function = kernels, function
        self._shapes = {f"x{at}": shape for at, shape in enumerate(shapes)}
        node = Node("Apply", tuple(self._shapes), ("y",), {"function": function}, "onnxops", NEWEST)
        inputs = tuple(ValueInfo(name, FLOAT32, shape) for name, shape in self._shapes.items())
        feeds = {info.name: np.empty(shape, FLOAT32) for info, shape in zip(inputs, shapes)}
        engine = kernels.engine(Graph((node,), inputs, (ValueInfo("y"),)))
        self._bound = engine.first_plan(Call(kernels.threads, NoDraws(None)), feeds, ("y",))
        if self._bound.plan.host or self._bound.plan.rest or len(self._bound.outputs) != 1:
            raise NodeError("it does not compile to one plan")
        [(_, self._shape, _)] = self._bound.outputs
        this = weakref.proxy(self)  # tinygrad's caches keep the function for ever
        self._kernel = PythonKernel([(math.prod(self._shape), FLOAT32)], lambda *args: this._gradient(*args))

    def __call__(self, inputs: Sequence[Tensor]) -> Tensor:
        return self._kernel(self._run, inputs, self._on_tinygrad)[0].reshape(self._shape)

    def _run(self, buffers: list[memoryview]) -> None:
        out, *inputs = (np.frombuffer(memory, FLOAT32) for memory in buffers)
        self._bound.run(dict(zip(self._shapes, inputs)), self._kernels.threads, into={"y": out})

    def _on_tinygrad(self, inputs: Sequence[Tensor]) -> Tensor:
        """The same function on tinygrad's own kernels."""
        walk = TensorWalk(Graph((), (), ()), Operators(), Weights({}, "CPU"), NoDraws(None), "CPU", lazy=True)
        with tiny.keeping_gradients(self._kernels.cache):
            return self._function(walk, *(x.reshape(shape) for x, shape in zip(inputs, self._shapes.values())))

    def _gradient(self, inputs: list[Tensor], seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        """A second derivative is left to tinygrad."""
        g = seeds[0].reshape(self._shape)
        if isinstance(self._function, Forward):
            with suppress(NodeError):
                return [self._kernels(Backward(self._function, at), [g, *inputs]) for at in range(len(inputs))]
        variables = [x.clone() for x in inputs]  # apart, even where one was computed from another
        return gradients.of_sum([(self._on_tinygrad(variables) * g).sum()], variables)
