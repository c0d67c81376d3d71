"""The walk as it is recorded: for exact shapes, or on padded values, so that one recording serves many lengths."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tinygrad import Tensor

from ..arguments.weights import Weights
from ..consts import ConstCache
from ..evaluators.on_tinygrad import NoDraws, TensorWalk
from ..parse.graph import Graph, Node, Value
from ..registry import Operators
from ..shapes.symbols import Dim
from ..tensors import tiny
from ..walk import Observer, RunBody
from . import rules as rules  # importing it registers them
from .lengths import CannotPad, Lengths, Padding
from .padded import Padded, fitted
from .padder import Padder, is_open


class _StoredFactors(Observer):
    """A product reads each element of its left factor once for each column. Fused into it, the work that makes that
    factor, such as a softmax, would be done as often."""

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        product = node.op in ("MatMul", "Gemm", "Conv") and args and not tiny.uses_images()
        if product and isinstance(left := _stored(args[0]), Tensor):
            left.replace(tiny.in_memory(left))  # in place, so that its other readers take the same buffer
        return args


class DeviceWalk(TensorWalk):
    realize_every = 128  # no kernel spans such a cut

    def __init__(self, model: Graph, operators: Operators, weights: Weights, consts: ConstCache) -> None:
        super().__init__(model, operators, weights, NoDraws(None), weights.device)
        self.consts = consts
        self.observers.append(_StoredFactors())


class PaddedWalk(DeviceWalk):
    def __init__(
        self, model: Graph, operators: Operators, weights: Weights, consts: ConstCache, padding: Padding
    ) -> None:
        super().__init__(model, operators, weights, consts)
        self.lengths = Lengths(padding, self.device)
        self._padder = Padder(self, self.lengths)

    def run_padded(
        self, graph: Graph, feeds: Mapping[str, Value], padding: Padding
    ) -> tuple[list[Value], list[tuple[Dim, ...] | None]]:
        """The outputs, and the true shapes of those that are padded."""

        def entering(name: str, value: Value) -> Value:
            if name not in padding.axes:
                return value
            if isinstance(value, np.ndarray):  # a count
                length = self.lengths.given[padding.axes[name][1] or 0]
                return self._padder.literal(np.full(value.shape, length, object), value.dtype)
            sizes = zip(value.shape, padding.axes[name])
            return Padded(value, [size if at is None else self.lengths.given[at] for size, at in sizes], self._padder)

        def leaving(value: Value) -> tuple[Value, tuple[Dim, ...] | None]:
            if not is_open(value):
                return value, None
            x = self._padder.view(value)
            rooms = [self.lengths.output_room(size, axis, x.rooms[axis]) for axis, size in enumerate(x.shape)]
            return x.holding(fitted(x.tensor, rooms)).tensor, x.shape

        results = list(map(leaving, self.run(graph, {name: entering(name, x) for name, x in feeds.items()})))
        return [value for value, _ in results], [shape for _, shape in results]

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        def run_closed(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            assert run_body
            if any(map(is_open, results := run_body(body, feeds))):  # a loop piles them up as they are
                raise CannotPad
            return results

        if any(map(is_open, args)):
            return self._padder.compute(node, args)
        return super().compute(node, args, run_closed if run_body and node.op != "If" else run_body)

    def live_tensors(self) -> Iterable[Value]:
        return map(_stored, self.values.values())


def _stored(value: Value) -> Value:
    return value.stored if isinstance(value, Padded) else value
