"""Which of a trace's inputs are caches, and what has been written to them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..plan import Cache, Program, Stage
from .symbols import Dim, known_equal, same
from .views import Buffer, View


class TracedCaches:
    def __init__(self, program: Program, stage: Stage) -> None:
        self.by_name = {name: cache for cache in program.caches for name in (cache.input, cache.output)}
        self.writable = stage.outputs == program.root.outputs  # a loop's body would write at each trip
        self._read_once = program.read_once
        self.given: dict[Buffer, tuple[Cache, View]] = {}  # the inputs, as they came
        self.written: dict[Buffer, View] = {}  # and as far as they have been filled

    def grows_along(self, view: View, axis: int) -> bool:
        return view.buffer in self.given and self.given[view.buffer][0].axis == axis

    def take(self, view: View, shape: Sequence[Dim], overwrites: bool) -> View | None:
        """`view` in `shape`, to be written to, if it is a cache that nothing has written to and that has the room."""
        cache, given = self.given.get(view.buffer, (None, view))
        if not (cache and self.writable and view.same_as(given)) or view.buffer in self.written:
            return None
        if overwrites and cache.input not in self._read_once:
            return None
        if any(axis != cache.axis and new != old for axis, (new, old) in enumerate(zip(shape, view.shape))):
            return None
        shape = tuple(shape[axis] if axis == cache.axis else size for axis, size in enumerate(view.shape))
        self.written[view.buffer] = replace(view, shape=shape)
        return self.written[view.buffer]

    def holds(self, name: str, view: View) -> bool:
        """Whether `view` is the output of the cache that it lies in, and lies as that does."""
        cache, given = self.given.get(view.buffer, (None, view))
        if not cache or cache.output != name or view.dtype != cache.dtype or view.ndim != given.ndim:
            return False
        sizes = all(axis == cache.axis or known_equal(*pair) for axis, pair in enumerate(zip(view.shape, given.shape)))
        return sizes and same(view.offset, 0) and all(same(view.strides[a], given.strides[a]) for a in view.axes)

    def results(self, kept: Mapping[str, View]) -> Iterator[tuple[str, Cache, View]]:
        """The outputs among `kept`; and, with no name, whatever else needs room."""
        yield from ((name, self.given[view.buffer][0], view) for name, view in kept.items())
        outputs = {view.buffer: view for view in kept.values()}
        for buffer, view in self.written.items():
            if buffer not in outputs or not view.same_as(outputs[buffer]):
                yield "", self.given[buffer][0], view
