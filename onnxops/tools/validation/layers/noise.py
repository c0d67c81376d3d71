"""How far rounding may move a result: its nodes are run again, with each input moved a little at random."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ....errors import NodeError
from ....parse import dtypes
from ....parse.graph import Node, Value
from ..pieces import Values
from .grids import Grid
from .records import Record, Records, as_floats, is_numbers, is_quantised
from .stepping import RunNode

_ENOUGH, _MAX_RUNS = 256, 16  # a result with fewer elements is computed several times
_LOWEST_BITS = {2: 0x55, 4: 0x11}  # of the weights that share a byte
_FEW_LEVELS = 40  # 8-bit weights that span fewer have a bad scale, and their rounding is no excuse


def rounding_noise(
    run: RunNode, region: Sequence[Record], model: Records, known: Values, epsilon: float
) -> Iterator[Value]:
    """Versions of the region's last value. Each is moved two or three times as far as rounding would move it."""
    rng, result = np.random.default_rng(0), region[-1]
    for _ in range(min(-(-_ENOUGH // result.size), _MAX_RUNS)):
        values = dict(known)
        with suppress(NodeError):
            for node, record in {record.node: record for record in region if record.node}.items():
                values |= run(
                    node, {name: _moved(node, model[name], values[name], epsilon, rng) for name in node.reads}
                )
                if record.op == "DequantizeLinear" and record.grid and record is not result:
                    if (source := model[record.parents[0]]) in region and source.op == "QuantizeLinear":
                        values[record.name] = values[record.name] + _clipped_off(record.grid, values[source.parents[0]])
            yield values[result.name]


def _clipped_off(grid: Grid, value: np.ndarray) -> np.ndarray:
    """Clipping counts as noise here, and is judged by the quantiser's range. One from 0 up may stand for a Relu."""
    low, high = grid.range
    return value - value.clip(low or -np.inf, high)


def _moved(node: Node, record: Record, value: Value, epsilon: float, rng: np.random.Generator) -> Value:
    if not is_numbers(value):
        return value
    if is_quantised(value.dtype):
        bits = node.attrs.get("bits", 4 if node.op in ("MatMulBnb4", "MatMulNBits") else 8)
        is_zero_point = value.ndim < 2 and record.name != node.inputs[0]
        if is_zero_point or record.role == "weight" and _is_coarse(value):
            return value
        flips = np.frombuffer(rng.bytes(value.size), np.uint8).reshape(value.shape) & _LOWEST_BITS.get(bits, 1)
        return np.asarray(np.asarray(value).view(np.uint8) ^ flips).view(value.dtype)
    if not dtypes.is_float(value.dtype) or value.size == 1 and record.role == "weight":
        return value
    floats = as_floats(value)  # whole numbers stay: they are exact masks, counts and scales
    moved = floats * (1 + epsilon * (2 * rng.random(value.shape, np.float32) - 1))
    return value if (floats == np.rint(floats)).all() else np.asarray(moved, value.dtype)


def _is_coarse(weights: np.ndarray) -> bool:
    return (
        weights.dtype.kind in "iu" and weights.size > _ENOUGH and int(weights.max()) - int(weights.min()) < _FEW_LEVELS
    )
