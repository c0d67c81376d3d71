"""precision="int8": which products it covers, and their weights as the signed bytes of rounded_blocks.c."""

from __future__ import annotations

import itertools

import numpy as np

from ...parse.dtypes import FLOAT32
from ...registry import host_op
from ...runtime.units import Unit
from ...shapes.symbols import product
from ...system.allocation import aligned
from ..trace.steps import Field, Output
from ..trace.tracer import Tracer
from ..trace.views import View
from .integer import dot_defines
from .integer_weights import WEIGHT_LIMIT
from .weights import Format

# Other ops use products too, for exact integers, Fourier transforms or distances.
LAYERS = frozenset(
    "MatMul Gemm Einsum Conv Attention FusedMatMul TransposeMatMul FusedGemm FusedConv MoE LSTM GRU RNN".split()
)
MIN_SIDE, MIN_WEIGHTS = 64, 8192  # with fewer, rounding and scaling cost what the integers save
MAX_DEPTH = 1 << 18  # so that a panel's factors fit the scratch
BLOCK_SIZES = (128, 96, 64)
BLOCK_COST = 16  # scaling a block's sums costs as much as this many multiply-adds
CHUNK_FLOATS = 34  # the size of a Chunk
RUN = 2  # steps that share a 16-bit sum, on a CPU without dot products
AT_ONCE = 1 << 17  # weights that are rounded together, and so stay in cache
SAMPLE_ROWS = 64


@host_op("MostlyZero", domain="onnxops")
def mostly_zero(w: np.ndarray) -> np.ndarray:
    sample = w[..., :: -(-w.shape[-2] // SAMPLE_ROWS), :: -(-w.shape[-1] // SAMPLE_ROWS**2)]
    return np.array(0 < 4 * np.count_nonzero(sample) < sample.size)


def rounds(t: Tracer, w: View) -> bool:
    """Whether the product by this constant [..., k, n] runs in 8 bits.

    The number of rows is ignored, so that a row's result does not depend on its batch. A sparse matrix, such as a bank
    of mel filters, picks out inputs that may be far smaller than their neighbours, and rounding would lose those.
    """
    if t.shared.precision != "int8" or t.node.op not in LAYERS or w.dtype != FLOAT32:
        return False
    k, n = w.shape[-2:]
    gains = MIN_SIDE <= k <= MAX_DEPTH and n >= MIN_SIDE and k * n >= MIN_WEIGHTS
    return gains and not t.read(t.MostlyZero(w, domain="onnxops"))


def _scales(blocks: np.ndarray, run: int) -> np.ndarray:
    """For [block, term, column], the least bfloat16s that make each weight fit a byte. With a `run`, the weights of one
    sign that share a 16-bit sum must also fit WEIGHT_LIMIT together, however each is rounded."""
    scales = np.maximum(blocks.max(1), -blocks.min(1)) / 127
    if run:
        sharing = blocks.reshape(len(blocks), -1, run, 2, 2, blocks.shape[-1])
        of_one_sign = (np.abs(sharing).sum((2, 4)) + np.abs(sharing.sum((2, 4)))) / 2
        scales = np.maximum(scales, of_one_sign.max((1, 2)) / (WEIGHT_LIMIT - run))
    scales = np.where(scales < np.inf, np.where(scales, np.maximum(scales, 2.0**-126), 0), np.nan)
    return (scales.view(np.uint32) + 0xFFFF & 0xFFFF0000).view(FLOAT32)


def _round(matrix: np.ndarray, block_size: int, panel: int, run: int) -> tuple[np.ndarray, ...]:
    """Returns the bytes as [panel, term, column], and the scales and the negated sums as [panel, block, column]."""
    k, n = matrix.shape
    padded = np.zeros((k + -k % block_size, n + -n % panel), FLOAT32)
    padded[:k, :n] = matrix
    blocks = padded.reshape(-1, block_size, padded.shape[1])
    with np.errstate(all="ignore"):  # a weight that is not finite gives its block a NaN for a scale
        scales = _scales(blocks, run)
        blocks *= np.where(scales, 1 / scales, 0)[:, None]
        sums = np.rint(blocks, out=blocks).sum(1)
        parts = padded.astype(np.int8), scales.view(np.uint32) >> 16, -sums.astype(np.int16)
    return tuple(part.reshape(len(part), -1, panel).swapaxes(0, 1) for part in parts)


@host_op("PackRounded", domain="onnxops")
def pack_rounded(w: np.ndarray, *, panel: int, block_size: int, run: int) -> tuple[np.ndarray, ...]:
    """[..., k, n] as the `words`, `scales` and `zeros` of blocks.h. Each matrix starts a panel."""
    *outer, k, n = w.shape
    blocks, panels, together = -(-k // block_size), -(-n // panel), max(AT_ONCE // (k * panel), 1)
    words = aligned((*outer, panels, blocks * block_size // 4, panel, 4), np.int8)
    scales, zeros = (aligned((*outer, panels, blocks, panel), dtype) for dtype in (np.uint16, np.int16))
    for matrix, first in itertools.product(np.ndindex(*outer), range(0, panels, together)):
        place, columns = (*matrix, slice(first, first + together)), slice(first * panel, (first + together) * panel)
        codes, scales[place], zeros[place] = _round(w[matrix][:, columns], block_size, panel, run)
        for term in range(4):
            words[place][..., term] = codes[:, term::4]
    return words, scales, zeros


def rounded_product(t: Tracer, a: View, w: View, out: Output) -> tuple[Unit, dict[str, Field], list[View]]:
    """The kernel, its arguments, and the buffers that it works in."""
    (k, n), m, dot = map(int, w.shape[-2:]), product(a.shape[:-1]), dot_defines(t)
    block_size = min(BLOCK_SIZES, key=lambda size: -(-k // size) * (size + BLOCK_COST))
    blocks, run = -(-k // block_size), 0 if dot["DOT"] else RUN
    words, scales, zeros = t.PackRounded(
        w, domain="onnxops", outputs=3, panel=t.target.panel, block_size=block_size, run=run
    )
    args: dict[str, Field] = dict(
        m=m,
        n=n,
        k=k,
        blocks=blocks,
        block_size=block_size,
        a=a,
        a_stride=a.row_stride,
        words=words,
        scales=scales,
        scale_format=t.literal(int(Format.bfloat16)),
        zeros=zeros,
        out=out,
        chunks=(chunks := t.new((m * blocks * CHUNK_FLOATS,))),
    )
    return Unit.of("rounded_blocks", "rounded_matmul", RUN=run, **dot), args, [chunks]
