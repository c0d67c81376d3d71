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
        self._copiers: dict[tuple[int, ...], Callable[[list[UOp], dict[str, int]], object]] = {}

    def run(self, inputs: Sequence[Tensor]) -> None:
        """Nothing is checked: `inputs` must have the shapes and dtypes that were recorded."""
        with session():
            self._kernels([tensor.uop.base for tensor in inputs], {})

    def kernels(self) -> list[tuple[str, str]]:
        """The name and the source of each kernel that a run launches, in order."""
        return [(program.arg.function_name, program.src[2].arg) for program in _programs(self._kernels._linear)]

    def results(self, kept: Sequence[bool] = ()) -> list[Value] | None:
        """The last run's values, or None if a deferred check failed. They are arrays; but a Tensor that is `kept` is
        copied on its device. On NULL, each value is None."""
        if is_null(self._device):
            return [None] * len(self._outputs)
        if to_numpy(self._failed):
            return None
        chosen = tuple(
            at
            for at, (value, keep) in enumerate(zip(self._outputs, kept))
            if keep and isinstance(value, Tensor) and value.numel() and value.device == self._device
        )
        copies = dict(zip(chosen, self._copies(chosen))) if chosen else {}
        return [copies[at] if at in copies else to_numpy(value) for at, value in enumerate(self._outputs)]

    def _copies(self, chosen: tuple[int, ...]) -> list[Tensor]:
        """The copying is recorded too: to schedule it would take longer than a small model's run."""
        sources = [self._outputs[at] for at in chosen]
        with session(), Context(JIT=2, CAPTURING=1):  # no graph, as the buffers are new each time
            buffers = [UOp.new_buffer(self._device, source.numel(), source.dtype) for source in sources]
            for buffer in buffers:
                buffer.buffer.ensure_allocated()
            if copier := self._copiers.get(chosen):
                copier(buffers, {})
            else:
                jit = TinyJit(lambda *targets: [to.assign(source.flatten()) for to, source in zip(targets, sources)])
                jit.cnt = 1
                jit(*map(Tensor, buffers))
                assert jit.captured
                jit.captured.ret = None  # it would keep the first results alive
                self._copiers[chosen] = jit.captured
            return [Tensor(buffer).reshape(source.shape) for buffer, source in zip(buffers, sources)]


def _programs(linear: UOp) -> Iterator[UOp]:
    for function in (call.src[0] for call in linear.src):
        if function.op is Ops.PROGRAM:
            yield function
        elif function.op is Ops.CUSTOM_FUNCTION and function.arg == "graph":  # a batch that is launched as one
            yield from _programs(function.src[0])
