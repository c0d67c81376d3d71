"""Products with weights that are quantized in blocks. The weights stay as small in memory as they are in the model."""

from __future__ import annotations

import numpy as np

from ...ops.lib.common import check_shape, in_float32
from ...ops.microsoft import blocks as ops
from ...parse.dtypes import FLOAT32, UINT8
from ...parse.graph import Value
from ...registry import host_op
from ...runtime.units import Unit
from ...shapes.symbols import product
from ..trace.steps import Field, Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View
from .integer import dot_defines
from .matmul import as_rows
from .weights import pack_matrix, pack_with_format

PANEL_BYTES = 3 << 20  # an unpacked panel must fit the scratch
CHUNK, CHUNK_FLOATS = 32, 10  # the terms in a Chunk of rounded_blocks.c, and its size


@host_op("PackCodes", domain="onnxops")
def pack_codes(codes: np.ndarray, *, columns: int, panel: int, planes: int) -> np.ndarray:
    """With two `planes`, each chunk of 8-bit codes becomes two of 4-bit codes: the low halves, and the high."""
    if planes > 1:
        even, odd = codes.reshape(-1, CHUNK // 2, 2).transpose(2, 0, 1)
        codes = np.hstack([even & 0x0F | odd << 4, even >> 4 | odd & 0xF0])
    return pack_matrix(np.ascontiguousarray(codes).reshape(columns, -1).view("<i4").T, panel=panel, stored="int32")


@host_op("PackZeroPoints", domain="onnxops")
def pack_zero_points(values: np.ndarray, *, columns: int, blocks: int, bits: int, panel: int) -> np.ndarray:
    """Integers are packed like the codes, and get a byte each."""
    values = values.reshape(columns, -1)
    if values.dtype == UINT8:
        values = (values[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & 2**bits - 1).reshape(columns, -1)
    return pack_matrix(values[:, :blocks].T, panel=panel, stored="uint8" if values.dtype == UINT8 else "float32")


@lowers(ops.matmul_n_bits)
@in_float32
def matmul_n_bits(
    t: Tracer, x: View, codes: View, scales: View, zeros: Value, groups: Value, bias: Value, *, attrs: ops.Blocks
) -> Value:
    K, N, block_size, bits = attrs.K, attrs.N, attrs.block_size, attrs.bits
    if groups or bits not in (2, 4, 8) or min(K, N, block_size) < 1 or block_size % 16:
        return NotImplemented
    check_shape("bias", bias, [N])
    blocks, panel = -(-K // block_size), t.target.panel
    if x.dtype != FLOAT32 or not x.ndim or x.shape[-1] != K or blocks * block_size * panel * 4 > PANEL_BYTES:
        return NotImplemented
    expected: list[tuple[View, tuple[np.dtype, ...], int]] = [
        (codes, (UINT8,), blocks * block_size * bits // 8),
        (scales, (FLOAT32,), blocks),
    ]
    if zeros:
        expected.append((zeros, (UINT8, FLOAT32), -(-blocks * bits // 8) if zeros.dtype == UINT8 else blocks))
    if not all(t.key(part) and part.dtype in types and part.size == N * each for part, types, each in expected):
        return NotImplemented
    out = t.new((*x.shape[:-1], N))
    unit, args, workspace = blocked_product(t, x, codes, scales, zeros, out, attrs)
    t.call(unit, args, workspace, flops=2 * out.size * K)
    return out if bias is None else t.Add(out, bias)


def blocked_product(
    t: Tracer, x: View, codes: View, scales: View, zeros: View | None, out: View, attrs: ops.Blocks
) -> tuple[Unit, dict[str, Field], list[View]]:
    """The kernel, its arguments, and the buffers that it works in. `out` gets the first of the weights' columns."""
    k, columns, block_size, bits = attrs.K, attrs.N, attrs.block_size, attrs.bits
    rows, m = as_rows(t, x), product(x.shape[:-1])
    blocks, panel = -(-k // block_size), t.target.panel
    scales, scale_format = pack_with_format(t, t.Transpose(t.Reshape(scales, [columns, blocks])), FLOAT32)
    defines = {"ZERO": "u8" if zeros.dtype == UINT8 else "float"} if zeros else {}
    rounds = attrs.accuracy_level == 4 and bits in (4, 8) and block_size % CHUNK == 0
    planes = bits // 4 if rounds else 1
    chunks = t.new((m * -(-k // CHUNK) * planes * CHUNK_FLOATS,)) if rounds else None
    args: dict[str, Field] = dict(
        m=m,
        n=out.shape[-1],
        k=k,
        blocks=blocks,
        block_size=block_size * planes,
        a=rows,
        a_stride=rows.row_stride,
        words=t.PackCodes(codes, domain="onnxops", columns=columns, panel=panel, planes=planes),
        scales=scales,
        scale_format=scale_format,
        zeros=zeros
        and t.PackZeroPoints(zeros, domain="onnxops", columns=columns, blocks=blocks, bits=bits, panel=panel),
        out=Output(out),
        chunks=chunks,
    )
    if chunks:
        return Unit.of("rounded_blocks", "rounded_matmul", PLANES=planes, **defines, **dot_defines(t)), args, [chunks]
    return Unit.of("blocks", "blocked_matmul", BITS=bits, **defines), args, []
