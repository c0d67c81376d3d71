"""The experimental ops that ONNX dropped at opset 10. Models converted from Core ML and Caffe2 hold them."""

from __future__ import annotations

from collections.abc import Sequence

from ..consts import Const
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import op
from .cast import widen
from .lib.common import check_shape, like
from .lib.primitives import dtype_of


@op("Affine")
def affine(b: Builder, x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    wide = widen(x)
    return b.cast(b.Add(b.Mul(wide, like(alpha, wide)), like(beta, wide)), dtype_of(x))


@op("Scale")
def scaled(b: Builder, x: Value, *, scale: float = 1.0) -> Value:
    wide = widen(x)
    return b.cast(b.Mul(wide, like(scale, wide)), dtype_of(x))


@op("ScaledTanh")
def scaled_tanh(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.cast(scaled(b, b.Tanh(scaled(b, widen(x), scale=beta)), scale=alpha), dtype_of(x))


@op("ParametricSoftplus")
def parametric_softplus(b: Builder, x: Value, *, alpha: float, beta: float) -> Value:
    return b.cast(scaled(b, b.Softplus(scaled(b, widen(x), scale=beta)), scale=alpha), dtype_of(x))


@op("ImageScaler")
def image_scaler(b: Builder, x: Value, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Value:
    check_shape("the image", x, [None, len(bias) or None, None, None])
    y = scaled(b, widen(x), scale=scale)
    return b.cast(b.Add(y, like(bias, y).reshape((-1, 1, 1))) if bias else y, dtype_of(x))


@op("Crop")
def crop(b: Builder, x: Value, *, border: Sequence[int], scale: Sequence[int] = ()) -> Value:
    """`border` is left, top, right and bottom. A `scale` of height and width takes the place of the last two."""
    check_shape("the image", x, [None] * 4)
    if len(border) != 4 or len(scale) not in (0, 2):
        raise ValueError("border needs 4 entries, and scale 2 or none")
    (left, top, right, bottom), (height, width) = border, x.shape[2:]
    starts, ends = [top, left], [top + scale[0], left + scale[1]] if scale else [height - bottom, width - right]
    if not all(0 <= start <= end <= size for start, end, size in zip(starts, ends, (height, width))):
        raise ValueError(f"the crop from {starts} to {ends} does not lie within the image")
    return b.Slice(x, starts, ends, [2, 3])


@op("DynamicSlice")
def dynamic_slice(
    b: Builder, x: Value, starts: Const[list[int]], ends: Const[list[int]], axes: Const[list[int] | None] = None
) -> Value:
    return b.Slice(x, starts, ends, axes)
