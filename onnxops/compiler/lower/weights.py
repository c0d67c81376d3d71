"""Packs constant matrices into the panels of gemm.h."""

from __future__ import annotations

from enum import IntEnum

import numpy as np

from ...parse.dtypes import BY_NAME, FLOAT16, FLOAT32, FLOAT64, HALVES
from ...registry import host_op
from ...runtime.target import PORTABLE
from ...runtime.units import Unit
from ...system.allocation import aligned
from ..codegen import half_name
from ..trace.tracer import Tracer
from ..trace.views import View

WORTH_NARROWING = 1 << 14  # elements; fewer stay in cache, where floats are the quickest to read
_DROPPED_BY_BFLOAT, _DROPPED_BY_HALF = 0xFFFF, 0x1FFF  # bits of a float32


class Format(IntEnum):
    """As in formats.h."""

    float32, float16, bfloat16 = range(3)
    float64 = float32


@host_op("PackMatrix", domain="onnxops")
def pack_matrix(w: np.ndarray, *, panel: int, stored: str) -> np.ndarray:
    """[..., k, n] as [..., panels, k, panel]."""
    *outer, k, n = w.shape
    packed, whole = aligned((*outer, -(-n // panel), k, panel), BY_NAME[stored], zeroed=True), n // panel
    if stored == "float16" and np.isinf(w.astype(FLOAT16)).sum() > np.isinf(w).sum():
        raise ValueError("a weight is too large for float16: use precision='bfloat16'")
    packed[..., :whole, :, :] = w[..., : whole * panel].reshape(*outer, k, whole, panel).swapaxes(-2, -3)
    packed[..., whole:, :, : n % panel] = w[..., None, :, whole * panel :]
    return packed


@host_op("PackNarrowly", domain="onnxops")
def pack_narrowly(w: np.ndarray, *, panel: int, stored: str, halves: int) -> tuple[np.ndarray, np.ndarray]:
    """As `PackMatrix`, and its `Format`. Floats take 16 bits if that changes none of them, as when a model that was
    trained in half precision is exported in float32."""
    packed = pack_matrix(w, panel=panel, stored=stored)
    if packed.dtype != FLOAT32 or packed.size < WORTH_NARROWING:
        return packed, np.array(Format[stored], np.int64)
    bits = packed.view(np.uint32)
    in_use = np.bitwise_or.reduce(bits.ravel()[:WORTH_NARROWING])  # most that cannot be narrowed show it early
    if not in_use & _DROPPED_BY_HALF:
        in_use = np.bitwise_or.reduce(bits, axis=None)
    if not in_use & _DROPPED_BY_BFLOAT:
        narrow = np.right_shift(bits, 16, out=aligned(bits.shape, np.uint16), casting="unsafe")
        return narrow, np.array(Format.bfloat16, np.int64)
    if halves and not in_use & _DROPPED_BY_HALF:
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            narrow = aligned(bits.shape, FLOAT16)
            narrow[...] = packed
            if np.array_equal(narrow, packed):
                return narrow, np.array(Format.float16, np.int64)
    return packed, np.array(Format.float32, np.int64)


def panel_for(t: Tracer, dtype: np.dtype) -> int:
    return t.target.panel // 2 if dtype == FLOAT64 else t.target.panel


def _stored(t: Tracer, w: View) -> np.dtype:
    precision = t.shared.precision
    return BY_NAME[precision] if precision and precision != "int8" and w.dtype != FLOAT64 else w.buffer.dtype


def pack(t: Tracer, w: View, file: str) -> tuple[View, Unit]:
    """Constant matrices in panels, and the variant of kernels/`file`.c that reads them."""
    stored = _stored(t, w)
    packed = t.PackMatrix(w, domain="onnxops", panel=t.target.panel, stored=stored.name)
    return packed, Unit.of(file, WEIGHT=half_name(stored)) if stored in HALVES else Unit.of(file)


def pack_with_format(t: Tracer, w: View, stored: np.dtype | None = None) -> tuple[View, View]:
    """The same for a kernel that reads any format, and is told which."""
    attrs = dict(panel=panel_for(t, w.dtype), stored=(stored or _stored(t, w)).name, halves=int(t.target != PORTABLE))
    return t.PackNarrowly(w, domain="onnxops", outputs=2, **attrs)
