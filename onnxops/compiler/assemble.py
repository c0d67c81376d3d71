"""Lays scheduled steps out as a table for runtime.c, and their buffers out in one arena and in segments."""

from __future__ import annotations

import struct
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from ..errors import BadIndex
from ..runtime.plan import Fault, Function, Kernel, Source, Table
from ..runtime.units import RUNTIME, Unit
from ..shapes.size_program import by_level
from ..shapes.symbols import Dim, Sym, ceil_div, hint, largest, level, same
from ..system import limits
from . import codegen
from .trace.expr import RESULT
from .trace.steps import Block, Field, Map, Measure, Output, Step
from .trace.views import POSITIONS, Buffer, View

FUNCTIONS_PER_UNIT = 64  # at most, so that a large model's compile shows its progress
_WORTH_A_PROCESS = 2  # functions
BATCH_RANK = 4  # as in kernel.h
_LINE = 64  # bytes
_SLOTS_TRIED = 128  # for each buffer; trying all that are free would be quadratic in a wide graph
_TRANSPOSING_COST, _TRANSPOSING_TILE = 4, 64  # for an element, as `codegen.cost` counts; columns at a time


def flattened(steps: Sequence[Step]) -> Iterator[Step]:
    """Lists a block both before and after its steps, so that the buffers that it uses stay live through every trip."""
    for step in steps:
        yield from (step, *flattened(step.steps), step) if isinstance(step, Block) else (step,)


def place(steps: Sequence[Step], outside: Collection[Buffer]) -> tuple[dict[Buffer, Dim], Dim]:
    """Each temporary's offset, and the arena's size."""
    taken, slots = _share(steps, lambda x: x not in outside and x.constant is None and x is not POSITIONS)
    offsets: list[Dim] = [0]
    for sizes in slots:  # three extra cache lines keep buffers of equal size out of the same cache sets
        offsets.append(offsets[-1] + (ceil_div(largest(*sizes), _LINE) + 3) * _LINE)
    return {buffer: offsets[slot] for buffer, slot in taken.items()}, offsets[-1]


def place_in_segments(steps: Sequence[Step], results: Collection[Buffer]) -> dict[Buffer, int]:
    """The segment of each buffer whose size is measured."""
    return _share(steps, attrgetter("is_measured"), results)[0]


def _share(
    steps: Sequence[Step], wanted: Callable[[Buffer], bool], results: Collection[Buffer] = ()
) -> tuple[dict[Buffer, int], list[list[Dim]]]:
    """The slot of each `wanted` buffer, and the slots. Buffers share one when their lives do not overlap."""
    touched = [*([view.buffer.home for view in (*step.writes, *step.reads)] for step in steps), list(results)]
    last = {buffer: index for index, buffers in enumerate(touched) for buffer in buffers if wanted(buffer)}
    slots: list[list[Dim]] = []  # the sizes that each must hold
    free: list[int] = []
    taken: dict[Buffer, int] = {}
    for index, buffers in enumerate(touched):
        for buffer in buffers:
            if buffer in last and buffer not in taken:
                size = buffer.size * buffer.dtype.itemsize
                latest = reversed(free[-_SLOTS_TRIED:])
                slot = min(latest, key=lambda slot: _misfit(size, slots[slot]), default=len(slots))
                if slot in free:
                    free.remove(slot)
                else:
                    slots.append([])
                if not any(same(size, other) for other in slots[slot]):
                    slots[slot].append(size)
                taken[buffer] = slot
        free += [taken[buffer] for buffer in dict.fromkeys(buffers) if last.get(buffer) == index]
    return taken, slots


def _misfit(size: Dim, others: list[Dim]) -> float:
    spare = max(map(hint, others)) - hint(size)
    return -1 if any(same(size, other) for other in others) else spare if spare >= 0 else -2 * spare


@dataclass(frozen=True)
class _ArgumentsOf:
    """As a field: the address of a generated function's arguments, which follow the call's own."""

    function: codegen.Function


class Assembler:
    def __init__(self, steps: Sequence[Step], arrays: Sequence[Buffer]) -> None:
        """`arrays` are the inputs and the results. All are the caller's, but for results whose size is measured."""
        steps = list(flattened(steps))
        self._outside = {buffer: at for at, buffer in enumerate(x for x in arrays if not x.is_measured)}
        self._measures: dict[int, int] = {}  # for each level, the word of its record at which its rows are given
        has_measures = any(isinstance(step, Measure) for step in steps)
        self.segments = place_in_segments(steps, arrays) if has_measures else {}
        self._offsets, arena = place(steps, self._outside | self.segments)
        self._segment_count = len(set(self.segments.values()))
        self._sizes: dict[Dim, int] = {arena: 0}
        self._needs: dict[int, dict[tuple[int, int], None]] = defaultdict(dict)  # by level: a size, and its segment
        views = (view for step in steps if self.segments for view in (*step.writes, *step.reads))
        for buffer in dict.fromkeys(view.buffer for view in views if view.buffer.home in self.segments):
            for size in buffer.size, *buffer.extents:
                self._needs[level(size)][self.size(size * buffer.dtype.itemsize), self.segments[buffer.home]] = None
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
        return self._sizes.setdefault(value, len(self._sizes) + 2 * self._segment_count)

    @property
    def measures(self) -> bool:
        return bool(self._measures)

    def table(self, size_program: Callable[[list[Dim]], np.ndarray], is_prebuilt: Callable[[Unit], object]) -> Table:
        """`size_program` makes the rows that compute these sizes."""
        arena, *others = self._sizes
        sizes = [arena, *[0] * (2 * self._segment_count), *others]
        rows, levels = by_level(size_program(sizes), self._measures)

        def patch_level(patch: tuple[int, Source, int]) -> int:
            return level(sizes[patch[2]]) if patch[1] == Source.SIZE else 0

        if self._measures:
            self._patches.sort(key=patch_level)
        for at, word in self._measures.items():
            ends = bisect_left, bisect_right
            patches = (end(self._patches, at, key=patch_level) for end in ends)
            self._words[word : word + 5] = len(sizes), *(end(levels, at) for end in ends), *patches
        needs = [need for listed in self._needs.values() for need in listed]
        units = _units(self._generated, is_prebuilt)
        addresses = tuple(
            entry if isinstance(entry, str) else Function(units.get(entry.name, entry.unit), entry.name)
            for entry in self._addresses
        )
        return Table(
            np.array(self._words, np.int64),
            np.array(self._patches, np.int32).reshape(-1, 3),
            addresses,
            rows,
            len(sizes),
            bisect_right(levels, 0),
            tuple(tuple(size for size, its in needs if its == segment) for segment in range(self._segment_count)),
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
        elif isinstance(step, Block | Measure):
            unit, flops, faults = RUNTIME, 0, {}
            entry = name = self._block(step) if isinstance(step, Block) else self._measure(step)
        else:
            unit, name, flops = replace(step.unit, layout=tuple(self._fields(step.args))), step.unit.kernel, step.flops
            faults = {code: _fault(step.nodes[0], message) for code, message in step.faults.items()}
        self._patch(
            Source.ADDRESS, self._address(Function(unit, entry or ("entry" if unit.file else unit.kernel))), start + 1
        )
        units = [unit] * (unit is not RUNTIME) + [function.unit for _, function in self._pending]
        while self._pending:
            word, function = self._pending.pop()
            self._words[word] = 8 * len(self._words)
            self._fields(function.args)
        self._words[start] = len(self._words) - start
        nodes = list(dict.fromkeys(step.nodes))
        nodes = [node for node in nodes if not node.graphs] or nodes[-1:]  # a loop is listed for its own records alone
        labels = tuple(dict.fromkeys(label for node in nodes for label in node.fused or [node.label]))
        return Kernel(name, labels, tuple(node.op for node in nodes), tuple(units), self.size(flops), faults)

    def _measure(self, step: Measure) -> str:
        """Adds the fields of runtime.c's `Measure`, and returns that kernel's name."""
        here, least = (len(self._starts) - 1) << 32 | self._starts[-1], -(2**63) if step.least is None else step.least
        self._fields([here, step.source, step.source.dtype.itemsize, least])
        self._measures[step.level] = len(self._words)
        needs = [(size, 2 + 2 * segment) for size, segment in self._needs[step.level]]
        self._fields([[0] * 5, len(needs), needs])
        return "measure"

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
            if move.source.buffer.home is not move.target.buffer.home or not same(move.source.offset, 0)
        ]
        body = (entered + 1) << 32 | self._starts[entered + 1]
        self._fields([body, block.counter, block.limit, block.again, len(moves), moves])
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
            elif buffer in self.segments:
                self._patch(Source.SIZE, 1 + 2 * self.segments[buffer])
            else:
                self._patch(Source.ARRAY if buffer in self._outside else Source.ARENA, self._outside.get(buffer, 0))
            return
        self._words.append(0)
        if isinstance(target, codegen.Function):
            if not target.unit.file:
                self._generated[target.name] = target.unit.code
            self._patch(Source.ADDRESS, self._address(Function(target.unit, target.name)))
        elif isinstance(target, Function):
            self._patch(Source.ADDRESS, self._address(target))
        elif isinstance(target, _ArgumentsOf):
            self._pending.append((len(self._words) - 1, target.function))
            self._patch(Source.TABLE, 0)

    def _address(self, entry: str | Function) -> int:
        return self._addresses.setdefault(entry, len(self._addresses))

    def _patch(self, source: Source, index: int, word: int = -1) -> None:
        self._patches.append((word % len(self._words), source, index))


def generated_unit(*functions: str) -> Unit:
    return Unit(code='#include "scalar.h"\n' + "".join(functions))


def _units(sources: dict[str, str], is_prebuilt: Callable[[Unit], object]) -> dict[str, Unit]:
    """A unit for each generated function. Those that must be compiled are shared out evenly, one unit to a core."""

    def work(name: str) -> int:
        return len(sources[name]) * (3 if "EACH_LONG" in sources[name] else 1)

    units = {name: unit for name in sources if is_prebuilt(unit := generated_unit(sources[name]))}
    names = sorted(sources.keys() - units.keys(), key=lambda name: (-work(name), name))
    count = max(-(-len(names) // FUNCTIONS_PER_UNIT), min(limits.cpu_count(), len(names) // _WORTH_A_PROCESS))
    groups: list[list[str]] = [[] for _ in range(count)]
    for name in names:
        min(groups, key=lambda group: sum(map(work, group))).append(name)
    for group in groups:
        units |= dict.fromkeys(group, generated_unit(*(sources[name] for name in group)))
    return units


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
