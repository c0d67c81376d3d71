"""The linear models of ai.onnx.ml."""

from __future__ import annotations

import numpy as np

from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.objects import class_labels
from ...registry import Context, op
from ..lib.common import once
from ..lib.primitives import cast
from .features import Floats
from .scores import ML, as_rows, best_label, for_two_classes, second_label_if, transformed


def arrays(ctx: Context, *lists: Floats) -> list[np.ndarray]:
    return once(ctx.node, lambda: [np.array(values or [], np.float32) for values in lists])


def affine(b: Builder, x: Value, coefficients: np.ndarray, intercepts: np.ndarray, count: int) -> Value:
    x = cast(as_rows(x), np.float32)
    if coefficients.size != count * x.shape[1] or intercepts.size not in (0, count):
        raise ValueError(
            f"{coefficients.size} coefficients and {intercepts.size} intercepts do not fit "
            f"{x.shape[1]} features and {count} outputs"
        )
    y = b.MatMul(x, coefficients.reshape(count, int(x.shape[1])).T)
    return b.Add(y, intercepts) if intercepts.size else y


@op("LinearRegressor", domain=ML)
def linear_regressor(
    b: Builder,
    x: Value,
    *,
    coefficients: Floats = None,
    intercepts: Floats = None,
    targets: int = 1,
    post_transform: str = "NONE",
    ctx: Context,
) -> Value:
    weights, biases = arrays(ctx, coefficients, intercepts)
    return transformed(b, affine(b, x, weights, biases, targets), post_transform)


@op("LinearClassifier", domain=ML)
def linear_classifier(
    b: Builder,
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
    weights, biases = arrays(ctx, coefficients, intercepts)
    count = biases.size or weights.size // max(int(as_rows(x).shape[1]), 1)
    if count != len(labels) and (count, len(labels)) != (1, 2):
        raise ValueError(f"{count} scores do not fit {len(labels)} labels")
    scores = affine(b, x, weights, biases, count)
    if count > 1:
        return best_label(b, labels, scores), transformed(b, scores, post_transform)
    if len(labels) == 2:
        return second_label_if(b, labels, scores > 0), for_two_classes(b, scores, post_transform, 1)
    labels = ["0", "1"] if classlabels_strings else [0, 1]
    return second_label_if(b, labels, scores > 0), transformed(b, scores, post_transform)
