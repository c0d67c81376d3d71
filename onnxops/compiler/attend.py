"""The arguments of kernels/attention.h, which lowerings and the scheduler both build."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..parse.dtypes import FLOAT32, HALVES
from ..runtime.units import Unit
from ..shapes.symbols import ceil_div, largest, product, same, smallest
from .codegen import half_name
from .trace.emitter import Emitter
from .trace.expr import RESULT, Expr
from .trace.steps import Field, Output
from .trace.views import View

CHUNK, FEW = 256, 16  # as in attention.h
KEEP_NAN, BLIND_IS_ZERO, NAN_IS_ZERO = range(3)
MAX_HEAD = 2048  # elements, so that a block of rows fits the scratch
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
        order = [1, 2, 3, 0, 4, 5]

        def moved(expr: Expr) -> Expr:
            return expr.substitute(lambda part: replace(part, view=part.view.permute(order)) if part.view else None)

        self.q, self.k, self.v, self.out.view = (x.permute(order) for x in (self.q, self.k, self.v, self.out.view))
        self.scores, self.weights, self.out.epilogue = map(moved, (self.scores, self.weights, self.out.epilogue))
        return True

    def arguments(self, t: Emitter, panel: int) -> tuple[dict[str, Field], View]:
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


def rows(view: View | None) -> dict[str, Field]:
    *batch, row, column = (*view.steps[:4], *view.strides[4:]) if view else [0] * 6
    return dict(data=view, batch=batch, row=row, column=column)


def unit_for(kernel: str, stored: np.dtype) -> Unit:
    return Unit.of("attention", kernel, WEIGHT=half_name(stored)) if stored in HALVES else Unit.of("attention", kernel)
