"""What can be found with no oracle: a node that fails, or that makes a NaN or an Inf that matters.

One matters if the outputs differ from those of a run in which it is replaced by a finite number.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ...errors import NodeError, printable
from ...evaluators.draws import Draws
from ...parse import dtypes
from ...parse.graph import Node, Value, leaves
from ...precision.halves import is_added
from ...runtime.instance import Instance
from ...walk import Observer
from .comparison import Tolerance, compare_outputs
from .float16 import LARGEST, Rounding
from .pieces import Values
from .result import Finding

_DEEDS = {"range": f"goes beyond float16's range of {LARGEST:,}", "nan": "makes a NaN", "inf": "makes an Inf"}
_NEGLIGIBLE = 1e-20  # as between 1 / Inf and the reciprocal of the largest float


def walk_in_numpy(instance: Instance, inputs: Values, names: Sequence[str], *observers: Observer) -> dict[str, Value]:
    """These values, computed without any of the compiled kernels."""
    walk = instance.shared.host_walk(instance.definition.weights, Draws(instance.options.seed or 0))
    walk.observers += observers
    return dict(zip(names, walk.run(instance.definition.graph.select(names), inputs)))


def find_hazard(instance: Instance, inputs: Values, on_node: Callable[[], None]) -> Finding | None:
    """The first node that fails, or whose NaN or Inf reaches an output or changes it."""
    names, rounding = [info.name for info in instance.definition.graph.outputs], Rounding(instance)
    first = _Healer(rounding, math.inf, {}, on_node=on_node)
    try:
        outputs = walk_in_numpy(instance, inputs, names, first)
    except NodeError as error:
        return Finding("error", str(error), (first.running.label,) if first.running else ())

    def run(heal_from: int, sign: int) -> Values:
        with suppress(NodeError):
            return walk_in_numpy(instance, inputs, names, _Healer(rounding, heal_from, first.tests, sign))
        return {}

    def changed(got: Values, healed: Values) -> list[str]:
        tolerance = Tolerance(precision="float16", l2=1e-2) if rounding.needed else Tolerance(l2=1e-3)
        differences = compare_outputs(healed, got, tolerance).items() if got else ()
        return [name for name, one in differences if not one.ok and not 0 < one.error < _NEGLIGIBLE]

    origins = first.origins
    # A NaN may stand for any number, so both ends of the range are tried.
    for sign in (1, -1) if any(origin.kind == "nan" for origin in origins) else (1,) * bool(origins):
        healed = run(0, sign)
        if spoilt := changed(outputs, healed):
            at = bisect.bisect(origins[:-1], False, key=lambda one: bool(changed(run(one.time + 1, sign), healed)))
            effect = "reaches" if _hazards([outputs[spoilt[0]]]) else "changes"
            reason = f"{origins[at].node} {_DEEDS[origins[at].kind]}, and that {effect} the output '{spoilt[0]}'"
            return Finding(origins[at].kind, printable(reason), (origins[at].node.label,))
    return None


@dataclass(frozen=True)
class _Origin:
    time: int  # how many nodes had run
    node: Node
    kind: str


class _Healer(Observer):
    """Lists the nodes that make a NaN or an Inf, and makes their results finite from the time `heal_from` on.

    A node does not make what its inputs or attributes already hold, such as a mask's -inf. `tests` holds the first
    run's answers to IsNaN and its like, so that a model which looks for such values still finds them.
    """

    def __init__(
        self,
        rounding: Rounding,
        heal_from: float,
        tests: dict[tuple[int, tuple[str, ...]], Sequence[Value]],
        sign: int = 1,
        on_node: Callable[[], None] = lambda: None,
    ) -> None:
        self._rounding, self._heal_from, self._sign, self._on_node = rounding, heal_from, sign, on_node
        self.tests, self.origins = tests, list[_Origin]()
        self.running: Node | None = None
        self._time = 0
        self._makers: dict[str, Node] = {}

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        self.running = node
        if not self._rounding.needed:
            return args
        return [x if name in self._makers else self._rounded(node, name, x) for name, x in zip(node.inputs, args)]

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        maker = self._makers.get(node.inputs[0], node) if is_added(node) else node
        self._makers.update(dict.fromkeys(node.outputs, maker))
        if node.op in ("IsNaN", "IsInf") or node.op == "Equal" and len(set(node.inputs)) == 1:
            results = self.tests.setdefault((self._time, node.outputs), results)
        if not node.graphs and (made := _hazards(results)) and (made := made - _hazards([*args, *node.attrs.values()])):
            narrowed = self._rounding.needed and any(getattr(x, "dtype", None) == dtypes.FLOAT16 for x in results)
            if self._heals(maker, "nan" if "nan" in made else "range" if narrowed else "inf"):
                results = [self._finite(value) for value in results]
        if self._rounding.needed:
            results = [self._rounded(maker, name, value) for name, value in zip(node.outputs, results)]
        self._time += 1
        self._on_node()
        return results

    def _heals(self, node: Node, kind: str) -> bool:
        self.origins.append(_Origin(self._time, node, kind))
        return self._time >= self._heal_from

    def _rounded(self, node: Node, name: str, value: Value) -> Value:
        rounded = self._rounding.rounded(name, value, node.op in ("Constant", "ConstantOfShape"))
        if rounded is not value and (lost := np.isinf(rounded) & np.isfinite(value)).any():
            return np.where(lost, value, rounded) if self._heals(node, "range") else rounded
        return rounded

    def _finite(self, value: Value) -> Value:
        if not _hazards([value]) or isinstance(value, list | dict):
            return value
        top = float(dtypes.info(value.dtype).max)
        return np.nan_to_num(np.asarray(value, float), nan=self._sign * top, posinf=top, neginf=-top).astype(
            value.dtype
        )


def _hazards(values: Iterable[Value]) -> set[str]:
    found: set[str] = set()
    for value in leaves(list(values)):
        if isinstance(value, dict):
            found |= _hazards(value.values())
        elif isinstance(value, float) or isinstance(value, np.ndarray | np.generic) and dtypes.is_float(value.dtype):
            if not np.isfinite(value).all():
                found.update(kind for kind, test in (("nan", np.isnan), ("inf", np.isinf)) if test(value).any())
    return found
