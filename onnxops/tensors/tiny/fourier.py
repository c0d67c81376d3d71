"""The fast Fourier transform on Tensors. A complex number is a last axis of 2."""

from __future__ import annotations

import numpy as np
from tinygrad import Tensor

from ...ops.lib.common import in_float32
from ...ops.lib.primitives import beside, dtype_of, filled
from ...ops.signal import roots_of_unity

_DIRECT = 64  # up to this length, a transform is one small matmul


def _real_form(values: np.ndarray, like: Tensor) -> Tensor:
    """Each complex number as the 2 x 2 matrix that multiplies a row (re, im) by it."""
    blocks = np.stack([values.real, values.imag, -values.imag, values.real], axis=-1).reshape(*values.shape, 2, 2)
    return beside(like, blocks, dtype_of(like))


def _times(z: Tensor, factors: np.ndarray) -> Tensor:
    return (z.unsqueeze(-1) * _real_form(factors, z)).sum(-2).contiguous()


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
        matrix = _real_form(roots_of_unity(np.outer(k, k), n), z).transpose(1, 2).reshape(2 * n, 2 * n)
        return (z.flatten(-2) @ matrix).contiguous().reshape(z.shape)
    factors = [factor for factor in range(2, _DIRECT + 1) if n % factor == 0]
    if factors:  # Cooley-Tukey: transform the columns of a table, twiddle, and transform its rows
        rows = min(factors, key=lambda factor: factor + n // factor)
        columns = _fft(z.unflatten(-2, (rows, n // rows)).transpose(-2, -3))
        twiddled = _times(columns.transpose(-2, -3), roots_of_unity(np.outer(k[:rows], k[: n // rows]), n))
        return _fft(twiddled).transpose(-2, -3).reshape(z.shape)
    # Bluestein: a convolution with a chirp, by transforms whose length is a power of two.
    chirp, size = roots_of_unity(k * k, 2 * n), 1 << (2 * n - 1).bit_length()
    response = np.fft.fft(np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()) / size
    product = _times(_fft(_fit(_times(z, chirp), size)), response)
    return _times(_conjugate(_fit(_fft(_conjugate(product)), n)), chirp)


@in_float32
def transform(x: Tensor, n: int, axis: int, inverse: int, onesided: int) -> Tensor:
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
