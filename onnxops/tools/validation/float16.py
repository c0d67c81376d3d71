"""Rounds at every node of a walk on the CPU, as a GPU does that computes in float16."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...parse.dtypes import FLOAT16, FLOAT32
from ...parse.graph import Node, Value
from ...precision.declared import declared_halves
from ...precision.halves import own_name
from ...runtime.instance import Instance
from ...walk import Observer

LARGEST = 65504
_INFINITE = 1e30  # a larger constant stands for infinity


class Rounding(Observer):
    """A float16 file says which values are rounded. In any other, all are, except those that sizes come from.

    The results stay in float32, which is what their readers expect.
    """

    def __init__(self, instance: Instance) -> None:
        definition, operators = instance.definition, instance.shared.operators
        declared = declared_halves(definition.graph, definition.weights, operators)
        self._declared = {name for name, dtype in declared.items() if isinstance(dtype, np.dtype) and dtype == FLOAT16}
        self._sizes, self._weights = operators.shape_like(definition.graph), definition.weights
        self.needed = instance.options.precision == "float16" or bool(self._declared and instance.device != "CPU")

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        constant = node.op in ("Constant", "ConstantOfShape")
        return [self.rounded(name, value, constant) for name, value in zip(node.outputs, results)]

    def rounded(self, name: str, value: Value, constant: bool = False) -> Value:
        """A constant that masks is first brought into range, as a converter does."""
        covered = own_name(name) in self._declared if self._declared else name not in self._sizes
        if not covered or not isinstance(value, np.ndarray | np.generic) or value.dtype != FLOAT32:
            return value
        value = np.asarray(value)
        if constant or name in self._weights:
            masks = np.isfinite(value) & ((value < -LARGEST) | (value > _INFINITE))
            value = np.where(masks, np.clip(value, -LARGEST, LARGEST), value)
        with np.errstate(over="ignore"):
            return value.astype(FLOAT16).astype(FLOAT32)
