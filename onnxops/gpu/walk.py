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
from ..tensors import tiny
from ..walk import Observer, RunBody
from . import rules as rules  # importing it registers them
from .lengths import CannotPad, Lengths, Padding, Sizes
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


class _WatchedConsts(ConstCache):
    def __init__(self) -> None:
        super().__init__(tiny.to_numpy)
        self.asked: set[int] = set()  # the ids of the values that ops have read in Python

    def array(self, value: Value) -> np.ndarray:
        self.asked.add(id(value))
        return super().array(value)


class DeviceWalk(TensorWalk):
    realize_every = 128  # no kernel spans such a cut
    sizes: Sizes | None = None  # set by a run on padded values

    def __init__(self, model: Graph, operators: Operators, weights: Weights) -> None:
        super().__init__(model, operators, weights, NoDraws(None), weights.device)
        self.consts: _WatchedConsts = _WatchedConsts()
        self.observers.append(_StoredFactors())


class PaddedWalk(DeviceWalk):
    def __init__(self, model: Graph, operators: Operators, weights: Weights, padding: Padding) -> None:
        super().__init__(model, operators, weights)
        self._padded_axes, self.lengths = padding.axes, Lengths(padding, self.device)
        self._padder = Padder(self, self.lengths)

    def run(self, graph: Graph, feeds: Mapping[str, Value]) -> list[Value]:
        results = super().run(graph, {name: self._opened(name, x) for name, x in feeds.items()})
        padded = [self._as_output(x) if is_open(x) else None for x in results]
        self.sizes = self.lengths.sizes([x.shape if x else None for x in padded])
        return [x.tensor if x else result for x, result in zip(padded, results)]

    def _opened(self, name: str, value: Value) -> Value:
        """An input, with symbols for the lengths that are padded."""
        if not (axes := self._padded_axes.get(name)):
            return value
        if isinstance(value, np.ndarray):  # a count
            return self._padder.literal(np.full(value.shape, self.lengths.given[axes[1] or 0], object), value.dtype)
        shape = [size if at is None else self.lengths.given[at] for size, at in zip(value.shape, axes)]
        return Padded(value, shape, self._padder)

    def _as_output(self, value: Value) -> Padded:
        x = self._padder.view(value)
        buckets = [self.lengths.output_bucket(size, axis, x.buckets[axis]) for axis, size in enumerate(x.shape)]
        return x.holding(fitted(x.tensor, buckets))

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        def run_closed(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            assert run_body
            if any(map(is_open, results := run_body(body, feeds))):  # a loop would stack them with their padding
                raise CannotPad
            return results

        if any(map(is_open, args)):
            return self._padder.compute(node, args)
        return super().compute(node, args, run_closed if run_body and node.op != "If" else run_body)

    def live_tensors(self) -> Iterable[Value]:
        return map(_stored, self.values.values())


def _stored(value: Value) -> Value:
    return value.stored if isinstance(value, Padded) else value
