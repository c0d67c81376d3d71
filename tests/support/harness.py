"""Runs the compiled path under harder conditions. It reaches into the engine, as no public option should do this.

TEST_TARGET picks the instruction set: one that this CPU has, or `wide`, which is AVX-512's tiles in plain C.
TEST_GUARD is `after` or `before`: every buffer that a kernel sees then touches an unreadable page on that side.
TEST_OPT is the C compiler's level of optimisation, such as 0.
"""

import ctypes
import mmap
import types

import numpy as np

from onnxops.runtime import native, replay, segments, target
from onnxops.runtime.constants import Constants
from onnxops.store import cache, identity

PAGE, ROOM, ROOMS = mmap.PAGESIZE, 1 << 26, 512  # each temporary gets a room of address space to itself


def install(target_name, guard, level=None):
    if guard:  # no plan that was made in another way may serve, though its compiled code may
        cache.release = lambda: f"{identity.release()} {guard} {level}"
    if level:
        native.FLAGS.append(f"-O{level}")
    if target_name:
        known = {each.name: each for each in (*target.available(), target.Target("wide", 16, 32))}
        target.best = lambda: known[target_name]
    if guard:
        _guard({"after": True, "before": False}[guard])


def _forbid(address):
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0


def _guard(after):
    from onnxops.compiler import assemble

    def empty(shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        room = -(-size // PAGE) * PAGE
        memory = np.frombuffer(mmap.mmap(-1, room + 2 * PAGE, flags=mmap.MAP_PRIVATE), np.uint8)
        _forbid(memory.ctypes.data)
        _forbid(memory.ctypes.data + PAGE + room)
        start = PAGE + (room - size) * after
        memory[start : start + size] = 0xFF  # NaN, so that an element that is never written shows
        return memory[start : start + size].view(dtype).reshape(shape)

    def fenced(array):
        copy = empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    def place(steps, outside):
        buffers = list(usual_place(steps, outside)[0])
        assert len(buffers) <= ROOMS
        return {
            buffer: index * ROOM + (ROOM - PAGE - buffer.size * buffer.dtype.itemsize if after else PAGE)
            for index, buffer in enumerate(buffers)
        }, len(buffers) * ROOM

    def place_in_segments(steps, results):
        return {buffer: index for index, buffer in enumerate(usual_segments(steps, results))}

    class Workspace:
        """Fresh for each call, so that its unreadable pages fit the plan."""

        def __init__(self, size):
            self.size, self.wasted, self.segments = 1 << 62, 0, segments.Segments()
            self._memory = mmap.mmap(-1, size + PAGE, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
            for index in range(size // ROOM):
                _forbid(self.address + replay.SCRATCH_BYTES + ((index + 1) * ROOM - PAGE if after else index * ROOM))

    def run(self, values, *args):
        replay.idle.clear()
        return usual_run(self, {**values, **{name: fenced(values[name]) for name in self.linked.reads}}, *args)

    usual_place, usual_run, usual_dense = assemble.place, replay.Bound.run, Constants.dense
    assemble.place, replay.Bound.run, replay.Workspace = place, run, Workspace
    usual_segments, assemble.place_in_segments = assemble.place_in_segments, place_in_segments
    segments.allocate = lambda need, capacity: empty((max(need, 0),), np.uint8)
    Constants.dense = lambda self, key: fenced(usual_dense(self, key))
    replay.np = types.SimpleNamespace(**{**vars(np), "empty": empty})
    replay.limits = types.SimpleNamespace(check_allocation=lambda size: None)
