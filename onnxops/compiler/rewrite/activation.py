"""GELU, Softmax and LogSoftmax, as exporters spell them out, become one op each. That is quicker, and more exact."""

from __future__ import annotations

import math
from functools import partial

from .pattern import Applied, Either, Match, Pattern, Rule, product

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)

_ERF = Applied("Erf", Either(Applied("Div", "x", math.sqrt(2)), product("x", math.sqrt(0.5))))

_CUBIC_TERM = Either(product(_CUBIC, Applied("Pow", "x", 3)), product(_CUBIC, "x", "x", "x"))
_SQUARE_TERM = Either(product(_CUBIC, Applied("Pow", "x", 2)), product(_CUBIC, "x", "x"))
_TANH = Applied(
    "Tanh",
    Either(product(_SLOPE, Applied("Add", "x", _CUBIC_TERM)), product(_SLOPE, "x", Applied("Add", 1, _SQUARE_TERM))),
)


def _gated_by(curve: Pattern) -> Pattern:
    gate = Applied("Add", curve, 1)
    return Either(
        product(gate, "x", 0.5),
        product(Applied("Div", gate, 2), "x"),
        product(gate, Applied("Div", "x", 2)),
        Applied("Div", product(gate, "x"), 2),
        product(Applied("Add", product(curve, 0.5), 0.5), "x"),
    )


def _gelu(approximate: str, match: Match) -> str:
    result = match.emit("Gelu", match["x"], approximate=approximate)
    return match.emit("Expand", result, [1] * match.number_rank) if match.number_rank else result


_SHIFTED = Applied("Sub", "x", Applied("ReduceMax", "x", name="peak"))
_WEIGHTS = Applied("Exp", _SHIFTED)
_SUM = Applied("ReduceSum", _WEIGHTS, name="sum")


def _one_op(op: str, match: Match) -> str | None:
    axes = match.reduced_axes("peak")
    return match.emit(op, match["x"], axis=axes[0]) if len(axes) == 1 and match.reduced_axes("sum") == axes else None


RULES = (
    Rule("softmax", Applied("Div", _WEIGHTS, _SUM), partial(_one_op, "Softmax")),
    Rule("softmax", Applied("Sub", _SHIFTED, Applied("Log", _SUM)), partial(_one_op, "LogSoftmax")),
    Rule("gelu", _gated_by(_ERF), partial(_gelu, "none")),
    Rule("gelu", _gated_by(_TANH), partial(_gelu, "tanh")),
)
