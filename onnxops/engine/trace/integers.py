"""Shape arithmetic on symbolic integers. It launches no kernel: a plan's `bind` computes the results."""
from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...core import dtypes
from ...core.graph import Node, Value
from ...core.registry import SMALL, Op
from ...ops.shape import VIEWS
from .emitter import Ints
from .symbols import Dim, Sym, hint, largest, smallest

if TYPE_CHECKING:
    from .tracer import Tracer


def _truncate(a: Dim, b: Dim) -> Dim:
    return a // b if (a < 0) == (b < 0) else -(-a // b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Div": _truncate, "Mod": operator.mod,
    "Neg": operator.neg, "Abs": abs, "Max": largest, "Min": smallest, "Where": lambda test, a, b: a if test else b,
    "Not": operator.not_, "And": lambda a, b: bool(a and b), "Or": lambda a, b: bool(a or b)}
_COMPARISONS = {"Equal": operator.eq, "Less": operator.lt, "Greater": operator.gt, "LessOrEqual": operator.le,
                "GreaterOrEqual": operator.ge}
_REDUCTIONS = {"ReduceSum": operator.add, "ReduceProd": operator.mul, "ReduceMax": largest, "ReduceMin": smallest}


def compute(t: Tracer, node: Node, op: Op, args: Sequence[Value]) -> Any:
    """The node's outputs as Ints or constants, or NotImplemented."""
    moves = op.main.function in VIEWS or node.op in ("Concat", "Gather")
    known = moves or node.op == "Cast" or any(node.op in table for table in (_ARITHMETIC, _COMPARISONS, _REDUCTIONS))
    data = [arg for at, arg in enumerate(args) if arg is not None and not op.main.const(at)]
    if node.domain or not known or not op.host or not all(_can_know(t, arg) for arg in data):
        return NotImplemented
    if node.op == "Gather" and not t.key(args[1]):
        return NotImplemented
    if moves:
        if node.op in ("Expand", "Tile") and not (t.key(args[1]) and np.prod(t.read(args[1])) <= SMALL):
            return NotImplemented
        arrays = [arg if arg is None else t.read(arg, symbolic=False) if op.host.const(at) or node.op == "Gather" and at
                  else t.as_ints(arg) for at, arg in enumerate(args)]
        values = [convert(a) if a is not None and (convert := op.host.const(at)) else a for at, a in enumerate(arrays)]
        results = op.host.call(node, values, t.context(node, op.host))
        return [t.literal(np.asarray(result, object), args[0].dtype) for result in results]
    result, dtype = _calculate(node, [t.as_ints(arg) for arg in data], data[-1].dtype)
    if result is None or result.size > SMALL:
        return NotImplemented
    items = [item if isinstance(item, Sym) else int(item) for item in result.flat]
    result = np.array(items, object).reshape(result.shape)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1))
    fits = all(low <= item <= high for item in result.flat)  # guarded, as only a kernel wraps around
    return [t.literal(result, dtype)] if fits else NotImplemented


def _can_know(t: Tracer, value: Value) -> bool:
    """Inputs and initializers are read only for a shape's sake: otherwise they are data, and may often change."""
    if isinstance(value, Ints):
        return True
    if not t.is_natural(value) or value.dtype.kind not in "iub" or hint(value.size) > SMALL:
        return False
    if (key := t.key(value)) and not t.constants.sources([key]):
        return True
    makes_a_shape = not t.program.shape_like.isdisjoint(t.node.outputs)
    return makes_a_shape and (bool(key) or value.ndim < 2 and hint(value.size) <= 16)


def _calculate(node: Node, arrays: list[Any], dtype: np.dtype) -> tuple[np.ndarray | None, np.dtype]:
    function: Callable[..., Any] | None = _ARITHMETIC.get(node.op) if not any(node.attrs.values()) else None
    if node.op in _COMPARISONS and not node.attrs:
        function, dtype = _COMPARISONS[node.op], dtypes.BOOL
    elif node.op == "Cast" and (dtype := dtypes.BY_CODE.get(node.attrs["to"], dtypes.STRING)).kind in "iub":
        function = bool if dtype.kind == "b" else lambda item: item
    elif node.op in _REDUCTIONS and arrays[0].ndim == 1 and arrays[0].size and len(node.inputs) == 1:
        if node.attrs.get("axes", [0]) in ([0], [-1]) and not node.attrs.get("noop_with_empty_axes"):
            total = np.array(functools.reduce(_REDUCTIONS[node.op], arrays[0]), object)
            return total.reshape([1] * node.attrs.get("keepdims", 1)), dtype
    if not function:
        return None, dtype
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object), dtype
