"""What can be found with no oracle: a node that fails, makes a NaN or an Inf, or leaves float16's range."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ..core import dtypes
from ..core.graph import Graph, Node, Value
from ..errors import NodeError
from .blame import Finding
from .pieces import Cutter, Values

_FLOAT16_MAX = 65504
_HAZARDS = {"nan": "make a NaN", "inf": "make an Inf", "range": f"leave float16's range of {_FLOAT16_MAX:,}"}


def walk_through(cutter: Cutter, inputs: Values, step: Callable[[], None]) -> tuple[dict[str, Value], Finding | None]:
    """Every value that the walk reaches, and the first hazard. A node that hands on what it was given, such as a
    mask's -inf, makes none."""
    values, first = dict(inputs), None
    for node in cutter.nodes:
        piece = cutter.cut(cutter.results(node), values)
        try:
            results = cutter.run(piece, compiled=False)
        except NodeError as error:
            return values, Finding("error", str(error), (node.label,))
        values |= results
        if (not first or first.kind == "range") and (made := _hazards(results.values())):
            given = [values.get(name, cutter.definition.weights.get(name)) for name in node.reads]
            made -= _hazards([*given, *_attributes(node)])
            if kind := next((kind for kind in _HAZARDS if kind in made), None):
                reason = f"{node} is the first to {_HAZARDS[kind]}"
                if not first:
                    first = Finding(kind, reason, (node.label,))
                elif kind != "range":
                    first = replace(first, kind=kind, reason=f"{first.reason}, and {reason}")
        step()
    return values, first


def _attributes(node: Node) -> list[Value]:
    return [
        np.asarray(value)
        for inner in Graph((node,), (), ()).all_nodes()
        for value in inner.attrs.values()
        if isinstance(value, float | np.ndarray)
    ]


def _hazards(values: Iterable[Value]) -> set[str]:
    found: set[str] = set()
    for value in values:
        if isinstance(value, list | dict):
            found |= _hazards(value.values() if isinstance(value, dict) else value)
        elif isinstance(value, np.ndarray | np.generic) and dtypes.is_float(value.dtype):
            sizes = np.abs(value if value.itemsize >= 4 else value.astype(np.float32))
            tests = {"nan": np.isnan(sizes), "inf": np.isinf(sizes), "range": sizes > _FLOAT16_MAX}
            found.update(kind for kind, hits in tests.items() if hits.any())
    return found
