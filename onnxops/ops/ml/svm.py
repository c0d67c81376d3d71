"""The support-vector models of ai.onnx.ml. Kernels are in float64, since a distance from dot products cancels."""

from __future__ import annotations

import functools
import itertools

import numpy as np

from ...parse.dtypes import FLOAT32, FLOAT64
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.objects import class_labels
from ...registry import Attributes, Context, host_op, op
from ..activation import sigmoid
from ..lib.elementwise import at_least, at_most
from ..lib.primitives import beside, cast
from ..math import exp, tanh
from .features import Floats
from .linear import affine, arrays
from .scores import ML, as_rows, best_label, for_two_classes, transformed

_BLOCK, _MOST_BLOCKS = 512, 32  # of support vectors: the rows' kernels are held for only one block at a time
_LARGEST = float(np.finfo(FLOAT32).max)


class Machine(Attributes):
    """The attributes that SVMRegressor and SVMClassifier share."""

    coefficients: list[float]
    rho: list[float]
    support_vectors: Floats = None
    kernel_type: str = "LINEAR"
    kernel_params: Floats = None
    post_transform: str = "NONE"


def _rows(x: Value, vectors: np.ndarray, count: int) -> tuple[Value, np.ndarray]:
    """The input and the support vectors, as matrices."""
    x = as_rows(x)
    if vectors.size != count * x.shape[1]:
        raise ValueError(f"{count} support vectors of {x.shape[1]} features do not have {vectors.size} values")
    return cast(cast(x, FLOAT32), FLOAT64), vectors.reshape(count, int(x.shape[1])).astype(FLOAT64)


def _weighed(b: Builder, x: Value, vectors: np.ndarray, weights: np.ndarray, attrs: Machine) -> Value:
    """For each row of `x`, the sum of the support vectors' `weights`, each times the vector's kernel with that row."""
    if attrs.kernel_type == "RBF":  # an infinite feature would make a distance of inf - inf
        x = at_most(at_least(x, -_LARGEST), _LARGEST)
    size = max(_BLOCK, len(vectors) // _MOST_BLOCKS)
    blocks = [slice(start, start + size) for start in range(0, len(vectors) or 1, size)]
    return functools.reduce(b.Add, (b.MatMul(_kernel(b, x, vectors[at], attrs), weights[at]) for at in blocks))


def _kernel(b: Builder, x: Value, vectors: np.ndarray, attrs: Machine) -> Value:
    """The kernel of each row with each support vector."""
    gamma, offset, degree = attrs.kernel_params or (0.0, 0.0, 0.0)
    dots = b.MatMul(x, vectors.T)
    match attrs.kernel_type:
        case "LINEAR":
            return dots
        case "POLY":
            return b.Pow(gamma * dots + offset, np.float64(degree))
        case "SIGMOID":
            return tanh(gamma * dots + offset)
        case "RBF":
            return exp(-gamma * (b.ReduceSumSquare(x, [1]) - 2 * dots + beside(x, (vectors * vectors).sum(1))))
    raise ValueError(f"kernel_type '{attrs.kernel_type}' is unknown")


@op("SVMRegressor", domain=ML)
def svm_regressor(
    b: Builder, x: Value, *, attrs: Machine, n_supports: int = 0, one_class: int = 0, ctx: Context
) -> Value:
    weights, vectors = arrays(ctx, attrs.coefficients, attrs.support_vectors)
    if weights.size != (count := n_supports or as_rows(x).shape[1]):
        raise ValueError(f"it needs {count} coefficients, and has {weights.size}")
    column = weights[:, None].astype(FLOAT64)
    if n_supports:
        y = _weighed(b, *_rows(x, vectors, n_supports), column, attrs) + attrs.rho[0]
    else:
        y = b.MatMul(cast(as_rows(x), FLOAT64), column) + attrs.rho[0]
    return cast(y > 0, FLOAT32) * 2 - 1 if one_class else cast(transformed(b, y, attrs.post_transform), FLOAT32)


@op("SVMClassifier", domain=ML)
def svm_classifier(
    b: Builder,
    x: Value,
    *,
    attrs: Machine,
    vectors_per_class: list[int] | None = None,
    prob_a: Floats = None,
    prob_b: Floats = None,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    ctx: Context,
) -> tuple[Value, Value]:
    labels, rho, post_transform = class_labels(classlabels_ints, classlabels_strings), attrs.rho, attrs.post_transform
    (weights, vectors), classes = arrays(ctx, attrs.coefficients, attrs.support_vectors), len(labels)
    if not vectors_per_class or not any(vectors_per_class):
        scores = affine(b, x, weights, np.full(classes, rho[0], FLOAT32), classes)
        return best_label(b, labels, scores), transformed(b, scores, post_transform)
    (first, second), count = np.triu_indices(classes, 1), sum(vectors_per_class)
    fit = len(vectors_per_class) == classes and len(rho) == len(first) and weights.size == (classes - 1) * count
    if not fit or min(vectors_per_class) < 0 or classes < 2:
        raise ValueError(f"vectors_per_class, rho and coefficients do not fit {classes} classes")
    (x, vectors), weights = _rows(x, vectors, count), weights.reshape(-1, count).T.astype(FLOAT64)

    # For each class, what its own vectors say in its duel with each of the others.
    parts = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0)))
    says = b.Concat(*(_weighed(b, x, vectors[own], weights[own], attrs) for own in parts), axis=1)
    sides = (first * (classes - 1) + second - 1, second * (classes - 1) + first)
    scores = b.Add(b.Add(*(b.Gather(says, side, axis=1) for side in sides)), np.array(rho))

    one_hot = np.eye(classes, dtype=FLOAT32)
    votes = b.Add(b.MatMul(cast(scores > 0, FLOAT32), one_hot[first] - one_hot[second]), one_hot[second].sum(0))
    if prob_a and prob_b:
        duels = sigmoid(-(scores * beside(scores, prob_a) + beside(scores, prob_b)))
        duels = at_most(at_least(duels, 1e-7), 1 - 1e-7)
        scores = transformed(b, b.Couple(duels, domain="onnxops", classes=classes), post_transform)
    elif classes == 2:
        scores = for_two_classes(b, scores, post_transform, 0 if post_transform == "NONE" else 1)
    else:
        scores = transformed(b, scores, post_transform)
    return best_label(b, labels, votes), cast(scores, FLOAT32)


@host_op("Couple", domain="onnxops")
def couple(duels: np.ndarray, *, classes: int) -> np.ndarray:
    """Class probabilities from pairwise ones: the second method of Wu, Lin and Weng, stopped where libsvm stops."""
    wins = np.zeros((len(duels), classes, classes))
    first, second = np.triu_indices(classes, 1)
    wins[:, first, second] = duels
    wins[:, second, first] = 1 - wins[:, first, second]
    q = np.eye(classes) * (wins * wins).sum(1)[:, None] - wins * wins.transpose(0, 2, 1)
    p = np.full((len(duels), classes), 1 / classes)

    def excess() -> np.ndarray:
        slope = np.einsum("nij,nj->ni", q, p)
        return slope - (p * slope).sum(1, keepdims=True)

    for _ in range(100):
        unsettled = np.abs(excess()).max(1) >= 0.005 / classes
        if not unsettled.any():
            break
        for at in range(classes):
            p[:, at] -= unsettled * excess()[:, at] / q[:, at, at]
            p /= p.sum(1, keepdims=True)
    return p
