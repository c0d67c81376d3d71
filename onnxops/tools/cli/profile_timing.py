"""Times each kernel and each host step of a call."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from ...model import Model
from ...parse.graph import Node, Value
from ...runtime.engine import Call

_USUAL_CALLS, _USUAL_SECONDS = 50, 2.0


@dataclass(frozen=True)
class Event:
    """The runs of a kernel in one plan, or one run of a node outside the kernels."""

    nodes: tuple[str, ...]
    ops: tuple[str, ...]
    kernel: str  # or "host", or "walk"
    seconds: float
    flops: int = 0
    launches: int = 1

    @property
    def op(self) -> str:
        """The op that is charged with the time. A kernel's ops after the first are mostly its epilogue."""
        if self.kernel.startswith("attention"):
            return "Attention"
        return "element-wise" if self.kernel.startswith("map_") and len(self.ops) > 1 else self.ops[0]


@dataclass(frozen=True)
class Run:
    seconds: float
    events: list[Event]


def measure(model: Model, inputs: Mapping[str, Value], iterations: int | None) -> list[Run]:
    """Without a count of `iterations`, it stops after a few seconds."""
    once = _compiled if model._instance.device == "CPU" else _walked
    once(model, inputs)  # compiles
    runs, deadline = [once(model, inputs)], time.perf_counter() + _USUAL_SECONDS
    while len(runs) < (iterations or _USUAL_CALLS) and (iterations or time.perf_counter() < deadline):
        runs.append(once(model, inputs))
    return runs


def _compiled(model: Model, inputs: Mapping[str, Value]) -> Run:
    call = model._instance.new_call()
    call.times, call.host_times, call.node_by_node = [], [], False
    began = time.perf_counter()
    model._instance.run(inputs, None, call)
    return Run(time.perf_counter() - began, list(_events(call)))


def _events(call: Call) -> Iterator[Event]:
    host = defaultdict(list)
    for position, node, nanoseconds in call.host_times or ():
        host[position].append(Event(node.fused or (node.label,), (node.op,), "host", nanoseconds / 1e9))
    for position, (bound, times) in enumerate(call.times or (), 1):
        for kernel, (nanoseconds, runs) in zip(bound.plan.kernels, times.tolist()):
            if runs:
                flops = runs * int(bound.sizes[kernel.flops])
                yield Event(kernel.nodes, kernel.ops, kernel.name, nanoseconds / 1e9, flops, runs)
        yield from host[position]


def _walked(model: Model, inputs: Mapping[str, Value]) -> Run:
    """On other devices a kernel does not know its nodes, so each node is run, and waited for, by itself."""
    from ...embedding.paths import new_walk
    from ...tensors import tiny
    from ...walk import Observer

    class Stopwatch(Observer):
        """Times each node, and leaves its results on the device."""

        def before(self, index: int, node: Node, args: Sequence[Value]) -> Sequence[Value]:
            self._started = time.perf_counter()
            return args

        def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
            tiny.realize(list(results))
            tiny.synchronize(inner.device)
            if not node.graphs:
                events.append(Event((node.label,), (node.op,), "walk", time.perf_counter() - self._started))
            return results

    inner, events, began = model._instance, list[Event](), time.perf_counter()
    with tiny.session(inner.shared.cache):
        walk = new_walk(inner.new_call(), inner, inner.open())
        walk.observers.append(Stopwatch())
        walk.run(walk.model, inputs)
    return Run(time.perf_counter() - began, events)


def summarise(runs: Sequence[Run]) -> dict[str, Any]:
    """Medians over the calls: by node, in running order, and by op."""
    spent, row_of = [Counter[tuple[str, ...]]() for _ in runs], _rows(runs)
    for run, totals in zip(runs, spent):
        for event in run.events:
            totals[row_of[event.nodes]] += event.seconds  # type: ignore[assignment]
    grouped = defaultdict(list)
    for event in runs[-1].events:
        grouped[row_of[event.nodes]].append(event)
    nodes = []
    for labels, events in grouped.items():
        main = max(events, key=lambda event: (event.flops, event.seconds))
        seconds = median(totals[labels] for totals in spent)
        cost = _cost(sum(event.launches for event in events), seconds, sum(event.flops for event in events))
        nodes.append(
            {"name": labels[0], "op": main.op, "nodes": labels, "ops": main.ops, "kernel": main.kernel, **cost}
        )
    by_op = defaultdict(list)
    for row in nodes:
        by_op[row["op"]].append(row)
    ops = [
        {"op": op, **_cost(*(sum(row[key] for row in rows) for key in ("launches", "seconds", "flops")))}
        for op, rows in by_op.items()
    ]
    return {
        "iterations": len(runs),
        "seconds": median(run.seconds for run in runs),
        "node_seconds": sum(row["seconds"] for row in nodes),
        "ops": sorted(ops, key=lambda row: -row["seconds"]),
        "nodes": nodes,
    }


def _rows(runs: Sequence[Run]) -> dict[tuple[str, ...], tuple[str, ...]]:
    """Maps each event's nodes to those of its row in the table. A node with several kernels is in the first's row."""
    rows, listed = dict[tuple[str, ...], tuple[str, ...]](), dict[str, tuple[str, ...]]()
    for labels in dict.fromkeys(event.nodes for run in reversed(runs) for event in run.events):
        fresh = tuple(label for label in labels if label not in listed)
        listed |= dict.fromkeys(fresh, fresh)
        rows[labels] = fresh or listed[labels[0]]
    return rows


def _cost(launches: float, seconds: float, flops: float) -> dict[str, Any]:
    return {
        "launches": launches,
        "seconds": seconds,
        "flops": flops,
        "gflops_per_second": flops / seconds / 1e9 if flops and seconds else None,
    }
