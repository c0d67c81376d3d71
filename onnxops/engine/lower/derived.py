"""Ops that are a few other ops, once shapes are known."""
from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ...consts import Const
from ...dtypes import BOOL, FLOAT32, INT64
from ...ops.common import axis_of
from ...ops.linalg import einsum_labels
from ...ops.shape import broadcast_shapes
from ...registry import Context
from ..symbols import product
from ..tracer import Tracer, lowers
from ..views import View
from .matmul import FLOATS

_WIDEST_LRN = 16
_LONGEST_FRAME = 1024  # up to here a product with the Fourier matrix is about as quick as an FFT


@lowers("Einsum")
def einsum(t: Tracer, *xs: View, equation: str) -> Any:
    inputs, output = einsum_labels(equation, [x.ndim for x in xs])
    sizes = {label: size for x, labels in zip(xs, inputs) for label, size in zip(labels, x.shape)}
    if xs[0].dtype not in FLOATS or any(len(set(labels)) < len(labels) or x.dtype != xs[0].dtype or x.shape != tuple(
            map(sizes.get, labels)) for x, labels in zip(xs, inputs)):
        return NotImplemented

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
    if depth < 0 or values.shape != (2,) or indices.dtype.kind != "i":
        return NotImplemented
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
