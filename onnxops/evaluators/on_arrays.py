"""The evaluator on numpy arrays. A tensor library's extends it, and leaves it the nodes that belong on the host."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from ..arguments.inputs import Keep, check_inputs
from ..arguments.interface import Inputs, Interface
from ..consts import ConstCache
from ..debug import Watch, Watcher, limited
from ..ops.lib.primitives import read, to_host
from ..parse import dtypes
from ..parse.graph import Graph, Node, Value, detached, leaves
from ..precision.halves import is_added, keep_float32
from ..primitives.protocol import kind_of
from ..registry import Operators
from ..system import limits
from ..tensors.arrays import ARRAYS, FORMS
from ..tensors.scalars import keeping_its_type, plain
from ..walk import Evaluator, RunBody, Values, run_graph
from .draws import Draws


class ArrayWalk(Evaluator):
    """One call of a model."""

    device = "CPU"
    keep: Keep | None = None  # without it, a caller's tensors are read into arrays
    can_read = True  # whether values exist now, and are not only being recorded

    def __init__(
        self, model: Graph, operators: Operators, arrays: Mapping[str, np.ndarray], draws: Draws, cache: Any = None
    ) -> None:
        """`cache` is the folder for any kernels that a tensor library compiles."""
        super().__init__(operators)
        self.model, self.arrays, self.draws, self.cache = model, arrays, draws, cache
        self.consts = ConstCache(read)
        self.placement = Counter[str]()

    def call(
        self,
        interface: Interface,
        inputs: Inputs,
        names: tuple[str, ...],
        level: int | None = 0,
        watch: Watch | None = None,
    ) -> Values:
        """From a caller's inputs to the results of `for_caller`. Nothing else holds an array among them.
        With `level` None, ONNXLIMIT does not apply either."""
        feeds = interface.check(inputs, names, self.keep)
        graph = self.model if names is interface.outputs else interface.select(names)
        if level is not None and (limit := os.environ.get("ONNXLIMIT")) and (part := limited(self.model, limit)):
            graph, feeds = part, check_inputs(interface.definition, feeds, part.last_use, self.keep)
        if level or watch:
            definition = replace(interface.definition, weights=self.arrays)
            watcher = Watcher(level or 0, watch, definition, graph, feeds, self.operators, self.consts, self.can_read)
            self.observers.append(watcher)
        with self._running(graph, feeds) as (rewritten, values):
            results = self.for_caller(self.leave(rewritten, run_graph(rewritten, values, self)))
        return {info.name: value for info, value in zip(graph.outputs, detached(results))}

    def run(self, graph: Graph, feeds: Mapping[str, Value]) -> list[Value]:
        """The outputs of a part or a rewrite of the model, wherever they were computed."""
        with self._running(graph, feeds) as (rewritten, values):
            return self.leave(rewritten, run_graph(rewritten, values, self))

    @contextmanager
    def _running(self, graph: Graph, feeds: Mapping[str, Value]) -> Iterator[tuple[Graph, Values]]:
        with self.entering(feeds) as values:
            on_cpu = self.device == "CPU"
            yield keep_float32(graph, self.model, self.arrays, self.operators) if on_cpu else graph, values

    def entering(self, feeds: Mapping[str, Value]) -> AbstractContextManager[Values]:
        """The context that a run needs. It gives `feeds` as the nodes are to get them."""
        return nullcontext(dict(feeds))

    def leave(self, graph: Graph, results: list[Value]) -> list[Value]:
        """The outputs of a run, while the context of `entering` still holds."""
        return results

    def for_caller(self, results: list[Value]) -> list[Value]:
        return to_host(results)

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        op, results = self.operators[node], None
        if op.on_arrays or op.structural:
            with np.errstate(all="ignore"):
                results = self.apply(node, args, FORMS.then_own(op), lambda form: self._as_array, run_body)
        if results is None:
            raise TypeError(f"{node.op} has no form for these types")
        return list(map(plain, results))

    def _as_array(self, value: Value) -> Value:
        return keeping_its_type(to_host(value, self.consts.array))

    def belongs_on_host(self, node: Node, args: Sequence[Value]) -> bool:
        """numpy computes what is on the host already, such as a shape, and what no tensor can hold, such as strings."""
        op = self.operators[node]
        if not op.on_arrays:
            return op.structural
        data = [value for position, value in enumerate(args) if not op.const(position)]
        return _are_arrays(data) or any(isinstance(x, np.ndarray) and x.dtype not in dtypes.NATIVE for x in data)

    def build(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        given = [
            np.array(arg, getattr(arg, "dtype", np.int64)) if isinstance(arg, int | list | np.generic) else arg
            for arg in args
        ]
        return list(map(keeping_its_type, self.compute(node, given)))

    def captured(self, name: str) -> Value:
        return self.arrays[name]

    def store(self, node: Node, results: Sequence[Value]) -> None:
        super().store(node, results)
        self.count(node, results)

    def count(self, node: Node, results: Sequence[Value]) -> None:
        if not is_added(node):
            self.placement["host" if _are_arrays(results) and not self.operators[node].custom else "walk"] += 1

    def release(self, names: Iterable[str]) -> None:
        for name in names:
            self.consts.forget(self.values.pop(name, None))

    def read(self, value: Value) -> np.ndarray:
        return self.consts.array(value)

    def read_once(self, value: Value) -> np.ndarray:
        return self.consts.peek(value)

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Value:
        limits.check_allocation(8 * math.prod(shape))
        generator = self.draws.generator(node)
        return (generator.standard_normal if normal else generator.random)(tuple(shape))


def _are_arrays(values: Sequence[Value]) -> bool:
    return kind_of(*leaves(list(values))) is ARRAYS
