"""The lazy walk on the CPU, with its large products, convolutions, norms and activations on our own kernels."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from tinygrad import Tensor, dtypes

from ..compiler.rewrite import activation, normalize
from ..compiler.rewrite.clean import drop_dead, simplify
from ..compiler.rewrite.facts import Facts
from ..compiler.rewrite.pattern import rewrite
from ..errors import NodeError
from ..evaluators.on_tinygrad import TensorWalk
from ..ops.lib.common import in_float32
from ..parse.graph import NEWEST, Graph, Node, Value
from ..primitives.builder import Builder
from ..registry import Context, Form
from ..runtime.constants import Constants
from ..runtime.engine import Call
from ..runtime.instance import Instance
from ..runtime.shared import Shared
from ..system import progress
from ..tensors.tiny.arithmetic import isolated
from ..tensors.tiny.native import unviewed
from ..tensors.tiny.tensors import tensors_in
from ..walk import RunBody, Values
from .derivatives import RULES
from .op_kernels import Forward, OpKernels

LARGE = 1 << 13  # elements of one input; on fewer, tinygrad's kernel is as quick as a call of ours


class _Compiled:
    """What a model's walks share: its kernels, and its graphs with the spelled-out norms and GELUs as single ops."""

    def __init__(self, shared: Shared, threads: int) -> None:
        self.kernels, self._shared = OpKernels(shared, threads), shared
        self._graphs = weakref.WeakKeyDictionary[Graph, Graph | None]()  # None where nothing is fused

    def fused(self, graph: Graph) -> Graph:
        """The rules see no initializer, since any may be trained."""
        if graph not in self._graphs and all(node.op != "Gradient" for node in graph.all_nodes()):
            facts = Facts(graph, Constants({}, {}, self._shared.fold), self._shared.operators)
            fused, fusions = rewrite(simplify(graph, facts), (*normalize.RULES, *activation.RULES), facts)
            self._graphs[graph] = drop_dead(fused) if fusions else None
        return self._graphs.get(graph) or graph


_by_model = weakref.WeakKeyDictionary[Instance, _Compiled]()


class CompiledWalk(TensorWalk):
    def __init__(self, instance: Instance, call: Call) -> None:
        shared, weights = instance.shared, instance.live_weights()
        super().__init__(shared.definition.graph, shared.operators, weights, call.draws, "CPU", True, shared.cache)
        self._call, self._on_kernels = call, set[Node]()
        self._compiled = _by_model.get(instance) or _by_model.setdefault(instance, _Compiled(shared, instance.threads))

    def fresh(self) -> TensorWalk:
        walk = copy.copy(self)
        vars(walk).update(vars(super().fresh()))
        return walk

    @contextmanager
    def _running(self, graph: Graph, feeds: Mapping[str, Value]) -> Iterator[tuple[Graph, Values]]:
        before = self._compiled.kernels.compiles
        with progress.compiling(), super()._running(self._compiled.fused(graph), feeds) as (graph, values):
            self._fed, self._outputs = tensors_in(values.values()), [info.name for info in graph.outputs]
            yield graph, values
        self._call.compiled |= self._compiled.kernels.compiles > before

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        key = node.domain, node.op
        if key in RULES and self.operators[node] is self.operators.find(*key, NEWEST) and _are_large(args):
            if results := self.apply(node, args, [_ON_OUR_KERNELS], lambda form: self._as_tensor):
                self._on_kernels.add(node)
                return list(map(isolated, results))
        return super().compute(node, args, run_body)

    def count(self, node: Node, results: Sequence[Value]) -> None:
        if node in self._on_kernels:
            self.placement["compiled"] += len(node.fused) or 1
        elif node.fused:
            self.placement["walk"] += len(node.fused)
        else:
            super().count(node, results)

    def on_our_kernels(self, node: Node, inputs: Sequence[Tensor], attrs: dict[str, Any]) -> Value:
        if any(x.dtype != dtypes.float32 or x.device != "CPU" or not x.numel() for x in inputs):
            return NotImplemented
        # A caller may ask for the gradient of any Tensor that it holds, so no kernel reads past one of those.
        held = tensors_in([*self._fed, *self.weights.tensors.values(), *map(self.values.get, self._outputs)])
        stored, views = zip(*(unviewed(x, {tensor.uop for tensor in held}) for x in inputs))
        with suppress(NodeError):  # the op's own function then says what is wrong
            return self._compiled.kernels(Forward(node.domain, node.op, views, attrs, repr(attrs)), stored)
        return NotImplemented


def _are_large(args: Sequence[Value]) -> bool:
    sizes = [x.numel() for x in tensors_in(args)]
    return all(isinstance(size, int) for size in sizes) and any(size >= LARGE for size in sizes)


@in_float32
def _on_our_kernels(b: Builder, *inputs: Tensor | None, ctx: Context, **attrs: object) -> Value:
    return b.on_our_kernels(ctx.node, [x for x in inputs if x is not None], attrs)


_ON_OUR_KERNELS = Form(_on_our_kernels)
