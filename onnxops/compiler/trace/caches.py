"""Tracks the inputs that a plan updates in place, and checks that nothing still needs their old contents."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ...parse.graph import Value
from ...runtime.plan import Cache, Program
from ...shapes.symbols import Dim, known_equal, same
from .steps import Step
from .views import Buffer, View


class TracedCaches:
    """An overwritten cache is a new Buffer that lies in the old one, so each view says which contents it expects."""

    def __init__(self, program: Program, writable: frozenset[str]) -> None:
        self.by_name = {cache.output: cache for cache in program.caches}
        self.by_name |= {cache.input: cache for cache in program.caches}
        self.writable = writable  # by input
        self.given: dict[Buffer, tuple[Cache, View]] = {}  # the inputs, as they came
        self.written: dict[Buffer, View] = {}  # and as far as they have been filled
        self.used: dict[Buffer, Dim] = {}  # for new contents: the rows in use, if the rest must be zeros

    def grows_along(self, view: View, axis: int) -> bool:
        return view.buffer in self.given and self.given[view.buffer][0].axis == axis

    def take(self, view: View, shape: Sequence[Dim], overwrites: bool) -> View | None:
        """`view` in `shape`, to be written to, if it is a cache that has no writer yet and can take that shape."""
        old = view.buffer
        cache, given = self.given.get(old, (None, view))
        if not (cache and cache.input in self.writable and view.same_as(given)) or old.home in self.written:
            return None
        if overwrites and cache.retained:
            return None
        if any(axis != cache.axis and new != size for axis, (new, size) in enumerate(zip(shape, view.shape))):
            return None
        shape = tuple(shape[axis] if axis == cache.axis else size for axis, size in enumerate(view.shape))
        buffer = Buffer(old.dtype, -1, lies_in=old) if overwrites else old
        self.given[buffer], self.written[old] = (cache, given), replace(view, buffer=buffer, shape=shape)
        return self.written[old]

    def clobbered(self, steps: Sequence[Step], live: Mapping[str, Value]) -> set[str]:
        """The caches whose old contents are needed after they are overwritten: by `steps`, or by what is `live` after
        them. Spare rows are cleared before the first step."""
        lost, seen = {buffer.home for buffer in self.used}, set[Buffer]()
        for step in steps:
            lost.update(view.buffer.home for view in step.writes if view.buffer.lies_in and view.buffer in self.given)
            seen.update(view.buffer for view in step.reads if view.buffer in lost)
        seen.update(value.buffer for value in live.values() if isinstance(value, View) and value.buffer in lost)
        return {self.given[buffer][0].input for buffer in seen}

    def writable_later(self, live: Mapping[str, Value], on_host: Collection[str]) -> frozenset[str]:
        """The caches that the next stage may write to: those that are unchanged, and reach it under no other name.
        What a node on the host makes of a cache may be a view of it."""
        views = [value for name, value in live.items() if isinstance(value, View) and name != value.buffer.input]
        buffers = {*self.written, *(view.buffer for view in views)}
        return self.writable.difference(on_host, (self.given[old][0].input for old in buffers & self.given.keys()))

    def unread(self, steps: Sequence[Step], live: Mapping[str, Value]) -> frozenset[str]:
        """The shared caches whose elements are needed neither by `steps` nor by what is `live` after them."""
        views = [*(view for step in steps for view in step.reads), *(x for x in live.values() if isinstance(x, View))]
        shared = frozenset(cache.input for cache in self.by_name.values() if cache.shared)
        return shared.difference(live, (view.buffer.input for view in views))

    def holds(self, name: str, view: View) -> bool:
        """Whether `view` is the output `name` of the cache whose buffer it shares, with that cache's layout."""
        cache, given = self.given.get(view.buffer, (None, view))
        if not cache or cache.output != name or view.dtype != cache.dtype or view.ndim != given.ndim:
            return False
        sizes = all(axis == cache.axis or known_equal(*pair) for axis, pair in enumerate(zip(view.shape, given.shape)))
        return sizes and same(view.offset, 0) and all(same(view.strides[a], given.strides[a]) for a in view.axes)

    def results(self, kept: Mapping[str, View]) -> Iterator[tuple[str, Cache, View, Dim | None]]:
        """The outputs among `kept`; and, with no name, the other written caches. Each comes with its `used` rows."""
        outputs = {view.buffer: view for view in kept.values()}
        others = [("", view) for view in self.written.values() if not _is_among(view, outputs)]
        for name, view in *kept.items(), *others:
            yield name, self.given[view.buffer][0], view, self.used.get(view.buffer)


def _is_among(view: View, views: Mapping[Buffer, View]) -> bool:
    return view.buffer in views and view.same_as(views[view.buffer])
