"""Lays scheduled steps out as a table for runtime.c, and their buffers out in one arena."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import BadIndex
from ..runtime.plan import Fault, Function, Kernel, Source, Table
from ..runtime.units import RUNTIME, Unit
from ..shapes.symbols import Dim, Sym, ceil_div, hint, largest, same
from ..system import limits
from . import codegen
from .trace.expr import RESULT
from .trace.steps import Block, Field, Map, Output, Step
from .trace.views import POSITIONS, Buffer, View

FUNCTIONS_PER_UNIT = 16  # generated functions are compiled in groups: units build in parallel, but each costs a process
_WORTH_A_PROCESS = 2  # functions
BATCH_RANK = 4  # as in kernel.h
_LINE = 64  # bytes
_TRANSPOSING_COST, _TRANSPOSING_TILE = 4, 64  # for an element, as `codegen.cost` counts; columns at a time


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    """Lists a block both before and after its steps, so that the buffers that it uses stay live through every trip."""
    for step in steps:
        yield from (step, *flattened(step.steps), step) if isinstance(step, Block) else (step,)


def place(steps: Sequence[Step], outside: Mapping[Buffer, int]) -> tuple[dict[Buffer, Dim], Dim]:
    """Each temporary's offset, and the arena's size. Buffers share a slot when their lives do not overlap."""
    touched = [[view.buffer.home for view in (*step.writes, *step.reads)] for step in steps]
    last = {
        buffer: index
        for index, buffers in enumerate(touched)
        for buffer in buffers
        if buffer not in outside and buffer.constant is None and buffer is not POSITIONS
    }
    slots: list[list[Dim]] = []  # the sizes that each must hold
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
    for sizes in slots:  # three extra cache lines keep buffers of equal size out of the same cache sets
        offsets.append(offsets[-1] + (ceil_div(largest(*sizes), _LINE) + 3) * _LINE)
    return {buffer: offsets[slot] for buffer, slot in taken.items()}, offsets[-1]


def _misfit(size: Dim, others: list[Dim]) -> float:
    spare = max(map(hint, others)) - hint(size)
    return -1 if any(same(size, other) for other in others) else spare if spare >= 0 else -2 * spare


@dataclass(frozen=True)
class _ArgumentsOf:
    """As a field: the address of a generated function's arguments, which follow the call's own."""

    function: codegen.Function


class Assembler:
    def __init__(self, steps: Sequence[Step], outside: Mapping[Buffer, int]) -> None:
        """`outside` numbers the buffers that are arrays of the caller's."""
        self._outside, steps = outside, list(flattened(steps))
        self._offsets, arena = place(steps, outside)
        self.sizes: dict[Dim, int] = {arena: 0}
        self._words: list[int] = []
        self._patches: list[tuple[int, Source, int]] = []
        self._addresses: dict[str | Function, int] = {}
        self._generated: dict[str, str] = {}
        self._pending: list[tuple[int, codegen.Function]] = []  # the words that are to point at these arguments
        self._starts: list[int] = []  # the first word of each record
        self._open: dict[Block, int] = {}  # the number of the record that entered it
        self.kernels = tuple(map(self._step, steps))

    def size(self, value: Dim) -> int:
        """Its position among the sizes that the plan computes for each shape of its inputs."""
        return self.sizes.setdefault(value, len(self.sizes))

    def table(self, size_program: np.ndarray) -> Table:
        names, units = sorted(self._generated), dict[str, Unit]()
        count = max(-(-len(names) // FUNCTIONS_PER_UNIT), min(limits.cpu_count(), len(names) // _WORTH_A_PROCESS))
        for group in (names[start::count] for start in range(count)):
            units |= dict.fromkeys(group, Unit(code='#include "scalar.h"\n' + "".join(map(self._generated.get, group))))  # type: ignore[arg-type]
        addresses = tuple(
            entry if isinstance(entry, str) else Function(units.get(entry.name, entry.unit), entry.name)
            for entry in self._addresses
        )
        return Table(
            np.array(self._words, np.int64),
            np.array(self._patches, np.int32).reshape(-1, 3),
            addresses,
            size_program,
            len(self.sizes),
        )

    def _step(self, step: Step) -> Kernel:
        """A record of the table: its length, the kernel's address, its struct, and its generated code's arguments."""
        start = len(self._words)
        self._starts.append(start)
        self._words += [0, 0]
        entry = ""
        if isinstance(step, Map):
            function = codegen.for_map(step.expr, step.out)
            unit, name, flops = RUNTIME, function.name, step.out.size
            self._fields(
                dict(
                    rows=function.rows,
                    columns=function.columns,
                    cost=codegen.cost(step.expr) + _TRANSPOSING_COST * function.transposes,
                    tile=_TRANSPOSING_TILE * function.transposes,
                    code=function,
                    args=_ArgumentsOf(function),
                )
            )
            faults = {
                code: _fault(check.node, check.message, tuple(map(self.size, check.sizes)))
                for code, check in enumerate(function.checks, 1)
            }
        elif isinstance(step, Block):
            unit, name, flops, faults = RUNTIME, self._block(step), 0, {}
            entry = name
        else:
            unit, name, flops = replace(step.unit, layout=tuple(self._fields(step.args))), step.unit.kernel, step.flops
            faults = {code: _fault(step.nodes[0], message) for code, message in step.faults.items()}
        self._patch(
            Source.ADDRESS, self._address(Function(unit, entry or ("entry" if unit.file else unit.kernel))), start + 1
        )
        units = [unit] * (unit is not RUNTIME) + [Unit(code=function.source) for _, function in self._pending]
        while self._pending:
            word, function = self._pending.pop()
            self._words[word] = 8 * len(self._words)
            self._fields(function.args)
        self._words[start] = len(self._words) - start
        nodes = list(dict.fromkeys(step.nodes))
        nodes = [node for node in nodes if not node.graphs] or nodes[-1:]  # a loop is listed for its own records alone
        labels = tuple(dict.fromkeys(label for node in nodes for label in node.fused or [node.label]))
        return Kernel(name, labels, tuple(node.op for node in nodes), tuple(units), self.size(flops), faults)

    def _block(self, block: Block) -> str:
        """Adds the fields of runtime.c's `Enter` or `EndTrip`, and returns that kernel's name."""
        if block not in self._open:
            self._open[block] = len(self._starts) - 1
            self._fields([0, block.counter, block.limit, block.first])
            return "enter_block"
        entered = self._open.pop(block)
        moves = [
            (move.source, move.target, move.source.size * move.source.buffer.dtype.itemsize, move.piled)
            for move in block.moves
            if move.source.buffer.lies_in is not move.target.buffer
        ]
        body = (entered + 1) << 32 | self._starts[entered + 1]
        self._fields([body, block.counter, block.limit, block.again, block.grows, len(moves), moves])
        self._words[self._starts[entered] + 2] = len(self._starts) << 32 | len(self._words)
        return "end_trip"

    def _fields(self, value: Field | object, path: str = "") -> list[tuple[str, str]]:
        """Adds a word for each field in `value`. Returns how C names each, and its kind."""
        if isinstance(value, Output):
            value = _output_struct(value)
        if isinstance(value, dict):
            return [leaf for key, item in value.items() for leaf in self._fields(item, f"{path}.{key}")]
        if isinstance(value, list | tuple):
            return [leaf for at, item in enumerate(value) for leaf in self._fields(item, f"{path}[{at}]")]
        if isinstance(value, float):
            self._words += struct.unpack("q", struct.pack("d", value))
            return [(path, "REAL")]
        if isinstance(value, int | np.integer | Sym):
            self._integer(value)
            return [(path, "INTEGER")]
        self._pointer(value)
        return [(path, "POINTER")]

    def _integer(self, value: Dim | np.integer) -> None:
        self._words.append(0 if isinstance(value, Sym) else (int(value) + 2**63) % 2**64 - 2**63)
        if isinstance(value, Sym):
            self._patch(Source.SIZE, self.size(value))

    def _pointer(self, target: object) -> None:
        if isinstance(target, View) and (buffer := target.buffer.home) is not POSITIONS:
            self._integer(target.offset * buffer.dtype.itemsize + self._offsets.get(buffer, 0))
            if buffer.constant is not None:
                self._patch(Source.ADDRESS, self._address(buffer.constant))
            else:
                self._patch(Source.ARRAY if buffer in self._outside else Source.ARENA, self._outside.get(buffer, 0))
            return
        self._words.append(0)
        if isinstance(target, codegen.Function):
            self._generated[target.name] = target.source
            self._patch(Source.ADDRESS, self._address(Function(Unit(), target.name)))
        elif isinstance(target, _ArgumentsOf):
            self._pending.append((len(self._words) - 1, target.function))
            self._patch(Source.TABLE, 0)

    def _address(self, entry: str | Function) -> int:
        return self._addresses.setdefault(entry, len(self._addresses))

    def _patch(self, source: Source, index: int, word: int = -1) -> None:
        self._patches.append((word % len(self._words), source, index))


def _output_struct(out: Output) -> dict[str, object]:
    *batch, stride, _ = (
        out.view.steps if out.batched else [0] * BATCH_RANK + [0 if out.staged else out.view.row_stride, 1]
    )
    has_epilogue = out.epilogue is not RESULT or out.staged
    function = codegen.for_epilogue(out.epilogue, out.view, out.staged) if has_epilogue else None
    return dict(
        data=out.view,
        stride=stride,
        bias=out.bias,
        residual=out.residual,
        residual_stride=out.residual.row_stride if out.residual else 0,
        clamp=dict(relu=out.relu, low=out.low, high=out.high),
        epilogue=function,
        args=function and _ArgumentsOf(function),
        batch=batch,
    )


def _fault(node: object, message: str, sizes: tuple[int, ...] = ()) -> Fault:
    return Fault(str(node), str(message), isinstance(message, BadIndex), sizes)
