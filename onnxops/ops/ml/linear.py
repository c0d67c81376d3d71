"""The linear and support-vector models of ai.onnx.ml."""

from __future__ import annotations

import itertools

import numpy as np

from ... import tiny
from ...core.graph import Value
from ...core.registry import Context, both, host_op
from ..lib.common import cast
from ..lib.either import beside, filled
from ..lib.memo import once
from .scores import ML, as_rows, class_labels, for_two_classes, labelled, transformed

Floats = list[float] | None


def _arrays(ctx: Context, *lists: Floats) -> list[np.ndarray]:
    return once(ctx.node, lambda: [np.array(values or [], np.float32) for values in lists])


def _affine(x: Value, coefficients: np.ndarray, intercepts: np.ndarray, count: int) -> Value:
    x = cast(as_rows(x), np.float32)
    if coefficients.size != count * x.shape[1] or intercepts.size not in (0, count):
        raise ValueError(
            f"{coefficients.size} coefficients and {intercepts.size} intercepts do not fit "
            f"{x.shape[1]} features and {count} outputs"
        )
    y = x @ beside(x, coefficients.reshape(count, x.shape[1]).T)
    return y + beside(x, intercepts) if intercepts.size else y


@both("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats = None,
    intercepts: Floats = None,
    targets: int = 1,
    post_transform: str = "NONE",
    ctx: Context,
) -> Value:
    weights, biases = _arrays(ctx, coefficients, intercepts)
    return transformed(_affine(x, weights, biases, targets), post_transform)


@both("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: list[float],
    intercepts: Floats = None,
    multi_class: int = 0,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: str = "NONE",
    ctx: Context,
) -> tuple[Value, Value]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    weights, biases = _arrays(ctx, coefficients, intercepts)
    count = biases.size or weights.size // max(as_rows(x).shape[1], 1)
    if count != len(labels) and (count, len(labels)) != (1, 2):
        raise ValueError(f"{count} scores do not fit {len(labels)} labels")
    scores = _affine(x, weights, biases, count)
    if not scores.shape[0]:
        return labels[:0], filled(scores, (0, len(labels)))
    winners = scores[:, 0] > 0 if count == 1 else scores.argmax(1)
    scores = for_two_classes(scores, post_transform, 1) if count < len(labels) else transformed(scores, post_transform)
    if len(labels) == 1:
        labels = np.array(["0", "1"] if classlabels_strings else [0, 1], labels.dtype)
    return labelled(labels, tiny.to_numpy(winners) if classlabels_strings else winners), scores


def _kernel(x: np.ndarray, vectors: np.ndarray, count: int, kind: str, params: Floats) -> np.ndarray:
    """The kernel of each row with each of `count` support vectors."""
    gamma, offset, degree = params or (0.0, 0.0, 0.0)
    if vectors.size != count * x.shape[1]:
        raise ValueError(f"{count} support vectors of {x.shape[1]} features do not have {vectors.size} values")
    x, vectors = x.astype(np.float32).astype(np.float64), vectors.reshape(count, x.shape[1]).astype(np.float64)
    dots = x @ vectors.T
    match kind:
        case "LINEAR":
            return dots
        case "POLY":
            return (gamma * dots + offset) ** degree
        case "SIGMOID":
            return np.tanh(gamma * dots + offset)
        case "RBF":
            return np.exp(-gamma * ((x * x).sum(1, keepdims=True) - 2 * dots + (vectors * vectors).sum(1)))
    raise ValueError(f"kernel_type '{kind}' is unknown")


@host_op("SVMRegressor", domain=ML)
def svm_regressor(
    x: np.ndarray,
    *,
    coefficients: list[float],
    rho: list[float],
    support_vectors: Floats = None,
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = None,
    one_class: int = 0,
    post_transform: str = "NONE",
    ctx: Context,
) -> np.ndarray:
    weights, vectors = _arrays(ctx, coefficients, support_vectors)
    rows = _kernel(as_rows(x), vectors, n_supports, kernel_type, kernel_params) if n_supports else as_rows(x)
    if weights.size != rows.shape[1]:
        raise ValueError(f"it needs {rows.shape[1]} coefficients, and has {weights.size}")
    y = rows @ weights[:, None] + rho[0]
    return (np.where(y > 0, 1, -1) if one_class else transformed(y, post_transform)).astype(np.float32)


@host_op("SVMClassifier", domain=ML)
def svm_classifier(
    x: np.ndarray,
    *,
    coefficients: list[float],
    rho: list[float],
    support_vectors: Floats = None,
    vectors_per_class: list[int] | None = None,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = None,
    prob_a: Floats = None,
    prob_b: Floats = None,
    classlabels_ints: list[int] | None = None,
    classlabels_strings: list[str] | None = None,
    post_transform: str = "NONE",
    ctx: Context,
) -> tuple[np.ndarray, np.ndarray]:
    labels = class_labels(classlabels_ints, classlabels_strings)
    weights, vectors = _arrays(ctx, coefficients, support_vectors)
    if not vectors_per_class or not any(vectors_per_class):
        scores = _affine(x, weights, np.full(len(labels), rho[0], np.float32), len(labels))
        return labels[scores.argmax(1)], transformed(scores, post_transform)
    pairs, count = list(itertools.combinations(range(len(labels)), 2)), sum(vectors_per_class)
    if len(vectors_per_class) != len(labels) or len(rho) != len(pairs) or weights.size != (len(labels) - 1) * count:
        raise ValueError(f"vectors_per_class, rho and coefficients do not fit {len(labels)} classes")
    kernels, weights = _kernel(as_rows(x), vectors, count, kernel_type, kernel_params), weights.reshape(-1, count)
    # For each class, what its own vectors say in its duel with each of the others.
    says = [
        kernels[:, start:end] @ weights[:, start:end].T
        for start, end in itertools.pairwise(itertools.accumulate(vectors_per_class, initial=0))
    ]
    scores = np.stack([says[i][:, j - 1] + says[j][:, i] for i, j in pairs], 1) + rho
    first, second = np.eye(len(labels))[np.transpose(pairs)]
    winners = ((scores > 0) @ first + ~(scores > 0) @ second).argmax(1)
    if prob_a and prob_b:
        scores = transformed(_couple(1 / (1 + np.exp(scores * prob_a + prob_b)), len(labels)), post_transform)
    elif len(labels) == 2:
        scores = for_two_classes(scores, post_transform, 0 if post_transform == "NONE" else 1)
    else:
        scores = transformed(scores, post_transform)
    return labels[winners], scores.astype(np.float32)


def _couple(duels: np.ndarray, classes: int) -> np.ndarray:
    """Class probabilities from pairwise ones: the second method of Wu, Lin and Weng, stopped where libsvm stops."""
    wins = np.zeros((len(duels), classes, classes))
    first, second = np.triu_indices(classes, 1)
    wins[:, first, second] = duels.clip(1e-7, 1 - 1e-7)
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
