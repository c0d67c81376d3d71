"""The ops that rewrites introduce, in plain form: the oracle for their kernels, and their form on other devices."""
from __future__ import annotations

import numpy as np
from tinygrad import Tensor

from ..core.registry import host_op, op
from .lib.common import axis_of, in_float32


@op("Normalize", domain="onnxops")
@in_float32
def normalize(x: Tensor, *, axes: list[int], epsilon: float, center: int) -> Tensor:
    """x, less its mean if `center`, over the root of its mean square plus `epsilon`."""
    over = sorted({axis_of(axis, x.ndim) for axis in axes})
    if center:
        x = x - x.mean(over, keepdim=True)
    return x / ((x * x).mean(over, keepdim=True) + epsilon).sqrt()


@host_op("Moderate", domain="onnxops")
def moderate(*arrays: np.ndarray) -> np.ndarray:
    """Whether every element is finite, and so small that products of several are too."""
    return np.array(all(abs(float(bound)) < 2**20 for x in arrays if x.size for bound in (x.min(), x.max())))
