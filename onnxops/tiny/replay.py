"""Records a function's kernels with TinyJit, and runs them again on other buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tinygrad import Context, Device, Tensor, TinyJit, helpers
from tinygrad.uop.ops import Ops, UOp

from .hardware import is_null
from .patches import session
from .state import changed_state
from .tensors import Value, to_numpy


class Replay:
    """`function` takes no arguments: it computes a list of values from `inputs`, which are distinct, realised and
    not empty. It is called once, and raises `Unreadable` if it needs a Tensor's values."""

    def __init__(self, function: Callable[[], list[Value]], inputs: Sequence[Tensor], device: str) -> None:
        def record(*_: Tensor) -> list[Tensor]:
            with changed_state(viewless=True, checks=checks):
                self._outputs = store(function())
                self._failed = store(Tensor.stack(*(check.to(device) for check in checks)).any()) if checks else False
                results = stored or [Tensor(False).clone(device)]  # TinyJit refuses a function with no kernel
                Tensor.realize(*results)
            return results

        def store(value: Value) -> Value:
            if isinstance(value, list):
                return [store(item) for item in value]
            if isinstance(value, Tensor) and value.numel():
                value = value.clone(value.device or device)  # an input, or a view of one, would go stale
                stored.append(value)
            return value

        stored: list[Tensor] = []
        checks: list[Tensor] = []
        jit = TinyJit(record)
        jit.cnt = 1  # skips the call that it would only run
        with session(), Context(JIT=helpers.JIT.value or 1, CAPTURING=1):
            jit(*inputs)
            if hasattr(allocator := Device[device].allocator, "free_cache"):
                allocator.free_cache()  # it keeps freed buffers by size, so each new shape would add to them
        assert jit.captured
        self._kernels, self._device = jit.captured, device

    def run(self, inputs: Sequence[Tensor]) -> None:
        """Nothing is checked: `inputs` must have the shapes and dtypes that were recorded."""
        with session():
            self._kernels([tensor.uop.base for tensor in inputs], {})

    def kernels(self) -> list[tuple[str, str]]:
        """The name and the source of each kernel that a run launches, in order."""
        return [(program.arg.function_name, program.src[2].arg) for program in _programs(self._kernels._linear)]

    def results(self) -> list[Value] | None:
        """The last run's values as arrays, or None if a deferred check failed. On NULL, each value is None."""
        if is_null(self._device):
            return [None] * len(self._outputs)
        return None if to_numpy(self._failed) else to_numpy(self._outputs)


def _programs(linear: UOp) -> Iterator[UOp]:
    for function in (call.src[0] for call in linear.src):
        if function.op is Ops.PROGRAM:
            yield function
        elif function.op is Ops.CUSTOM_FUNCTION and function.arg == "graph":  # a batch that is launched as one
            yield from _programs(function.src[0])
