"""A stable sort that reads no value. tinygrad's own mishandles NaN, and finds its indices by comparing all pairs."""

from __future__ import annotations

import numpy as np
from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import KernelInfo

from .tensors import to_tensor


def argsort_rows(x: Tensor, descending: bool) -> Tensor:
    """The int64 indices that sort each row of a matrix, with NaN as the largest value.

    It is a bitonic network. Each step pairs every place with `place ^ mask`, so all steps share one kernel.
    """
    rows, size = map(int, x.shape)

    def step(out: UOp, order: UOp, x: UOp, mask: UOp) -> UOp:
        row, at = UOp.range(rows, 0), UOp.range(size, 1)
        place = at.cast(dtypes.int64)
        partner = place ^ mask[0]
        own, other = order[row, at], order[row, (partner < size).where(partner, place).cast(dtypes.weakint)]
        low, high = (x[row, index.cast(dtypes.weakint)] for index in ((own, other) if descending else (other, own)))
        tied = low.eq(high) | low.ne(low) & high.ne(high)
        ahead = tied.where(other < own, (low < high) | high.ne(high))
        store = out[row, at].store(ahead.eq(place < partner).where(other, own))
        return store.end(row, at).sink(arg=KernelInfo(name="sort_step", opts_to_apply=()))

    x = x.detach().clone()
    order = to_tensor(np.broadcast_to(np.arange(size, dtype=np.int64), (rows, size)), x.device)
    for stage in range((size - 1).bit_length()):
        for mask in [(2 << stage) - 1, *(1 << bit for bit in reversed(range(stage)))]:
            out = Tensor.empty(rows, size, dtype=dtypes.int64, device=x.device)
            order = out.custom_kernel(order, x, to_tensor(np.array([mask], np.int64), x.device), fxn=step)[0]
    return order.detach()
