"""Runs one plan's table. This is on the path of every call, so it does as little as it can."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..errors import NodeError
from ..parse.dtypes import NATIVE
from ..parse.graph import Value
from ..system import limits
from ..system.allocation import Recycler
from ..system.platforms import HERE
from .constants import Constants
from .native import Library
from .plan import FIXED_POINT, Fault, Plan
from .segments import Segments
from .units import RUNTIME, Unit

SCRATCH_BYTES = 4 << 20  # as in kernel.h
_DATA_OFFSET = object.__basicsize__  # of the data pointer in an ndarray; it is part of numpy's C interface
_MODEST = 32 << 20  # bytes; a workspace up to this size is always kept
_RECYCLED = 32 << 20  # bytes of outputs, from which on a plan that is run again reuses their memory
_LEAP = 4  # times the memory in use; a larger need does not come from a loop's steady growth
_runtimes: list[Library] = []  # the first one loaded serves the whole process, as it holds the pool of threads


def _runtime(library: Library) -> ctypes.CDLL:
    if not _runtimes:
        library.handle.reset()
        library.handle.run_on_arrays.restype = ctypes.c_int64
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=library.handle.reset)
        _runtimes.append(library)
    return _runtimes[0].handle


class Workspace:
    """The memory of one running call. It is private, so a forked child has its own."""

    def __init__(self, size: int) -> None:
        self.size, self.wasted, self.segments = size, 0, Segments()
        try:
            self._memory = HERE.private_memory(size)
        except OSError as error:
            raise NodeError(f"the model ran out of memory: it needs {size:,} bytes more ({error.strerror})") from None
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if size > 2 * SCRATCH_BYTES:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE, SCRATCH_BYTES)


idle: list[Workspace] = []  # shared by all models


class DroppedResults:
    """The memory of large results that a model's callers have dropped. It is kept for one choice of outputs."""

    def __init__(self) -> None:
        self._outputs: tuple[str, ...] | None = None
        self._recycler = Recycler()

    def recycler(self, outputs: tuple[str, ...], large: bool) -> Recycler | None:
        """For a plan whose outputs are `large`, or were at its last run. The first such call keeps nothing."""
        if large and outputs == self._outputs:
            return self._recycler
        self._recycler.spare.clear()
        self._outputs, self._recycler = outputs if large else None, Recycler()
        return None


class Linked:
    """A plan with its code loaded and its constants in place."""

    def __init__(
        self,
        plan: Plan,
        constants: Constants,
        libraries: dict[Unit, Library],
        recycler: Callable[[bool], Recycler | None],
    ) -> None:
        self.plan, self.last_need, table = plan, 0, plan.table
        self.recycler, self.was_large = recycler, False
        self._libraries = libraries
        self.runtime = _runtime(self._libraries[RUNTIME])
        constants.packing.finish()
        self._arrays = {key: constants.dense(key) for key in table.constants}
        addresses = [
            self._arrays[entry].ctypes.data
            if isinstance(entry, str)
            else self._libraries[entry.unit].address(entry.name)
            for entry in table.addresses
        ]
        arrays = table.words, table.patches, table.size_program[: table.early_rows]
        parts = [word for part in arrays for word in (len(part), part.ctypes.data)]
        self._header = np.array([*parts, *addresses], np.uint64)  # runtime.c's `Plan`
        self.address = self._header.ctypes.data
        self.loads = {name: constants[key] for name, key in plan.loads.items()}
        self.reads = [spec.name for spec in plan.inputs if spec.dtype is not None]
        self.writes = tuple(result.name for result in plan.results if result.elements is None)
        self.grows = any(spec.spaced is not None for spec in plan.inputs)  # it reads a cache that grows
        count = len(self.reads) + sum(result.elements is result.segment is None for result in plan.results)
        self.request = functools.partial(struct.Struct(f"{8 + count}Q").pack, self.address, _DATA_OFFSET, count)

    def bind(self, variables: tuple[int, ...]) -> Bound | None:
        """The plan for these values of its variables, or None if a guard refuses them."""
        table = self.plan.table
        sizes = np.empty(table.size_count + 2 * len(table.size_program), np.int64)  # the rest is scratch space
        if measures := self.plan.fallback:  # the plan computes the other rows as it runs
            sizes[:] = 0
        try:
            covered = self.runtime.compute_sizes(
                ctypes.c_void_p(self.address),
                array("q", variables).tobytes(),
                ctypes.c_void_p(sizes.ctypes.data),
                table.size_count,
            )
        except OverflowError:
            return None
        return Bound(self, sizes if measures else sizes[: table.size_count]) if covered else None


def variables_of(plan: Plan, values: dict[str, Value]) -> tuple[int, ...] | None:
    """The dims and elements that a plan's sizes follow from. None if the values have other types or ranks."""
    variables: list[int] = []
    for spec in plan.inputs:
        value = values[spec.name]
        if spec.dtype is None:
            if isinstance(value, np.ndarray) and value.dtype in NATIVE:
                return None
            continue
        if not isinstance(value, np.ndarray) or value.dtype != spec.dtype or value.ndim != spec.rank:
            return None
        variables += value.shape
        if spec.spaced is not None:
            variables.append(value.strides[spec.spaced] // value.itemsize)
        if spec.elements:
            if spec.elements != value.size:
                return None
            variables += _elements(value)
        if spec.content is not None and value.tobytes() != spec.content:
            return None
    return tuple(variables)


def _elements(value: np.ndarray) -> list[int]:
    if value.dtype.kind == "f":  # one that fixed point cannot hold becomes 0, which a guard refuses
        return [int(number * FIXED_POINT) if abs(number) < 2**16 else 0 for number in value.ravel().tolist()]
    return value.ravel().tolist()


class Bound:
    """A plan for one shape of each input."""

    def __init__(self, linked: Linked, computed: np.ndarray) -> None:
        plan, sizes, self._packed = linked.plan, computed[: linked.plan.table.size_count].tolist(), computed.tobytes()
        self.linked, self.plan, self.sizes = linked, plan, sizes
        self.outputs = [
            (result.name, tuple([sizes[at] for at in result.dims]), result.dtype)
            for result in plan.results
            if result.elements is result.segment is None
        ]
        self.need = SCRATCH_BYTES + plan.table.words.nbytes + 64 + sizes[0]
        output_bytes = sum(prod(shape) * dtype.itemsize for _, shape, dtype in self.outputs)
        self._recycles = output_bytes >= _RECYCLED
        try:
            limits.check_allocation(self.need + output_bytes)
        except MemoryError as error:
            largest = max(plan.kernels, key=lambda kernel: sizes[kernel.flops], default=None)
            place = f" at node {largest.nodes[0]!r}" if largest else ""
            raise NodeError(f"the model cannot run{place}: {error}") from None
        self.ints = {
            result.name: np.array([sizes[at] for at in result.elements], result.dtype).reshape(
                [sizes[at] for at in result.dims]
            )
            for result in plan.results
            if result.elements is not None
        }

    def run(
        self,
        values: dict[str, Value],
        threads: int,
        times: int = 0,
        journal: int = 0,
        stop: Callable[[], None] | None = None,
        into: dict[str, np.ndarray] | None = None,
    ) -> dict[str, Value] | None:
        """The arrays that the plan writes, or None if its fallback must run. `times` is the address of two int64 for
        each kernel: its nanoseconds, and its runs. `stop` is called now and then in a long loop. `into` has the memory
        for every output, in order."""
        linked, need = self.linked, self.need
        outputs, recycler = into or {}, None
        if self._recycles or linked.was_large:
            recycler, linked.was_large = linked.recycler(self._recycles), self._recycles
        for name, shape, dtype in () if into else self.outputs:
            outputs[name] = recycler.empty(name, shape, dtype) if recycler else np.empty(shape, dtype)
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(need)
        if workspace.size < need:
            workspace = Workspace(need + need // 8)
        sizes: Any = self._packed
        if measures := self.plan.fallback:
            sizes = (ctypes.c_int64 * (len(sizes) // 8)).from_buffer_copy(sizes)
            if not self._grow(workspace, sizes, 0):
                return None
        status = -1
        while status := linked.runtime.run_on_arrays(
            linked.request(
                threads,
                workspace.address,
                times,
                journal,
                ~status,
                *map(id, map(values.__getitem__, linked.reads)),
                *map(id, outputs.values()),
            ),
            sizes,
        ):
            if status > 0:
                break
            if stop:
                stop()
            if measures and not self._grow(workspace, sizes, ~status >> 32):
                return None
        if status and (kernel := self.plan.kernels[(status >> 32) - 1]).faults:
            value = ctypes.c_int64.from_address(workspace.address).value
            raise _error(kernel.faults[status & 0xFFFFFFFF], value, sizes if measures else self.sizes)
        if measures:
            if not status:
                outputs |= workspace.segments.results(self.plan, sizes)
                outputs = {name: outputs[name] for name in linked.writes}
            if workspace.segments.size > _MODEST:
                workspace.segments = Segments()
        if workspace.size <= _MODEST or self._worth_keeping(workspace):
            idle.append(workspace)
        linked.last_need = need
        return None if status else outputs

    def _grow(self, workspace: Workspace, sizes: ctypes.Array[ctypes.c_int64], kernel: int) -> bool:
        """False if the fallback must run. A size that is far too large may belong to a branch that is not taken."""
        try:
            workspace.segments.grow(self.plan, sizes)
            return True
        except MemoryError as error:
            if max(sizes[at] for needs in self.plan.table.segments for at in needs) > _LEAP * workspace.segments.size:
                return False
            node = self.plan.kernels[kernel].nodes[0]
            raise NodeError(f"the model outgrew the memory at node {node!r}: {error}") from None

    def _worth_keeping(self, workspace: Workspace) -> bool:
        """Not after one outsized call, nor once it has long been much larger than calls need."""
        workspace.wasted = workspace.wasted + 1 if workspace.size > 4 * self.need else 0
        return workspace.wasted < 256 and (bool(workspace.wasted) or self.need <= 4 * self.linked.last_need)


def _error(fault: Fault, value: int, sizes: Sequence[int]) -> NodeError:
    reason = fault.message.format(value, *(sizes[at] for at in fault.sizes))
    error = NodeError(f"{fault.node} failed: {reason}")
    error.fault, error.__cause__ = fault, IndexError(reason) if fault.bad_index else None
    return error
