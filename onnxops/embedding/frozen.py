"""`run.frozen`: a plan of the engine as one kernel of a tinygrad graph, with gradients by the walk."""

from __future__ import annotations

import math
import weakref
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from tinygrad import Tensor

from ..arguments.inputs import keep_tensor
from ..arguments.interface import Inputs
from ..errors import OnnxError
from ..evaluators.on_tinygrad import TensorWalk
from ..parse.dtypes import NATIVE
from ..parse.graph import Value, detached
from ..runtime.instance import Instance, Results
from ..runtime.replay import Bound
from ..tensors import tiny
from ..tensors.tiny import gradients, recording
from ..tensors.tiny.native import PythonKernel, can_call_python
from ..tensors.tiny.state import state
from .paths import new_walk

_KEPT = 8  # kernels that no graph holds any longer


class _PlanKernel(recording.Assumptions):
    """The model on inputs of one shape. In `feeds`, zeros stand for the Tensors, whose names are `unknown`."""

    def __init__(
        self, instance: Instance, bound: Bound, feeds: dict[str, Value], unknown: Collection[str], walk: TensorWalk
    ) -> None:
        self._instance, self._threads, self._walk = weakref.ref(instance), instance.threads, walk
        with tiny.session(walk.cache):  # opening the CPU compiles kernels, which the model's cache may have
            tiny.check_device("CPU")
        self._first_outputs, self._ints = bound.outputs, bound.ints
        self._bound: Bound | None = bound  # None while the weights give other shapes
        self._renames = bound.plan.renames
        self.feeds, self.unknown = feeds, unknown
        self._inputs = [name for name in unknown if feeds[name].size]
        self._outputs = {name: shape for name, shape, _ in bound.outputs if math.prod(shape)}
        specs: list[tuple[int, np.dtype]] = []
        for _, shape, dtype in bound.outputs:
            if size := math.prod(shape):
                while (size, dtype) in specs:  # `PythonKernel` tells outputs apart by size and type
                    size += 1
                specs.append((size, dtype))
        this = weakref.proxy(self)  # tinygrad's caches keep the function for ever
        self._kernel = PythonKernel(specs, lambda *args: this._gradient(*args))

    def __call__(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        recording.assumptions(self, lambda: self)
        buffers = self._kernel(self._run, [tensors[name] for name in self._inputs]) if self._outputs else []
        results = {name: _start_of(buffer, shape) for (name, shape), buffer in zip(self._outputs.items(), buffers)}
        empty = {name: np.empty(shape, dtype) for name, shape, dtype in self._first_outputs if name not in results}
        return results | {name: tiny.to_tensor(array, "CPU") for name, array in (empty | self._ints).items()}

    def use(self, bound: Bound | None) -> None:
        """Takes the plan for new weights, if the graphs that hold this kernel can go on with it."""
        fits = (
            bound is not None
            and (bound.outputs, bound.plan.renames) == (self._first_outputs, self._renames)
            and not bound.plan.loads
            and all(name in bound.ints and np.array_equal(bound.ints[name], x) for name, x in self._ints.items())
        )
        self._bound = bound if fits else None

    def hold(self) -> bool:
        return self._current() is not None

    def _current(self) -> Bound | None:
        instance = self._instance()
        if instance and instance.engine and not state.in_session:  # a model's lock is never taken inside a session
            instance.open()
        return self._bound

    def _run(self, buffers: list[memoryview]) -> None:
        outputs, inputs = buffers[: len(self._outputs)], buffers[len(self._outputs) :]
        given = {name: np.frombuffer(memory, self.feeds[name].dtype) for name, memory in zip(self._inputs, inputs)}
        try:
            if not (bound := self._current()):
                raise OnnxError("new weights have changed the shapes of this result of run.frozen: call it again")
            results = bound.run(self.feeds | given, self._threads)
            assert results is not None  # only a plan that measures sizes can give up, and none is frozen
        except BaseException:  # tinygrad takes the outputs for computed, so they must hold NaN
            for memory in outputs:
                np.frombuffer(memory, np.uint8).fill(0xFF)
            raise
        for name, memory in zip(self._outputs, outputs):
            np.frombuffer(memory, results[name].dtype, results[name].size)[:] = results[name].reshape(-1)

    def _gradient(self, buffers: list[Tensor], seeds: dict[int, Tensor]) -> Sequence[Tensor | None]:
        outputs = {
            name: _start_of(seeds[at], shape) for at, (name, shape) in enumerate(self._outputs.items()) if at in seeds
        }
        variables = [buffer.clone() for buffer in buffers]  # apart, even where one was computed from another
        given = {name: x.reshape(self.feeds[name].shape) for name, x in zip(self._inputs, variables)}
        with tiny.keeping_gradients(self._walk.cache):
            results = self._walk.fresh().run(self._walk.model.select(list(outputs)), self.feeds | given)
            terms = [
                (result * seed).sum()
                for result, seed in zip(results, outputs.values())
                if isinstance(result, Tensor) and result.is_floating_point()
            ]
            return gradients.of_sum(terms, variables)


class Frozen:
    """A model's kernels. Its caller holds the model's lock."""

    def __init__(self) -> None:
        self._kernels = weakref.WeakKeyDictionary[_PlanKernel, tuple[str, ...]]()  # with the names of their outputs
        self._recent: dict[object, _PlanKernel] = {}

    def call(self, instance: Instance, inputs: Inputs, names: tuple[str, ...]) -> Results | None:
        """None where one native plan cannot serve."""
        call = instance.new_call()
        engine, given = instance.open(), instance.interface.check(inputs, names, keep_tensor)
        if call.node_by_node or not can_call_python() or not all(map(_is_plain, given.values())):
            return None
        unknown = {name: x for name, x in given.items() if isinstance(x, Tensor)}
        feeds = {name: detached(x) for name, x in given.items()} | {
            name: np.zeros(x.shape, tiny.numpy_dtype(x.dtype)) for name, x in unknown.items()
        }
        bound = instance.record(call, instance.one_plan, feeds, unknown, names)
        if not bound or bound.plan.loads:
            return None
        if any(one.faults for one in bound.plan.kernels) and not tiny.capturing():
            with tiny.keeping_gradients():  # so that it raises now, and not when a result is read
                bound.run(feeds | {name: tiny.to_numpy(x) for name, x in unknown.items()}, instance.threads)
        key = bound, *((name, x.shape, x.dtype, name in unknown or x.tobytes()) for name, x in feeds.items())
        if not (kernel := self._recent.pop(key, None)):
            kernel = _PlanKernel(instance, bound, feeds, list(unknown), new_walk(call, instance, engine, lazy=True))
            self._kernels[kernel] = names
        self._recent = dict(list(self._recent.items())[1 - _KEPT :]) | {key: kernel}
        tensors = {name: tiny.to_tensor(x, "CPU") for name, x in given.items()}
        results = tensors | kernel(tensors)
        results |= {name: results[source] for name, source in bound.plan.renames.items()}
        return {name: results[name] for name in names}

    def update(self, instance: Instance) -> None:
        """Has every kernel that a graph or a TinyJit still holds run under the model's new weights."""
        self._recent, stale = {}, dict(self._kernels)
        try:
            for kernel, names in list(stale.items()):
                kernel.use(instance.record(instance.new_call(), instance.one_plan, kernel.feeds, kernel.unknown, names))
                del stale[kernel]
        finally:  # an interrupt leaves none on the old weights
            for kernel in stale:
                kernel.use(None)

    def release(self) -> None:
        self._recent = {}


def _start_of(buffer: Tensor, shape: tuple[int, ...]) -> Tensor:
    return buffer.flatten()[: math.prod(shape)].reshape(shape)


def _is_plain(value: Value) -> bool:
    if isinstance(value, Tensor):
        fixed = all(isinstance(size, int) for size in value.shape)
        return fixed and value.device in ("CPU", None) and tiny.numpy_dtype(value.dtype) in NATIVE
    return isinstance(value, np.ndarray) and value.dtype in NATIVE
