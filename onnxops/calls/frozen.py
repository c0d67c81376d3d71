"""`run.frozen`: a plan of the engine as one step of a tinygrad graph, with gradients by the walk."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core.dtypes import NATIVE
from ..core.graph import Value, detached
from ..core.interface import Inputs
from ..core.runner import Walk
from ..core.weights import Weights
from ..engine.cpu.replay import Bound, Hook
from ..errors import printable
from ..system.log import logger
from ..system.memory import CACHE_LINE
from ..tiny.native import MAX_BUFFERS, NativeCall
from .instance import Instance, Results

_KEPT = 8  # steps that no graph holds any longer


@dataclass(frozen=True)
class _Slot:
    """Where an array lies among the buffers of a step."""

    buffer: int
    start: int
    shape: tuple[int, ...]

    def within(self, buffer: Tensor) -> Tensor:
        return buffer.flatten()[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class _Buffers:
    """A flat buffer for each array, or for each type if they are too many for a kernel."""

    def __init__(self, arrays: Iterable[tuple[str, tuple[int, ...], np.dtype]], distinct: bool) -> None:
        arrays, sizes = list(arrays), dict[tuple[str, np.dtype], int]()
        self.slots: dict[str, _Slot] = {}
        for name, shape, dtype in arrays:
            if size := math.prod(shape):
                start = sizes.setdefault(key := (name if len(arrays) <= MAX_BUFFERS // 2 else "", dtype), 0)
                self.slots[name] = _Slot(list(sizes).index(key), start, shape)
                sizes[key] += size + -size % CACHE_LINE * (distinct and not key[0])
        self.specs: list[tuple[int, np.dtype]] = []
        for (_, dtype), size in sizes.items():
            while distinct and (size, dtype) in self.specs:
                size += 1
            self.specs.append((size, dtype))

    def places(self, first: int) -> dict[str, tuple[int, int]]:
        return {name: (first + s.buffer, s.start * self.specs[s.buffer][1].itemsize) for name, s in self.slots.items()}

    def joined(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        parts = [[tensors[name] for name, s in self.slots.items() if s.buffer == at] for at in range(len(self.specs))]
        return [xs[0] if len(xs) == 1 else Tensor.cat(*(x.flatten() for x in xs)) for xs in parts]


class _Step:
    """The model on inputs of one shape. In `feeds`, zeros stand for the Tensors, whose names are `unknown`."""

    def __init__(
        self, bound: Bound, feeds: dict[str, Value], unknown: Collection[str], walk: Walk, threads: int
    ) -> None:
        self.feeds, self.unknown, self.walk, self.ints = feeds, unknown, walk, bound.ints
        with tiny.session(walk.cache):  # opening the CPU compiles kernels, which the model's cache may have
            tiny.check_device("CPU")
        self._inputs = _Buffers(((name, x.shape, x.dtype) for name, x in feeds.items()), distinct=False)
        self._outputs = _Buffers(bound.outputs, distinct=True)
        nowhere = dict.fromkeys([*feeds, *bound.linked.writes], (0, 0))  # for arrays with no element
        self.hook = Hook(
            bound, nowhere | self._inputs.places(len(self._outputs.specs)) | self._outputs.places(0), threads
        )
        this = weakref.proxy(self)  # tinygrad's caches keep the function for ever
        self._call = NativeCall(self.hook.words, self._outputs.specs, lambda *args: this._gradient(*args))

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        buffers = self._call(self._inputs.joined(tensors), owner=self) if self._outputs.specs else []
        results = {name: slot.within(buffers[slot.buffer]) for name, slot in self._outputs.slots.items()}
        empty = {name: np.empty(shape, dtype) for name, shape, dtype in self.hook.outputs if name not in results}
        return results | {name: tiny.to_tensor(array, "CPU") for name, array in (empty | self.ints).items()}

    def _gradient(self, buffers: list[Tensor], seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        outputs = {name: slot for name, slot in self._outputs.slots.items() if slot.buffer in seeds}
        variables = [buffer.clone() for buffer in buffers]  # apart, even where one was computed from another
        given = {name: s.within(variables[s.buffer]) for name, s in self._inputs.slots.items() if name in self.unknown}
        with tiny.session(self.walk.cache), tiny.keeping_gradients():
            results = replace(self.walk).run(self.walk.model.select(list(outputs)), self.feeds | given)
            terms = [
                (result * slot.within(seeds[slot.buffer])).sum()
                for result, slot in zip(results, outputs.values())
                if isinstance(result, Tensor) and result.is_floating_point()
            ]
            wanted = [x for x in variables if x.is_floating_point() and terms]
            found = dict(zip(map(id, wanted), functools.reduce(Tensor.add, terms).gradient(*wanted))) if wanted else {}
        return [found.get(id(x)) for x in variables]


class Frozen:
    """A model's steps. Its caller holds the model's lock."""

    def __init__(self, inner: Instance) -> None:
        self._inner = weakref.proxy(inner)
        self._steps: weakref.WeakKeyDictionary[_Step, tuple[str, ...]] = weakref.WeakKeyDictionary()  # their outputs
        self._recent: dict[object, _Step] = {}
        self._weights: Weights | None = None  # Tensors of our own for the gradients, which nobody else trains

    def call(self, inputs: Inputs, names: tuple[str, ...]) -> Results | None:
        """None where one native plan cannot serve."""
        inner, call = self._inner, self._inner.new_call()
        snapshot, given = inner.open(), inner.interface.check(inputs, names, keep_tensors=True)
        if inner.goes_node_by_node() or not all(map(_is_plain, given.values())):
            return None
        unknown = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        feeds = {name: detached(x) for name, x in given.items()} | {
            name: np.zeros(x.shape, tiny.numpy_dtype(x.dtype)) for name, x in unknown.items()
        }
        bound = inner.record(lambda call: inner.one_plan(feeds, unknown, names, call), call)
        if not bound or bound.plan.loads:
            return None
        if any(kernel.faults for kernel in bound.plan.kernels) and not tiny.capturing():
            with tiny.keeping_gradients():  # the step itself has no way to raise
                bound.run(feeds | {name: tiny.to_numpy(x) for name, x in unknown.items()}, inner.threads)
        key = bound, *((name, x.shape, x.dtype, name in unknown or x.tobytes()) for name, x in feeds.items())
        if not (step := self._recent.pop(key, None)):
            self._weights = self._weights if self._weights is not None else Weights(snapshot.weights.arrays, "CPU")
            walk = replace(inner.new_walk(snapshot, call, lazy=True), weights=self._weights)
            self._steps[step := _Step(bound, feeds, set(unknown), walk, inner.threads)] = names
        self._recent = dict(list(self._recent.items())[1 - _KEPT :]) | {key: step}
        tensors = {name: tiny.to_tensor(x, "CPU") for name, x in given.items()}
        results = tensors | step(tensors)
        results |= {name: results[source] for name, source in bound.plan.renames.items()}
        return {name: results[name] for name in names}

    def update(self, changed: Mapping[str, np.ndarray]) -> None:
        """Has every step that a graph or a TinyJit still holds run under the model's new weights."""
        self._recent, inner = {}, self._inner
        for step, names in list(self._steps.items()):
            bound = inner.record(functools.partial(inner.one_plan, step.feeds, step.unknown, names))
            ints = bound and all(np.array_equal(bound.ints.get(name), x) for name, x in step.ints.items())
            if not (ints and bound.outputs == step.hook.outputs):
                logger().warning(
                    "the new weights change the shapes of %s, so run.frozen's earlier steps now give NaN: "
                    "record them again",
                    printable(", ".join(names)),
                )
                bound = None
            step.hook.point_at(bound)
        for weights in {
            id(w): w for w in (self._weights, *(step.walk.weights for step in self._steps)) if w is not None
        }.values():
            weights.arrays = inner.open().weights.arrays
            for name in changed.keys() & weights.tensors.keys():
                tiny.overwrite(weights.tensors[name], changed[name])

    def release(self) -> None:
        self._recent, self._weights = {}, None


def _is_plain(value: Value) -> bool:
    if isinstance(value, Tensor):
        fixed = all(isinstance(size, int) for size in value.shape)
        return fixed and value.device in ("CPU", None) and tiny.numpy_dtype(value.dtype) in NATIVE
    return isinstance(value, np.ndarray) and value.dtype in NATIVE
