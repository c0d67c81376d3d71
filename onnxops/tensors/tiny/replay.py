"""Records a function's kernels with TinyJit, and runs them again on other buffers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, cast

from tinygrad import Context, Device, Tensor, TinyJit, helpers
from tinygrad.device import Buffer
from tinygrad.uop.ops import Ops, UOp

from ...parse.graph import Value
from .hardware import is_null
from .patches import session
from .state import changed_state
from .tensors import over, to_numpy


class Replay:
    """`function` takes no arguments: it computes a list of values from `inputs`, which are distinct, realised and
    not empty. It is called once, and raises `Unreadable` if it needs a Tensor's values.

    Any other Tensor that it reads must keep its buffer. That is cheaper than an input, as a GPU's graph sets up again
    each kernel that takes one.
    """

    def __init__(self, function: Callable[[], list[Value]], inputs: Sequence[Tensor], device: str) -> None:
        def record(*_: Tensor) -> list[Tensor]:
            with changed_state(viewless=True, checks=checks):
                self._outputs = store(function())
                failed = [Tensor.stack(*(check.to(device) for check in checks)).any().clone(device)] if checks else []
                self._failed = failed[0] if failed else False
                results = [*stored, *failed] or [Tensor(False).clone(device)]  # TinyJit needs a kernel
                Tensor.realize(*results)
            self._buffers += (tensor.uop.base for tensor in stored)
            return results

        def store(value: Value) -> Value:
            if isinstance(value, list):
                return [store(item) for item in value]
            if not isinstance(value, Tensor) or not value.numel():
                return value
            stored.append(value.clone(value.device or device))  # an input, or a view of one, would go stale
            return _Slot(len(stored) - 1, tuple(map(int, value.shape)))

        stored: list[Tensor] = []
        checks: list[Tensor] = []
        self._buffers: list[UOp] = []  # of the last run's outputs
        jit = TinyJit(record)
        jit.cnt = 1  # skips the call that it would only run
        with session(), Context(JIT=helpers.JIT.value or 1, CAPTURING=1), changed_state(outputs=self._buffers):
            jit(*inputs)
            if hasattr(allocator := Device[device].allocator, "free_cache"):
                with helpers.disable_gc():  # a buffer that is collected meanwhile would join the dict that it walks
                    allocator.free_cache()  # it keeps freed buffers by size, so each new shape would add to them
        assert jit.captured
        jit.captured.ret = None  # it would keep the first outputs alive
        self._kernels, self._device = jit.captured, device
        self._kinds = [(buffer.device, buffer.max_numel(), buffer.dtype) for buffer in self._buffers]

    def run(self, inputs: Sequence[Tensor]) -> None:
        """Nothing is checked: `inputs` must have the shapes and dtypes that were recorded."""
        with session():
            self._buffers = list(itertools.starmap(UOp.new_buffer, self._kinds))
            for buffer in self._buffers:
                cast(Buffer, buffer.buffer).ensure_allocated()
            self._kernels([*(tensor.uop.base for tensor in inputs), *self._buffers], {})

    def kernels(self) -> list[tuple[str, str]]:
        """The name and the source of each kernel that a run launches, in order."""
        return [(program.arg.function_name, program.src[2].arg) for program in _programs(self._kernels._linear)]

    def results(self) -> list[Value] | None:
        """Hands over the last run's values, or gives None if a deferred check failed. On NULL, each value is None."""

        def made(value: Value) -> Value:
            if isinstance(value, list):
                return list(map(made, value))
            return over(buffers[value.at], value.shape) if isinstance(value, _Slot) else copy.deepcopy(to_numpy(value))

        buffers, self._buffers = self._buffers, []
        if is_null(self._device):
            return [None] * len(self._outputs)
        return None if to_numpy(self._failed) else made(self._outputs)


class _Slot(NamedTuple):
    at: int
    shape: tuple[int, ...]


def _programs(linear: UOp) -> Iterator[UOp]:
    for function in (call.src[0] for call in linear.src):
        if function.op is Ops.PROGRAM:
            yield function
        elif function.op is Ops.CUSTOM_FUNCTION and function.arg == "graph":  # a batch that is launched as one
            yield from _programs(function.src[0])
