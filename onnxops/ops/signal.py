"""Fourier transforms and their windows. A complex number is a last axis of 2."""

from __future__ import annotations

import math

import numpy as np

from ..consts import Const
from ..parse.dtypes import from_code
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import host_op, op
from ..system import limits
from .lib.common import axis_of, check_shape, in_float32
from .lib.primitives import dtype_of, stored
from .lib.window import Sliding, patches

_LONGEST_FRAME = 1024  # up to here, many real frames times the Fourier matrix are about as quick as their FFTs


def roots_of_unity(exponents: np.ndarray, n: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (exponents % n) / n).round(15)


def dft_length_and_axis(x: Value, dft_length: int | None, axis: int, inverse: int, onesided: int) -> tuple[int, int]:
    """Once the arguments are seen to fit."""
    axis = axis_of(axis, x.ndim)
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ValueError("the last axis must hold one real or two complex parts, and cannot be transformed")
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise ValueError(f"onesided needs {'complex' if inverse else 'real'} input")
    given = x.shape[axis]
    n = dft_length if dft_length is not None else 2 * (given - 1) if onesided and inverse else given
    if n < 1:
        raise ValueError(f"the transform's length must be positive, got {n}")
    return n, axis


def dft_geometry(x: Value, dft_length: int | None, axis: int, inverse: int, onesided: int) -> tuple[int, int]:
    """The same, if there is memory for the transform."""
    n, axis = dft_length_and_axis(x, dft_length, axis, inverse, onesided)
    limits.check_allocation(64 * n * max(math.prod(x.shape) // max(x.shape[axis], 1), 1))
    return n, axis


@host_op("DFT", since=20)
def dft(
    x: np.ndarray, dft_length: Const[int | None] = None, axis: Const[int] = -2, *, inverse: int = 0, onesided: int = 0
) -> np.ndarray:
    n, axis = dft_geometry(x, dft_length, axis, inverse, onesided)
    parts = x if x.dtype == np.float64 else x.astype(np.float32)
    z = parts[..., 0] if x.shape[-1] == 1 else np.ascontiguousarray(parts).view(f"c{2 * parts.itemsize}")[..., 0]
    z = getattr(np.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")(z, n, axis)
    return np.stack([z] if inverse and onesided else [z.real, z.imag], -1).astype(x.dtype)


@op("DFT", since=17, passes_consts=True)
def dft_17(
    b: Builder, x: Value, dft_length: Value = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return b.DFT(x, dft_length, axis, inverse=inverse, onesided=onesided)


@op("STFT", since=17)
@in_float32
def stft(
    b: Builder,
    signal: Value,
    frame_step: Const[int],
    window: Value = None,
    frame_length: Const[int | None] = None,
    *,
    onesided: int = 1,
) -> Value:
    signal = b.Unsqueeze(signal, [2]) if signal.ndim == 2 else signal  # as torch exports it
    batch, size, parts = signal.shape
    length = int(frame_length if frame_length is not None else size if window is None else window.shape[0])
    check_shape("the window", window, [length])
    if parts not in ((1,) if onesided else (1, 2)):
        raise ValueError("the last axis must hold one real part or, unless onesided, two complex ones")
    framing = Sliding(kernel_shape=[length], strides=[frame_step]).over([size])
    frames = patches(b, b.Transpose(signal, perm=[0, 2, 1]), framing)
    frames = stored(frames if window is None else b.Mul(frames, window))
    if parts == 2 or length > _LONGEST_FRAME:
        return b.DFT(b.Transpose(frames, perm=[0, 2, 3, 1]), onesided=onesided)
    roots = roots_of_unity(np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)), length)
    basis = (np.stack([roots.real, roots.imag], -1) + 0.0).reshape(length, -1).astype(dtype_of(signal))
    return b.MatMul(frames, basis).reshape((batch, frames.shape[2], roots.shape[1], 2))


def _cosine_window(size: int, periodic: int, output_datatype: int, *coefficients: float) -> np.ndarray:
    """In float32, as the ops' function bodies compute it."""
    if size < 0:
        raise ValueError(f"size must not be negative, got {size}")
    limits.check_allocation(32 * size)
    angles = np.arange(size, dtype=np.float32) * (np.float32(math.tau) / np.float32(max(size - (not periodic), 1)))
    terms = [np.float32(coefficient) * np.cos(angles * i) for i, coefficient in enumerate(coefficients)]
    return np.sum(terms, axis=0).astype(from_code(output_datatype))


@host_op("HannWindow", since=17)
def hann_window(size: Const[int], *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 0.5, -0.5)


@host_op("BlackmanWindow", since=17)
def blackman_window(size: Const[int], *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 0.42, -0.5, 0.08)


@host_op("HammingWindow", since=29)
def hamming_window(
    size: Const[int], *, periodic: int = 1, output_datatype: int = 1, alpha: float = 0.54, beta: float = 0.46
) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, alpha, -beta)


@host_op("HammingWindow", since=17)
def hamming_window_17(size: Const[int], *, periodic: int = 1, output_datatype: int = 1) -> np.ndarray:
    return _cosine_window(size, periodic, output_datatype, 25 / 46, -21 / 46)


@host_op("MelWeightMatrix", since=17)
def mel_weight_matrix(
    bands: Const[int],
    dft_length: Const[int],
    sample_rate: Const[int],
    lower: Const[float],
    upper: Const[float],
    *,
    output_datatype: int = 1,
) -> np.ndarray:
    if bands < 0 or dft_length < 1 or sample_rate < 1 or not 0 <= lower <= upper:
        raise ValueError("the counts and the rate must be positive, and the edges in order")
    limits.check_allocation(16 * (dft_length + 2) * (bands + 2))
    # Evenly spaced in mel, which is a multiple of log(1 + f / 700).
    hertz = 700 * np.expm1(np.linspace(math.log1p(lower / 700), math.log1p(upper / 700), bands + 2, endpoint=False))
    edges = (dft_length + 1) * hertz // sample_rate
    if edges[-2] > dft_length // 2:
        raise ValueError(f"the upper edge, {upper} Hz, is beyond half the sample rate")
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(dft_length // 2 + 1)[:, None]
    slope = np.maximum(np.where(bins < peak, peak - left, right - peak), 1)
    return np.maximum(1 - np.abs(bins - peak) / slope, 0).astype(from_code(output_datatype))
