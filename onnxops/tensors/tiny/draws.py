"""Random numbers that differ in each replay of a TinyJit. A `Tensor.rand` first met in a capture repeats itself."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from tinygrad import Tensor

from .tensors import to_tensor


def replayable_draws(generator: np.random.Generator, shape: Sequence[int], normal: bool, device: str) -> Tensor:
    """Standard normal draws, or uniform ones in [0, 1), in float32."""

    def uniform() -> Tensor:
        key = to_tensor(generator.integers(2**63, size=1, dtype=np.uint64), device)
        key.assign(key + 1).realize()
        counts = Tensor.arange(math.prod(shape), dtype="uint64")
        return ((counts.threefry(key.expand(counts.shape)) >> 40).float() * 2.0**-24).reshape(tuple(shape))

    if not normal:
        return uniform()
    return (-2 * (1 - uniform()).log()).sqrt() * (2 * math.pi * uniform()).sin()  # Box and Muller's transform
