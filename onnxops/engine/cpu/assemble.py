"""Lays scheduled steps out as a table for runtime.c, and their buffers out in one arena."""
from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.graph import Node
from ..plan import ADDRESS, ARENA, ARRAY, SIZE, TABLE, Kernel
from ..trace.steps import RESULT, Map, Output, Step, Strided, row_stride
from ..trace.symbols import Dim, Sym, ceil_div, formula, hint, largest, same
from ..trace.views import POSITIONS, Buffer, View
from . import codegen
from .native import RUNTIME, Unit

FUNCTIONS_PER_UNIT = 16  # generated functions are compiled in groups: units build in parallel, but each costs a process


def place(steps: Sequence[Step], outside: dict[Buffer, int]) -> tuple[dict[Buffer, Dim], Dim]:
    """Each temporary's offset, and the arena's size. Buffers share a slot when their lives do not overlap."""
    touched = [[view.buffer for view in (*step.writes, *step.reads)] for step in steps]
    last = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers
            if buffer not in outside and buffer.constant is None and buffer is not POSITIONS}
    slots: list[list[Dim]] = []
    free: list[int] = []
    taken: dict[Buffer, int] = {}
    for index, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer in last and buffer not in taken:
                size = buffer.size * buffer.dtype.itemsize
                slot = min(reversed(free), key=lambda slot: _misfit(size, slots[slot]), default=len(slots))
                if slot in free:
                    free.remove(slot)
                else:
                    slots.append([])
                if not any(same(size, other) for other in slots[slot]):
                    slots[slot].append(size)
                taken[buffer] = slot
        free += [taken[buffer] for buffer in dict.fromkeys(buffers) if last.get(buffer) == index]
    offsets: list[Dim] = [0]
    for sizes in slots:  # the odd line keeps equal buffers from sharing cache sets
        offsets.append(offsets[-1] + ceil_div(largest(*sizes), 64) * 64 + 192)
    return {buffer: offsets[slot] for buffer, slot in taken.items()}, offsets[-1]


def _misfit(size: Dim, others: list[Dim]) -> float:
    spare = max(map(hint, others)) - hint(size)
    return -1 if any(same(size, other) for other in others) else spare if spare >= 0 else -2 * spare


class Assembler:
    def __init__(self, steps: Sequence[Step], outside: dict[Buffer, int]) -> None:
        """`outside` numbers the buffers that are arrays of the caller's."""
        self._outside = outside
        self._offsets, arena = place(steps, outside)
        self.sizes: list[Dim] = [arena]
        self._size_at: dict[str, int] = {}
        self._words: list[int] = []
        self._patches: list[tuple[int, int, int]] = []
        self._addresses: dict[str | tuple[Unit, str], int] = {}
        self._generated: dict[str, str] = {}
        self.kernels = tuple(map(self._step, steps))

    @property
    def table(self) -> np.ndarray:
        return np.array(self._words, np.int64)

    @property
    def patches(self) -> np.ndarray:
        return np.array(self._patches, np.int32).reshape(-1, 3)

    @property
    def addresses(self) -> tuple[str | tuple[Unit, str], ...]:
        names, units = sorted(self._generated), dict[str, Unit]()
        for start in range(0, len(names), FUNCTIONS_PER_UNIT):
            group = names[start:start + FUNCTIONS_PER_UNIT]
            source = "".join(self._generated[name] for name in group)
            units |= dict.fromkeys(group, Unit(prelude='#include "scalar.h"\n' + source))
        return tuple(entry if isinstance(entry, str) else (units.get(entry[1], entry[0]), entry[1])
                     for entry in self._addresses)

    def size(self, value: Dim) -> int:
        """Its position among the sizes that the plan's `bind` returns."""
        if formula(value) not in self._size_at:
            self._size_at[formula(value)] = len(self.sizes)
            self.sizes.append(value)
        return self._size_at[formula(value)]

    def _step(self, step: Step) -> Kernel:
        start = len(self._words)
        self._words.append(0)
        self._trailers: list[tuple[int, codegen.Function]] = []
        if isinstance(step, Map):
            function = codegen.for_map(step.expr, step.out)
            cost = codegen.cost(step.expr) + 4 * function.transposes
            self._address((RUNTIME, "map"))
            for value in (function.rows, function.columns, cost, 64 * function.transposes):
                self._field(value)
            self._function(function)
            name, units, flops = function.name, [], step.out.size
            faults = {at: _fault(check.node, check.message) for at, check in enumerate(function.checks, 1)}
        else:
            self._address((step.unit, step.name))
            for value in step.fields():
                self._field(value)
            name, units, flops = step.name, [step.unit], step.flops
            faults = {code: _fault(step.nodes[0], message) for code, message in step.faults.items()}
        for word, function in self._trailers:
            self._words[word] = 8 * len(self._words)
            for value in function.args:
                self._field(value)
            units.append(Unit(prelude=function.source))
        self._words[start] = len(self._words) - start
        nodes = list(dict.fromkeys(step.nodes))
        labels = tuple(dict.fromkeys(label for node in nodes for label in node.fused or [node.label]))
        return Kernel(name, labels, tuple(node.op for node in nodes), tuple(units), self.size(flops), faults)

    def _patch(self, source: int, index: int = 0) -> None:
        self._patches.append((len(self._words) - 1, source, index))

    def _address(self, entry: str | tuple[Unit, str], offset: Dim = 0) -> None:
        self._field(offset)
        self._patch(ADDRESS, self._addresses.setdefault(entry, len(self._addresses)))

    def _function(self, function: codegen.Function) -> None:
        """Its address, and that of its arguments, which follow the call's own."""
        self._generated[function.name] = function.source
        self._address((Unit(), function.name))
        self._trailers.append((len(self._words), function))
        self._field(0)
        self._patch(TABLE)

    def _field(self, value: Any) -> None:
        if isinstance(value, View):
            self._pointer(value)
        elif isinstance(value, Strided):
            for item in (value.view, *_strides(value.view)):
                self._field(item)
        elif isinstance(value, Output):
            self._output(value)
        elif isinstance(value, Sym):
            self._words.append(0)
            self._patch(SIZE, self.size(value))
        elif isinstance(value, float):
            self._words.append(struct.unpack("q", struct.pack("d", value))[0])
        else:
            self._words.append((int(value or 0) + 2**63) % 2**64 - 2**63)

    def _pointer(self, view: View) -> None:
        buffer, offset = view.buffer, view.offset * view.buffer.dtype.itemsize
        if buffer is POSITIONS:
            self._field(None)
        elif buffer.constant is not None:
            self._address(buffer.constant, offset)
        elif buffer in self._outside:
            self._field(offset)
            self._patch(ARRAY, self._outside[buffer])
        else:
            self._field(offset + self._offsets[buffer])
            self._patch(ARENA)

    def _output(self, out: Output) -> None:
        stride = _strides(out.view)[-2] if out.strided else 0 if out.staged else row_stride(out.view)
        for item in (out.view, stride, out.bias, out.residual, out.residual and row_stride(out.residual), out.relu,
                     out.low, out.high):
            self._field(item)
        if out.epilogue is RESULT and not out.staged:
            self._words += [0, 0]
        else:
            self._function(codegen.for_epilogue(out.epilogue, out.view, out.staged))
        for stride in _strides(out.view)[:-2] if out.strided else ():
            self._field(stride)


def _strides(view: View) -> list[Dim]:
    return [0 if same(size, 1) else stride for size, stride in zip(view.shape, view.strides)]


def _fault(node: Node, message: str) -> str:
    return f"{node} failed: {message}"
