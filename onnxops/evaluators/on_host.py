"""The evaluator for the nodes that the compiled path leaves to Python. Only a user's op or Gradient needs tinygrad."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from ..arguments.weights import Weights
from ..ops.lib.primitives import to_host
from ..parse.graph import Node, Value
from ..system import forking
from ..tensors.arrays import FORMS
from ..tensors.scalars import keeping_its_type, plain
from ..walk import RunBody
from .on_arrays import ArrayWalk


class HostWalk(ArrayWalk):
    """It takes and gives arrays."""

    def run_node(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        """One node by itself. `run_body` runs its subgraphs."""
        with self.blaming(node, args):
            results = self.compute(node, args, run_body)
            node.check_results(results)
        self.count(node, results)
        return results

    def bound(self, node: Node) -> Callable[[Sequence[Value]], Sequence[Value]]:
        """`compute` for a node that runs at every call. Binding attributes costs as much as a small op, so where the
        op's own function is the only form, they are bound once."""
        op = self.operators[node]
        if not op.on_arrays or op.composite or op.function in FORMS:
            return functools.partial(self.compute, node)
        function = op.bind(op, self, (), op.attributes(node), self.context(node))

        def run(args: Sequence[Value]) -> Sequence[Value]:
            with np.errstate(all="ignore"):
                results = function(*op.inputs(node, args, self.read, keeping_its_type))
            return list(map(plain, results if isinstance(results, tuple) else (results,)))

        return run

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        if not ((op := self.operators[node]).custom or op.reruns):
            return super().compute(node, args, run_body)
        with forking.postponed():
            from .on_tinygrad import TensorWalk
        walk = TensorWalk(self.model, self.operators, Weights(self.arrays, "CPU"), self.draws, "CPU", cache=self.cache)
        with walk.entering({}):
            return to_host(list(walk.compute(node, args, run_body)))
