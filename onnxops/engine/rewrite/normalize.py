"""Layer, RMS and instance norm, as exporters spell them, become `Normalize`. Scale and bias stay outside it."""
from __future__ import annotations

from ...core import dtypes
from .pattern import Call, Either, Match, Pattern, Rule


def _centered(mean: str) -> Pattern:
    return Call("Sub", "x", Call("ReduceMean", "x", name=mean))


def _padded_variance(deviation: Pattern) -> Pattern:
    square = Either(Call("Pow", deviation, 2), Call("Mul", deviation, deviation))
    return Call("Add", Call("ReduceMean", square, name="variance"), "epsilon")


def _root(of: Pattern) -> Pattern:
    return Either(Call("Sqrt", of), Call("Pow", of, 0.5))


def _inverse_root(of: Pattern) -> Pattern:
    return Either(Call("Reciprocal", _root(of)), Call("Div", 1, _root(of)), Call("Pow", of, -0.5))


def _quotient(numerator: Pattern, deviation: Pattern) -> Pattern:
    variance = _padded_variance(deviation)
    return Either(Call("Div", numerator, _root(variance)), Call("Mul", _inverse_root(variance), numerator))


def _normalize(match: Match) -> str | None:
    axes, epsilon = match.reduced_axes("variance"), match.value(match["epsilon"])
    if not axes or any(match.reduced_axes(mean) != axes for mean in ("mean", "other mean") if mean in match):
        return None
    if epsilon is None or epsilon.size != 1 or not dtypes.is_float(epsilon.dtype):
        return None
    if match.number_rank > 1 and axes[-1] >= 0:  # an exponent of high rank would shift the axes
        return None
    result = match.emit("Normalize", match["x"], domain="onnxops", axes=list(axes), epsilon=float(epsilon.item()),
                        center=int("mean" in match))
    rank = max(match.number_rank, epsilon.ndim)
    return match.emit("Expand", result, [1] * rank) if rank > 1 else result


def _normalize_scale_shift(match: Match) -> str | None:
    if match.shape(match["scale"]) is not None and not match.moderate(match["scale"]):
        return None
    result = _normalize(match)
    return result and match.emit("Add", match.emit("Mul", result, match["scale"]), match["bias"])


# TensorFlow writes x * factor + (bias - mean * factor).
_FACTOR = Call("Mul", _inverse_root(_padded_variance(_centered("mean"))), "scale", name="factor")
_DISTRIBUTED = Call("Add", Call("Sub", "bias", Call("Mul", _FACTOR, "mean")), Call("Mul", "x", "factor"))

RULES = (
    Rule("layer norm", _quotient(_centered("mean"), _centered("other mean")), _normalize),
    Rule("layer norm", _DISTRIBUTED, _normalize_scale_shift),
    Rule("rms norm", _quotient("x", "x"), _normalize),
)
