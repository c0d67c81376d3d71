"""`run.stream`: a series of calls that keeps state between them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arguments.inputs import check_inputs, check_value, shape_mismatch
from ..arguments.interface import Inputs
from ..errors import InputError
from ..parse.graph import Value, ValueInfo
from ..shapes.batch import batch_axes, unknown_batch
from ..shapes.sizes import Shape, input_sizes
from ..tensors.resident import Resident
from .caches import Caches, Outgrown
from .engine import Call
from .held import Held
from .hoisting import Holdings, Settings
from .instance import Instance, Results
from .reordering import Batch, checked_rows
from .state import State

_USE_CACHE = "use_cache_branch"  # the input that tells Optimum's merged decoder whether it has a past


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
        self._instance, definition = instance, instance.interface.definition
        self._pairs = _checked_pairs(instance, state)
        if not isinstance(initial, Mapping | None):
            raise InputError(f"initial must map the names of inputs to values, got {type(initial).__name__}")
        initial, graph = initial or {}, definition.graph
        infos = {info.name: info for info in (*graph.inputs, *definition.overridable)}
        if unknown := [name for name in initial if name not in infos]:
            raise InputError(f"initial names {unknown[0]!r}, and the model's inputs are {', '.join(map(repr, infos))}")
        self._infos = {name: info for name, info in infos.items() if name in self._pairs or name in initial}
        others = tuple(info for info in graph.inputs if info.name not in self._infos)
        held = tuple(info for info in graph.inputs if info.name in initial and info.name not in self._pairs)
        # A call may give a held input by name, as it may an initializer.
        self._others = replace(
            definition, graph=replace(graph, inputs=others), overridable=held + definition.overridable
        )
        self._needed = {info.name for info in others} - {_USE_CACHE}
        self._use_cache = next((info for info in others if info.name == _USE_CACHE), None)
        self._outputs = tuple(name for name in instance.interface.outputs if name not in self._pairs.values())
        self._sole = [name for name, readers in Counter(self._pairs.values()).items() if readers == 1]  # one input's
        values = {name: Held.of(check_value(infos[name], value)) for name, value in initial.items()}
        self._state = self._initial = State(held=values, started=False)
        self._settings = Settings(definition)
        self._holdings: Holdings | None = None  # of the last call
        self._kind = frozenset((name, self._pairs.get(name)) for name in self._infos)

    def reset(self) -> None:
        """Back to the start."""
        self._state = self._initial

    @property
    def state(self) -> dict[str, Value]:
        """Copies, by input name. Before the first call there are only the initial values."""
        state = self._state
        names = [name for name in self._infos if name in self._pairs and (state.started or name in state.held)]
        return {name: state.copy_of(name) for name in names}

    def clone(self) -> Stream:
        """An independent stream from this point on."""
        other = object.__new__(Stream)
        vars(other).update(vars(self))
        other._state = self._state.changed(values={}, buffers={}, blocks={}).holding(self._state.values)
        return other

    __copy__ = clone  # two streams must never write to one buffer

    def reorder(self, rows: Sequence[int] | np.ndarray) -> None:
        """Row `i` of the batch continues from its old row `rows[i]`."""
        order, state = checked_rows(rows), self._state
        if not (batch := state.batch or self._find_batch(state)):
            return
        following, moves = batch.reorder(state, order)

        def commit() -> None:
            for place, old in moves:
                place[...] = old
            self._state = following

        try:
            commit()
        except BaseException:  # an interrupt: some of the old rows are gone, so the rest must be moved too
            commit()
            raise

    def _find_batch(self, state: State) -> Batch | None:
        values = {name: held.unfilled for name, held in state.held.items()} | state.values
        # Scalars, empty sequences and absent optionals have no rows.
        names = tuple([name for name, value in values.items() if getattr(value, "shape", value)])
        known = self._instance.open().derived.setdefault(Stream, {})  # solving takes as long as a step
        if (key := (self._kind, names)) not in known:
            outputs = {info.name: info for info in self._instance.shared.definition.graph.outputs}
            nexts = {name: outputs[output] for name, output in self._pairs.items()}
            known[key] = batch_axes(self._instance.equations(), self._infos, names, nexts)
        axes, suspects = known[key]
        sizes = {name: values[name].shape[axis] for name, axis in axes.items()}
        batch = max(sizes.values(), default=None)
        for name, axis in suspects:
            if (size := values[name].shape[axis]) > 1 and batch in (None, size):  # a single row serves any order
                raise unknown_batch(self._infos[name])
        if odd := [name for name, size in sizes.items() if size not in (1, batch)]:
            raise InputError(f"{odd[0]!r} has {sizes[odd[0]]} rows, and the rest of the batch has {batch}")
        # A single row beside a larger batch is broadcast, and serves any order.
        return None if batch is None else Batch(state, {n: axes[n] for n in axes if sizes[n] == batch}, batch)

    def __call__(self, inputs: Inputs) -> Results:
        """As `arrays`, without the state among the inputs or the outputs."""
        if isinstance(inputs, Mapping) and (own := [name for name in inputs if name in self._pairs]):
            raise InputError(f"input {own[0]!r} is the stream's own state: give its first value as `initial`")
        feeds = check_inputs(self._others, inputs, self._needed)
        if (flag := self._use_cache) and flag.name not in feeds:
            given = (held.rows for name, held in self._state.held.items() if name in self._pairs)
            has_past = self._state.started or any(getattr(past, "size", 0) for past in given)
            feeds[flag.name] = np.array(has_past, flag.dtype, ndmin=len(flag.shape or ()))
        return self._instance.record(self._instance.new_call(), self._step, feeds)

    def _start(self, feeds: Mapping[str, Value]) -> State:
        equations, given = self._instance.equations(), self._state.held
        shapes = _shapes({name: held.unfilled for name, held in given.items()} | dict(feeds))
        sizes = known = input_sizes(equations, {n: x for n, x in shapes.items() if n not in self._pairs}, self._pairs)
        if not self._pairs.keys().isdisjoint(given):  # it may give the sizes of other state
            known = input_sizes(equations, shapes, self._pairs)
        values = {
            name: given[name].unfilled
            if name in given
            else _zeros(info, known[name].shape, equations.outputs[self._pairs[name]].placeholder)
            for name, info in self._infos.items()
            if name in self._pairs
        }
        state = State.empty(self._instance, self._pairs, values, sizes, given)
        return state.holding(
            {n: given[n].whole() if n in given else x for n, x in values.items() if n not in state.held}
        )

    def _step(self, call: Call, feeds: dict[str, Value]) -> Results:
        before = self._state
        state = before if before.started else self._start(feeds)
        instance, engine, names = self._instance, self._instance.open(), self._instance.interface.outputs
        if call.node_by_node or not instance.has_plans:
            feeds = {name: held.whole() for name, held in state.held.items()} | feeds | state.values
            return self._advance(state, instance.compute(call, engine, feeds, names, kept=self._sole))
        holdings, setting = self._holdings, self._settings.of(state, feeds, is_first=not before.started)
        if not holdings or not holdings.serves(engine, state, setting):
            holdings = self._holdings = Holdings(call, engine, state, self._pairs, setting, holdings)
        while True:
            caches = holdings.caches(state)
            try:
                try:
                    results = instance.compute(call, engine, feeds | state.values | holdings.feeds, names, caches)
                    assert call.program
                    holdings.specs = call.program.caches  # an equal tuple, which the next call matches by identity
                    return self._advance(state, results, caches)
                finally:  # replacing `_state` is what commits a step, so all of it is old or all of it is new
                    caches.close(undo=self._state is before)
            except Outgrown as outgrown:
                state = state.holding({name: state.values[name] for name in outgrown.sizes}, outgrown.sizes)
            except KeyboardInterrupt:  # it may have cut the undoing of a failed step short
                caches.close(undo=self._state is before)
                raise

    def _advance(self, state: State, results: Results, caches: Caches | None = None) -> Results:
        """Nothing changes until every next value is known to fit its input."""
        kept, fresh, in_place = {}, {}, caches.changed if caches else {}
        for name, output in self._pairs.items():
            if output in in_place:
                if name not in state.held:
                    kept[name] = in_place[output]
            elif output not in results:
                raise InputError(f"ONNXLIMIT stopped the model before its state {output!r}")
            elif name not in state.expected or not _is_placeholder(results[output].shape, state.expected[name]):
                try:
                    fresh[name] = _next_state(self._infos[name], results[output])
                except InputError as error:
                    raise InputError(f"output {output!r} cannot be the next state: {error}") from None
            elif name not in state.held:
                kept[name] = state.values[name]
        outputs = {name: results[name] for name in self._outputs}
        self._state = state.after(kept, caches).holding(fresh, copied=len(self._sole) < len(self._pairs))
        return outputs


def default_calls(instance: Instance, call: Call, feeds: dict[str, Value]) -> Iterator[tuple[Results, Caches]]:
    """For compiling ahead: the default stream's call like `feeds`, without and with the encoder's inputs held."""
    if not (pairs := default_pairs(instance)):
        return
    others = {name: value for name, value in feeds.items() if name not in pairs}
    sizes = input_sizes(instance.equations(), _shapes(others), pairs)
    longest = max(size for shape in _shapes(feeds).values() for size in (0, *shape))
    encoded = {name: Held(value) for name, value in others.items() if "encoder" in name}
    for held in ({}, encoded)[: 1 + bool(encoded)]:
        state = State.empty(instance, pairs, {name: feeds[name] for name in pairs}, sizes, held)
        state.buffers = {name: feeds[name] for name in state.caches}
        state.reserve(feeds, dict.fromkeys(feeds, longest))
        given = {name: value for name, value in feeds.items() if name not in state.held}
        setting = Settings(instance.shared.definition).of(
            state, given, is_first=not np.any(given.get(_USE_CACHE, True))
        )
        holdings = Holdings(call, instance.open(), state, pairs, setting, None)
        yield given | state.values | holdings.feeds, holdings.caches(state)


@functools.lru_cache(64)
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


def _zeros(info: ValueInfo, shape: Shape | None, is_computed: bool) -> Value:
    """A state's first value. If the first call computes it, as with an encoder's keys, unknown dims may be empty."""
    if shape and is_computed:
        shape = tuple(size or 0 for size in shape)
    if info.kind == "sequence":
        return []
    if info.kind != "tensor" or info.dtype is None or shape is None or None in shape:
        if info.optional:
            return None
        raise InputError(
            f"nothing tells the size of the state {info.name!r}, {info}: give its first value as `initial`"
        )
    return np.full(shape, "", object) if info.dtype.hasobject else np.zeros(shape, info.dtype)  # type: ignore[arg-type]
