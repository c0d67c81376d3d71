"""Turns a function on Tensors into C, without compiling or running anything."""

from __future__ import annotations

import platform
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Context, Tensor, UOp, device, helpers
from tinygrad.schedule import create_linear_with_vars
from tinygrad.tensor import transform_to_call
from tinygrad.uop.ops import Ops

from ...parse.graph import Value
from .kernels import CpuRenderer, program_for, trim_caches
from .patches import session
from .state import Cache, Unreadable, changed_state
from .tensors import numpy_dtype, tiny_dtype

Spec = tuple[Sequence[int], np.dtype]


@dataclass
class Buffer:
    """One of the inputs, a constant table, or else scratch or an output."""

    nbytes: int
    input: int | None = None
    data: np.ndarray | None = None  # its bytes, as uint8


@dataclass(frozen=True)
class Output:
    """A result, C-contiguous in a buffer of its own."""

    buffer: int
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Kernel:
    """`source` defines `void name(...)`, which takes a `restrict` pointer to each of `buffers`, aligned or not.

    It includes no header, and its vector typedefs (`float4`, ...) may be repeated in one file, as C11 allows.
    Compile it with -fno-math-errno and -fwrapv, and without -ffast-math. Different kernels may share a name.
    """

    source: str
    name: str
    buffers: tuple[int, ...]


@dataclass
class Rendered:
    buffers: list[Buffer] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)  # an Output for each Tensor with elements, else the value itself
    kernels: list[Kernel] = field(default_factory=list)  # in running order
    checks: list[int] = field(default_factory=list)  # buffers of one byte: not 0 where a `defer_check` failed


class _SourceRenderer(CpuRenderer):
    def __init__(self) -> None:
        arch = "arm64" if platform.machine().lower() in ("arm64", "aarch64") else "x86_64"
        super().__init__(helpers.Target("CPU", "CLANG", f"{arch},native"))
        self.compiler = device.Compiler()  # it returns the source as it is

    def render(self, uops: list[UOp]) -> str:
        """tinygrad's `long` has 64 bits, and on Windows C's has 32."""
        return re.sub(r"\b(\d+u?)l\b", r"\1ll", re.sub(r"\blong\b", "long long", super().render(uops)))


def render(function: Callable[..., Value], specs: Sequence[Spec], cache: Cache = None) -> Rendered | None:
    """The kernels of `function`, for inputs of the given shapes and dtypes.

    None if it returns NotImplemented, or needs a Tensor's values.
    """
    checks: list[Tensor] = []
    with (
        session(cache),
        Context(IMAGE=0, FLOAT16=0, CAPTURING=0, NO_MEMORY_PLANNER=1),
        changed_state(rendering=True, viewless=True, checks=checks),
    ):
        inputs = [UOp.new_buffer("CPU", int(np.prod(shape)), tiny_dtype(dtype)) for shape, dtype in specs]
        try:
            results = function(*(Tensor(uop.reshape(tuple(shape))) for uop, (shape, _) in zip(inputs, specs)))
        except Exception as error:
            if isinstance(error, Unreadable) or isinstance(error.__cause__, Unreadable):
                return None
            raise
        trim_caches()
        return None if results is NotImplemented else _schedule(inputs, results, checks)


def _schedule(inputs: list[UOp], results: Sequence[Value], checks: list[Tensor]) -> Rendered | None:
    rendered, indices = Rendered(), dict[UOp, int]()

    def index(uop: UOp) -> int:
        if uop not in indices:
            indices[uop] = len(rendered.buffers)
            rendered.buffers.append(Buffer(uop.nbytes(), inputs.index(uop) if uop in inputs else None, _data(uop)))
        return indices[uop]

    stores = []
    for result in (*results, *checks):
        if not isinstance(result, Tensor):
            rendered.outputs.append(result)
            continue
        shape, dtype = tuple(map(int, result.shape)), numpy_dtype(result.dtype)
        if 0 in shape:
            rendered.outputs.append(np.empty(shape, dtype))
            continue
        storage = UOp.new_buffer("CPU", int(result.numel()), tiny_dtype(dtype))
        stores.append(Tensor(storage.reshape(shape)).assign(result.cast(storage.dtype)).uop)
        rendered.outputs.append(Output(index(storage), shape, dtype))
    rendered.checks = [rendered.outputs.pop().buffer for _ in checks]

    renderer = _SourceRenderer()
    whole, _ = transform_to_call(UOp.sink(*stores))  # `Tensor.schedule_linear` would mark the caller's Tensors computed
    for call in create_linear_with_vars(whole)[0].src if stores else ():
        ast, *operands = call.src
        if ast.op is Ops.COPY and (data := _data(operands[1])) is not None:  # from `Tensor(array)` or `Tensor(list)`
            rendered.buffers[index(operands[0])].data = data
            continue
        if ast.op is not Ops.SINK or any(uop.op is not Ops.BUFFER or uop.device != "CPU" for uop in operands):
            return None
        program = program_for(ast, renderer)
        written = [rendered.buffers[index(operands[slot])] for slot in program.arg.outs]
        if any(buffer.input is not None or buffer.data is not None for buffer in written):
            return None
        buffers = tuple(index(operands[slot]) for slot in program.arg.globals)
        rendered.kernels.append(Kernel(program.src[2].arg, program.arg.function_name, buffers))

    for position, output in enumerate(rendered.outputs):
        if isinstance(output, Output) and (data := rendered.buffers[output.buffer].data) is not None:
            rendered.outputs[position] = data.view(output.dtype).reshape(output.shape)
    return rendered


def _data(uop: UOp) -> np.ndarray | None:
    buffer = uop.realized
    return np.frombuffer(buffer.as_memoryview(), np.uint8) if isinstance(buffer, device.Buffer) else None
