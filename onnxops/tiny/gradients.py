"""Tells where tinygrad's gradients flow. Where they don't, it gives zeros without a word."""

from __future__ import annotations

from collections.abc import Iterable

from tinygrad import UOp, dtypes
from tinygrad.uop.ops import Ops

from .tensors import tensors_in


class Watched:
    """The Tensors in a value, as they are now. Realising one later cuts it off from what it was computed from."""

    def __init__(self, value: object) -> None:
        self._tensors = list(tensors_in([value]))
        self.uops = [tensor.uop for tensor in self._tensors]

    def is_intact(self) -> bool:
        return all(tensor.uop is uop for tensor, uop in zip(self._tensors, self.uops))


def reached(results: Iterable[Watched], args: list[Watched]) -> list[bool]:
    """For each of `args`, whether a gradient flows to it from `results`."""
    ends = {uop for arg in args for uop in arg.uops}
    pending, seen = [uop for result in results for uop in result.uops], set[UOp]()
    while pending:
        if (uop := pending.pop()) not in seen:
            seen.add(uop)
            if uop not in ends and _passes_gradient(uop):
                pending += uop.src
    return [not seen.isdisjoint(arg.uops) for arg in args]


def _passes_gradient(uop: UOp) -> bool:
    return uop.op not in (Ops.DETACH, Ops.BITCAST) and not dtypes.is_int(uop.dtype) and uop.dtype != dtypes.bool
