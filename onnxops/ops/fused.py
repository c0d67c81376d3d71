"""The ops that rewrites introduce, in plain form: the oracle for their kernels, and their form on other devices."""
from __future__ import annotations

from tinygrad import Tensor

from ..registry import op
from .common import axes_of, in_float32


@op("Normalize", domain="onnxops")
@in_float32
def normalize(x: Tensor, *, axes: list[int], epsilon: float, center: int) -> Tensor:
    """x, less its mean if `center`, over the root of its mean square plus `epsilon`."""
    over = axes_of(axes, x.ndim)
    if center:
        x = x - x.mean(over, keepdim=True)
    return x / ((x * x).mean(over, keepdim=True) + epsilon).sqrt()
