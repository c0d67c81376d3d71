"""Random ops. They draw from the node's numpy generator, so that a seed gives one series on every path."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core import dtypes
from ..core.consts import Const
from ..core.graph import Value
from ..core.registry import Context, both, host_op, op
from ..system import limits
from .cast import convert, widen
from .lib.common import dtype_of, stored
from .lib.either import beside, filled, take_along
from .lib.primitives import at_most, equal, where
from .reduce import cum_sum


def _draw(ctx: Context, shape: Sequence[int], normal: bool = False) -> Value:
    """Standard normal draws, or uniform ones in [0, 1): a float64 array or, under TinyJit, a float32 Tensor."""
    if any(size < 0 for size in shape):
        raise ValueError(f"{list(shape)} is not a valid shape")
    limits.check_allocation(8 * math.prod(shape))
    if not tiny.capturing() or 0 in shape:
        generator = ctx.rng()
        return (generator.standard_normal if normal else generator.random)(tuple(shape))
    draws = _replayable(ctx, shape)
    if normal:  # Box and Muller's transform
        draws = (-2 * (1 - draws).log()).sqrt() * (2 * math.pi * _replayable(ctx, shape)).sin()
    return draws


def _replayable(ctx: Context, shape: Sequence[int]) -> Tensor:
    """Uniform draws whose key moves on in each replay. A `Tensor.rand` first met in a capture repeats itself."""
    key = tiny.to_tensor(ctx.rng().integers(2**63, size=1, dtype=np.uint64), ctx.device)
    key.assign(key + 1).realize()
    counts = Tensor.arange(math.prod(shape), dtype="uint64")
    return ((counts.threefry(key.expand(counts.shape)) >> 40).float() * 2.0**-24).reshape(tuple(shape))


def _dtype(code: int | None, like: Value) -> np.dtype:
    return dtype_of(like) if code is None else dtypes.from_code(code)


def _near(x: Value, draws: Value) -> Value:
    """`draws` in the dtype of `x`, and as a Tensor if `x` is one."""
    return convert(draws, dtype_of(x)) if isinstance(draws, Tensor) else beside(x, draws, dtype_of(x))


@op("RandomNormal", "RandomNormalLike", structural=True, random=True)
def random_normal(
    like: Value = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Value:
    shape, kind = _layout(like, shape, dtype)
    return convert(_draw(ctx, shape, normal=True) * scale + mean, kind)


@op("RandomUniform", "RandomUniformLike", structural=True, random=True)
def random_uniform(
    like: Value = None,
    *,
    shape: list[int] | None = None,
    dtype: int | None = None,
    low: float = 0.0,
    high: float = 1.0,
    seed: float | None = None,
    ctx: Context,
) -> Value:
    shape, kind = _layout(like, shape, dtype)
    draws = convert(_draw(ctx, shape) * (high - low) + low, kind)
    if low < high:  # rounding can reach `high`, which is outside the range
        draws = convert(where(widen(draws) < high, widen(draws), low), kind)
    return draws


def _layout(like: Value, shape: list[int] | None, code: int | None) -> tuple[list[int], np.dtype]:
    if like is not None:
        return list(like.shape), _dtype(code, like)
    if shape is None:
        raise ValueError("it needs a shape")
    return shape, dtypes.from_code(code or 1)


def _fit_for_draws(x: Value, ctx: Context) -> Value:
    """In at least float32; and a Tensor under TinyJit, where the draws are."""
    return widen(tiny.to_tensor(x, ctx.device) if tiny.capturing() and not isinstance(x, Tensor) else x)


@both("Bernoulli", random=True)
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None, ctx: Context) -> Value:
    wide = _fit_for_draws(chance, ctx)
    draws = _near(wide, _draw(ctx, wide.shape))
    return convert((draws < wide) | equal(wide, 1), _dtype(dtype, chance))  # a draw may have been rounded up to 1


@both("Multinomial", random=True)
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, ctx: Context
) -> Value:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError("the input must have shape [batch, classes], with at least one class")
    wide, (batch, classes) = _fit_for_draws(logits, ctx), map(int, logits.shape)
    if isinstance(wide, Tensor):
        bounds = cum_sum(wide.softmax(1), 1).contiguous()
    else:
        bounds = np.exp(wide - wide.max(1, keepdims=True)).cumsum(1, np.float64)
    draws = _near(bounds, _draw(ctx, (batch, sample_size))) * (1 - 2.0**-23) * bounds[:, -1:]
    chosen = beside(wide, np.zeros(draws.shape, np.int64))
    for bit in reversed(range((classes - 1).bit_length())):  # a binary search for the first bound above each draw
        trial = at_most(chosen + (1 << bit), classes - 1)
        chosen = stored(where(draws < take_along(bounds, trial - 1, 1), chosen, trial))
    return convert(chosen, dtypes.from_code(dtype))


def _drop(x: Value, ratio: float, training: bool, ctx: Context) -> tuple[Value, ...]:
    if not training or not ratio:
        result, kept = x, filled(x, x.shape, beside(x, True)) if any(ctx.node.outputs[1:]) else None
    elif not 0 <= ratio < 1:
        raise ValueError(f"ratio {ratio} is outside [0, 1)")
    elif isinstance(x, Tensor) and not (tiny.can_read() or tiny.capturing()):
        return NotImplemented  # compiled code would keep one mask for good
    else:
        kept = _draw(ctx, x.shape) >= ratio
        kept = kept if isinstance(kept, Tensor) else beside(x, kept)
        result = convert(where(kept, widen(x) * (1 / (1 - ratio)), 0), dtype_of(x))
    if kept is None:
        return (result,)
    return result, kept if ctx.node.version >= 10 else convert(kept, dtype_of(x))


@op("Dropout", since=12)
@host_op("Dropout", since=12, random=True)
def dropout(
    x: Value,
    ratio: Const[float | None] = None,
    training_mode: Const[bool] = False,
    *,
    seed: int | None = None,
    ctx: Context,
) -> tuple[Value, ...]:
    return _drop(x, 0.5 if ratio is None else float(ratio), training_mode, ctx)


@op("Dropout")
@host_op("Dropout", random=True)
def dropout_by_attribute(x: Value, *, ratio: float = 0.5, is_test: int = 0, ctx: Context) -> tuple[Value, ...]:
    return _drop(x, ratio, ctx.node.version < 7 and not is_test, ctx)
