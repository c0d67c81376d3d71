"""Random ops. Their draws come from the context, so that a seed gives one series on every path."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ..consts import Const
from ..parse import dtypes
from ..parse.graph import Value
from ..registry import Attributes, Context, op
from ..shapes.rules import same_shape
from .cast import convert, widen
from .lib.elementwise import at_most, equal, where
from .lib.primitives import beside, dtype_of, filled, reduce, stored, take_along, together
from .math import exp
from .reduce import cum_sum


def _draw(ctx: Context, shape: Sequence[int], normal: bool = False) -> Value:
    """Standard normal draws, or uniform ones in [0, 1), in float32 or float64."""
    if any(size < 0 for size in shape):
        raise ValueError(f"{list(shape)} is not a valid shape")
    return ctx.draw(shape, normal)


def _dtype(code: int | None, like: Value) -> np.dtype:
    return dtype_of(like) if code is None else dtypes.from_code(code)


def _with_draws(x: Value, ctx: Context, shape: Sequence[int]) -> list[Value]:
    """`x` in at least float32, and uniform draws of the same type and kind."""
    draws = _draw(ctx, shape)
    return together(x := widen(x), convert(draws, dtype_of(x)))


class Drawn(Attributes):
    """What a random op makes. Those whose names end in Like take the shape and the default type from their input."""

    shape: list[int] | None = None
    dtype: int | None = None
    seed: float | None = None

    def layout(self, like: Value) -> tuple[list[int], np.dtype]:
        if like is not None:
            return list(like.shape), _dtype(self.dtype, like)
        if self.shape is None:
            raise ValueError("it needs a shape")
        return self.shape, dtypes.from_code(self.dtype or 1)


@op("RandomNormal", "RandomNormalLike", structural=True, random=True, flat_from=0)
def random_normal(like: Value = None, *, attrs: Drawn, mean: float = 0.0, scale: float = 1.0, ctx: Context) -> Value:
    shape, kind = attrs.layout(like)
    return convert(_draw(ctx, shape, normal=True) * scale + mean, kind)


@op("RandomUniform", "RandomUniformLike", structural=True, random=True, flat_from=0, halves="exact")
def random_uniform(like: Value = None, *, attrs: Drawn, low: float = 0.0, high: float = 1.0, ctx: Context) -> Value:
    shape, kind = attrs.layout(like)
    draws = convert(_draw(ctx, shape) * (high - low) + low, kind)
    if low < high:  # rounding can reach `high`, which is outside the range
        draws = convert(where(widen(draws) < high, widen(draws), low), kind)
    return draws


@op("Bernoulli", random=True, flat_from=0)
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None, ctx: Context) -> Value:
    wide, draws = _with_draws(chance, ctx, chance.shape)
    return convert((draws < wide) | equal(wide, 1), _dtype(dtype, chance))  # a draw may have been rounded up to 1


@op("Multinomial", random=True, typed_like=(None,))
def multinomial(
    logits: Value, *, dtype: int = 6, sample_size: int = 1, seed: float | None = None, ctx: Context
) -> Value:
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError("the input must have shape [batch, classes], with at least one class")
    batch, classes = logits.shape
    wide, draws = _with_draws(logits, ctx, (batch, sample_size))
    bounds = stored(cum_sum(exp(wide - reduce("max", wide, 1)[:, None]), 1))
    draws = draws * (1 - 2.0**-23) * bounds[:, -1:]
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
    else:
        x, kept = together(x, _draw(ctx, x.shape) >= ratio)
        result = convert(where(kept, widen(x) * (1 / (1 - ratio)), 0), dtype_of(x))
    if kept is None:
        return (result,)
    return result, kept if ctx.node.version >= 10 else convert(kept, dtype_of(x))


@op("Dropout", since=12, typed_like=(0, None), random=True, shape=same_shape)
def dropout(
    x: Value,
    ratio: Const[float | None] = None,
    training_mode: Const[bool] = False,
    *,
    seed: int | None = None,
    ctx: Context,
) -> tuple[Value, ...]:
    return _drop(x, 0.5 if ratio is None else float(ratio), training_mode, ctx)


@op("Dropout", random=True, typed_like=(0, None), shape=same_shape)
def dropout_by_attribute(x: Value, *, ratio: float = 0.5, is_test: int = 0, ctx: Context) -> tuple[Value, ...]:
    return _drop(x, ratio, ctx.node.version < 7 and not is_test, ctx)
