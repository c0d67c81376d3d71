"""What can be found with no oracle: a node that fails, makes a NaN or an Inf, or leaves float16's range."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import numpy as np

from ...debug import Step
from ...errors import NodeError
from ...parse import dtypes
from ...parse.graph import Graph, Node, Value
from .blame import Finding
from .pieces import Cutter, Values

_FLOAT16_MAX = 65504
_HAZARDS = {"nan": "make a NaN", "inf": "make an Inf", "range": f"leave float16's range of {_FLOAT16_MAX:,}"}


def walk_through(
    cutter: Cutter, inputs: Values, on_node: Callable[[], None]
) -> tuple[dict[str, Value], Finding | None]:
    """Every value in its declared type, and the first hazard. After an error there are only the inputs."""
    computed: dict[str, set[str]] = {}  # by name, the hazards in each value as it was computed

    def watch(done: Step) -> None:
        if not done.path:
            computed.update((name, _hazards([value])) for name, value in done.outputs.items())
            on_node()

    piece = cutter.cut([name for node in cutter.nodes for name in cutter.results(node)], inputs)
    try:
        values = {**inputs, **(cutter.run(piece, compiled=False, watch=watch) if piece.outputs else {})}
    except NodeError as error:
        failed = [node.label for node in piece.graph.nodes if computed.keys().isdisjoint(node.outputs)]
        return dict(inputs), Finding("error", str(error), tuple(failed[:1]))
    return values, _first_hazard(cutter, values, computed)


def _first_hazard(cutter: Cutter, values: Values, computed: dict[str, set[str]]) -> Finding | None:
    """A node is not blamed for a hazard that its inputs or attributes already hold, such as a mask's -inf."""
    outputs, first = {info.name for info in cutter.graph.outputs}, None

    def held(name: str) -> set[str]:
        return computed[name] if name in computed else _hazards([values.get(name, cutter.definition.weights.get(name))])

    for node in cutter.nodes:
        results = cutter.results(node)
        made = _hazards(values[name] for name in results if name in outputs).union(*map(held, results))
        if made:
            made -= _hazards(_attributes(node)).union(*map(held, node.reads))
        if kind := next((kind for kind in _HAZARDS if kind in made), None):
            reason = f"{node} is the first to {_HAZARDS[kind]}"
            if kind != "range":
                reason = f"{first.reason}, and {reason}" if first else reason
                return Finding(kind, reason, first.nodes if first else (node.label,))
            first = first or Finding(kind, reason, (node.label,))
    return first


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
