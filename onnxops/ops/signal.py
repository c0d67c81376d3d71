"""Fourier transforms and their windows. A complex number is a last axis of 2."""

from __future__ import annotations

import math

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core.builder import Builder
from ..core.consts import Const
from ..core.dtypes import from_code
from ..core.graph import Value
from ..core.registry import both, composite, host_op
from ..system import limits
from .lib.common import axis_of, dtype_of, in_float32, stored
from .lib.composite import check_shape
from .lib.either import beside, filled
from .lib.patches import patches
from .lib.window import sliding_window

_DIRECT = 64  # up to this length, a transform is one small matmul
_LONGEST_FRAME = 1024  # up to here, many real frames times the Fourier matrix are about as quick as their FFTs


def _real_form(values: np.ndarray, like: Tensor) -> Tensor:
    """Each complex number as the 2 x 2 matrix that multiplies a row (re, im) by it."""
    blocks = np.stack([values.real, values.imag, -values.imag, values.real], axis=-1).reshape(*values.shape, 2, 2)
    return beside(like, blocks, dtype_of(like))


def _times(z: Tensor, factors: np.ndarray) -> Tensor:
    return (z.unsqueeze(-1) * _real_form(factors, z)).sum(-2).contiguous()


def _roots(exponents: np.ndarray, n: int) -> np.ndarray:
    return np.exp(-2j * np.pi * (exponents % n) / n).round(15)


def _fit(z: Tensor, n: int) -> Tensor:
    """Crops or pads [..., length, 2] to the length `n`."""
    return z.pad((0, 0, 0, n - z.shape[-2]))


def _conjugate(z: Tensor) -> Tensor:
    return z * beside(z, [1, -1], dtype_of(z))


def _fft(z: Tensor) -> Tensor:
    """The transform of [..., n, 2], in O(n log n) for any n."""
    n = int(z.shape[-2])
    k = np.arange(n, dtype=np.int64)
    if n <= _DIRECT:
        matrix = _real_form(_roots(np.outer(k, k), n), z).transpose(1, 2).reshape(2 * n, 2 * n)
        return (z.flatten(-2) @ matrix).contiguous().reshape(z.shape)
    factors = [factor for factor in range(2, _DIRECT + 1) if n % factor == 0]
    if factors:  # Cooley-Tukey: transform the columns of a table, twiddle, and transform its rows
        rows = min(factors, key=lambda factor: factor + n // factor)
        columns = _fft(z.unflatten(-2, (rows, n // rows)).transpose(-2, -3))
        twiddled = _times(columns.transpose(-2, -3), _roots(np.outer(k[:rows], k[: n // rows]), n))
        return _fft(twiddled).transpose(-2, -3).reshape(z.shape)
    # Bluestein: a convolution with a chirp, by transforms whose length is a power of two.
    chirp, size = _roots(k * k, 2 * n), 1 << (2 * n - 1).bit_length()
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()) / size
    product = _times(_fft(_fit(_times(z, chirp), size)), response)
    return _times(_conjugate(_fit(_fft(_conjugate(product)), n)), chirp)


@both("DFT", since=20)
def dft(
    x: Value, dft_length: Const[int | None] = None, axis: Const[int] = -2, *, inverse: int = 0, onesided: int = 0
) -> Value:
    axis = axis_of(axis, x.ndim)
    if x.shape[-1] not in (1, 2) or axis == x.ndim - 1:
        raise ValueError("the last axis must hold one real or two complex parts, and cannot be transformed")
    if onesided and x.shape[-1] != (2 if inverse else 1):
        raise ValueError(f"onesided needs {'complex' if inverse else 'real'} input")
    given = x.shape[axis]
    n = dft_length if dft_length is not None else 2 * (given - 1) if onesided and inverse else given
    if n < 1:
        raise ValueError(f"the transform's length must be positive, got {n}")
    limits.check_allocation(64 * n * max(math.prod(x.shape) // max(given, 1), 1))
    if not isinstance(x, Tensor):
        return _dft_array(x, n, axis, inverse, onesided)
    if x.device == "CPU" and not tiny.must_stay_lazy():  # numpy's needs no compile for each length
        return NotImplemented
    return _dft_tensor(x, n, axis, inverse, onesided)


def _dft_array(x: np.ndarray, n: int, axis: int, inverse: int, onesided: int) -> np.ndarray:
    parts = x if x.dtype == np.float64 else x.astype(np.float32)
    z = parts[..., 0] if x.shape[-1] == 1 else np.ascontiguousarray(parts).view(f"c{2 * parts.itemsize}")[..., 0]
    z = getattr(np.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")(z, n, axis)
    return np.stack([z] if inverse and onesided else [z.real, z.imag], -1).astype(x.dtype)


@in_float32
def _dft_tensor(x: Tensor, n: int, axis: int, inverse: int, onesided: int) -> Tensor:
    z = x.transpose(axis, -2).pad((0, 2 - x.shape[-1]))
    if z.numel() == 0:
        z = filled(z, (*map(int, z.shape[:-2]), n, 2))
    elif not inverse:
        z = _fft(_fit(z, n))
    else:
        if onesided:  # a bin with a mirror image counts twice in the real part
            bins = np.arange(n // 2 + 1)
            z = _times(_fit(z, len(bins)), np.where(2 * bins % n, 2.0, 1.0))
        z = _conjugate(_fft(_conjugate(_fit(z, n)))) / n
    if onesided:
        z = z[..., :1] if inverse else _fit(z, n // 2 + 1)
    return z.transpose(axis, -2)


@composite("DFT", since=17, passes_consts=True)
def dft_17(
    b: Builder, x: Value, dft_length: Value = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Value:
    return b.DFT(x, dft_length, axis, inverse=inverse, onesided=onesided)


@composite("STFT", since=17)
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
    frames = patches(
        b,
        b.Transpose(signal, perm=[0, 2, 1]),
        sliding_window([size], [length], strides=[frame_step], may_overhang=False),
    )
    frames = stored(frames if window is None else b.Mul(frames, window))
    if parts == 2 or length > _LONGEST_FRAME:
        return b.DFT(b.Transpose(frames, perm=[0, 2, 3, 1]), onesided=onesided)
    roots = _roots(np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)), length)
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
