"""ReverseSequence, which the backward half of Keras's bidirectional layers is exported with."""
from __future__ import annotations

from typing import Any

from ....core.dtypes import INT64
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from .index import spread


@lowers("ReverseSequence", since=10)
def reverse_sequence(t: Tracer, x: View, lengths: View, *, batch_axis: int = 1, time_axis: int = 0) -> Any:
    if {batch_axis, time_axis} != {0, 1} or x.ndim < 2 or lengths.dtype != INT64 or x.size == 0 \
            or lengths.shape != (x.shape[batch_axis],):
        return NotImplemented
    # A length out of range becomes an index out of range, which the gather reports.
    source = t.elementwise("(u64){1} > (u64){2} ? {2} : {0} < {1} ? {1} - 1 - {0} : {0}", INT64,
                           t.positions(x.shape[:2], time_axis), spread(lengths, x.shape[:2], batch_axis),
                           t.positions((), start=x.shape[time_axis]))
    return t.GatherElements(x, spread(source, x.shape, 0), axis=time_axis)
