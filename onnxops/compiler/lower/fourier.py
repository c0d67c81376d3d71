"""Short Fourier transforms, as products with the Fourier matrix. Longer ones are left to numpy's FFT."""

from __future__ import annotations

import math

import numpy as np

from ...consts import Const
from ...ops import signal as ops
from ...ops.lib.common import in_float32
from ...parse.dtypes import FLOAT32, FLOAT64, code_of
from ...parse.graph import Value
from ...shapes.symbols import Dim, Sym, never_negative
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

MAX_LENGTH = 512  # up to here, the product is about as quick as an FFT
_HOST_COST = 1024  # roughly, of returning to Python, in elements of the input
_GRID = 2.0**48  # the matrix is rounded to steps of one over this, so that sin(pi) is 0


@lowers(ops.dft)
@in_float32
def dft(t: Tracer, x: View, dft_length: Const[int | None], axis: Const[int], *, inverse: int, onesided: int) -> Value:
    n, axis = ops.dft_length_and_axis(x, dft_length, axis, inverse, onesided)
    if x.dtype != FLOAT32 or n > MAX_LENGTH:
        return NotImplemented
    if never_negative(n * n // (1 if isinstance(n, Sym) else 8) - x.size - _HOST_COST):
        return NotImplemented  # too few rows to pay for making the matrix in each call, or even for reading it
    half = n // 2 + 1
    taken, count = min(x.shape[axis], half if inverse and onesided else n), half if onesided and not inverse else n
    rows = x.narrow(axis, 0, taken).move(axis, -1)  # all the real parts, and then the imaginary ones
    matrix = _matrix(t, n, taken, count, int(x.shape[-1]), inverse, onesided)
    matrix = t.copy(matrix) if t.shared.precision else matrix  # that option would round it, as if it were a weight
    y = t.MatMul(rows.reshape((*rows.shape[:-2], matrix.shape[0])), matrix)
    return y.reshape((*y.shape[:-1], 1 if inverse and onesided else 2, count)).move(-1, axis)


def _matrix(t: Tracer, n: Dim, taken: Dim, count: Dim, parts: int, inverse: int, onesided: int) -> View:
    """[part * taken, part * count]. It is made of ops, so it is a constant unless a size is open."""

    def real(value: Value) -> View:
        return t.Cast(value, to=code_of(FLOAT64))

    angles = t.Div(t.Mul(real(t.Range(0, n, 1)), np.float64(math.tau)), real(n))
    roots = [
        t.Div(t.Round(t.Mul(part, np.float64(_GRID))), np.float64(_GRID)) for part in (t.Cos(angles), t.Sin(angles))
    ]
    terms = t.Unsqueeze(t.Range(0, taken, 1), [1])
    powers = t.Mod(t.Mul(terms, t.Range(0, count, 1)), n)
    cos, sin = (t.Gather(part, powers) for part in roots)
    blocks = [[cos, sin], [t.Neg(sin), cos]] if inverse else [[cos, t.Neg(sin)], [sin, cos]]
    if inverse and onesided:  # each term but the first and the middle one also stands for its conjugate
        repeats = t.Where(t.Equal(t.Mod(t.Mul(terms, 2), n), 0), np.float64(1), np.float64(2))
        blocks = [[t.Mul(first, repeats)] for first, _ in blocks]
    matrix = t.Concat(*(t.Concat(*row, axis=1) for row in blocks[:parts]), axis=0)
    return t.Cast(t.Div(matrix, real(n)) if inverse else matrix, to=code_of(FLOAT32))
