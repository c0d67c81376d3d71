"""Ops that are a few other ops, once shapes are known."""
from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ....core.consts import Const
from ....core.dtypes import BOOL, FLOAT32, INT64
from ....core.registry import Context
from ....ops.lib.common import axis_of
from ....ops.lib.composite import cast
from ....ops.linalg import einsum_labels
from ....ops.shape import broadcast_shapes, flatten
from ...trace.symbols import Dim, product
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from .matmul import FLOATS

_WIDEST_LRN = 16
_LONGEST_FRAME = 1024  # up to here a product with the Fourier matrix is about as quick as an FFT


@lowers("Einsum")
def einsum(t: Tracer, *xs: View, equation: str) -> Any:
    inputs, output = einsum_labels(equation, [x.ndim for x in xs])
    if xs[0].dtype not in FLOATS or any(len(set(labels)) < len(labels) or x.dtype != xs[0].dtype
                                        for x, labels in zip(xs, inputs)):
        return NotImplemented
    sizes: dict[str, Dim] = {}
    for x, labels in zip(xs, inputs):
        for label, size in zip(labels, x.shape):
            sizes[label], = broadcast_shapes([sizes.get(label, 1)], [size])
    xs = tuple(x if x.shape == (shape := tuple(sizes[label] for label in labels)) else x.expand(shape)
               for x, labels in zip(xs, inputs))

    def arranged(x: View, labels: list[str], *groups: list[str]) -> Any:
        """`x` summed over the labels that no group has, with the others in the groups' order."""
        wanted = [label for group in groups for label in group]
        if extra := [axis for axis, label in enumerate(labels) if label not in wanted]:
            x, labels = t.ReduceSum(x, extra, keepdims=0), [label for label in labels if label in wanted]
        return t.Transpose(x, perm=[labels.index(label) for label in wanted])

    def matrices(x: View, labels: list[str], batch: list[str], *groups: list[str]) -> Any:
        own = dict(zip(labels, x.shape))
        shape = [*map(own.get, batch), *(product(own[label] for label in group) for group in groups)]
        return t.Reshape(arranged(x, labels, batch, *groups), shape, allowzero=1)

    result, held = xs[0], inputs[0]
    for index, (x, labels) in enumerate(zip(xs[1:], inputs[1:]), 2):
        needed = set(output).union(*inputs[index:])
        batch, summed = ([label for label in held if label in labels and (label in needed) == kept]
                         for kept in (True, False))
        rows, columns = ([label for label in own if label in needed and label not in other]
                         for own, other in ((held, labels), (labels, held)))
        result = t.MatMul(matrices(result, held, batch, rows, summed), matrices(x, labels, batch, summed, columns))
        held = batch + rows + columns
        result = result.reshape([sizes[label] for label in held])
    return arranged(result, held, output)


@lowers("STFT")
def stft(t: Tracer, signal: View, frame_step: Const[int], window: View | None = None,
         frame_length: Const[int | None] = None, *, onesided: int = 1) -> Any:
    length = int(window.size if window else frame_length or 0)
    if signal.dtype != FLOAT32 or not 0 < length <= _LONGEST_FRAME or frame_length not in (None, length) \
            or signal.ndim < 2 or signal.shape[2:] not in ((), (1,)) or signal.shape[1] < length or frame_step < 1 \
            or window and window.ndim != 1:
        return NotImplemented
    (batch, size), (across, along) = signal.shape[:2], signal.strides[:2]
    frames = replace(signal, shape=(batch, (size - length) // frame_step + 1, length),
                     strides=(across, along * frame_step, along))
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)) % length / length
    basis = np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], -1).round(15) + 0.0
    matrix = t.literal(basis.reshape(length, -1).astype(FLOAT32))
    spectra = t.MatMul(t.Mul(frames, window) if window else frames, matrix)
    return spectra.reshape((*frames.shape[:2], *basis.shape[1:]))


@lowers("OneHot", since=11)
def one_hot(t: Tracer, indices: View, depth: Const[int], values: View, *, axis: int = -1) -> Any:
    depth = int(depth) if isinstance(depth, float) else depth
    if depth < 0 or values.shape != (2,):
        return NotImplemented
    indices = indices if indices.dtype.kind == "i" else t.Cast(indices, to=7)
    axis = axis_of(axis, indices.ndim + 1)
    indices = indices.reshape((*indices.shape[:axis], 1, *indices.shape[axis:]))
    shape = broadcast_shapes(indices.shape, (depth, *(1,) * (indices.ndim - 1 - axis)))
    index = t.elementwise("{0} < 0 ? {0} + {1} : {0}", INT64, indices, t.positions((), start=depth))
    chosen = t.elementwise("{0} == {1}", BOOL, t.positions(shape, axis), index)
    return t.Where(chosen, *(values.narrow(0, at, 1).reshape(()) for at in (1, 0)))


@lowers("SwiGLU", "GeGLU")
def gated(t: Tracer, gate: View, x: View, *, ctx: Context, **attrs: Any) -> Any:
    activation = t.Swish if ctx.node.op == "SwiGLU" else t.Gelu
    return t.Mul(activation(gate, **attrs), x) if gate.dtype == FLOAT32 and gate.shape == x.shape else NotImplemented


@lowers("Mean")
def mean(t: Tracer, *xs: View) -> Any:
    return t.Div(t.Sum(*xs), np.float32(len(xs))) if xs[0].dtype == FLOAT32 else NotImplemented


@lowers("LRN")
def lrn(t: Tracer, x: View, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    if x.dtype != FLOAT32 or x.ndim < 2 or not 0 < size <= _WIDEST_LRN:
        return NotImplemented
    squares = t.Pad(t.Mul(x, x), [(size - 1) // 2, size // 2], None, [1])
    total = t.Sum(*(squares.narrow(1, start, x.shape[1]) for start in range(size)))
    return t.Div(x, t.Pow(t.Add(t.Mul(total, np.float32(alpha / size)), np.float32(bias)), np.float32(beta)))


@lowers("Hardmax", since=13)
def hardmax(t: Tracer, x: View, *, axis: int = -1) -> Any:
    axis = axis_of(axis, x.ndim)
    if x.shape[axis] == 0:
        return x
    return t.elementwise("{0} == {1}", x.dtype, t.positions(x.shape, axis), t.ArgMax(x, axis=axis))


@lowers("Hardmax")
def hardmax_from_axis_on(t: Tracer, x: View, *, axis: int = 1) -> Any:
    return hardmax(t, flatten(x, axis=axis)).reshape(x.shape)


@lowers("AffineGrid", since=20)
def affine_grid(t: Tracer, theta: View, size: Const[list[int]], *, align_corners: int = 0) -> Any:
    rank = len(size) - 2
    if theta.dtype not in FLOATS or theta.shape != (size[0], rank, rank + 1) or any(n < 0 for n in size):
        return NotImplemented
    *slopes, grid = (theta.narrow(2, at, 1).reshape((size[0], *(1,) * rank, rank)) for at in range(rank + 1))
    place = "2.0 * {0} / MAX({1} - 1, 1) - 1" if align_corners else "(2.0 * {0} + 1) / {1} - 1"
    for at, (slope, count) in enumerate(zip(slopes, size[:1:-1])):
        line = t.elementwise(place, FLOAT32, t.positions((count, *(1,) * (at + 1)), 0), t.positions((), start=count))
        grid = t.elementwise("{0} * {1} + {2}", FLOAT32, slope, line, grid)
    return cast(t, grid, theta.dtype)
