"""Ops that make a tensor from attributes, a shape or bounds."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ..consts import Const
from ..parse.graph import Node
from ..registry import Attributes, host_op
from ..shapes.equations import Equations, Known, computed, is_just, listed, of_array
from ..shapes.symbols import maximum
from ..system import limits
from .shape import expand


def _constant_shape(e: Equations, node: Node) -> Known:
    return of_array(np.asarray(*node.attrs.values()))


class _Value(Attributes):
    value: Any = None
    sparse_value: Any = None
    value_float: Any = None
    value_floats: Any = None
    value_int: Any = None
    value_ints: Any = None
    value_string: Any = None
    value_strings: Any = None


@host_op("Constant", shape=_constant_shape)
def constant(*, attrs: _Value) -> np.ndarray:
    types = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    given = [np.asarray(x, types.get(name.removesuffix("s"))) for name, x in vars(attrs).items() if x is not None]
    if len(given) != 1:
        raise ValueError(f"it needs one value, and has {len(given)}")
    return given[0]


def _given_shape(e: Equations, node: Node, shape: Known) -> Known:
    return Known(tuple(listed(shape)))


@host_op("ConstantOfShape", since=9, shape=_given_shape, typed_like=(None,))
def constant_of_shape(shape: Const[list[int]], *, value: np.ndarray | None = None) -> np.ndarray:
    return expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


def range_shape(e: Equations, node: Node, *bounds: Known) -> Known:
    start, limit, step = (x.items[0] if x.items else None for x in bounds)
    return Known((computed(operator.sub, limit, start) if is_just(step, 1) else None,))


@host_op("Range", since=11, shape=range_shape)
def range_(
    start: Const[np.ndarray], limit: Const[np.ndarray], delta: Const[np.ndarray], *, stash_type: int = 1
) -> np.ndarray:
    count = range_count(start.item(), limit.item(), delta.item())
    limits.check_allocation(count * 8)
    wide = np.int64 if start.dtype.kind == "i" else np.float64
    return (start.astype(wide).item() + np.arange(count, dtype=wide) * delta.astype(wide).item()).astype(start.dtype)


def range_count(start: Any, limit: Any, delta: Any) -> Any:
    if delta == 0:
        raise ValueError("delta is 0")
    return maximum(math.ceil((limit - start) / delta) if isinstance(delta, float) else -((start - limit) // delta), 0)
