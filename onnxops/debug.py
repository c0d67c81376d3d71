"""Watches a call node by node: for the user's `watch`, and to print under `debug` or DEBUGONNX. Also ONNXLIMIT."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .consts import ConstCache
from .errors import InputError, WatcherRaised, printable
from .ops.lib.primitives import to_host
from .parse import dtypes
from .parse.graph import Definition, Graph, Node, Value, ValueInfo, describe, detached, leaves
from .precision.halves import is_added, own_name
from .primitives.protocol import kind_of
from .registry import Operators
from .walk import Observer

_ITEMS, _CHARACTERS = 8, 60  # how much of an attribute is shown


@dataclass(frozen=True)
class Step:
    """A node that has just run."""

    index: int  # in its own graph
    name: str
    op: str
    path: tuple[tuple[str, int], ...]  # each node that it lies inside, and which of that node's trips this is
    inputs: dict[str, Value]
    outputs: dict[str, Value]
    seconds: float


Watch = Callable[[Step], object]


@dataclass
class _Running:
    index: int
    node: Node
    started: float = 0
    trip: int = -1


class Watcher(Observer):
    """Watches one call. Each level prints more than the one before: see docs/debugging.md."""

    def __init__(
        self,
        level: int,
        watch: Watch | None,
        definition: Definition,
        graph: Graph,
        feeds: Mapping[str, Value],
        operators: Operators,
        consts: ConstCache,
        readable: bool,
    ) -> None:
        if watch and not readable:
            raise InputError("watch needs the values, and there are none while a TinyJit records")
        self._level, self._watch, self._readable = level, watch, readable
        self._operators, self._consts = operators, consts
        graphs = [graph, *(body for node in graph.all_nodes() for body in node.graphs.values())]
        # The walk may run a rewrite of `graph`. The user is shown the model's own nodes, which have the same outputs.
        self._nodes = {
            node.outputs: (at, node) for one in graphs for at, node in enumerate(one.nodes) if any(node.outputs)
        }
        self._running: list[_Running] = []  # more than one inside a subgraph
        self._overhead = 0.0  # the seconds spent in this class, which are left out of each node's time
        self._misses = 0
        self._print_inputs(definition, feeds)

    def _print_inputs(self, definition: Definition, feeds: Mapping[str, Value]) -> None:
        declared = {info.name: info for info in (*definition.graph.inputs, *definition.overridable)}
        for name, value in feeds.items() if self._level else ():
            note = f", declared {declared[name]}" if self._level >= 2 and name in declared else ""
            self._print(f"input {name}: {describe(value)}{note}")
        for name, array in definition.weights.items() if self._level >= 3 else ():
            self._print(f"initializer {name}: {describe(array)}")

    def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        if is_added(node):
            return args
        op = self._operators[node]
        now, (index, node) = self._clock(), self._nodes.get(tuple(map(own_name, node.outputs)), (index, node))
        if self._level:
            title = f"{index}: {node.domain + ':' if node.domain else ''}{node.op} '{node.label}'"
            attributes = "".join(f" {key}={_shorten(value)}" for key, value in node.attrs.items())
            self._print(f"{title} ({', '.join(map(describe, args))}){attributes}")
        self._running.append(_Running(index, node, now))
        for position, (name, value) in enumerate(zip(node.inputs, args) if self._level >= 3 else ()):
            if name:
                mark = ", read as a Python constant" if op.const(position) else ""
                self._print(f"in {name}: {describe(value)}{mark}")
        self._overhead += self._clock() - now
        return args

    def enter_subgraph(self) -> None:
        self._running[-1].trip += 1

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        if is_added(node):
            return results
        running, timed, consts = self._running[-1], self._level >= 4 and self._readable, self._consts
        node, measured = running.node, timed or self._watch is not None
        if measured:  # or each later node would compute these again
            kind_of(*leaves(list(results))).compute(results)
        arrays = [to_host(result) if measured else None for result in results]
        now = self._clock()
        if self._level >= 3 and consts.misses > self._misses:
            self._print(f"constant cache misses: {consts.misses - self._misses}")
        self._misses = consts.misses
        for name, result, array in zip(node.outputs, results, arrays) if self._level >= 2 else ():
            if name:
                self._print(f"out {name}: {describe(result)}{_statistics(array) if timed else ''}")
        if timed:
            self._print(f"time: {(now - running.started) * 1e3:.3f} ms")
        self._running.pop()
        if self._watch:
            path = tuple((outer.node.label, outer.trip) for outer in self._running)
            inputs, outputs = _by_name(node.inputs, to_host(list(args))), _by_name(node.outputs, arrays)
            try:
                self._watch(Step(running.index, node.label, node.op, path, inputs, outputs, now - running.started))
            except Exception as error:
                raise WatcherRaised(error) from None
        self._overhead += self._clock() - now
        return results

    def _clock(self) -> float:
        return time.perf_counter() - self._overhead

    def _print(self, line: str) -> None:
        print("    " * len(self._running) + printable(line), flush=True)


def _by_name(names: Sequence[str], values: Sequence[Value]) -> dict[str, Value]:
    return {name: detached(value) for name, value in zip(names, values) if name}


def limited(graph: Graph, limit: str) -> Graph | None:
    """The graph up to the node with this index or name, whose outputs become the graph's. None past the end."""
    if limit.strip().isdecimal():
        last = int(limit)
    elif len(found := [at for at, node in enumerate(graph.nodes) if node.label == limit]) == 1:
        (last,) = found
    elif found:
        raise InputError(f"ONNXLIMIT is {limit!r}, which nodes {', '.join(map(str, found))} all are: give an index")
    else:
        inner = any(node.label == limit for node in graph.all_nodes())
        hint = "that node is in a subgraph, where `watch` reaches it" if inner else "give a node's index or its name"
        raise InputError(f"ONNXLIMIT is {limit!r}, which is no node of the main graph: {hint}")
    if last >= len(graph.nodes):
        return None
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
        finite = values = array if array.dtype.kind in "biu" or array.itemsize >= 4 else array.astype(np.float32)
        if not np.isfinite([low := values.min(), high := values.max()]).all():
            finite = values[np.isfinite(values)]
            low, high = (finite.min(), finite.max()) if finite.size else (np.nan, np.nan)
        mean = finite.mean(dtype=np.float64) if finite.size else np.nan
    nans = 0 if finite is values else np.count_nonzero(np.isnan(values))
    counts = f"NaN {nans}, Inf {values.size - finite.size - nans}"
    return f", min {float(low):.6g}, max {float(high):.6g}, mean {mean:.6g}, {counts}"
