"""The products of a mixture of experts. All experts are packed as one wide matrix, in which each starts a panel."""

from __future__ import annotations

from ...ops.microsoft import experts as ops
from ...ops.microsoft.blocks import Blocks
from ...parse.dtypes import FLOAT32, UINT8
from ...parse.graph import Value
from ...runtime.units import Unit
from ..trace.steps import Output
from ..trace.tracer import NeedsHost, Tracer, lowers
from ..trace.views import View
from .blocks import PANEL_BYTES, blocked_product
from .matmul import as_rows, packed_product


@lowers(ops.expert_matmul)
def expert_matmul(
    t: Tracer,
    x: View,
    experts: View,
    weights: View,
    bias: View | None,
    scales: View | None,
    zeros: View | None,
    *,
    bits: int,
    level: int,
) -> View:
    constant = all(t.key(part) for part in (weights, scales, zeros) if part)
    if not constant or x.dtype != FLOAT32 or weights.dtype != (UINT8 if scales else FLOAT32):
        raise NeedsHost("the kernel takes float32 and constant weights")
    (count, n, width), (m, k), panel = map(int, weights.shape), x.shape, t.target.panel
    out, x = t.new((m, n)), as_rows(t, x)
    if scales:
        if width * 8 // bits * panel * 4 > PANEL_BYTES:
            raise NeedsHost("the rows of its weights are too long for the kernel")

        def padded(part: View | None) -> Value:
            return t.Pad(part, [0, -n % panel], None, [1]) if part and n % panel else part

        zeros = zeros and t.Pack(zeros, bits=bits)
        columns, size = count * (n + -n % panel), width * 8 // bits // int(scales.shape[2])
        attrs = Blocks(K=int(k), N=columns, block_size=size, bits=bits, accuracy_level=level)
        unit, product, workspace = blocked_product(t, x, padded(weights), padded(scales), padded(zeros), out, attrs)
    else:
        unit, product, workspace = packed_product(t, x, t.Transpose(weights, perm=[0, 2, 1]), Output(out))
    t.call(
        Unit("experts", "expert_matmul", f"{unit.code}#define WITH_{unit.file.upper()}\n"),
        dict(product=product, experts=t.dense(experts), bias=bias and t.dense(bias)),
        workspace,
        flops=2 * out.size * k,
    )
    return out
