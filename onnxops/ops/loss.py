"""Classification losses."""
from __future__ import annotations

from tinygrad import Tensor

from ..registry import op
from .common import in_float32
from .either import as_int64, check_range, take, take_along
from .patches import shape_of
from .reduce import total
from .special import log1p


@op("NegativeLogLikelihoodLoss", since=12)
@in_float32
def negative_log_likelihood(x: Tensor, target: Tensor, weight: Tensor | None = None, *, ignore_index: int | None = None,
                            reduction: str = "mean") -> Tensor:
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction {reduction!r} is unknown")
    batch, classes, *rest = shape_of(x)
    if target.shape != (batch, *rest) or weight is not None and weight.shape != (classes,):
        raise ValueError(f"it needs a target of shape {(batch, *rest)}, and a weight for each of {classes} classes")
    target = as_int64(target)
    counted = target.const_like(1).bool() if ignore_index is None else target != ignore_index
    target = counted.where(target, 0)
    check_range(target, 0, classes - 1, "class")
    weights = counted.cast(x.dtype) if weight is None else counted.where(take(weight, target), 0)
    losses = counted.where(-take_along(x, target.unsqueeze(1), 1).squeeze(1) * weights, 0)
    if reduction == "none":
        return losses
    loss, share = (total(values.flatten(), (0,)).reshape(()) for values in (losses, weights))
    return loss if reduction == "sum" else loss / share


@op("SoftmaxCrossEntropyLoss", since=12)
@in_float32
def softmax_cross_entropy(scores: Tensor, labels: Tensor, weight: Tensor | None = None, *,
                          ignore_index: int | None = None, reduction: str = "mean") -> tuple[Tensor, Tensor]:
    shifted = (scores - scores.max(1, keepdim=True).detach()).contiguous()
    # The peak's own 1 is left out of the sum, where it would swallow a small loss. Its 0 there keeps the gradient.
    others = total((shifted == 0).where(shifted, shifted.exp()), (1,)) + ((shifted == 0).sum(1, keepdim=True) - 1)
    log_prob = shifted - log1p(others)
    return negative_log_likelihood(log_prob, labels, weight, ignore_index=ignore_index, reduction=reduction), log_prob
