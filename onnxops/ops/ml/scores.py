"""What the models of ai.onnx.ml share: rows of features in, and labels and transformed scores out.

The spec says little on these, so converters write for onnxruntime's reading of it, and so do we.
"""

from __future__ import annotations

import math

import numpy as np
from tinygrad import Tensor

from ...core.graph import Value
from ..lib.common import cast
from ..lib.either import beside, take
from ..lib.primitives import where

ML = "ai.onnx.ml"
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Value) -> Value:
    if x.ndim not in (1, 2):
        raise ValueError("the input must have rank 1 or 2")
    return x if x.ndim == 2 else x.reshape((1, x.shape[0]))


def elementwise(name: str, x: Value) -> Value:
    return getattr(x, name)() if isinstance(x, Tensor) else getattr(np, name)(x)


def each_row(name: str, x: Value) -> Value:
    """The sum or max of each row, as a column."""
    return getattr(x, name)(1).reshape((x.shape[0], 1))


def transformed(scores: Value, transform: str) -> Value:
    """Applies `post_transform`. A lone score is changed only by PROBIT."""
    if transform not in TRANSFORMS:
        raise ValueError(f"post_transform '{transform}' is unknown")
    if transform == "PROBIT":
        return _probit(scores)
    if transform == "NONE" or scores.shape[1] < 2 or not scores.shape[0]:
        return scores
    if transform == "LOGISTIC":
        return scores.sigmoid() if isinstance(scores, Tensor) else 1 / (1 + np.exp(-scores))
    powers = elementwise("exp", scores - each_row("max", scores))
    if transform == "SOFTMAX_ZERO":
        powers = where(elementwise("abs", scores) > 1e-7, powers, 0)
    return powers / each_row("sum", powers)


def _probit(p: Value) -> Value:
    """Winitzki's approximation, good to 2e-3, as in onnxruntime and ONNX's reference alike."""
    x = 2 * p - 1
    log = elementwise("log", (1 - x) * (1 + x))
    middle = 2 / (math.pi * 0.147) + log / 2
    size = elementwise("sqrt", 2 * (elementwise("sqrt", middle * middle - log / 0.147) - middle))
    return where(x < 0, -size, size)


def for_two_classes(score: Value, transform: str, total: int) -> Value:
    """Two columns from a binary classifier's one. Unless LOGISTIC makes them probabilities, they sum to `total`."""
    first = beside(score, [True, False])
    if transform == "LOGISTIC":
        return transformed(where(first, -score, score), transform)
    score = transformed(score, transform)
    return where(first, total - score, score)


def class_labels(ints: list[int] | None, strings: list[str] | None) -> np.ndarray:
    if bool(ints) == bool(strings):
        raise ValueError("it needs class labels, either integers or strings")
    return np.array(strings, object) if strings else np.array(ints, np.int64)


def labelled(labels: np.ndarray, winners: Value) -> Value:
    """The label of each winning class. Strings stay on the host, so for them `winners` must be an array."""
    return take(beside(winners, labels), cast(winners, np.int64))
