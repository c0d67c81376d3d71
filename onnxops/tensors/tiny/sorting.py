"""A stable sort that reads no value. tinygrad's own mishandles NaN, and finds its indices by comparing all pairs."""

from __future__ import annotations

import numpy as np
from tinygrad import Tensor, UOp, dtypes

from .launch import Grid
from .tensors import to_tensor


def argsort_rows(x: Tensor, descending: bool) -> Tensor:
    """The int64 indices that sort each row of a matrix, with NaN as the largest value.

    It is a bitonic network. Each step pairs every place with `place ^ mask`, so all steps share one kernel.
    """
    (rows, size), device = map(int, x.shape), x.device
    places = np.int32 if size <= 2**30 else np.int64  # WebGPU has no int64

    def step(out: UOp, order: UOp, x: UOp, mask: UOp) -> UOp:
        grid = Grid.over((rows, size), device)
        row, at = grid.place
        place = at.cast(out.dtype)
        partner = place ^ mask[0]
        own, other = order[row, at], order[row, _index((partner < size).where(partner, place), size)]
        low, high = (x[row, _index(index, size)] for index in ((own, other) if descending else (other, own)))
        tied = low.eq(high) | low.ne(low) & high.ne(high)
        ahead = tied.where(other < own, (low < high) | high.ne(high))
        return grid.store("sort_step", out, grid.place, ahead.eq(place < partner).where(other, own))

    x = x.detach().clone()
    order = to_tensor(np.broadcast_to(np.arange(size, dtype=places), (rows, size)), device)
    for stage in range((size - 1).bit_length()):
        for mask in [(2 << stage) - 1, *(1 << bit for bit in reversed(range(stage)))]:
            out = Tensor.empty(rows, size, dtype=order.dtype, device=device)
            order = out.custom_kernel(order, x, to_tensor(np.array([mask], places), device), fxn=step)[0]
    return order.detach().cast(dtypes.int64)


def _index(place: UOp, size: int) -> UOp:
    """Told its bounds, tinygrad computes an offset in int32. For WebGPU it cannot render one in int64."""
    return place.maximum(0).minimum(size - 1).cast(dtypes.weakint)
