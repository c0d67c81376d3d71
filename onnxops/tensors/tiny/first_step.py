"""Shortens the wait for a caller's first training step, and shows how far it has got. No kernel changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from tinygrad import UOp, helpers
from tinygrad.engine import realize
from tinygrad.schedule import rangeify
from tinygrad.uop.ops import Ops, PatternMatcher, recursive_property

from ...system import progress

_BUFFERS = (Ops.BUFFER, Ops.PARAM)


class _Counter(helpers.tqdm):  # type: ignore[type-arg]
    """tinygrad's count of the kernels that it has compiled, which also moves our bar."""

    def update(self, n: int = 0, close: bool = False) -> None:
        super().update(n, close)
        progress.show(self.n, self.t)


@recursive_property
def _reordered(uop: UOp) -> frozenset[UOp]:
    """The buffers that it depends on through a transpose or a flip."""
    if uop.op in (Ops.PERMUTE, Ops.FLIP):
        return frozenset(one for one in uop.toposort() if one.op in _BUFFERS)
    below = set(map(_reordered.__get__, uop.src))
    whole = frozenset().union(*below)
    return next((one for one in below if len(one) == len(whole)), whole)  # most share one set


def _fix_store_hazard(target: UOp, src: UOp) -> UOp | None:
    """tinygrad searches the whole graph, twice, for whether an assignment reads its target in another order. An
    optimiser assigns several times for each weight, so most are ruled out here first."""
    buffer = target.base
    while buffer.op is Ops.AFTER:
        buffer = buffer.src[0].base
    is_plain = buffer.op in _BUFFERS and not target.op_in_backward_slice_with_self(Ops.SHRINK)
    return None if is_plain and buffer not in _reordered.__get__(src) else rangeify.fix_store_hazard(target, src)


_OWN = realize.tqdm, rangeify.earliest_rewrites
_REWRITES = PatternMatcher(
    [(pattern, _fix_store_hazard if f is rangeify.fix_store_hazard else f) for pattern, f in _OWN[1].patterns]
)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    realize.tqdm, rangeify.earliest_rewrites = _Counter, _REWRITES  # type: ignore[misc]
    try:
        with progress.compiling():
            yield
    finally:
        realize.tqdm, rangeify.earliest_rewrites = _OWN  # type: ignore[misc]
