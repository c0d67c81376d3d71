"""Matrix products: on packed weights where the right side is a constant matrix, else batched."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...ops import linalg
from ...ops.lib.common import in_float32
from ...ops.shape import broadcast_shapes
from ...parse.dtypes import FLOAT32, FLOAT64
from ...parse.graph import Value
from ...runtime.units import Unit
from ...shapes.symbols import Dim, all_same, ceil_div, product, same
from ..assemble import BATCH_RANK
from ..trace.steps import Field, Map, Output
from ..trace.tracer import Tracer, lowers
from ..trace.views import View, translate
from .rounded import rounded_product, rounds
from .weights import pack_with_format, panel_for

CACHED_BYTES = 8 << 20  # of a model's weights; more do not stay in the cores' own caches from call to call


def as_rows(t: Tracer, x: View) -> View:
    """`x` in float32 or float64, with adjacent columns and evenly spaced rows."""
    stored = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    return x if x.buffer.dtype == stored and x.row_stride is not None else t.shared_copy(x, stored=stored)


def _unit(file: str, kernel: str, dtype: np.dtype) -> Unit:
    return Unit.of(file, kernel, DOUBLES=1) if dtype == FLOAT64 else Unit.of(file, kernel)


@lowers(linalg.matmul)
@in_float32
def matmul(t: Tracer, a: View, b: View) -> Value:
    if a.dtype != b.dtype or a.dtype not in (FLOAT32, FLOAT64) or not a.ndim or not b.ndim:
        return NotImplemented
    if b.ndim == 1:
        return t.Squeeze(t.MatMul(a, t.Unsqueeze(b, [1])), [-1])
    if a.ndim == 1:
        return t.Squeeze(t.MatMul(t.Unsqueeze(a, [0]), b), [-2])
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"the inner sizes {a.shape[-1]} and {b.shape[-2]} differ")
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    if t.key(b) and same(product(b.shape[:-2]), 1):
        return _by_weights(t, a, b).reshape((*batch, a.shape[-2], b.shape[-1]))
    return _batched(t, a, b, batch)


def packed_product(t: Tracer, a: View, w: View, out: Output) -> tuple[Unit, dict[str, Field], list[View]]:
    """The kernel for constant weights, its arguments, and the buffers that it works in."""
    if rounds(t, w):
        return rounded_product(t, a, w, out)
    (k, n), (b, stored) = w.shape[-2:], pack_with_format(t, w)
    m, is_large = product(a.shape[:-1]), t.constants.weight_bytes > CACHED_BYTES
    args: dict[str, Field] = dict(
        m=m, n=n, k=k, a=a, a_stride=a.row_stride, b=b, format=stored, from_memory=int(is_large), out=out
    )
    return _unit("matmul", "matmul", a.dtype), args, []


def _by_weights(t: Tracer, a: View, w: View) -> View:
    (k, n), a = w.shape[-2:], as_rows(t, a)
    out = t.new((*a.shape[:-1], n), a.dtype)
    t.call(*packed_product(t, a, w, Output(out, fused=True)), flops=2 * out.size * k)
    return out


def _unrepeated(b: View) -> View | None:
    """If `b` was copied only to repeat its matrices, as for grouped-query heads: those, under more batch axes."""
    source = b.buffer.copy_of
    if not source or source.ndim < 3 or not b.whole or not any(same(source.strides[a], 0) for a in source.axes):
        return None
    for order in ([-2, -1], [-1, -2]):
        laid = b.permute([*range(b.ndim - 2), *order])
        if laid.contiguous and all_same(laid.shape[-2:], source.shape[-2:]):
            return source.permute([*range(source.ndim - 2), *order])
    return None


def _scaled_cache(t: Tracer, b: View) -> tuple[View, np.ndarray] | None:
    """If `b` is a cache times a modest constant, as in torch's export of attention: those two."""
    if not t.caches.given or not b.whole:
        return None
    step = next((step for step in reversed(t.steps) if step.writes[0].buffer is b.buffer), None)
    if not isinstance(step, Map) or step.expr.op != "Mul" or not step.out.whole:
        return None
    keys, scale = (None if arg.args else arg.view for arg in step.expr.args)
    if not (keys and scale and scale.buffer.constant and same(scale.buffer.size, 1)):
        return None
    if (keys.buffer.copy_of or keys).buffer not in t.caches.given:
        return None
    factor, unscaled = np.asarray(t.peek(t.constant(scale.buffer.constant))).reshape(()), translate(keys, step.out, b)
    return (unscaled, factor) if unscaled and 2**-10 <= abs(factor) <= 1 else None


def _operand(x: View) -> dict[str, Field]:
    *batch, row, column = x.steps
    return dict(data=x, batch=batch, row=row, column=column)


def _batched(t: Tracer, a: View, b: View, batch: tuple[Dim, ...]) -> Value:
    (m, k), n = a.shape[-2:], b.shape[-1]
    shape = (*batch, m, n)
    if scaled := _scaled_cache(t, b):  # the queries are fewer, and the cache is then read where it lies
        a, b = t.Mul(a, scaled[1].astype(a.dtype)), scaled[0]
    a = t.floats(a, -1, a.dtype).expand((*batch, m, k))
    if (
        (source := _unrepeated(b))
        and source.ndim - 2 <= BATCH_RANK
        and all(x == y for x, y in zip(b.shape, batch))
        and b.ndim == len(shape)
    ):
        b, batch = source, source.shape[:-2]
        a = a.reshape((*batch, m, k))
    b = t.floats(b, stored=a.dtype).expand((*batch, k, n))  # the unrepeated one may be in half precision
    kept = [axis for axis, size in enumerate(batch) if not same(size, 1)]
    if len(kept) > BATCH_RANK:
        return NotImplemented

    def padded(x: View) -> View:
        x, extra = x.permute([*kept, -2, -1]), BATCH_RANK - len(kept)
        return replace(x, shape=(1,) * extra + x.shape, strides=(0,) * extra + x.strides)

    a, b = padded(a), padded(b)
    out = t.new((*a.shape[:-1], n), a.dtype)
    distinct = product(size for size, stride in zip(b.shape[:-2], b.strides) if not same(stride, 0))
    panel = panel_for(t, a.dtype)
    packed = t.new((distinct * ceil_div(n, panel) * panel * k,), a.dtype)
    t.call(
        _unit("batched", "batched_matmul", a.dtype),
        dict(
            batch=a.shape[:-2],
            m=m,
            n=n,
            k=k,
            a=_operand(a),
            b=_operand(b),
            packed=packed,
            out=Output(out, batched=True),
        ),
        [packed],
        flops=2 * out.size * k,
    )
    return out.reshape(shape)
