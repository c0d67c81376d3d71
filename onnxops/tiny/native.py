"""A call of native code as one kernel of a tinygrad graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
from tinygrad import Device, Tensor, UOp
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo

from ..errors import OnnxError
from ..system.platforms import HERE
from .patches import session
from .tensors import adopt, tiny_dtype

MAX_BUFFERS = 60  # that a CPU kernel may take, besides the hook
_NAME = "onnxops_model"
# From the inputs, and the gradients of the outputs that have one, by position, to those of the inputs.
Gradient = Callable[[list[Tensor], dict[int, Tensor]], Sequence[Tensor | None]]


class NativeCall:
    """The first of `hook`'s words is a function, which is called with `hook` and the list of all the buffers.

    The outputs are flat, and no two may be alike in both size and type: that is all that tells their gradients apart.
    """

    def __init__(self, hook: np.ndarray, outputs: Sequence[tuple[int, np.dtype]], gradient: Gradient) -> None:
        self._hook, self._outputs = hook, [(size, tiny_dtype(dtype)) for size, dtype in outputs]
        self._gradient = functools.partial(_gradients, self._outputs, gradient)  # tinygrad's caches go by its identity

    def __call__(self, inputs: Sequence[Tensor], owner: object) -> list[Tensor]:
        """`owner` lives as long as any graph or TinyJit holds the call."""
        hook = adopt(self._hook, "CPU").uop
        vars(hook.buffer).update(owner=owner, __reduce_ex__=_refuse_pickling)
        outputs = [UOp.new_buffer("CPU", size, dtype) for size, dtype in self._outputs]
        args = [*outputs, *(x.contiguous().uop for x in inputs), hook]
        with session():  # opening the CPU there takes its kernels from our cache
            target = Device["CPU"].renderer.target
        buffers = [UOp.placeholder((arg.max_numel(),), arg.dtype, slot, device="CPU") for slot, arg in enumerate(args)]
        slots, sink = tuple(range(len(args))), UOp.sink(*buffers, arg=KernelInfo(_NAME))
        info = ProgramInfo(_NAME, (1, 1, 1), None, (), slots, slots[: len(outputs)], slots[len(outputs) :], target)
        parts = sink, UOp(Ops.LINEAR, src=(*buffers, sink)), UOp(Ops.SOURCE, arg=_source(len(args) - 1))
        call = UOp(Ops.PROGRAM, src=parts, arg=info).call(*args, grad_fxn=self._gradient)
        return [Tensor(output.after(call)) for output in outputs]


def _source(count: int) -> str:
    names = [f"b{slot}" for slot in range(count)]
    return f"""{HERE.calling_convention}void {_NAME}({", ".join(f"void *{name}" for name in names)}, void **hook) {{
  void *buffers[] = {{{", ".join(names)}}};
  ((void ({HERE.calling_convention}*)(void **, void **))hook[0])(hook, buffers);
}}"""


def _gradients(
    outputs: Sequence[object], gradient: Gradient, *seeds: UOp, call: UOp | None = None
) -> tuple[UOp | None, ...]:
    if call is None:  # so tinygrad passes it beside a single gradient
        seeds, call = seeds[:1], seeds[1]
    inputs = list(map(Tensor, call.src[1 + len(outputs) : -1]))
    found = gradient(inputs, {outputs.index((seed.max_numel(), seed.dtype)): Tensor(seed) for seed in seeds})
    return *[None] * len(outputs), *(None if one is None else one.uop for one in found), None


def _refuse_pickling(protocol: int) -> NoReturn:
    raise OnnxError(
        "a TinyJit or a lazy Tensor that holds run.frozen cannot be pickled, as it points at this process's memory: "
        "pickle the model instead, or record run(...)"
    )
