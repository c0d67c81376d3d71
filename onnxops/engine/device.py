"""The compiled path on devices other than the CPU: the walk, recorded once for each shape and then replayed."""

from __future__ import annotations

import copy
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import tiny
from ..core import dtypes
from ..core.consts import ConstCache
from ..core.draws import Draws
from ..core.graph import Graph, Value
from ..core.registry import SMALL
from ..core.runner import NoDraws, Walk
from ..core.weights import Weights
from ..errors import NodeError
from .engine import Call
from .plan import Kernel
from .shared import Shared
from .units import Unit

MAX_PLANS = 16  # each holds device memory for all the values of one call


@dataclass
class _Plan:
    replay: tiny.Replay | None  # None where the graph reads its data on the host, or draws random numbers
    placement: Counter[str] = field(default_factory=Counter)
    assumed: dict[str, np.ndarray] = field(default_factory=dict)  # the weights whose values the recording used
    kernels: tuple[Kernel, ...] = ()  # tinygrad fuses across nodes, and does not say which


class _WatchedConsts(ConstCache):
    def __init__(self) -> None:
        super().__init__(tiny.to_numpy)
        self.asked: set[int] = set()

    def array(self, value: Value) -> np.ndarray:
        self.asked.add(id(value))
        return super().array(value)


class Recorder:
    """Runs `graph` on arrays. The caller holds tinygrad's lock."""

    def __init__(self, shared: Shared, graph: Graph) -> None:
        self._shared, self._graph = shared, graph
        self._shape_like = shared.operators.shape_like(shared.definition.graph)
        self._plans: OrderedDict[tuple[Any, ...], _Plan] = OrderedDict()
        self._weights = Weights({}, "")  # Tensors of our own: the user may edit those of the model in place

    def run(self, feeds: Mapping[str, Value], weights: Weights, call: Call) -> list[Value]:
        """The graph's outputs, as arrays that nothing else holds."""
        if weights.arrays is not self._weights.arrays:
            self._swap(weights)
        before = tiny.kernels_compiled()
        results = self._replay(feeds, call) if all(map(_is_plain, feeds.values())) else None
        if results is None:  # also after a failed check: the walk finds the node, and raises its error
            walk = self._walk(call.draws)
            results, call.placement, call.kernels = tiny.to_numpy(walk.run(self._graph, feeds)), walk.placement, ()
        call.compiled |= tiny.kernels_compiled() > before
        return copy.deepcopy(results)  # what the host computed may be a weight, an input, or part of a plan

    def _walk(self, draws: Draws) -> Walk:
        return Walk(self._shared.definition.graph, self._shared.operators, self._weights, draws, self._weights.device)

    def _swap(self, weights: Weights) -> None:
        old, new = self._weights, weights.arrays
        kept = {name: tensor for name, tensor in old.tensors.items() if new.get(name) is old.arrays[name]}
        self._weights = Weights(new, weights.device, kept)
        for key, plan in list(self._plans.items()):
            if not all(_same(array, new[name]) for name, array in plan.assumed.items()):
                del self._plans[key]

    def _replay(self, feeds: Mapping[str, Value], call: Call) -> list[Value] | None:
        key = tuple(
            (name, array.dtype, array.shape, None if self._on_device(name, array) else array.tobytes())
            if array is not None
            else name
            for name, array in feeds.items()
        )
        plan = self._plans.get(key)
        if plan:
            self._plans.move_to_end(key)
            if not plan.replay:
                return None
        device = self._weights.device
        tensors = {name: tiny.to_tensor(array, device) for name, array in feeds.items() if self._on_device(name, array)}
        weights = {
            name: self._weights[name]
            for name in self._graph.captured
            if name not in feeds and self._on_device(name, self._weights.arrays[name])
        }
        inputs = [*tensors.values(), *weights.values()]
        if plan and plan.replay:
            plan.replay.run(inputs)
        else:
            call.compiled = True
            on_host = {name: copy.copy(array) for name, array in feeds.items() if name not in tensors}
            plan = self._plans[key] = self._record(on_host | tensors, weights, inputs)
            if len(self._plans) > MAX_PLANS:
                self._plans.popitem(last=False)
        call.placement, call.kernels = plan.placement.copy(), plan.kernels
        return plan.replay.results() if plan.replay else None

    def _record(self, feeds: dict[str, Value], weights: dict[str, Value], inputs: list[Value]) -> _Plan:
        walk, consts = self._walk(NoDraws(None)), _WatchedConsts()
        walk.consts = consts
        try:
            replay = tiny.Replay(lambda: walk.run(self._graph, feeds), inputs, self._weights.device)
        except NodeError as error:
            if isinstance(error.__cause__, tiny.Unreadable):
                return _Plan(None)
            raise
        assumed = {
            name: self._weights.arrays[name]
            for name in self._graph.captured
            if name not in feeds and (name not in weights or id(weights[name]) in consts.asked)
        }
        kernels = tuple(Kernel(name, (), (), (Unit(code=source),), 0, {}) for name, source in replay.kernels())
        return _Plan(replay, Counter(compiled=walk.placement.total()), assumed, kernels)

    def _on_device(self, name: str, array: np.ndarray | None) -> bool:
        """Whether a value is an argument of the plan. Any other is part of it."""
        return (
            array is not None
            and array.dtype in dtypes.NATIVE
            and array.size > (SMALL if name in self._shape_like else 0)
        )


def _is_plain(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray) and value.dtype in dtypes.NATIVE


def _same(old: np.ndarray, new: np.ndarray) -> bool:
    return old is new or (np.array_equal(old, new) if old.dtype.hasobject else old.tobytes() == new.tobytes())
