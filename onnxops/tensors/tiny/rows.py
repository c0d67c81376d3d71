"""Our own kernels that read, write and sort rows, gradients included.

tinygrad's gather and scatter compare every index with every row. It optimises that away only for some gathers, and
fails to compile others. Ours take time linear in the rows moved. For them `x` has the shape [outer, rows, inner],
`index` [count] and `updates` [outer, count, inner]; none is empty.
An index outside `x` reads 0 and writes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from tinygrad import Tensor, UOp, dtypes
from tinygrad.uop.ops import AxisType

from .hardware import Place
from .launch import Grid
from .tensors import to_tensor

_COMBINE: dict[str, Callable[[UOp, UOp], UOp]] = {
    "none": lambda old, new: new,
    "add": lambda old, new: old | new if old.dtype == dtypes.bool else old + new,
    "mul": lambda old, new: old & new if old.dtype == dtypes.bool else old * new,
    "max": lambda old, new: ((old < new) | new.ne(new)).where(new, old),
    "min": lambda old, new: ((new < old) | new.ne(new)).where(new, old),
}


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    def kernel(out: UOp, x: UOp, index: UOp) -> UOp:
        grid = Grid.over(out.shape, device)
        outer, at, inner = grid.place
        row, inside = _row(index[at], x)
        return grid.store("take_rows", out, grid.place, inside.where(x[outer, row, inner], 0))

    def gradient(grad: UOp, call: UOp) -> tuple[UOp | None, ...]:
        _, x, index = map(Tensor, call.src[1:])
        return None, put_rows(x.const_like(0), index, Tensor(grad), "add").uop, None

    device = x.device or index.device
    out = Tensor.empty(x.shape[0], index.shape[0], x.shape[2], dtype=x.dtype, device=device)
    return out.custom_kernel(_stored(x, device), _stored(index, device), fxn=kernel, grad_fxn=gradient)[0]


def put_rows(x: Tensor, index: Tensor, updates: Tensor, reduction: str, lines: tuple[int, int] = (1, 1)) -> Tensor:
    """A copy of `x`, with the updates applied in order.

    With `index` taken as [lines[0], any, lines[1]], a row may repeat only along the middle axis. Each line along that
    axis then gets its own threads.
    """

    def kernel(out: UOp, index: UOp, updates: UOp, x: UOp) -> UOp:
        grid, length = Grid.over((out.shape[0], *lines, out.shape[2]), device), index.shape[0] // math.prod(lines)
        outer, before, after, inner = grid.place
        step = UOp.range(length, len(grid.ranges), AxisType.REDUCE)  # never run in parallel: rows may repeat
        at = (before * length + step) * lines[1] + after
        row, inside = _row(index[at], out)
        new = _COMBINE[reduction](out.after(step)[outer, row, inner], updates[outer, at, inner])
        sink = grid.only(inside).store(f"put_rows_{reduction}", out, (outer, row, inner), new, step)
        return sink.replace(src=(*sink.src, x.base))  # a GPU's graph passes every operand, so the kernel takes each

    def gradient(grad: UOp, call: UOp) -> tuple[UOp | None, ...]:
        index, updates, x = map(Tensor, call.src[2:])
        for_x, for_updates = _put_gradients(Tensor(grad), x, index, updates, reduction=reduction)
        return None, None, for_updates.uop, for_x.uop

    device = x.device or updates.device or index.device
    x, index, updates = (_stored(value, device) for value in (x, index, updates))
    # tinygrad passes a gradient straight through the buffer that a kernel writes, so `x` is an operand of its own.
    return x.detach().clone().custom_kernel(index, updates, x, fxn=kernel, grad_fxn=gradient)[0]


def _put_gradients(grad: Tensor, *operands: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    x, index, updates = operands
    if reduction == "add":
        return grad, take_rows(grad, index)
    if reduction == "none":
        return put_rows(grad, index, updates.const_like(0), "none"), take_rows(grad, index)
    if reduction == "mul":  # each factor gets the product of the others, some of which may be 0
        zeros = put_rows((x == 0).int(), index, (updates == 0).int(), "add")
        product = grad * put_rows((x == 0).where(1, x), index, (updates == 0).where(1, updates), "mul")

        def share(factor: Tensor, zeros: Tensor, product: Tensor) -> Tensor:
            return (zeros == (factor == 0).int()).where(product / (factor == 0).where(1, factor), 0)

        return share(x, zeros, product), share(updates, take_rows(zeros, index), take_rows(product, index))
    best = put_rows(x, index, updates, reduction)
    kept, won = (x == best).cast(x.dtype), (updates == take_rows(best, index)).cast(x.dtype)
    each = grad / put_rows(kept, index, won, "add")
    return each * kept, take_rows(each, index) * won


def _row(index: UOp, x: UOp) -> tuple[UOp, UOp]:
    """A row that is safe to touch, and whether it is the one asked for."""
    row = index.maximum(0).minimum(x.shape[1] - 1)
    return row.cast(dtypes.weakint), row.eq(index)


def _stored(value: Tensor, device: Place) -> Tensor:
    return value.contiguous() if value.device else value.clone(device)


def argsort_rows(x: Tensor, descending: bool) -> Tensor:
    """The int64 indices of a stable sort of each row of a matrix, with NaN as the largest value.

    It is a bitonic network. Each step pairs every place with `place ^ mask`, so all steps share one kernel.
    tinygrad's own sort mishandles NaN, and finds its indices by comparing all pairs.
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
