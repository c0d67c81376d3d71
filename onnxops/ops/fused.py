"""Ops of our own domain, which rewrites introduce and the norms are written with."""

from __future__ import annotations

import numpy as np

from ..parse.graph import Value
from ..registry import host_op, op
from ..tensors.builder import Builder
from .lib.common import in_float32
from .lib.composite import like


@op("Normalize", domain="onnxops")
@in_float32
def normalize(b: Builder, x: Value, *, axes: list[int], epsilon: float, center: int) -> Value:
    """x, less its mean if `center`, over the root of its mean square plus `epsilon`."""
    x = b.Sub(x, b.ReduceMean(x, axes)) if center else x
    return b.Div(x, deviation(b, x, axes, epsilon))


def deviation(b: Builder, centered: Value, axes: list[int], epsilon: float) -> Value:
    """The root of the mean square plus `epsilon`. Centre first: E[x^2] - E[x]^2 cancels when the mean is large."""
    return b.Sqrt(b.Add(b.ReduceMean(b.Mul(centered, centered), axes), like(epsilon, centered)))


@host_op("Moderate", domain="onnxops")
def moderate(*arrays: np.ndarray) -> np.ndarray:
    """Whether every element is finite, and so small that products of several are too."""
    return np.array(all(abs(float(bound)) < 2**20 for x in arrays if x.size for bound in (x.min(), x.max())))
