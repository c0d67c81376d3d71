"""Classification losses."""

from __future__ import annotations

from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import Attributes, op
from .cast import widen
from .lib.common import check_choice, check_shape, in_range, like
from .lib.primitives import dtype_of


class Loss(Attributes):
    ignore_index: int | None = None
    reduction: str = "mean"


@op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(b: Builder, x: Value, target: Value, weight: Value = None, *, attrs: Loss) -> Value:
    check_choice("reduction", attrs.reduction, ("none", "sum", "mean"))
    if x.ndim < 2 or dtype_of(target).kind not in "iu":
        raise ValueError("it needs scores of rank 2 or more, and a target of integers")
    batch, classes, *rest = x.shape
    check_shape("the target", target, [batch, *rest])
    check_shape("the weight", weight, [classes])
    target = b.cast(target, dtypes.INT64)
    ignored = None if attrs.ignore_index is None else b.Equal(target, attrs.ignore_index)

    def counted(values: Value) -> Value:
        """`values`, with 0 where the target is ignored. A product with 0 would make NaN of an infinity."""
        return values if ignored is None else b.Where(ignored, like(0, values), values)

    target = in_range(b, counted(target), classes, "class")
    chosen = widen(b.Squeeze(b.GatherElements(x, b.Unsqueeze(target, [1]), axis=1), [1]))
    weights = b.Expand(like(1, chosen), [batch, *rest]) if weight is None else widen(b.Gather(weight, target))
    loss = counted(b.Mul(b.Neg(chosen), weights))
    if attrs.reduction != "none":
        loss = b.ReduceSum(loss, keepdims=0)
    if attrs.reduction == "mean":
        loss = b.Div(loss, b.ReduceSum(counted(weights), keepdims=0))
    return b.cast(loss, dtype_of(x))


@op("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    b: Builder, scores: Value, labels: Value, weight: Value = None, *, attrs: Loss
) -> tuple[Value, Value]:
    log_prob = b.LogSoftmax(widen(scores), axis=1)
    loss = negative_log_likelihood(b, log_prob, labels, weight, attrs=attrs)
    return b.cast(loss, dtype_of(scores)), b.cast(log_prob, dtype_of(scores))
