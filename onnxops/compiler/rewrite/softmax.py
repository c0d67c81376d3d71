"""Softmax and LogSoftmax, spelled out with a maximum and a sum, become one op. That is quicker, and more exact."""

from __future__ import annotations

from functools import partial

from .pattern import Applied, Match, Rule

_SHIFTED = Applied("Sub", "x", Applied("ReduceMax", "x", name="peak"))
_WEIGHTS = Applied("Exp", _SHIFTED)
_SUM = Applied("ReduceSum", _WEIGHTS, name="sum")


def _one_op(op: str, match: Match) -> str | None:
    axes = match.reduced_axes("peak")
    return match.emit(op, match["x"], axis=axes[0]) if len(axes) == 1 and match.reduced_axes("sum") == axes else None


RULES = (
    Rule("softmax", Applied("Div", _WEIGHTS, _SUM), partial(_one_op, "Softmax")),
    Rule("softmax", Applied("Sub", _SHIFTED, Applied("Log", _SUM)), partial(_one_op, "LogSoftmax")),
)
