"""Reductions, running totals and products on Tensors, without the drift of one long running sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
from tinygrad import Tensor

from .special import nan_for
from .tensors import to_tensor

Axes = tuple[int, ...]
Reducer = Callable[[Tensor, Axes], Tensor]  # it keeps the reduced dims, with size 1
_SUM_BLOCK, _SCAN_BLOCK = 256, 16
_LONGEST_DOT = 2**16  # terms; summing a product in blocks takes memory, so it starts later than for a reduction


def _in_blocks(x: Tensor, block: int, filler: float) -> Tensor:
    """Cuts the last axis in two, the second of size `block`."""
    size = int(x.shape[-1])
    x = x.pad((0, -size % block), value=filler) if size % block else x
    return x.reshape((*x.shape[:-1], -(-size // block), block))


def total(x: Tensor, axes: Axes, longest: int = 4096) -> Tensor:
    """A sum that keeps its dims. Beyond `longest` terms it is taken in blocks, as one running float would drift."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count <= longest or not x.is_floating_point() or not x.numel():
        return x.sum(axes, keepdim=True, dtype=x.dtype)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute((*kept, *axes)).reshape((*(x.shape[axis] for axis in kept), count))
    sums = total(_in_blocks(rows, _SUM_BLOCK, 0).sum(-1).contiguous(), (len(kept),))
    return sums.reshape(tuple(size if axis in kept else 1 for axis, size in enumerate(x.shape)))


def _extreme(function: Callable[..., Tensor], x: Tensor, axes: Axes) -> Tensor:
    """A maximum or a minimum, which is NaN if any element is."""
    result = function(x, axes, keepdim=True)
    return x.isnan().any(axes, keepdim=True).where(nan_for(result), result) if x.is_floating_point() else result


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    peak = x.max(axes, keepdim=True).detach()
    peak = peak.isfinite().where(peak, 0)
    return total((x - peak).exp(), axes).log() + peak


BY_NAME: dict[str, Reducer] = {
    "sum": total,
    "product": functools.partial(Tensor.prod, keepdim=True),
    "max": functools.partial(_extreme, Tensor.max),
    "min": functools.partial(_extreme, Tensor.min),
    "log_sum_exp": _log_sum_exp,
}


def scan(x: Tensor, reducer: Reducer, neutral: float) -> Tensor:
    """Reduces every prefix of the last axis in linear time: within short blocks, and then over the blocks."""
    size = int(x.shape[-1])
    if size <= _SCAN_BLOCK:
        earlier = to_tensor(np.tri(size, dtype=bool), x.device)
        return reducer(earlier.where(x.unsqueeze(-2), neutral), (x.ndim,)).squeeze(-1).contiguous()
    within = scan(_in_blocks(x, _SCAN_BLOCK, neutral), reducer, neutral)
    totals = scan(within[..., -1], reducer, neutral)
    before = totals.pad((1, 0), value=neutral)[..., :-1].unsqueeze(-1).expand(within.shape)
    return reducer(Tensor.stack(before, within), (0,))[0].flatten(-2)[..., :size]


def dot(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] <= _LONGEST_DOT:
        return a.dot(b, dtype=a.dtype)
    b = b.transpose(-1, -2) if b.ndim > 1 else b
    products = a.unsqueeze(-2) * b.unsqueeze(-3) if min(a.ndim, b.ndim) > 1 else a * b
    return total(products, (products.ndim - 1,)).squeeze(-1)
