"""GELU, as exporters spell it, becomes the standard `Gelu`."""
from __future__ import annotations

import math
from functools import partial

from .pattern import Call, Either, Match, Pattern, Rule, product

_CUBIC, _SLOPE = 0.044715, math.sqrt(2 / math.pi)

_ERF = Call("Erf", Either(Call("Div", "x", math.sqrt(2)), product("x", math.sqrt(0.5))))

_CUBIC_TERM = Either(product(_CUBIC, Call("Pow", "x", 3)), product(_CUBIC, "x", "x", "x"))
_SQUARE_TERM = Either(product(_CUBIC, Call("Pow", "x", 2)), product(_CUBIC, "x", "x"))
_TANH = Call("Tanh", Either(product(_SLOPE, Call("Add", "x", _CUBIC_TERM)),
                            product(_SLOPE, "x", Call("Add", 1, _SQUARE_TERM))))


def _gated_by(curve: Pattern) -> Pattern:
    gate = Call("Add", curve, 1)
    return Either(product(gate, "x", 0.5), product(Call("Div", gate, 2), "x"), product(gate, Call("Div", "x", 2)),
                  Call("Div", product(gate, "x"), 2), product(Call("Add", product(curve, 0.5), 0.5), "x"))


def _gelu(approximate: str, match: Match) -> str:
    result = match.emit("Gelu", match["x"], approximate=approximate)
    return match.emit("Expand", result, [1] * match.number_rank) if match.number_rank else result


RULES = (Rule("gelu", _gated_by(_ERF), partial(_gelu, "none")), Rule("gelu", _gated_by(_TANH), partial(_gelu, "tanh")))
