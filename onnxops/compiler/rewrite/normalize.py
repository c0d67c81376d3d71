"""Layer, RMS and instance norm, as exporters spell them, become `Normalize`. Scale and bias stay outside it."""

from __future__ import annotations

from ...parse import dtypes
from .pattern import Applied, Either, Match, Pattern, Rule


def _centered(mean: str) -> Pattern:
    return Applied("Sub", "x", Applied("ReduceMean", "x", name=mean))


def _padded_variance(deviation: Pattern) -> Pattern:
    square = Either(Applied("Pow", deviation, 2), Applied("Mul", deviation, deviation))
    return Applied("Add", Applied("ReduceMean", square, name="variance"), "epsilon")


def _root(of: Pattern) -> Pattern:
    return Either(Applied("Sqrt", of), Applied("Pow", of, 0.5))


def _inverse_root(of: Pattern) -> Pattern:
    return Either(Applied("Reciprocal", _root(of)), Applied("Div", 1, _root(of)), Applied("Pow", of, -0.5))


def _quotient(numerator: Pattern, deviation: Pattern) -> Pattern:
    variance = _padded_variance(deviation)
    return Either(Applied("Div", numerator, _root(variance)), Applied("Mul", _inverse_root(variance), numerator))


def _normalize(match: Match) -> str | None:
    axes, epsilon = match.reduced_axes("variance"), match.value(match["epsilon"])
    if not axes or any(match.reduced_axes(mean) != axes for mean in ("mean", "other mean") if mean in match):
        return None
    if epsilon is None or epsilon.size != 1 or not dtypes.is_float(epsilon.dtype):
        return None
    if match.number_rank > 1 and axes[-1] >= 0:  # an exponent of high rank would shift the axes
        return None
    result = match.emit(
        "Normalize",
        match["x"],
        domain="onnxops",
        axes=list(axes),
        epsilon=float(epsilon.item()),
        center=int("mean" in match),
    )
    rank = max(match.number_rank, epsilon.ndim)
    return match.emit("Expand", result, [1] * rank) if rank > 1 else result


def _normalize_scale_shift(match: Match) -> str | None:
    if match.shape(match["scale"]) is not None and not match.moderate(match["scale"]):
        return None
    result = _normalize(match)
    return result and match.emit("Add", match.emit("Mul", result, match["scale"]), match["bias"])


# TensorFlow writes x * factor + (bias - mean * factor).
_FACTOR = Applied("Mul", _inverse_root(_padded_variance(_centered("mean"))), "scale", name="factor")
_DISTRIBUTED = Applied("Add", Applied("Sub", "bias", Applied("Mul", _FACTOR, "mean")), Applied("Mul", "x", "factor"))

RULES = (
    Rule("layer norm", _quotient(_centered("mean"), _centered("other mean")), _normalize),
    Rule("layer norm", _DISTRIBUTED, _normalize_scale_shift),
    Rule("rms norm", _quotient("x", "x"), _normalize),
)
