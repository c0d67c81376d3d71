"""Runs one plan's table. This is on the path of every call, so it does as little as it can."""
from __future__ import annotations

import ctypes
import mmap
import os
import struct
from collections.abc import Callable, MutableMapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ...core.graph import Value
from ...errors import NodeError
from ...system import limits
from ..constants import Constants
from ..plan import Plan, Stage
from .native import RUNTIME, Library, Unit, libraries
from .target import Target

SCRATCH_BYTES = 4 << 20  # as in kernel.h
_DATA_OFFSET = object.__basicsize__  # of the data pointer in an ndarray; it is part of numpy's C interface
_MODEST = 32 << 20  # bytes; a workspace up to this size is always kept
_pool: list[Library] = []  # the first runtime loaded serves the whole process


def _start(library: Library) -> Callable[[bytes, bytes], int]:
    if not _pool:
        library.handle.reset()
        library.handle.replay.restype = ctypes.c_int64
        os.register_at_fork(after_in_child=library.handle.reset)
        _pool.append(library)
    return _pool[0].handle.replay


class Workspace:
    """The memory of one running call. It is private, so a forked child has its own."""

    def __init__(self, size: int) -> None:
        self.size, self.wasted = size, 0
        try:
            self._memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        except OSError as error:
            raise NodeError(f"the model ran out of memory: it needs {size:,} bytes more ({error.strerror})") from None
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        if size > 2 * SCRATCH_BYTES:
            with suppress(AttributeError, OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE, SCRATCH_BYTES)


idle: list[Workspace] = []  # shared by all models


class Linked:
    """A plan with its code loaded and its constants in place."""

    def __init__(self, plan: Plan, constants: Constants, target: Target, binaries: MutableMapping[str, bytes]) -> None:
        self.plan, self.last_need = plan, 0
        units: list[Unit] = [entry[0] for entry in plan.addresses if not isinstance(entry, str)]
        self._libraries = libraries([RUNTIME, *units] if units else [], target, binaries)
        self.replay = _start(self._libraries[RUNTIME]) if units else None
        self._arrays = {key: constants.dense(key) for key in plan.addresses if isinstance(key, str)}
        addresses = [self._arrays[entry].ctypes.data if isinstance(entry, str)
                     else self._libraries[entry[0]].address(entry[1]) for entry in plan.addresses]
        self._header = np.array([len(plan.table), len(plan.patches), _DATA_OFFSET, plan.table.ctypes.data,
                                 plan.patches.ctypes.data, *addresses], np.uint64)
        self.address = self._header.ctypes.data
        self.loads = {name: constants[key] for name, key in plan.loads.items()}
        self.reads = [spec.name for spec in plan.inputs if spec.dtype is not None]
        self.writes = tuple(result.name for result in plan.results if result.elements is None)
        valued = any(spec.elements or spec.content is not None for spec in plan.inputs)
        self._plain = not (plan.host or plan.rest or valued)
        self.pack = struct.Struct(f"{4 + len(self.reads) + len(self.writes)}Q").pack
        scope: dict[str, Any] = {}
        exec(plan.binder, scope)  # integer arithmetic that symbols.py wrote; no text from a model is in it
        self._bind = scope["bind"]

    def makes_all(self, stage: Stage) -> bool:
        """Whether it returns just the stage's outputs, in their order, and relies on no input's elements."""
        return self._plain and self.writes == stage.outputs

    def bind(self, values: dict[str, Value]) -> Bound | None:
        """The plan for these very shapes, or None if it does not cover them."""
        variables: list[Any] = []
        for spec in self.plan.inputs:
            value = values[spec.name]
            if spec.dtype is None:
                from ...core.dtypes import NATIVE  # it imports ml_dtypes, which takes longer than a whole warm start
                if isinstance(value, np.ndarray) and value.dtype in NATIVE:
                    return None
                variables.append(None)
            elif not isinstance(value, np.ndarray) or value.dtype != spec.dtype or value.ndim != spec.rank or (
                    spec.content is not None and value.tobytes() != spec.content):
                return None
            else:
                variables.append((value.shape, value.ravel()[:65].tolist() if spec.elements else None))
        sizes = self._bind(variables)
        return None if sizes is None else Bound(self, sizes)


class Bound:
    def __init__(self, linked: Linked, sizes: list[int]) -> None:
        plan = linked.plan
        self.linked, self.plan, self.sizes = linked, plan, sizes
        self._outputs = [(result.name, tuple([sizes[at] for at in result.dims]), result.dtype)
                         for result in plan.results if result.elements is None]
        self._need = SCRATCH_BYTES + plan.table.nbytes + 64 + sizes[0]
        try:
            limits.check_allocation(self._need + sum(prod(shape) * dtype.itemsize for _, shape, dtype in self._outputs))
            self._packed = struct.pack(f"{len(sizes)}q", *sizes)
        except (MemoryError, struct.error) as error:
            largest = max(plan.kernels, key=lambda kernel: sizes[kernel.flops], default=None)
            place = f" at node {largest.nodes[0]!r}" if largest else ""
            raise NodeError(f"the model cannot run{place}: {error}") from None
        self.ints = {result.name: np.array([sizes[at] for at in result.elements], result.dtype).reshape(
            [sizes[at] for at in result.dims]) for result in plan.results if result.elements is not None}

    def run(self, values: dict[str, Value], threads: int, times: int = 0) -> dict[str, Value]:
        """The arrays that the plan writes. `times` is the address of an int64 for each kernel's nanoseconds."""
        linked, need = self.linked, self._need
        outputs = {}
        for name, shape, dtype in self._outputs:
            outputs[name] = np.empty(shape, dtype)
        if not linked.replay:
            return outputs
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace(need)
        if workspace.size < need:
            workspace = Workspace(need + need // 8)
        fault = linked.replay(linked.pack(linked.address, threads, workspace.address, times,
                                          *map(id, map(values.__getitem__, linked.reads)), *map(id, outputs.values())),
                              self._packed)
        if workspace.size <= _MODEST or self._worth_keeping(workspace):
            idle.append(workspace)
        linked.last_need = need
        if fault:
            raise NodeError(self.plan.kernels[(fault >> 32) - 1].faults[fault & 0xFFFFFFFF])
        return outputs

    def _worth_keeping(self, workspace: Workspace) -> bool:
        """Not after one outsized call, nor once it has long been much larger than calls need."""
        workspace.wasted = workspace.wasted + 1 if workspace.size > 4 * self._need else 0
        return workspace.wasted < 256 and (bool(workspace.wasted) or self._need <= 4 * self.linked.last_need)
