"""What the models of ai.onnx.ml share: rows of features in, and labels and transformed scores out.

The spec says little on these, so converters write for onnxruntime's reading of it, and so do we.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ...parse.graph import Value
from ...primitives.builder import Builder
from ..activation import sigmoid
from ..lib.common import check_choice
from ..lib.elementwise import where
from ..lib.primitives import beside, cast
from ..math import absolute, exp, log, quotient, sqrt

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Value) -> Value:
    if x.ndim not in (1, 2):
        raise ValueError("the input must have rank 1 or 2")
    return x if x.ndim == 2 else x.reshape((1, x.shape[0]))


def transformed(b: Builder, scores: Value, transform: str) -> Value:
    """Applies `post_transform`. A lone score is changed only by PROBIT."""
    check_choice("post_transform", transform, TRANSFORMS)
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] < 2:
        return scores
    if transform == "LOGISTIC":
        return sigmoid(scores)
    if transform == "SOFTMAX":
        return b.Softmax(scores, axis=1)
    powers = where(absolute(scores) > 1e-7, exp(scores - b.ReduceMax(scores, [1])), 0)
    return quotient(powers, b.ReduceSum(powers, [1]))


def _probit(p: Value) -> Value:
    """Winitzki's approximation, good to 2e-3, as in onnxruntime and ONNX's reference alike."""
    x = 2 * p - 1
    logarithm = log((1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    size = sqrt(2 * (sqrt(middle * middle - logarithm / 0.147) - middle))
    return where(x < 0, -size, size)


def for_two_classes(b: Builder, score: Value, transform: str, total: int) -> Value:
    """Two columns from a binary classifier's one. Unless LOGISTIC makes them probabilities, they sum to `total`."""
    first = beside(score, [True, False])
    if transform == "LOGISTIC":
        return sigmoid(where(first, -score, score))
    score = transformed(b, score, transform)
    return where(first, total - score, score)


def best_label(b: Builder, labels: Sequence[int | str], scores: Value) -> Value:
    """The label of each row's first highest score."""
    return _labelled(b, labels, b.ArgMax(scores, axis=1, keepdims=0))


def second_label_if(b: Builder, labels: Sequence[int | str], chosen: Value) -> Value:
    """`chosen` is a column of truth values."""
    return _labelled(b, labels, cast(chosen, np.int64).reshape(chosen.shape[:1]))


def _labelled(b: Builder, labels: Sequence[int | str], winners: Value) -> Value:
    return b.Gather(np.array(labels, object if isinstance(labels[0], str) else np.int64), winners)
