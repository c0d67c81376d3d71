"""How a kernel is spread over a device's threads, and what it takes for a GPU to launch it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from tinygrad import Device, UOp
from tinygrad.codegen import gpudims
from tinygrad.codegen.opt import Opt, OptOps
from tinygrad.codegen.opt.postrange import Scheduler
from tinygrad.dtype import AddrSpace
from tinygrad.helpers import NOLOCALS, ceildiv, round_up, to_tuple
from tinygrad.renderer import Renderer
from tinygrad.uop.ops import AxisType, KernelInfo, Ops

_BLOCK = 128  # threads; every backend allows as many
_LONGEST_SIDE = 65535  # blocks along a side of a grid. tinygrad splits a longer side into its factors.
_ROUND = 256  # so a longer side is rounded up to a multiple of this


@dataclass(frozen=True)
class Grid:
    """Every place of a shape: each has a thread on a device with blocks of threads, and a loop's trip elsewhere."""

    place: tuple[UOp, ...]
    ranges: tuple[UOp, ...]
    writes: UOp | None = None  # false in the threads that only fill up a block

    @staticmethod
    def over(shape: Sequence[int | UOp], device: str | tuple[str, ...] | None) -> Grid:
        sizes = [size for size in shape if isinstance(size, int)]
        if len(sizes) < len(shape) or not _has_blocks(device):
            ranges = tuple(UOp.range(size, axis) for axis, size in enumerate(shape))
            return Grid(ranges, ranges)
        count = math.prod(sizes)
        blocks = ceildiv(count, _BLOCK)
        block = UOp.range(blocks if blocks <= _LONGEST_SIDE else round_up(blocks, _ROUND), 0, AxisType.GLOBAL)
        thread = UOp.range(min(count, _BLOCK), 1, AxisType.LOCAL)
        number = block * _BLOCK + thread
        place = tuple(number // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
        return Grid(place, (block, thread), number < count)

    def only(self, condition: UOp) -> Grid:
        """The same grid, which writes only where `condition` holds."""
        return replace(self, writes=condition if self.writes is None else self.writes & condition)

    def store(self, name: str, out: UOp, at: Sequence[UOp], value: UOp, *loops: UOp) -> UOp:
        """The kernel that writes `value` to `out[at]` for each place, and for each trip of `loops` in turn."""
        offset = sum(index * math.prod(out.shape[axis + 1 :]) for axis, index in enumerate(at))
        assert isinstance(offset, UOp)
        target = out[tuple(at)] if self.writes is None else out.flatten().index(offset.valid(self.writes))
        return target.store(value).end(*loops, *self.ranges).sink(arg=KernelInfo(name=name, opts_to_apply=()))


def _has_blocks(device: str | tuple[str, ...] | None) -> bool:
    name = to_tuple(device or "CPU")[0]
    return not name.startswith("CPU") and not NOLOCALS and Device[name].renderer.has_local


def fit_grid(optimise: Callable[..., UOp], kernel: UOp, renderer: Renderer, **options: object) -> UOp:
    """The optimised kernel. If its grid cannot be folded to fit the device, the long sides are padded."""
    kernel = optimise(kernel, renderer, **options)
    if not renderer.has_local or not renderer.global_max:
        return kernel
    scheduler = Scheduler(kernel, renderer)
    sides = {axis: scheduler.full_shape[axis] for axis in scheduler.axes_of(AxisType.GLOBAL)}
    long = [axis for axis, size in sides.items() if isinstance(size, int) and size > _LONGEST_SIDE]
    if not long:
        return kernel
    try:
        gpudims.get_grouped_dims("gidx", tuple(sides.values()), renderer.global_max, reverse=True)
    except RuntimeError:
        for axis in long:
            scheduler.apply_opt(Opt(OptOps.PADTO, axis, _ROUND))
        return scheduler.get_optimized_ast(kernel.arg.name)
    return kernel


def keep_parameters(lower: Callable[..., UOp], kernel: UOp, renderer: Renderer, **options: object) -> UOp:
    """The lowered kernel, which off the CPU still takes the buffers that it turns out not to read."""
    lowered = lower(kernel, renderer, **options)
    if renderer.target.device == "CPU":
        return lowered
    used = _buffers(lowered)
    return lowered.replace(src=(*lowered.src, *(uop for slot, uop in _buffers(kernel).items() if slot not in used)))


def _buffers(kernel: UOp) -> dict[int, UOp]:
    return {uop.arg.slot: uop for uop in kernel.toposort() if uop.op is Ops.PARAM and uop.addrspace != AddrSpace.ALU}
