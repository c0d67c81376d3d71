"""A Python function as one kernel of a tinygrad graph."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from tinygrad import Tensor, UOp
from tinygrad.engine.realize import compile_linear
from tinygrad.helpers import getenv
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo

from ...errors import OnnxError
from . import patches
from .arithmetic import is_opaque
from .observers import PYTHON_KERNEL, is_python
from .tensors import adopt, tiny_dtype

# From the inputs, and the gradients of the outputs that have one, by position, to those of the inputs.
Gradient = Callable[[list[Tensor], dict[int, Tensor]], Sequence[Tensor | None]]
Plain = Callable[[Sequence[Tensor]], Tensor]  # computes a kernel's one output on tinygrad's own kernels


class View(NamedTuple):
    """A transpose, and then a reshape."""

    source: tuple[int, ...]
    order: tuple[int, ...]
    result: tuple[int, ...]


def unviewed(x: Tensor, kept: Container[UOp]) -> tuple[Tensor, tuple[View, ...]]:
    """The Tensor that `x` is a transpose of, with the views that lead to `x`. It looks behind none of `kept`."""
    views: tuple[View, ...] = ()
    uop = x.uop
    while uop.op in (Ops.RESHAPE, Ops.PERMUTE) and uop not in kept:
        if uop.op is Ops.PERMUTE:
            views, x = (View(uop.src[0].max_shape, uop.marg, x.uop.max_shape), *views), Tensor(uop.src[0])
        uop = uop.src[0]
    if is_opaque(uop) and uop not in kept:  # storing a value rounds it too
        x = Tensor(uop.src[2]).reshape(x.shape)
    return x, views


def can_call_python() -> bool:
    """Not in the mode in which tinygrad's CPU launches its kernels from a native queue."""
    return not getenv("HCQ2")


class PythonKernel:
    """The outputs are flat. No two may be alike in both size and type, since only that tells their gradients apart."""

    def __init__(self, outputs: Sequence[tuple[int, np.dtype]], gradient: Gradient) -> None:
        self._outputs = [(size, tiny_dtype(dtype)) for size, dtype in outputs]
        self._gradient = functools.partial(_gradients, self._outputs, gradient)  # tinygrad's caches go by its identity

    def __call__(
        self, function: Callable[[list[memoryview]], None], inputs: Sequence[Tensor], plain: Plain | None = None
    ) -> list[Tensor]:
        """`function` gets the outputs' memory and then the inputs'. Any graph or TinyJit that calls it holds it."""
        patches.observe_launches()
        copyreg.pickle(UOp, _reduce)
        owner = adopt(np.zeros(1, np.uint8), "CPU").uop
        vars(owner.buffer).update(function=function, plain=plain, __reduce_ex__=_refuse_pickling)
        outputs = [UOp.new_buffer("CPU", size, dtype) for size, dtype in self._outputs]
        args = [*outputs, *(x.contiguous().uop for x in inputs), owner]
        buffers = [UOp.placeholder((arg.max_numel(),), arg.dtype, slot, device="CPU") for slot, arg in enumerate(args)]
        slots, sink = tuple(range(len(args))), UOp.sink(*buffers, arg=KernelInfo(PYTHON_KERNEL))
        info = ProgramInfo(PYTHON_KERNEL, (1, 1, 1), None, (), slots, slots[: len(outputs)], slots[len(outputs) :])
        parts = sink, UOp(Ops.LINEAR, src=(*buffers, sink)), UOp(Ops.SOURCE, arg=""), UOp(Ops.BINARY, arg=b"")
        call = UOp(Ops.PROGRAM, src=parts, arg=info).call(*args, grad_fxn=self._gradient)
        return [Tensor(output.after(call)) for output in outputs]


def _gradients(
    outputs: Sequence[object], gradient: Gradient, *seeds: UOp, call: UOp | None = None
) -> tuple[UOp | None, ...]:
    if call is None:  # so tinygrad passes it beside a single gradient
        seeds, call = seeds[:1], seeds[1]
    inputs = list(map(Tensor, call.src[1 + len(outputs) : -1]))
    found = gradient(inputs, {outputs.index((seed.max_numel(), seed.dtype)): Tensor(seed) for seed in seeds})
    return *[None] * len(outputs), *(None if one is None else one.uop for one in found), None


def _plain_form(call: UOp) -> Plain | None:
    return vars(call.src[-1].buffer)["plain"] if is_python(call) else None


def _reduce(uop: UOp) -> tuple[Any, ...]:
    """In the pickle of a lazy result, each kernel that has a `Plain` form gives way to tinygrad's own ops."""
    if uop.op is Ops.AFTER and (call := uop.src[-1]).op is Ops.CALL and (plain := _plain_form(call)):
        uop = plain(list(map(Tensor, call.src[2:-1]))).flatten().contiguous().uop
    return uop.__reduce__()


def without_python(linear: UOp) -> UOp:
    """A TinyJit's recording for another process: each kernel that has a `Plain` form gives way to tinygrad's own."""
    calls: list[UOp] = []
    for call in linear.src:
        if plain := _plain_form(call):
            args = {UOp.new_buffer("CPU", arg.max_numel(), arg.dtype): arg for arg in call.src[1:-1]}
            out, *inputs = map(Tensor, args)
            with patches.session():
                kernels = compile_linear(out.assign(plain(inputs).flatten()).schedule_linear())
            calls += kernels.substitute(args, walk=True).src
        else:
            calls.append(call)
    return linear.replace(src=tuple(calls))


def _refuse_pickling(protocol: int) -> NoReturn:
    raise OnnxError(
        "a lazy result of run.frozen, or a TinyJit that holds one, cannot be pickled, as it points at this process's "
        "memory: realise the result, pickle the model instead, or use run(...)"
    )
