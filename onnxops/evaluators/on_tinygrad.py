"""The evaluator on tinygrad's Tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
from tinygrad import Tensor

from ..arguments.inputs import keep_tensor
from ..arguments.weights import Weights
from ..parse import dtypes
from ..parse.graph import Graph, Node, Value
from ..registry import SMALL, Operators
from ..system import limits
from ..tensors.tiny import gradients
from ..tensors.tiny import primitives as primitives  # importing it registers the kind
from ..tensors.tiny.arithmetic import in_memory, isolated
from ..tensors.tiny.fallback import may_lack_float64, with_fallback
from ..tensors.tiny.forms import FORMS
from ..tensors.tiny.patches import realize_in_session, session
from ..tensors.tiny.recording import Checks
from ..tensors.tiny.state import Cache, Unreadable, can_read, capturing, keeps_gradients
from ..tensors.tiny.tensors import keeping_gradients, realize, tensors_in, to_numpy, to_tensor
from ..walk import RunBody, Values
from .draws import Draws
from .gradient_guard import GradientGuard
from .on_arrays import ArrayWalk


class NoDraws(Draws):
    """For a walk that is only being recorded."""

    def generator(self, node: Node) -> np.random.Generator:
        raise Unreadable("a replay would repeat the same numbers")


class TensorWalk(ArrayWalk):
    """A `lazy` one realises no Tensor unless it must, so that gradients and TinyJit see the whole model."""

    realize_every = 32  # nodes; tinygrad's time to schedule grows faster than the length of a lazy chain

    def __init__(
        self,
        model: Graph,
        operators: Operators,
        weights: Weights,
        draws: Draws,
        device: str,
        lazy: bool = False,
        cache: Cache = None,
    ) -> None:
        super().__init__(model, operators, weights.arrays, draws, cache)
        self.weights, self.device, self.lazy, self.can_read = weights, device, lazy, can_read()
        self.keep, self._realized_at = keep_tensor if lazy else None, 0

    def fresh(self) -> TensorWalk:
        """A lazy walk of the same model, with no values yet."""
        return TensorWalk(self.model, self.operators, self.weights, self.draws, self.device, True, self.cache)

    @contextmanager
    def entering(self, feeds: Mapping[str, Value]) -> Iterator[Values]:
        self.device = next((str(x.device) for x in feeds.values() if isinstance(x, Tensor) and x.device), self.device)
        with session(self.cache):
            values = {name: x if self._is_shape(name, x) else to_tensor(x, self.device) for name, x in feeds.items()}
            if not self.lazy:
                yield values
                return
            self._checks, self.guard = Checks(), GradientGuard(self.operators, self.weights, self.device, values)
            self.observers += self._checks, self.guard
            with keeping_gradients(), self._checks.collecting():
                yield values

    def leave(self, graph: Graph, results: list[Value]) -> list[Value]:
        if self.lazy:
            results = self._checks.applied(self.guard.outputs(graph, results), self.device)
            realize_in_session(tensors_in(results))
        return results

    def for_caller(self, results: list[Value]) -> list[Value]:
        if self.lazy:
            return to_tensor(results, self.device)
        realize(results)
        return to_numpy(results)

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        op, results = self.operators[node], None
        forms = FORMS.then_own(op, own=not op.host_only and (not op.reads_values or keeps_gradients()))
        if forms and not self.belongs_on_host(node, args):
            attempt = functools.partial(self.apply, node, args, forms, lambda form: self._as_tensor, run_body)
            if may_lack_float64(self.device):
                results = with_fallback(lambda device: self._on(device, attempt), args, self.device)
            else:
                results = attempt()
        return super().compute(node, args, run_body) if results is None else list(map(isolated, results))

    def _as_tensor(self, value: Value) -> Value:
        return to_tensor(value, self.device)

    def _on(self, device: str, attempt: functools.partial[Sequence[Value] | None]) -> Sequence[Value] | None:
        usual, self.device = self.device, device
        try:
            return attempt()
        finally:
            self.device = usual

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        if self.operators[node].rereads:  # or tinygrad would compute each element anew for every read
            args = [in_memory(arg) if isinstance(arg, Tensor) else arg for arg in args]
        return super().build(node, args)

    def captured(self, name: str) -> Value:
        array = self.arrays[name]
        if self._is_shape(name, array) or array.dtype not in dtypes.NATIVE:
            return self.weights.array(name)
        tensor = self.weights.tensor(name).to(self.device)
        self.consts.remember(tensor, functools.partial(self.weights.array, name))
        return tensor

    def _is_shape(self, name: str, value: Value) -> bool:
        """Whether it is a small array that an op will need in Python. It then stays on the host."""
        small = isinstance(value, np.ndarray) and value.size <= SMALL
        return small and name in self.operators.shape_like(self.model)

    def release(self, names: Iterable[str]) -> None:
        super().release(names)
        if not self.lazy and self.placement.total() >= self._realized_at + self.realize_every:
            self._realized_at = self.placement.total()
            realize(self.live_tensors())

    def live_tensors(self) -> Iterable[Value]:
        return self.values.values()

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        if not capturing() or 0 in shape:
            return super().draw(node, shape, normal)
        limits.check_allocation(8 * math.prod(shape))
        uniform = functools.partial(self._replayable_uniform, self.draws.generator(node), tuple(shape))
        if not normal:
            return uniform()
        return (-2 * (1 - uniform()).log()).sqrt() * (2 * math.pi * uniform()).sin()  # Box and Muller's transform

    def _replayable_uniform(self, generator: np.random.Generator, shape: tuple[int, ...]) -> Tensor:
        """Draws that differ in each replay of a TinyJit. A `Tensor.rand` first met in a capture repeats itself."""
        key = to_tensor(generator.integers(2**63, size=1, dtype=np.uint64), self.device)
        key.assign(key + 1).realize()
        counts = Tensor.arange(math.prod(shape), dtype="uint64")
        return ((counts.threefry(key.expand(counts.shape)) >> 40).float() * 2.0**-24).reshape(shape)

    def differentiate(self, variables: Values, others: Values, name: str) -> Sequence[Value]:
        # Copies keep the variables apart, even where one was computed from another.
        variables = {key: self._as_tensor(value).clone() for key, value in variables.items()}
        feeds = variables | {key: self._as_tensor(value) for key, value in others.items()}
        (result,) = self.fresh().run(self.model.select([name], feeds), feeds)
        terms = [result.sum()] if isinstance(result, Tensor) and result.is_floating_point() else []
        found = gradients.of_sum(terms, list(variables.values()))
        return [x.const_like(0) if one is None else one for x, one in zip(variables.values(), found)]
