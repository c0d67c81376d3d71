"""Linear attention's recurrence: one kernel for all the tokens."""

from __future__ import annotations

from ...ops import linear_attention as ops
from ...parse.dtypes import FLOAT32
from ...runtime.units import Unit
from ..trace.steps import Field
from ..trace.tracer import NeedsHost, Tracer, lowers
from ..trace.views import View

MAX_KEY_SIZE = 8192  # so that a strip of the state fits in scratch


@lowers(ops.recall)
def recall(
    t: Tracer, q: View, k: View, v: View, state: View, keep: View, rate: View, *, delta: int, trail: int
) -> tuple[View, ...]:
    if any(x.dtype != FLOAT32 for x in (q, k, v, state, keep, rate)) or k.shape[3] > MAX_KEY_SIZE:
        raise NeedsHost(f"the kernel takes float32, and keys of at most {MAX_KEY_SIZE} elements")

    def tokens(x: View) -> dict[str, Field]:
        x = t.floats(x, adjacent=-1)
        return dict(data=x, **dict(zip(("batch", "time", "head"), x.steps)), heads=x.shape[2], size=x.shape[3])

    batch, length, heads, width = v.shape
    y, present = t.new((batch, length, max(q.shape[2], heads), width)), t.new(state.shape)
    trails = [t.new((batch, length, *state.shape[1:]))] if trail else []
    t.call(
        Unit.of("linear_attention", "recall"),
        dict(
            batch=batch,
            length=length,
            delta=delta,
            **{name: tokens(x) for name, x in dict(q=q, k=k, v=v, keep=keep, rate=rate).items()},
            past=t.dense(state),
            present=present,
            y=y,
            trail=trails[0] if trail else None,
        ),
        [y, present, *trails],
        flops=(2 * y.size + 5 * v.size) * k.shape[3],
    )
    return y, present, *trails
