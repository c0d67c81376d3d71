"""How much error the types of two models excuse."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ....parse import dtypes
from ....parse.graph import Graph
from .families import is_quantising
from .records import Records, is_quantised

VISIBLE = 1e-3  # a relative L2 error that counts, however small the elements are


@dataclass(frozen=True, order=True)
class Bounds:
    """Each is a relative error."""

    limit: float  # of an output. Beyond it the model has lost its accuracy, even if no node is wrong.
    floor: float  # of one layer. Up to it, an error is taken for rounding without a closer look.
    float_floor: float  # the same, for a layer in which nothing is quantised
    epsilon: float  # of one float, with a margin


EXACT = Bounds(VISIBLE, 2e-5, 2e-5, 4e-6)
_BY_TYPE = {
    "float16": Bounds(0.05, 2e-3, 2e-3, 2e-3),
    "bfloat16": Bounds(0.2, 1.6e-2, 1.6e-2, 1.6e-2),
    "quantised": Bounds(0.75, 2e-2, VISIBLE, 0),
    "int8": Bounds(0.75, 5e-2, 5e-2, 0.1),  # load's precision, which rounds inside the nodes
}


def types_used(run: Records, precision: str | None) -> set[str]:
    """Those that are narrower than float32."""
    names = {dtypes.name_of(one.dtype) for one in run.values() if one.dtype is not None} - {"int8"} | {precision or ""}
    nodes = Graph(tuple(one.node for one in run.values() if one.node), (), ()).all_nodes()
    has_float8 = any(is_quantised(one.dtype) and one.is_float for one in run.values())
    if has_float8 or any(is_quantising(node.op) for node in nodes):
        names.add("quantised")
    return names & _BY_TYPE.keys()


def bounds_for(ours: set[str], theirs: set[str]) -> Bounds:
    """Nothing is known of where a quantised reference rounds, so no layer counts as free of it."""
    names = ours | theirs | ({"int8"} if "quantised" in theirs - ours else set())
    every = [EXACT, *(_BY_TYPE[name] for name in names)]
    widest = max(every)
    float_floor = widest.floor if "quantised" in theirs else max(one.float_floor for one in every)
    return replace(widest, float_floor=float_floor, epsilon=max(one.epsilon for one in every))
