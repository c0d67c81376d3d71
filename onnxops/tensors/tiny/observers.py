"""Python code around tinygrad's kernel launches, a TinyJit's replays included: it is told of writes to a buffer, or it
runs in place of a kernel. `patches.observe_launches` puts this to use."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import cast

from tinygrad import UOp
from tinygrad.device import Buffer, MultiBuffer
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops, PatternMatcher

PYTHON_KERNEL = "onnxops_model"  # its last buffer has an attribute `function`, which takes the others
Observer = Callable[[Buffer], None]
_observers: weakref.WeakKeyDictionary[Buffer, dict[object, Observer]] = weakref.WeakKeyDictionary()
_batches: weakref.WeakKeyDictionary[UOp, list[UOp]] = weakref.WeakKeyDictionary()  # what each writes


def on_write(buffers: Iterable[Buffer], key: object, observer: Observer) -> None:
    """Calls `observer` after each kernel or copy that writes to one of `buffers`. It replaces one with the same key."""
    for buffer in buffers:
        _observers.setdefault(buffer, {})[key] = observer


def buffers_of(storages: Iterable[UOp]) -> Iterator[Buffer]:
    """The whole buffer behind each view, and one for each device of a sharded one."""
    for storage in storages:
        buffer = storage.buffer
        yield from (part.base for part in (buffer.bufs if isinstance(buffer, MultiBuffer) else [buffer]))


def is_python(call: UOp) -> bool:
    return call.src[0].op is Ops.PROGRAM and call.src[0].arg.name == PYTHON_KERNEL


def launch(launcher: PatternMatcher, call: UOp, context: realize.ExecContext) -> object:
    try:
        if not is_python(call):
            return launcher.rewrite(call, context)
        *buffers, owner = (cast(Buffer, arg.buffer) for arg in realize.resolve_params(call, context.input_uops))
        vars(owner)["function"]([buffer.ensure_allocated().as_memoryview(force_zero_copy=True) for buffer in buffers])
        return []
    finally:  # an interrupted kernel may have written too
        if _observers:
            notify(_written(call, context))


def notify(written: Iterable[Buffer]) -> None:
    for buffer in written:
        for observer in list(_observers.get(buffer, {}).values()):
            observer(buffer)


def _written(call: UOp, context: realize.ExecContext) -> Iterable[Buffer]:
    if call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "hcq":  # it does not say what it writes
        return list(_observers)
    return buffers_of(realize._resolve(output, context.input_uops) for output in _outputs(call))


def _outputs(call: UOp) -> list[UOp]:
    function = call.src[0]
    if function.op is Ops.CUSTOM_FUNCTION and function.arg == "graph":  # a batch that is launched as one
        if function not in _batches:
            outputs = (output for inner in function.src[0].src for output in _outputs(inner))
            _batches[function] = list(dict.fromkeys(out.base if out.base.op is Ops.BUFFER else out for out in outputs))
        return _batches[function]
    arguments = realize.get_call_arg_uops(call)
    return [arguments[at] for at in realize.get_call_outs_ins(call)[0]]
