"""The compiled path on devices other than the CPU: the walk, recorded once for a range of shapes and then replayed."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Tensor

from ..arguments.weights import Weights, same_bits
from ..errors import NodeError
from ..evaluators.on_tinygrad import TensorWalk
from ..parse import dtypes
from ..parse.graph import Graph, Value
from ..registry import SMALL
from ..runtime.constants import Constants
from ..runtime.engine import Call
from ..runtime.plan import Kernel
from ..runtime.shared import Shared
from ..runtime.units import Unit
from ..tensors import tiny
from ..tensors.resident import Resident, on_host
from .lengths import CannotPad, Padding, Sizes, is_count
from .prepare import Prepared, prepare
from .walk import DeviceWalk, PaddedWalk

MAX_PLANS = 16  # each holds device memory for all the values of one call
SETTLED = 32  # calls in a row with one shape, after which it gets a recording with no padding


@dataclass
class _Plan:
    key: object  # the inputs' types and padded shapes, and the values that are part of it
    replay: tiny.Replay | None = None  # None where the graph reads its data on the host, or draws numbers
    sizes: Sizes | None = None  # if it is padded
    placement: Counter[str] = field(default_factory=Counter)
    assumed: dict[str, np.ndarray] = field(default_factory=dict)  # the constants whose values the recording used
    kernels: tuple[Kernel, ...] = ()  # tinygrad fuses across nodes, and does not say which


_EXACT = Padding({}, {})


class Recorder:
    """Runs `graph`, whose inputs include any initializers that are fed. The caller holds tinygrad's lock."""

    def __init__(self, shared: Shared, graph: Graph, weights: Weights) -> None:
        self._shared, self._graph, self._device = shared, graph, weights.device
        self._plans: list[_Plan] = []  # the last used is last
        self._weights = Weights({}, self._device)  # Tensors of our own: the user may edit the model's in place
        self._constants = Constants(weights.arrays, {}, shared.fold)
        self._load(self._prepare(self._constants), self._constants)
        self._shapes: dict[str, tuple[int, ...]] = {}  # of the last call
        self._repeats = 0
        self._varying: set[tuple[str, int]] = set()  # the inputs' axes that have had several sizes
        self._refused: set[tuple[tuple[str, int], ...]] = set()  # choices of those, which some node cannot pad

    def run(self, feeds: Mapping[str, Value], weights: Weights, call: Call, kept: Collection[str] = ()) -> list[Value]:
        """The graph's outputs, as arrays that nothing else holds. Those in `kept` may be `Resident`s, as may a feed."""
        if weights.arrays is not self._constants.weights:
            self._swap(weights.arrays)
        results, call.fusions = None, self._prepared.fusions
        with suppress(NodeError):
            if all(map(_is_plain, feeds.values())):
                results = self._replay(feeds, call, kept)
            if results is None:  # also after a failed check
                results = self._walk(self._prepared.graph, self._weights, feeds, call)
        if results is None:  # the model's own nodes tell what is wrong
            results = self._walk(self._graph, Weights(weights.arrays, self._device), feeds, call)
        return results

    def _prepare(self, constants: Constants) -> Prepared:
        return prepare(self._graph, constants, self._shared.operators, self._shared.precision)

    def _load(self, prepared: Prepared, constants: Constants) -> None:
        """Recordings hold the weights' buffers, so new values are written into those."""
        old, new = self._weights, {name: constants[key] for name, key in prepared.keys.items()}
        constants.trim(set(prepared.keys.values()))
        tensors, old.tensors, plans, self._plans = old.tensors, {}, self._plans, []  # an interrupt leaves none stale
        kept = {name: tensor for name, tensor in tensors.items() if _alike(new.get(name), old.arrays[name])}
        for name, tensor in kept.items():
            if new[name] is not old.arrays[name] and isinstance(tensor, Tensor):
                tiny.overwrite(tensor, new[name])
        self._prepared, self._constants, self._weights = prepared, constants, Weights(new, self._device, kept)
        self._shape_like = self._shared.operators.shape_like(self._model(prepared.graph))
        if len(kept) == len(tensors):
            self._plans = [plan for plan in plans if all(same_bits(x, new[name]) for name, x in plan.assumed.items())]

    def _swap(self, arrays: Mapping[str, np.ndarray]) -> None:
        old = self._constants.weights
        constants = self._constants.updated(arrays, {name for name in arrays if arrays[name] is not old[name]})
        with suppress(NodeError):
            if constants.match(self._prepared.assumed):
                return self._load(self._prepared, constants)
        self._plans.clear()
        self._load(self._prepare(constants), constants)

    def _model(self, graph: Graph) -> Graph:
        """A Gradient node may name values that no output needs."""
        return self._shared.definition.graph if graph is self._graph else graph

    def _walk(self, graph: Graph, weights: Weights, feeds: Mapping[str, Value], call: Call) -> list[Value]:
        walk = TensorWalk(self._model(graph), self._shared.operators, weights, call.draws, self._device)
        before, feeds = tiny.kernels_compiled(), {name: on_host(value) for name, value in feeds.items()}
        results, call.placement, call.kernels = tiny.to_numpy(walk.run(graph, feeds)), walk.placement, ()
        call.compiled |= tiny.kernels_compiled() > before
        return copy.deepcopy(results)  # what the host computed may be a weight or an input

    def _replay(self, feeds: Mapping[str, Value], call: Call, kept: Collection[str]) -> list[Value] | None:
        # A value that is part of a plan's key is needed on the host. The others are the plan's arguments.
        feeds = {name: x if self._on_device(name, x) else on_host(x) for name, x in feeds.items()}
        shapes, refused = {name: x.shape for name, x in feeds.items() if x is not None}, []
        shapes |= {name: (1, x.item()) for name, x in feeds.items() if self._is_count(name, x)}
        for axes in self._choices(feeds, shapes):
            try:
                plan, true_shapes = self._run_plan(feeds, Padding.of(shapes, axes), call)
                break
            except CannotPad:
                refused.append(axes)
        self._refused.update(refused)  # only now, as it may have been the inputs that were wrong
        if not plan.replay:
            return None
        call.placement, call.kernels = plan.placement.copy(), plan.kernels
        if (results := plan.replay.results()) is None:
            return None
        outputs = itertools.zip_longest(self._graph.outputs, results, true_shapes)
        return [self._result(value, shape, info.name in kept) for info, value, shape in outputs]

    def _result(self, value: Value, true_shape: tuple[int, ...] | None, kept: bool) -> Value:
        if not isinstance(value, Tensor):  # a padded one is an array only if it is empty
            return tiny.to_numpy(value) if value is None or true_shape is None else np.empty(true_shape, value.dtype)
        result = Resident(value, true_shape or tuple(map(int, value.shape)), tiny.numpy_dtype(value.dtype))
        return result if kept and value.device == self._device else np.asarray(result)

    def _choices(
        self, feeds: Mapping[str, Value], shapes: dict[str, tuple[int, ...]]
    ) -> list[tuple[tuple[str, int], ...]]:
        """Which axes to pad: all that have been seen to vary, or else those that are not counts, or else the batch,
        or else none. A 1 is never padded."""
        for name, shape in shapes.items():
            pairs = enumerate(zip(shape, self._shapes.get(name, ())))
            self._varying.update((name, axis) for axis, (new, old) in pairs if new != old)
        self._repeats, self._shapes = self._repeats + 1 if shapes == self._shapes else 0, shapes
        varying = tuple(
            (name, axis)
            for name, shape in shapes.items()
            for axis, size in enumerate(shape)
            if size > 1 and (name, axis) in self._varying
            if self._on_device(name, feeds[name]) or self._is_count(name, feeds[name])
        )
        if not varying or self._repeats >= SETTLED or self._key(feeds, _EXACT) in (plan.key for plan in self._plans):
            return [()]
        of_arrays = tuple(pair for pair in varying if not self._is_count(pair[0], feeds[pair[0]]))
        choices = dict.fromkeys([varying, of_arrays, tuple(pair for pair in varying if pair[1] == 0), ()])
        return [axes for axes in choices if axes not in self._refused]

    def _key(self, feeds: Mapping[str, Value], padding: Padding) -> object:
        def describe(name: str, value: Value) -> object:
            if name in padding.axes and self._is_count(name, value):
                return name, value.dtype, value.shape, padding.buckets[value.item()], padding.axes[name]
            content = None if self._on_device(name, value) else value.tobytes()
            return name, value.dtype, padding.shape(name, value.shape), padding.axes.get(name), content

        return tuple(name if value is None else describe(name, value) for name, value in feeds.items())

    def _run_plan(
        self, feeds: Mapping[str, Value], padding: Padding, call: Call
    ) -> tuple[_Plan, Sequence[tuple[int, ...] | None]]:
        """Also gives the true shapes of the outputs that are padded."""
        key, lengths = self._key(feeds, padding), list(padding.buckets)
        for at, plan in reversed(list(enumerate(self._plans))):
            if plan.key == key and (shapes := plan.sizes(lengths) if plan.sizes else []) is not None:
                self._plans.append(self._plans.pop(at))
                if plan.replay:
                    plan.replay.run(list(self._arguments(feeds, padding).values()))
                return plan, shapes
        call.compiled, plan = True, self._record(_Plan(key), feeds, padding)
        self._plans = [*self._plans, plan][-MAX_PLANS:]
        return plan, plan.sizes and plan.sizes(lengths) or []

    def _arguments(self, feeds: Mapping[str, Value], padding: Padding) -> dict[str, Value]:
        return {
            name: _padded_to(value, padding.shape(name, value.shape), self._device)
            for name, value in feeds.items()
            if self._on_device(name, value)
        }

    def _record(self, plan: _Plan, feeds: Mapping[str, Value], padding: Padding) -> _Plan:
        graph, tensors = self._prepared.graph, self._arguments(feeds, padding)
        arrays = self._weights.arrays
        weights = {name: self._weights.tensor(name) for name, x in arrays.items() if self._on_device(name, x)}
        given = {name: tensors[name] if name in tensors else copy.copy(value) for name, value in feeds.items()}
        model = self._model(graph), self._shared.operators, self._weights
        walk = PaddedWalk(*model, padding) if padding.buckets else DeviceWalk(*model)
        try:
            plan.replay = tiny.Replay(lambda: walk.run(graph, given), list(tensors.values()), self._device)
        except (NodeError, MemoryError) as error:
            if padding.buckets:  # the exact shapes tell whether anything is wrong
                raise CannotPad from error
            if isinstance(error.__cause__, tiny.Unreadable):
                return plan
            raise
        plan.sizes = walk.sizes
        plan.assumed = {
            name: array
            for name, array in arrays.items()
            if name not in weights or id(weights[name]) in walk.consts.asked
        }
        plan.kernels = tuple(Kernel(name, (), (), (Unit(code=code),), 0, {}) for name, code in plan.replay.kernels())
        # A node that was folded or rewritten away counts as compiled.
        plan.placement = Counter(compiled=walk.placement.total() + len(self._graph.nodes) - len(graph.nodes))
        return plan

    def _is_count(self, name: str, value: Value) -> bool:
        return name in self._shape_like and is_count(value)

    def _on_device(self, name: str, value: Value) -> bool:
        """Whether a plan reads a value from the device. Any other is part of the plan."""
        if not isinstance(value, np.ndarray | Resident) or value.dtype not in dtypes.NATIVE:
            return False
        return math.prod(value.shape) > (SMALL if name in self._shape_like else 0)


def _is_plain(value: Value) -> bool:
    return value is None or isinstance(value, np.ndarray | Resident) and value.dtype in dtypes.NATIVE


def _padded_to(value: np.ndarray | Resident, shape: tuple[int, ...], device: str) -> Value:
    if isinstance(value, Resident) and value.tensor.shape == shape:
        return value.tensor
    array = np.empty(shape, value.dtype) if value.shape == shape else np.zeros(shape, value.dtype)
    array[tuple(map(slice, value.shape))] = on_host(value)
    return tiny.adopt(array, device)


def _alike(new: Value, old: Value) -> bool:
    """Whether the Tensor that holds `old` can hold `new`."""
    fits = isinstance(new, np.ndarray) and (new.shape, new.dtype) == (old.shape, old.dtype)
    return new is old or fits and old.dtype in dtypes.NATIVE
