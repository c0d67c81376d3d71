"""Classification losses."""

from __future__ import annotations

from ..parse import dtypes
from ..parse.graph import Value
from ..registry import op
from ..tensors.builder import Builder
from .lib.composite import cast, check_shape, in_range, like, widen
from .lib.primitives import dtype_of


@op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood(
    b: Builder,
    x: Value,
    target: Value,
    weight: Value = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction {reduction!r} is unknown")
    if x.ndim < 2 or dtype_of(target).kind not in "iu":
        raise ValueError("it needs scores of rank 2 or more, and a target of integers")
    batch, classes, *rest = x.shape
    check_shape("the target", target, [batch, *rest])
    check_shape("the weight", weight, [classes])
    target = cast(b, target, dtypes.INT64)
    ignored = None if ignore_index is None else b.Equal(target, ignore_index)

    def counted(values: Value) -> Value:
        """`values`, with 0 where the target is ignored. A product with 0 would make NaN of an infinity."""
        return values if ignored is None else b.Where(ignored, like(0, values), values)

    target = in_range(b, counted(target), classes, "class")
    chosen = widen(b, b.Squeeze(b.GatherElements(x, b.Unsqueeze(target, [1]), axis=1), [1]))
    weights = b.Expand(like(1, chosen), [batch, *rest]) if weight is None else widen(b, b.Gather(weight, target))
    loss = counted(b.Mul(b.Neg(chosen), weights))
    if reduction != "none":
        loss = b.ReduceSum(loss, keepdims=0)
    if reduction == "mean":
        loss = b.Div(loss, b.ReduceSum(counted(weights), keepdims=0))
    return cast(b, loss, dtype_of(x))


@op("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy(
    b: Builder,
    scores: Value,
    labels: Value,
    weight: Value = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    log_prob = b.LogSoftmax(widen(b, scores), axis=1)
    loss = negative_log_likelihood(b, log_prob, labels, weight, ignore_index=ignore_index, reduction=reduction)
    return cast(b, loss, dtype_of(scores)), cast(b, log_prob, dtype_of(scores))
