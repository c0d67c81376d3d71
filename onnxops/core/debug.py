"""What the walk prints under `debug` or DEBUGONNX, and where ONNXLIMIT stops it."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import tiny
from ..errors import printable
from . import dtypes
from .consts import ConstCache
from .graph import Definition, Graph, Node, Value, ValueInfo, describe
from .registry import Op

_ITEMS, _CHARACTERS = 8, 60  # how much of an attribute is shown


class Debug:
    """Prints one call of a model. Each level adds to the one before: see docs/debugging.md."""

    def __init__(self, level: int, definition: Definition) -> None:
        self._level, self._definition = level, definition
        self._started: list[float] = []  # when each running node began: more than one inside a subgraph
        self._misses = 0

    def start(self, feeds: Mapping[str, Value]) -> None:
        declared = {info.name: info for info in (*self._definition.graph.inputs, *self._definition.overridable)}
        for name, value in feeds.items():
            note = f", declared {declared[name]}" if self._level >= 2 and name in declared else ""
            self._print(f"input {name}: {describe(value)}{note}")
        if self._level >= 3:
            for name, array in self._definition.weights.items():
                self._print(f"initializer {name}: {describe(array)}")

    def before(self, index: int, node: Node, args: Sequence[Value], op: Op) -> None:
        title = f"{index}: {node.domain + ':' if node.domain else ''}{node.op} '{node.label}'"
        attributes = "".join(f" {key}={_shorten(value)}" for key, value in node.attrs.items())
        self._print(f"{title} ({', '.join(map(describe, args))}){attributes}")
        self._started.append(time.perf_counter())
        if self._level >= 3:
            for position, (name, value) in enumerate(zip(node.inputs, args)):
                if name:
                    mark = ", read as a Python constant" if op.main.const(position) else ""
                    self._print(f"in {name}: {describe(value)}{mark}")

    def after(self, node: Node, results: Sequence[Value], consts: ConstCache) -> None:
        measured = self._level >= 4 and tiny.can_read()
        if measured and not tiny.must_stay_lazy():
            tiny.realize(results)  # or each later node would compute these again
        arrays = [tiny.to_numpy(result) if measured else None for result in results]
        seconds = time.perf_counter() - self._started[-1]
        if self._level >= 3 and consts.misses > self._misses:
            self._print(f"constant cache misses: {consts.misses - self._misses}")
        self._misses = consts.misses
        if self._level >= 2:
            for name, result, array in zip(node.outputs, results, arrays):
                if name:
                    self._print(f"out {name}: {describe(result)}{_statistics(array)}")
        if measured:
            self._print(f"time: {seconds * 1e3:.3f} ms")
        self._started.pop()

    def _print(self, line: str) -> None:
        print("    " * len(self._started) + printable(line), flush=True)


def limited(graph: Graph, last: int) -> Graph:
    """The graph up to node `last`, whose outputs become the graph's. A limit past the end changes nothing."""
    if last >= len(graph.nodes):
        return graph
    outputs = tuple(ValueInfo(name) for name in graph.nodes[last].outputs if name)
    return replace(graph, nodes=graph.nodes[: last + 1], outputs=outputs)


def _shorten(value: Any) -> str:
    if isinstance(value, Graph):
        return f"<graph of {len(value.nodes)} nodes>"
    if isinstance(value, np.ndarray):
        return describe(value) + (f":{_shorten(value.ravel().tolist())}" if value.size <= _ITEMS else "")
    if isinstance(value, list | tuple):
        rest = [f"... {len(value) - _ITEMS} more"] if len(value) > _ITEMS else []
        return f"[{', '.join([*map(_shorten, value[:_ITEMS]), *rest])}]"
    text = f"{value:.7g}" if isinstance(value, float) else repr(value)
    return text if len(text) <= _CHARACTERS else text[:_CHARACTERS] + "..."


def _statistics(array: Value) -> str:
    """The range and mean are those of the finite elements."""
    if not isinstance(array, np.ndarray) or array.dtype == dtypes.STRING or array.dtype.kind in "Uc" or not array.size:
        return ""
    with np.errstate(all="ignore"):
        values = array.astype(np.float64)
        finite = values[np.isfinite(values)]
        low, high, mean = (finite.min(), finite.max(), finite.mean()) if finite.size else (np.nan,) * 3
    nans = np.isnan(values).sum()
    return f", min {low:.6g}, max {high:.6g}, mean {mean:.6g}, NaN {nans}, Inf {values.size - finite.size - nans}"
