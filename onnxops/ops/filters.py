"""Tests of constant weights, which tell the compiler whether it may round their products differently.

A hand-made filter, such as a box or Sobel's, gives exact results, and a Cast or a comparison may rely on that. So such
weights get no shortcut that rounds, like Winograd's method or a folded scale.
"""

from __future__ import annotations

import numpy as np

from ..registry import host_op

MOST_BITS = 12  # of a filter's weights, in fixed point. Trained ones need more even in bfloat16, as their sizes vary.
_SMALLEST = 2.0**-24  # a filter with no larger weight has died in training
_SAMPLE = 64  # weights of each filter, which are enough to tell most trained ones


@host_op("Moderate", domain="onnxops")
def moderate(*arrays: np.ndarray) -> np.ndarray:
    """Whether every element is finite, and so small that products of several are too."""
    return np.array(all(abs(float(bound)) < 2**20 for x in arrays if x.size for bound in (x.min(), x.max())))


@host_op("HasExactFilter", domain="onnxops")
def has_exact_filter(w: np.ndarray) -> np.ndarray:
    """Whether a filter, along the first axis, has whole numbers, numbers of few bits, or numbers of one size; or reads
    just one of many channels, and so gives 0 wherever that is 0."""
    filters = w.reshape(len(w), -1) if w.size else np.zeros((0, 1))
    suspects = filters[_is_simple(filters[:, :_SAMPLE])]
    suspects = suspects[np.abs(suspects).max(1) > _SMALLEST]
    selective = w.ndim > 2 and w.shape[1] >= 16 and np.any(_channels_read(w) == 1)
    return np.array(selective or _is_simple(suspects).any())


def _is_simple(filters: np.ndarray) -> np.ndarray:
    sizes = np.abs(filters.astype(np.float64))
    largest = sizes.max(1, keepdims=True)
    fixed_point = np.ldexp(sizes, np.maximum(MOST_BITS - np.frexp(largest)[1], 0))
    return (fixed_point == np.rint(fixed_point)).all(1) | ((sizes == largest) | (sizes == 0)).all(1)


def _channels_read(w: np.ndarray) -> np.ndarray:
    """By each filter that ignores one of the first two."""
    sparse = w[np.count_nonzero(w[:, :2].any(tuple(range(2, w.ndim))), axis=1) < 2]
    return sparse.any(tuple(range(2, w.ndim))).sum(1)
