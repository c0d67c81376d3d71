"""The arguments of kernels/attention.h, which lowerings and the scheduler both build."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from ..parse.dtypes import FLOAT32, HALVES
from ..runtime.plan import rows_name
from ..runtime.units import Unit
from ..shapes.symbols import Dim, ceil_div, hint, largest, product, same, smallest
from .codegen import half_name
from .trace.expr import RESULT, Expr
from .trace.steps import Field, Output
from .trace.tracer import Tracer
from .trace.views import View

CHUNK, FEW = 256, 16  # as in attention.h
KEEP_NAN, BLIND_IS_ZERO, NAN_IS_ZERO = range(3)
MAX_HEAD = 2048  # elements, so that a block of rows fits the scratch
_FASTER_IN_PAIRS = ("avx512-vnni", "avx-vnni", "avx2")  # elsewhere, 16-bit products are no faster than floats
_FAR = 1 << 60  # beyond any key


@dataclass
class Attend:
    """The views have four batch axes, of which the last counts the query heads that share their keys."""

    q: View
    k: View
    v: View
    out: Output
    scores: Expr = RESULT  # the epilogue before the softmax
    weights: Expr = RESULT  # and the one after it, which needs every query to see every key
    starts: View | None = None
    ends: View | None = None
    sinks: View | None = None
    left: int = -1
    right: int = -1
    zeroed: int = KEEP_NAN
    scale: float = 1.0

    @property
    def is_strided(self) -> bool:
        return not (self.k.adjacent(-1) and self.v.adjacent(-1))

    def ungroup(self) -> bool:
        """For heads that share no keys: makes the last batch axis 1, if the first is free."""
        if not same(self.q.shape[0], 1):
            return False
        self._change_views(lambda view: view.permute([1, 2, 3, 0, 4, 5]))
        return True

    def share_rows(self, t: Tracer) -> None:
        """Reads a stream's held keys and values from their distinct rows. The beams of one source then form a group,
        like query heads, so that each key is read once for all of them."""
        keys, values = (_distinct_rows(t, x) for x in (self.k, self.v))
        if not (keys and values) or keys[1:] != values[1:]:
            return
        _, axis, sources, beams, inner = keys
        # Each batch axis as its size, the old axis that it is part of, and its stride along that.
        axes: list[tuple[Dim, int, Dim]] = [(size, at, 1) for at, size in enumerate(self.q.shape[:4])]
        source, beam = (sources, axis, beams * inner), (beams, axis, inner)
        axes[axis : axis + 1] = source, (inner, axis, 1)
        bounds_differ = any(x and not same(x.steps[axis], 0) for x in (self.starts, self.ends))
        if is_group := same(axes[-1][0], 1) and not bounds_differ:
            axes.pop()
        axes.insert(len(axes) if is_group else axis + 1, beam)
        axes = [part for part in axes[:-1] if not same(part[0], 1)] + axes[-1:]
        if len(axes) > 4:
            return
        axes = [(1, 0, 0)] * (4 - len(axes)) + axes

        def split(view: View) -> View:
            shape, strides = zip(*((size, view.steps[old] * step) for size, old, step in axes))
            return replace(view, shape=shape + view.shape[4:], strides=strides + view.strides[4:])

        def shared(view: View, rows: View) -> View:
            strides = [rows.shape[1] if a is source else 0 if a is beam else x for a, x in zip(axes, view.strides)]
            return replace(view, buffer=rows.buffer, strides=(*strides, *view.strides[4:]))

        self._change_views(split)
        self.k, self.v = shared(self.k, keys[0]), shared(self.v, values[0])

    def _change_views(self, change: Callable[[View], View]) -> None:
        def changed(expr: Expr) -> Expr:
            return expr.substitute(lambda part: replace(part, view=change(part.view)) if part.view else None)

        self.q, self.k, self.v, self.out.view = map(change, (self.q, self.k, self.v, self.out.view))
        self.starts, self.ends, self.sinks = (x and change(x) for x in (self.starts, self.ends, self.sinks))
        self.scores, self.weights, self.out.epilogue = map(changed, (self.scores, self.weights, self.out.epilogue))

    def arguments(self, t: Tracer, panel: int) -> tuple[dict[str, Field], View]:
        """The struct, and the workspace that the kernel writes."""
        (*batch, queries, depth), (keys, width) = self.q.shape, self.v.shape[-2:]
        count = queries * batch[3]
        packed = ceil_div(keys, panel) * panel * depth + keys * ceil_div(width, panel) * panel
        partial = ceil_div(keys, CHUNK) * smallest(count, FEW) * (2 + width)
        always_packs = self.is_strided or self.weights is not RESULT
        packs = 1 if always_packs else smallest(largest(count - FEW, 0), 1)
        workspace = t.new((product(batch[:3]) * largest(packs * packed, partial),))
        unstored = replace(t.positions((*batch, queries, keys)), dtype=FLOAT32)
        return dict(
            batch=batch,
            queries=queries,
            keys=keys,
            depth=depth,
            width=width,
            **{name: rows(getattr(self, name)) for name in ("q", "k", "v", "starts", "ends", "sinks")},
            left=min(self.left, _FAR),
            right=min(self.right, _FAR),
            zeroed=self.zeroed,
            scale=float(self.scale),
            scores=Output(unstored, batched=True, epilogue=self.scores),
            weights=Output(unstored, batched=True, epilogue=self.weights),
            out=self.out,
            always_packs=always_packs,
            workspace=workspace,
        ), workspace


def _distinct_rows(t: Tracer, x: View) -> tuple[View, int, Dim, Dim, Dim] | None:
    """If `x` views a shared cache: its distinct rows, and the batch axis of `x` that runs over the cache. That axis is
    as long as the product of the three sizes: the distinct rows, the repeats of each, and the matrices in a row."""
    cache, whole = t.caches.given.get(x.buffer, (None, x))
    if not (cache and cache.shared and rows_name(cache.input) in t.given and whole.size > 0):
        return None
    batch, rows = whole.shape[0], t.captured(rows_name(cache.input))
    spans = [size * step for size, step in zip(x.shape[:4], x.steps)]
    axis = next((axis for axis, span in enumerate(spans) if hint(span) == hint(whole.size)), None)
    if axis is None or spans[axis] != whole.size or x.shape[axis] % batch != 0:
        return None
    return rows, axis, rows.shape[0], batch // rows.shape[0], x.shape[axis] // batch


def rows(view: View | None) -> dict[str, Field]:
    *batch, row, column = (*view.steps[:4], *view.strides[4:]) if view else [0] * 6
    return dict(data=view, batch=batch, row=row, column=column)


def unit_for(t: Tracer, kernel: str, stored: np.dtype) -> Unit:
    defines: dict[str, object] = {"WEIGHT": half_name(stored)} if stored in HALVES else {}
    if t.shared.precision == "int8" and t.target.name in _FASTER_IN_PAIRS:
        defines |= {"PAIRS": 1, "DOT": int(t.target.name != "avx2")}
    return Unit.of("attention", kernel, **defines)
