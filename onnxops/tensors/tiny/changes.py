"""Tells which Tensors may have changed, without reading them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from tinygrad import Tensor, UOp
from tinygrad.uop.ops import Ops

from . import observers, patches


class Changes:
    """A Tensor changes when `assign` or `replace` gives it another graph, or when a kernel writes to its buffer.

    Any thread may ask. To change what is tracked, hold a session.
    """

    def __init__(self) -> None:
        self._written: set[str] = set()
        self.clear()

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def clear(self) -> None:
        self._places: dict[str, int] = {}
        self._tensors: list[Tensor] = []
        self._graphs: list[UOp | None] = []  # as they were last read

    def track(self, name: str, tensor: Tensor) -> None:
        """Takes its present value as read."""
        self._observe(name, tensor.uop)
        self._graphs.append(tensor.uop)
        self._tensors.append(tensor)
        self._places[name] = len(self._tensors) - 1

    def _observe(self, name: str, graph: UOp) -> None:
        written, storages = self._written, [uop for uop in graph.toposort() if uop.realized is not None]
        patches.observe_launches()
        observers.on_write(observers.buffers_of(storages), (id(written), name), lambda _: written.add(name))

    def overwritten(self, name: str, tensor: Tensor) -> None:
        """After a write with no kernel, whose value is known. Other Tensors may share the memory."""
        observers.notify(observers.buffers_of([tensor.uop.base]))
        self._written.discard(name)

    def any(self) -> bool:
        """Every compiled call asks this, so it reads no memory of the Tensors."""
        return bool(self._written) or [tensor.uop for tensor in self._tensors] != self._graphs

    def with_pending_assignments(self) -> list[Tensor]:
        return [tensor for tensor in self._tensors if tensor.uop.base.op is Ops.AFTER]

    @contextlib.contextmanager
    def reading(self, names: Collection[str] | None) -> Iterator[dict[str, Tensor]]:
        """Those of `names` that may have changed. They count as changed until the block has ended without an error."""
        self._written.intersection_update(self._places)
        graphs = {}
        for name in self._places.keys() & (self._places if names is None else names):
            at = self._places[name]
            if name in self._written or self._tensors[at].uop is not self._graphs[at]:
                graphs[name], self._graphs[at] = self._tensors[at].uop, None
                self._observe(name, graphs[name])
                self._written.discard(name)  # before it is read, so that a write meanwhile is not missed
        yield {name: Tensor(graph) for name, graph in graphs.items()}
        for name, graph in graphs.items():
            self._graphs[self._places[name]] = graph
