"""Shape arithmetic under torch.compile and torch.export, where a size may be a symbol.

Whatever is not handled here turns a symbol into its present value. That is always right: torch adds a guard.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence

import numpy as np
import torch

from ..compiler.trace.integers import PREDICATES, PRIMITIVES
from ..consts import Const
from ..frameworks.walk import FrameworkWalk
from ..ops import generate
from ..parse.dtypes import INT64, code_of
from ..parse.graph import Node, Value
from .forms import FORMS

_MOVES = ("Concat", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
_ARITHMETIC = {
    **PRIMITIVES,
    "Div": PRIMITIVES["Quotient"],
    "Max": torch.sym_max,
    "Min": torch.sym_min,
    "Mod": operator.mod,
}
_OPERANDS = {"Neg": 1, "Abs": 1, "Where": 3}  # the others take two


class Sizes(np.ndarray):
    """An int64 value that holds ints and at least one `SymInt`."""


def sizes(items: Value) -> np.ndarray:
    array = np.array(items, object)
    return array.view(Sizes) if any(isinstance(item, torch.SymInt) for item in array.flat) else array.astype(INT64)


def settled(value: Value) -> Value:
    return value.view(np.ndarray).astype(INT64) if isinstance(value, Sizes) else value


def as_tensor(value: Sizes, device: torch.device) -> torch.Tensor:
    return torch.stack([torch.full((), item, dtype=torch.int64, device=device) for item in value.flat]).view(
        value.shape
    )


def compute(node: Node, args: Sequence[Value], on_host: Callable[[list[Value]], Sequence[Value]]) -> list[Value] | None:
    """The results of a standard node on arrays and `Sizes`, if they can stay symbolic."""
    if node.op == "Cast" and node.attrs["to"] == code_of(INT64):
        return list(args)
    if node.op in _MOVES and (node.op == "Concat" or isinstance(args[0], Sizes)):
        moved = len(args) if node.op == "Concat" else 1
        objects = [np.array(x, object) if at < moved else settled(x) for at, x in enumerate(args)]
        return list(map(sizes, on_host(objects)))
    if (
        node.op in _ARITHMETIC
        and len(args) == _OPERANDS.get(node.op, 2)
        and not (node.attrs.get("fmod") or "axis" in node.attrs)
    ):
        items = np.frompyfunc(_ARITHMETIC[node.op], len(args), 1)(*(np.array(x, object) for x in args))
        return [np.array(items, bool) if node.op in PREDICATES else sizes(items)]
    return None


# These two run on the host, unless their sizes are symbols.


@FORMS.of(generate.constant_of_shape)
def constant_of_shape(b: FrameworkWalk, shape: Const[list[int]], *, value: np.ndarray | None) -> Value:
    return b.as_tensor(np.zeros((), np.float32) if value is None else value.reshape(())).expand(shape)


@FORMS.of(generate.range_)
def range_(
    b: FrameworkWalk, start: Const[np.ndarray], limit: Const[np.ndarray], delta: Const[np.ndarray], *, stash_type: int
) -> Value:
    first = b.as_tensor(np.zeros((), INT64))
    return torch.arange(start.item(), limit.item(), delta.item(), device=first.device)
