"""`run.stream`: a series of calls that keeps state between them, with caches that grow in place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from ..arguments.inputs import check_inputs, check_value, shape_mismatch
from ..arguments.interface import Inputs
from ..errors import InputError, NodeError
from ..parse.dtypes import FLOAT16, FLOAT32, NATIVE
from ..parse.graph import Value, ValueInfo, detached
from ..shapes.sizes import InputSizes, Shape, input_sizes
from ..system.platforms import HERE
from ..tensors.resident import Resident, on_host
from .caches import Caches, Outgrown, start_of
from .engine import Call
from .instance import Instance, Results
from .plan import Cache

# Capacity that is not used takes no memory, and growing means a copy, so both are generous.
_LEAST_BYTES = 1 << 18  # of each run of rows,
_LEAST_IN_ALL = 1 << 24  # unless there are so many runs that a cache would start with more than this
_GROWTH = 4


def default_pairs(instance: Instance) -> dict[str, str]:
    """As exporters name them: `past_key_values.0.key` or `past.0.conv`, and `present.0.…`."""
    pairs = {}
    for name in (info.name for info in instance.shared.definition.graph.inputs):
        guesses = (name.replace(word, "present", 1) for word in ("past_key_values", "past_key_value", "past"))
        if output := next((guess for guess in guesses if guess != name and guess in instance.interface.outputs), None):
            pairs[name] = output
    return pairs


class Stream:
    """Call it with the inputs that are not state. docs/streams.md has the rest."""

    def __init__(
        self, instance: Instance, state: Mapping[str, str] | None, initial: Mapping[str, Value] | None
    ) -> None:
        self._instance, graph = instance, instance.shared.definition.graph
        self._pairs = _checked_pairs(instance, state)
        self._infos = {info.name: info for info in graph.inputs if info.name in self._pairs}
        others = tuple(info for info in graph.inputs if info.name not in self._pairs)
        self._others = replace(instance.interface.definition, graph=replace(graph, inputs=others))
        self._outputs = tuple(name for name in instance.interface.outputs if name not in self._pairs.values())
        if not isinstance(initial, Mapping | None):
            raise InputError(f"initial must map the names of state inputs to values, got {type(initial).__name__}")
        if unknown := [name for name in initial or () if name not in self._pairs]:
            raise InputError(f"initial names {unknown[0]!r}, and the state is {', '.join(map(repr, self._pairs))}")
        self._initial = {name: detached(check_value(self._infos[name], x)) for name, x in (initial or {}).items()}
        self._state: _State | None = None  # until the first call

    def reset(self) -> None:
        """Back to the start."""
        self._state = None

    @property
    def state(self) -> dict[str, Value]:
        """Copies, by input name. Before the first call there are only the initial values."""
        return self._state.copies() if self._state else {name: detached(x) for name, x in self._initial.items()}

    def clone(self) -> Stream:
        """An independent stream from this point on."""
        other = object.__new__(Stream)
        vars(other).update(vars(self))
        other._state = self._state and replace(self._state, values={}, buffers={}).holding(self._state.values)
        return other

    __copy__ = clone  # two streams must never write to one buffer

    def __call__(self, inputs: Inputs) -> Results:
        """As `arrays`, without the state among the inputs or the outputs."""
        if isinstance(inputs, Mapping) and (own := [name for name in inputs if name in self._pairs]):
            raise InputError(f"input {own[0]!r} is the stream's own state: give its first value as `initial`")
        feeds = check_inputs(self._others, inputs)
        return self._instance.record(self._instance.new_call(), self._step, feeds)

    def _start(self, feeds: Mapping[str, Value]) -> _State:
        equations = self._instance.equations()
        sizes = known = input_sizes(equations, _shapes(feeds), self._pairs)
        if self._initial:  # it may give the sizes of other state
            known = input_sizes(equations, _shapes({**feeds, **self._initial}), self._pairs)
        values = {
            name: self._initial[name] if name in self._initial else _zeros(info, known[name].shape)
            for name, info in self._infos.items()
        }
        return _State.empty(self._instance, self._pairs, values, sizes).holding(values)

    def _step(self, call: Call, feeds: dict[str, Value]) -> Results:
        state = self._state or self._start(feeds)
        instance, engine, names = self._instance, self._instance.open(), self._instance.interface.outputs
        if call.node_by_node or not instance.has_plans:
            kept = [name for name, readers in Counter(self._pairs.values()).items() if readers == 1]
            return self._advance(state, instance.compute(call, engine, feeds | state.values, names, kept=kept))
        before = self._state
        while True:
            caches = Caches(state.specs, state.buffers, state.used)
            try:
                try:
                    results = instance.compute(call, engine, feeds | state.values, names, caches)
                    return self._advance(state, results, caches.changed, caches.used)
                finally:  # replacing `_state` is what commits a step, so all of it is old or all of it is new
                    caches.close(undo=self._state is before)
            except Outgrown as outgrown:
                state = state.holding({name: state.values[name] for name in outgrown.sizes}, outgrown.sizes)
            except KeyboardInterrupt:  # it may have cut the undoing of a failed step short
                caches.close(undo=self._state is before)
                raise

    def _advance(
        self, state: _State, results: Results, in_place: Mapping[str, np.ndarray] = {}, used: Mapping[str, int] = {}
    ) -> Results:
        """Nothing changes until every next value is known to fit its input."""
        kept, fresh = {}, {}
        for name, output in self._pairs.items():
            if output in in_place:
                kept[name] = in_place[output]
            elif output not in results:
                raise InputError(f"ONNXLIMIT stopped the model before its state {output!r}")
            elif name in state.expected and _is_placeholder(results[output].shape, state.expected[name]):
                kept[name] = state.values[name]
            else:
                try:
                    fresh[name] = _next_state(self._infos[name], results[output])
                except InputError as error:
                    raise InputError(f"output {output!r} cannot be the next state: {error}") from None
        alone = len(set(self._pairs.values())) == len(self._pairs)  # so nothing else holds these results
        outputs = {name: results[name] for name in self._outputs}
        following = _State(state.caches, state.specs, state.in_float16, state.expected, kept, state.buffers, used)
        self._state = following.holding(fresh, copied=not alone)
        return outputs


@dataclass
class _State:
    """Never changed once a stream holds it, so a failed step leaves the old one whole."""

    caches: dict[str, Cache]  # the values that kernels may change in place
    specs: tuple[Cache, ...]
    in_float16: bool  # whether a float32 cache that grows is stored in float16
    expected: dict[str, Shape]  # for the values whose outputs may be placeholders: what the other inputs fix
    values: dict[str, Value] = field(default_factory=dict)
    buffers: dict[str, np.ndarray] = field(default_factory=dict)  # a growing cache is the start of its buffer
    used: Mapping[str, int] = field(default_factory=dict)  # as in `Caches`

    @staticmethod
    def empty(
        instance: Instance, pairs: Mapping[str, str], values: Mapping[str, Value], sizes: Mapping[str, InputSizes]
    ) -> _State:
        readers, outputs = Counter(pairs.values()), instance.equations().outputs
        expected = {name: shape for name in pairs if outputs[pairs[name]].placeholder and (shape := sizes[name].shape)}
        caches = {
            name: Cache(name, pairs[name], value.dtype, sizes[name].grows, owned=True, retained=name in expected)
            for name, value in values.items()
            if instance.has_plans
            and isinstance(value, np.ndarray)
            and value.dtype in NATIVE
            and readers[pairs[name]] == 1
        }
        return _State(caches, tuple(caches.values()), instance.shared.precision == "float16", expected)

    def holding(self, values: Mapping[str, Value], needed: Mapping[str, int] = {}, copied: bool = True) -> _State:
        """With these values too. `needed` has the sizes that some of them are known to grow to."""
        if not values:
            return self
        state = replace(self, values=dict(self.values), buffers=dict(self.buffers))
        for name, value in values.items():
            if (cache := self.caches.get(name)) and cache.axis is not None:
                rows = state.reserve(name, value.shape, needed.get(name, 0))  # perhaps of float16, which may overflow
                rows[...] = value if value.dtype == rows.dtype else check_value(ValueInfo(name, rows.dtype), value)
            else:
                state.values[name] = value = detached(value) if copied else value
                state.buffers.update({name: value} if cache else {})
        return state

    def reserve(self, name: str, shape: tuple[int, ...], needed: int) -> np.ndarray:
        """Gives a growing cache a new buffer, and returns its start: zeros of this shape."""
        axis, dtype = self.caches[name].axis, self.caches[name].dtype
        assert axis is not None
        row_bytes = max(math.prod(shape[axis + 1 :]) * dtype.itemsize, 1)
        least = min(_LEAST_BYTES, _LEAST_IN_ALL // max(math.prod(shape[:axis]), 1))
        capacity = max(_GROWTH * shape[axis], _GROWTH * needed, least // row_bytes)
        whole = (*shape[:axis], capacity | 1, *shape[axis + 1 :])  # odd, so that heads do not share CPU cache sets
        self.buffers[name] = _reserved(whole, FLOAT16 if self.in_float16 and dtype == FLOAT32 else dtype)
        self.values[name] = start_of(self.buffers[name], axis, shape[axis])
        return self.values[name]

    def copies(self) -> dict[str, Value]:
        return {
            name: np.array(value, self.caches[name].dtype, order="C")
            if name in self.caches
            else detached(on_host(value))
            for name, value in self.values.items()
        }


def default_state(instance: Instance, feeds: dict[str, Value]) -> _State | None:
    """A state of the default stream that is shaped like the one among `feeds`. None if there is no such stream."""
    if not (pairs := default_pairs(instance)):
        return None
    sizes = input_sizes(
        instance.equations(), _shapes({name: x for name, x in feeds.items() if name not in pairs}), pairs
    )
    state = _State.empty(instance, pairs, {name: feeds[name] for name in pairs}, sizes)
    longest = max(size for shape in _shapes(feeds).values() for size in (0, *shape))
    for name, cache in state.caches.items():
        if cache.axis is None:
            state.buffers[name] = feeds[name]
        else:
            state.reserve(name, feeds[name].shape, longest)
    return state


def _is_placeholder(shape: tuple[int, ...], expected: Shape) -> bool:
    """Whether a result is empty in a way that the next state cannot be, as along the batch. A merged decoder gives such
    a result for a cache that it has not changed."""
    return 0 in shape and (len(shape) != len(expected) or any(want and not size for size, want in zip(shape, expected)))


def _next_state(info: ValueInfo, value: Value) -> Value:
    """What is on a device stays there, unless it needs a cast."""
    typed = isinstance(value, Resident) and info.kind == "tensor" and info.dtype == value.dtype
    return value if typed and not shape_mismatch(info, value.shape) else check_value(info, value)


def _shapes(values: Mapping[str, Value]) -> dict[str, tuple[int, ...]]:
    return {name: value.shape for name, value in values.items() if isinstance(value, np.ndarray)}


def _checked_pairs(instance: Instance, state: object) -> dict[str, str]:
    pairs = default_pairs(instance) if state is None else state
    if not isinstance(pairs, Mapping):
        raise InputError(f"state must map input names to output names, got {type(state).__name__}")
    if state is None and not pairs:
        raise InputError(
            "no input named past… has an output named present…: say what the state is with state={input: output}"
        )
    for name, output in pairs.items():
        for role, given, known in (
            ("input", name, instance.interface.inputs),
            ("output", output, instance.interface.outputs),
        ):
            if not isinstance(given, str) or given not in known:
                raise InputError(
                    f"state names {given!r}, which is no {role}: the model has {', '.join(map(repr, sorted(known)))}"
                )
    return dict(pairs)


def _zeros(info: ValueInfo, shape: Shape | None) -> Value:
    if info.kind == "sequence":
        return []
    if info.kind != "tensor" or info.dtype is None or shape is None or None in shape:
        if info.optional:
            return None
        raise InputError(
            f"nothing tells the size of the state {info.name!r}, {info}: give its first value as `initial`"
        )
    return np.full(shape, "", object) if info.dtype.hasobject else np.zeros(shape, info.dtype)  # type: ignore[arg-type]


def _reserved(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that take memory only where they are written, and give it back when they are freed."""
    try:
        memory = HERE.private_memory(max(math.prod(shape) * dtype.itemsize, 1))
    except (OSError, OverflowError) as error:
        raise NodeError(f"the stream ran out of memory: {error}") from None
    return np.ndarray(shape, dtype, memory)
