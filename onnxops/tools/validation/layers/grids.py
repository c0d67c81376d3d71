"""The numbers that a quantised activation stands for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ....parse import dtypes
from ....parse.dtypes import FLOAT32
from ....parse.graph import Node, Value

# The position of the result's scale among a node's inputs. Its zero point is next. Other QLinear ops have it at 3.
_SCALES = {"QuantizeLinear": 1, "QLinearConcat": 0, "QGemm": 7, "QLinearWhere": 7}
_SCALES |= {f"QLinear{name}": 6 for name in ("Conv", "MatMul", "Add", "Mul")}


@dataclass(frozen=True)
class Grid:
    """What one quantiser can give."""

    node: Node
    scale_name: str
    step: float
    zero: int
    dtype: np.dtype

    @property
    def range(self) -> tuple[float, float]:
        limits = dtypes.info(self.dtype)
        return (int(limits.min) - self.zero) * self.step, (int(limits.max) - self.zero) * self.step

    def real(self, value: np.ndarray) -> np.ndarray:
        if dtypes.is_float(value.dtype):
            return value
        result = value.astype(FLOAT32)
        result -= self.zero
        result *= self.step
        return result

    def quantised(self, real: np.ndarray) -> np.ndarray:
        limits, steps = dtypes.info(self.dtype), np.asarray(real / np.float32(self.step), FLOAT32)
        np.rint(steps, out=steps)
        steps += self.zero
        return steps.clip(int(limits.min), int(limits.max), out=steps).astype(self.dtype)


def grid_of(node: Node, args: list[Value], result: np.ndarray, first: Grid | None) -> Grid | None:
    """A node that only moves quantised values, or dequantises them, keeps the grid of its `first` input."""
    at = _SCALES.get(node.op, 3 if node.op.startswith("QLinear") else None)
    if at is None:
        return first if first and (node.op == "DequantizeLinear" or result.dtype == first.dtype) else None
    scale, zero = (*args[at : at + 2], None, None)[:2]
    if dtypes.is_float(result.dtype) or scale is None or scale.size != 1 or not 0 < scale.item() < np.inf:
        return None
    return Grid(node, node.inputs[at], float(scale.item()), 0 if zero is None else int(zero.item()), result.dtype)
