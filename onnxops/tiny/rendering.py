"""Turns a function on Tensors into C, without compiling or running anything."""
from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tinygrad import Tensor, UOp, codegen, helpers
from tinygrad import tensor as tensor_module
from tinygrad.device import Compiler
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.uop.ops import Ops

from .kernels import repaired, trim_caches
from .locking import Cache, Unreadable, deferring_checks, in_session, overriding, session, state
from .replay import NO_VIEWS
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
    Compile it with -fno-math-errno, and without -ffast-math. Different kernels may have the same name.
    """
    source: str
    name: str
    buffers: tuple[int, ...]


@dataclass
class Rendered:
    buffers: list[Buffer] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)  # an Output for each Tensor with elements, else the value itself
    kernels: list[Kernel] = field(default_factory=list)  # in running order
    checks: list[int] = field(default_factory=list)  # buffers of one byte: not 0 where a `defer_check` failed


class _SourceRenderer(ClangRenderer):
    def __init__(self) -> None:
        arch = "arm64" if platform.machine().lower() in ("arm64", "aarch64") else "x86_64"
        super().__init__(helpers.Target("CPU", "CLANG", f"{arch},native"))
        self.compiler = Compiler()


def render(function: Callable[..., Any], specs: Sequence[Spec], cache: Cache = None) -> Rendered | None:
    """The kernels of `function`, for inputs of the given shapes and dtypes.

    None if it returns NotImplemented, or needs a Tensor's values.
    """
    plain = [(setting, "value", 0) for setting in (helpers.IMAGE, helpers.FLOAT16, helpers.CAPTURING)]
    with session(cache), overriding(*plain, (helpers.NO_MEMORY_PLANNER, "value", 1), (state, "tracing", True),
                                    NO_VIEWS, (tensor_module, "run_linear", _no_run)):
        inputs = [UOp.new_buffer("CPU", int(np.prod(shape)), tiny_dtype(dtype)) for shape, dtype in specs]
        try:
            with deferring_checks() as checks:
                results = function(*(Tensor(uop.reshape(tuple(shape))) for uop, (shape, _) in zip(inputs, specs)))
        except Exception as error:
            if isinstance(error, Unreadable) or isinstance(error.__cause__, Unreadable):
                return None
            raise
        trim_caches()
        return None if results is NotImplemented else _schedule(inputs, results, checks)


def _schedule(inputs: list[UOp], results: Sequence[Any], checks: list[Tensor]) -> Rendered | None:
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
        stores.append(Tensor(storage.reshape(shape)).assign(result.cast(storage.dtype)))
        rendered.outputs.append(Output(index(storage), shape, dtype))
    rendered.checks = [rendered.outputs.pop().buffer for _ in checks]

    renderer = _SourceRenderer()
    for call in Tensor.schedule_linear(*stores).src if stores else ():
        ast, *operands = call.src
        if ast.op is Ops.COPY and (data := _data(operands[1])) is not None:  # from `Tensor(array)` or `Tensor(list)`
            rendered.buffers[index(operands[0])].data = data
            continue
        if ast.op is not Ops.SINK or any(uop.op is not Ops.BUFFER or uop.device != "CPU" for uop in operands):
            return None
        program = codegen.to_program(ast, renderer)
        written = [rendered.buffers[index(operands[slot])] for slot in program.arg.outs]
        if any(buffer.input is not None or buffer.data is not None for buffer in written):
            return None
        buffers = tuple(index(operands[slot]) for slot in program.arg.globals)
        rendered.kernels.append(Kernel(repaired(program.src[2].arg), program.arg.function_name, buffers))

    for position, output in enumerate(rendered.outputs):
        if isinstance(output, Output) and (data := rendered.buffers[output.buffer].data) is not None:
            rendered.outputs[position] = data.view(output.dtype).reshape(output.shape)
    return rendered


def _data(uop: UOp) -> np.ndarray | None:
    buffer: Any = uop.realized
    return None if buffer is None else np.frombuffer(buffer.as_memoryview(), np.uint8)


def _no_run(*args: Any, **options: Any) -> None:
    if in_session():
        raise Unreadable("nothing runs while a function is rendered")
    _run(*args, **options)


_run = tensor_module.run_linear
