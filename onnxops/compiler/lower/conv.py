"""Convolutions: which kernel does each, and how its weights are laid out."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...ops import conv as ops
from ...ops.lib.common import check_shape, in_float32
from ...ops.lib.elementwise import multiply_add
from ...ops.lib.window import Axis, Convolution, TransposedConvolution, Window
from ...parse.dtypes import FLOAT32
from ...parse.graph import Value
from ...runtime.units import Unit
from ...shapes.symbols import Dim, ceil_div, hint, largest, same
from ..trace.expr import load
from ..trace.steps import Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .rounded import rounds
from .weights import pack
from .windows import (
    MAX_SHIFTS,
    SPATIAL_RANK,
    absorb_padding,
    dims,
    has_image_rank,
    is_narrow,
    new_image,
    padded,
    shifts,
    windows,
)
from .winograd import choose_cuts, may_round, winograd

MAX_TAPS = 1 << 16  # so that the pointers for one tile fit in scratch
MAX_PHASE_RUNS = 64  # each is a kernel; more come only from a dilation and a long stride together
MAX_ACROSS, MAX_ROWS = 7, 4096  # in sliding.c, a row of taps must fit the registers, and all their pointers scratch
MAX_CAUSAL_TAPS = 8
FEW_CHANNELS = 16  # with fewer, one tap is too short a run for a matrix product


@lowers(ops.conv)
@in_float32
def conv(t: Tracer, x: View, w: View, bias: View | None, *, attrs: Convolution) -> Value:
    if not _covered(x, w, bias):
        return NotImplemented
    w = _fixed(w)
    x, window = absorb_padding(t, x.move(1, -1), attrs.window(x.shape, w.shape))
    return ops.add_bias(t, _convolve(t, x, w, attrs.group, window).move(-1, 1), bias)


@lowers(ops.conv_transpose)
@in_float32
def conv_transpose(t: Tracer, x: View, w: View, bias: View | None, *, attrs: TransposedConvolution) -> Value:
    """The outputs that lie a stride apart form a phase. They use the same taps, so each phase is a plain
    convolution. Phases whose taps read the same inputs become one convolution with more filters."""
    if not _covered(x, w, bias):
        return NotImplemented
    w = _fixed(w)
    window, group = attrs.window(x.shape, w.shape), attrs.group
    filters, rank = w.shape[1] * group, len(window)
    check_shape("the bias", bias, [filters])
    if math.prod(axis.stride for axis in window) > MAX_TAPS:
        return NotImplemented
    periods = [ceil_div(axis.before % axis.stride + axis.output, axis.stride) for axis in window]
    choices = list(map(_phase_runs, window, periods))
    if math.prod(map(len, choices)) > MAX_PHASE_RUNS:
        return NotImplemented
    x, bias = t.floats(x.move(1, -1), adjacent=-1), bias or _zeros(t, x, [filters])
    sizes = [size for count, axis in zip(periods, window) for size in (count, axis.stride)]
    out = t.new((x.shape[0], *sizes, filters), x.dtype)
    for runs in itertools.product(*choices):
        place = out
        for at, (phases, _, _) in enumerate(runs):
            place = place.narrow(2 + 2 * at, phases.start, len(phases))
        if all(plain.kernel for _, _, plain in runs):
            weights = _phase_weights(t, w, group, [taps for _, taps, _ in runs])
            y = _convolve(t, x, weights, group, tuple(plain for _, _, plain in runs))
            counts = [len(phases) for phases, _, _ in runs]
            repeated = t.Expand(t.Reshape(bias, [group, 1, -1]), [1, math.prod(counts), 1])
            y = t.Add(y, t.Reshape(repeated, [-1])).reshape((*y.shape[:-1], group, *counts, w.shape[1]))
            y = y.permute([0, *(a for at in range(rank) for a in (1 + at, rank + 2 + at)), rank + 1, -1])
            t.map(load(y), place.reshape(y.shape))
        else:
            t.map(load(bias.expand(place.shape)), place)
    out = out.reshape((x.shape[0], *(count * axis.stride for count, axis in zip(periods, window)), filters))
    for at, axis in enumerate(window, 1):
        out = out.narrow(at, axis.before % axis.stride, axis.output)
    return out.move(-1, 1)


def _phase_runs(axis: Axis, periods: Any) -> list[tuple[range, np.ndarray, Axis]]:
    """Neighbouring phases that reach the same inputs: their numbers, their [phase, tap]s, and the plain window."""
    taps: dict[int, list[int]] = {}
    for tap in reversed(range(axis.kernel)):
        taps.setdefault(tap * axis.dilation % axis.stride, []).append(tap)
    runs = []
    for lags, members in itertools.groupby(
        range(axis.stride), lambda phase: [tap * axis.dilation // axis.stride for tap in taps.get(phase, [])]
    ):
        phases, before = list(members), max(lags, default=0) - axis.before // axis.stride
        plain = Axis(len(lags), 1, lags[0] - lags[1] if len(lags) > 1 else 1, before, 0, periods)
        runs.append((range(phases[0], phases[-1] + 1), np.array([taps.get(phase, []) for phase in phases]), plain))
    return runs


def _phase_weights(t: Tracer, w: View, group: int, taps: list[np.ndarray]) -> View:
    """A Conv's weights, whose filters are [group, *phases, filter]."""
    rank = len(taps)
    w = t.Reshape(w, [group, -1, *w.shape[1:]])
    for at in reversed(range(rank)):
        w = t.Gather(w, taps[at], axis=3 + at)
    w = t.Transpose(w, perm=[0, *range(3, 3 + 2 * rank, 2), 2, 1, *range(4, 3 + 2 * rank, 2)])
    return t.Reshape(w, [-1, *w.shape[-1 - rank :]])


def _covered(x: View, w: View, bias: View | None) -> bool:
    return (
        x.dtype == FLOAT32
        and x.dtype == w.dtype == (bias or w).dtype
        and has_image_rank(x)
        and w.size != 0
        and math.prod(dims(w)[2:]) <= MAX_TAPS
    )


def _fixed(w: View) -> View:
    """A plan is for one shape of weights, even if they are an input."""
    return replace(w, shape=tuple(map(int, w.shape)))


def _zeros(t: Tracer, like: View, shape: Sequence[Dim]) -> View:
    return t.ConstantOfShape(list(shape), value=np.zeros(1, like.dtype))


def _convolve(t: Tracer, x: View, w: View, group: int, window: Window) -> View:
    """From channels-last to channels-last."""
    filters, channels, *kernel = map(int, w.shape)
    x = replace(x, shape=(*x.shape[:-1], channels * group))
    if channels == 1 and filters == group and math.prod(kernel) <= MAX_SHIFTS and is_narrow(t, group, window):
        return _narrow_depthwise(t, x.move(-1, 1), w, window).move(1, -1)
    if group > 1 and channels == filters // group < t.target.lanes and channels.bit_count() == 1:
        return _depthwise(t, x, w, window)
    if group > 1 and filters // group < t.target.lanes and (channels == 1 or len(window) < SPATIAL_RANK):
        if channels * math.prod(kernel) <= MAX_TAPS:
            return _as_depthwise(t, x, w, group, window)
    if group == 1 and t.key(w):
        if all(
            axis.kernel == 1 and same(axis.before, 0) and same(axis.output, (size - 1) // axis.stride + 1)
            for axis, size in zip(window, x.shape[1:])
        ):
            matrix = t.Transpose(t.Reshape(w, [filters, channels]))
            if all(axis.stride == 1 for axis in window) or rounds(t, matrix):  # 8 bits pay for copying strided pixels
                for at, axis in enumerate(window, 1):
                    x = x.narrow(at, 0, axis.output, axis.stride)
                return t.MatMul(x, matrix)
        if (
            channels >= FEW_CHANNELS
            and 1 < math.prod(kernel) <= MAX_SHIFTS
            and is_narrow(t, filters, window)
            and all(axis.stride == 1 for axis in window)
        ):
            return _few_filters(t, x, w, window)
        if (cuts := choose_cuts(window, channels, filters)) and may_round(t, w):
            return winograd(t, t.floats(x, adjacent=-1), w, window, cuts)
    out = new_image(t, x, window, filters)
    if group == 1 and kernel[-1] > 1 and window[-1].dilation == 1:
        x, window, channels = _whole_rows(t, x, window, channels)
    x = t.floats(x, adjacent=-1)
    matrices = t.Transpose(t.Reshape(w, [group, filters // group, w.shape[1], -1]), perm=[0, 3, 2, 1])
    matrices = t.Reshape(matrices, [group, -1, filters // group])
    packed, unit = pack(t, matrices, "conv") if t.key(w) else (_panels(t, matrices, t.target.panel), Unit.of("conv"))
    t.call(
        unit,
        dict(
            windows=windows(x, window),
            groups=group,
            channels=channels,
            filters=filters // group,
            x=x,
            zeros=t.ConstantOfShape([channels * group]),
            w=packed,
            out=Output(out, fused=True),
        ),
        flops=2 * out.size * (w.size // filters),
    )
    return out


def _whole_rows(t: Tracer, x: View, window: Window, channels: int) -> tuple[View, Window, int]:
    """Makes each row of the kernel one tap of more channels, if the input allows it or is worth padding."""
    axis, size = window[-1], x.shape[-2]
    reach = (axis.output - 1) * axis.stride + axis.kernel - axis.before
    before, after = largest(axis.before, 0), largest(axis.after if axis.stride > 1 else reach - size, 0)
    if not (same(before, 0) and same(after, 0) and x.adjacent(-1) and same(x.strides[-2], channels)):
        if channels >= FEW_CHANNELS or max(hint(before), hint(after)) > axis.kernel:
            return x, window, channels
        x = padded(t, x, {x.ndim - 2: (before, after)}, 0)
    elif x.buffer.dtype != FLOAT32:
        x = t.copy(x, stored=FLOAT32)
    row = axis._replace(kernel=1, before=axis.before - before)  # type: ignore[arg-type]
    return x, (*window[:-1], row), channels * axis.kernel


def _panels(t: Tracer, matrices: View, panel: int) -> View:
    """As `PackMatrix` in float32, but made of ops, so that the weights need not be constant."""
    *outer, columns = matrices.shape
    whole = t.Concat(matrices, _zeros(t, matrices, [*outer, -columns % panel]), axis=-1)
    return t.dense(t.Transpose(t.Reshape(whole, [*outer, -1, panel]), perm=[0, 2, 1, 3]))


def _few_filters(t: Tracer, x: View, w: View, window: Window) -> View:
    """One product with every tap of every filter as a column, which fills the vectors, then a sum of its shifts."""
    filters, channels, *kernel = dims(w)
    columns = filters * math.prod(kernel)
    matrix = t.Reshape(t.Transpose(w, perm=[*range(1, w.ndim), 0]), [channels, columns])
    matrix = t.Concat(matrix, _zeros(t, w, [channels, -columns % t.target.lanes]), axis=1)
    shifted = shifts(t, t.MatMul(x, matrix).narrow(-1, 0, columns).move(-1, 1), dict(enumerate(window, 2)), 0)
    taps = [view.narrow(1, at * filters, filters) for at, view in enumerate(shifted)]
    return t.map(functools.reduce(operator.add, map(load, taps)), t.new(taps[0].shape)).move(1, -1)


def _narrow_depthwise(t: Tracer, x: View, w: View, window: Window) -> View:
    taps, w = shifts(t, x, dict(enumerate(window, 2)), 0), w.reshape((w.shape[0], math.prod(dims(w)[2:])))
    total = load(t.literal(np.float32(0)).expand(taps[0].shape))
    for at, tap in enumerate(taps):
        weight = w.narrow(1, at, 1).reshape((w.shape[0], *(1,) * len(window)))
        total = multiply_add(load(tap), load(weight.expand(tap.shape)), total)
    return t.map(total, t.new(taps[0].shape, x.dtype))


def _depthwise_unit(window: Window) -> Unit:
    """Both kernels are right for any size. This picks the quicker for the size being traced."""
    axis, rows = window[-1], math.prod(axis.kernel for axis in window[:-1])
    width, overlap = hint(axis.output), axis.dilation == 1 and axis.stride < min(axis.kernel, 3)
    if not overlap or axis.kernel > MAX_ACROSS or rows > MAX_ROWS or width < 6:
        return Unit.of("depthwise")
    return Unit.of("sliding", "depthwise", ACROSS=axis.kernel, STRIDE=axis.stride, PLACES=8 if width % 7 else 7)


def _as_depthwise(t: Tracer, x: View, w: View, group: int, window: Window) -> View:
    """For other groups that are too narrow for a matrix product. A copy of the input puts each channel under every
    filter that reads it, and a group's channels along one more axis of the window."""
    filters, channels, *kernel = map(int, w.shape)
    x = x.reshape((*x.shape[:-1], group, channels, 1)).move(-2, 1)
    x = x.expand((*x.shape[:-1], filters // group))
    x = x.reshape((*x.shape[:-2], filters))
    if channels == 1:
        return _depthwise(t, x.reshape((x.shape[0], *x.shape[2:])), w, window)
    y = _depthwise(t, x, t.Reshape(w, [filters, 1, channels, *kernel]), (Axis(channels, 1, 1, 0, 0, 1), *window))
    return y.reshape((y.shape[0], *y.shape[2:]))


def _depthwise(t: Tracer, x: View, w: View, window: Window) -> View:
    """Also for groups of a few channels and as many filters, a power of two."""
    filters, channels = map(int, w.shape[:2])
    x, out = t.floats(x, adjacent=-1), new_image(t, x, window, filters)
    by_channel = t.Reshape(w, [filters * channels, -1])
    if channels > 1:
        lanes, turns = np.arange(filters), np.arange(channels)[:, None]
        by_channel = t.Gather(by_channel, ((lanes ^ turns) * channels + lanes % channels).ravel())
    t.call(
        Unit.of("depthwise", GROUP=channels) if channels > 1 else _depthwise_unit(window),
        dict(
            windows=windows(x, window),
            channels=filters,
            x=x,
            zeros=t.ConstantOfShape([filters]),
            w=_panels(t, t.Reshape(t.Transpose(by_channel), [1, -1, filters]), 2 * t.target.lanes),
            out=Output(out, fused=True),
        ),
        flops=2 * out.size * (w.size // filters),
    )
    return out


@lowers(ops.causal_conv_with_state)
@in_float32
def causal_conv(
    t: Tracer, x: View, w: View, bias: View | None, past: View | None, *, activation: str, dilation: int
) -> Value:
    """A short one is a single map, laid out like its input. `Conv` would transpose it there and back."""
    if not past or x.ndim != 3 or w.ndim != 3 or not 1 <= hint(w.shape[2]) <= MAX_CAUSAL_TAPS or dilation < 1:
        return NotImplemented
    (batch, channels, length), taps = x.shape, int(w.shape[2])
    history = (taps - 1) * dilation
    expected = [(x, x.shape), (w, (channels, 1, taps)), (bias, (channels,)), (past, (batch, channels, history))]
    if any(given and (given.shape != shape or given.dtype != FLOAT32) for given, shape in expected):
        return NotImplemented
    if activation not in ("none", "silu", "swish"):
        return NotImplemented
    signal = t.new((batch, channels, history + length), order=x.memory_order())
    t.map(load(past.expand((batch, channels, history))), signal.narrow(2, 0, history))
    t.map(load(x), signal.narrow(2, history, length))
    by_tap = t.Transpose(w, perm=[2, 0, 1])  # folded, so each tap's weights are adjacent
    total = load((bias.reshape((bias.size, 1)) if bias else t.literal(np.float32(0))).expand(x.shape))
    for tap in range(taps):
        weight = load(by_tap.narrow(0, tap, 1).expand(x.shape))
        total = multiply_add(load(signal.narrow(2, tap * dilation, length)), weight, total)
    y = t.map(total, t.new(x.shape, order=x.memory_order()))
    return y if activation == "none" else t.Swish(y), signal.narrow(2, length, history)
