"""Every change that onnxops makes to tinygrad, with its reason. Importing this file makes none.

test_patches.py has a test for each, which fails once tinygrad no longer needs it. Patch only attributes that are
looked up at each use: a rule of a PatternMatcher keeps for ever the globals that it saw when it first ran.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import threading
import types
import weakref
from collections import UserDict, UserList
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from tinygrad import Device, Tensor, UOp, codegen, dtypes, helpers, schedule
from tinygrad import tensor as tensor_module
from tinygrad.device import Buffer, Compiler
from tinygrad.engine import jit, realize
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, PatternMatcher, UPat

from ...system.allocation import aligned
from . import arithmetic, cpu_buffers, fallback, first_step, gradients, kernels, launch, observers
from .state import Cache, Unreadable, can_read, capturing, changed_state, state


class Patch(NamedTuple):
    owner: object  # or the name of a module that is slow to import
    name: str
    replacement: Callable[[Any], object]  # of the attribute's present value


def _call(owner: object, name: str, ours: Callable[..., object]) -> Patch:
    """In a session, `ours` is called in place of a function, which it gets as its first argument."""

    def replacement(original: Callable[..., object]) -> object:
        return lambda *args, **options: (
            ours(original, *args, **options) if state.in_session else original(*args, **options)
        )

    return Patch(owner, name, replacement)


def _property(owner: type, name: str, ours: Callable[[Any], object]) -> Patch:
    def replacement(original: Any) -> property:
        return property(lambda instance: ours(instance) if state.in_session else original.__get__(instance))

    return Patch(owner, name, replacement)


def _container(owner: object, name: str, kind: type, ours: Callable[[], object]) -> Patch:
    class PerThread(kind):
        def __init__(self, original: object) -> None:
            self.original = original

        data = property(lambda self: ours() if state.in_session else self.original)

    return Patch(owner, name, PerThread)


class _PerThreadSetting(helpers.ContextVar):
    @property
    def value(self) -> object:
        return state.settings[self.key] if state.in_session else vars(self)["value"]

    @value.setter
    def value(self, value: object) -> None:
        if state.in_session:
            state.settings[self.key] = value
        else:
            vars(self)["value"] = value


def _setting(setting: helpers.ContextVar, value: object = None) -> Patch:
    """With no `value`, a session starts with the caller's."""

    def replacement(_: type) -> type:
        state.settings[setting.key] = setting.value if value is None else value
        return _PerThreadSetting

    return Patch(setting, "__class__", replacement)


def _compile_schedule(original: Callable[[UOp], UOp], linear: UOp) -> UOp:
    def compiled(call: UOp) -> UOp:
        device = helpers.to_tuple(call.device)[0]
        return call.replace(src=(kernels.program_for(call.src[0], Device[device].renderer), *call.src[1:]))

    kernels.trim_caches()
    return original(
        linear.replace(src=tuple(compiled(call) if call.src[0].op is Ops.SINK else call for call in linear.src))
    )


def _schedule(function: UOp) -> UOp | None:
    if not state.in_session or isinstance(function.arg, ops.KernelInfo):
        return schedule.lower_sink_to_linear(function)
    if function.key not in kernels.schedules:
        kernels.schedules[function.key] = helpers.unwrap(schedule.lower_sink_to_linear(function))
    return kernels.schedules[function.key]


def _allocate(original: Callable[..., Buffer], buffer: Buffer, *args: object, **options: object) -> Buffer:
    if args or options or buffer.device != "CPU" or buffer.options or buffer.base is not buffer:
        return original(buffer, *args, **options)
    cpu_buffers.give(buffer, aligned([buffer.nbytes]))
    return buffer


def _point_at_buffers(original: Callable[[dict[UOp, UOp], str], None], buffers: dict[UOp, UOp], name: str) -> None:
    if state.rendering and name == "buffers":
        raise Unreadable("nothing runs while a function is rendered")
    if state.copies:
        state.copies.clear()  # an assignment may change what they were computed from
    if any(uop.has_buffer_identity() for uop in buffers):
        return original(buffers, name)
    live = (reference() for reference in list(tensor_module.all_tensors))
    lazy = [(tensor, uop) for tensor in live if tensor is not None and not (uop := tensor.uop).has_buffer_identity()]
    replaced = UOp.sink(*(uop for _, uop in lazy)).substitute(buffers, name=name, walk=True)
    for (tensor, old), new in zip(lazy, replaced.src):
        if new is not old:
            tensor.uop = new


def _read(original: Callable[[Tensor], Buffer], tensor: Tensor) -> Buffer:
    if not can_read():
        raise Unreadable("it needs a Tensor's values, and under TinyJit they cannot be read")
    fallback.check_attempt([tensor])
    if state.copies is None or tensor.uop.has_buffer_identity():
        return original(tensor)
    rest = tensor.uop.substitute(dict(state.copies), walk=True)
    # A pending assignment will run again when the caller realises, so here it writes to a copy of its buffer.
    written = {_written(uop) for uop in rest.toposort() if uop.op is Ops.AFTER and not uop.is_bound_var}
    spares = {uop: uop.clone() for uop in written if uop.realized is not None}
    copy = Tensor(rest.substitute(spares, walk=True)).clone().uop
    call, buffers = tensor_module.transform_to_call(copy.sink())
    realize.run_linear(*schedule.create_linear_with_vars(call))
    state.copies[tensor.uop] = buffers[copy]
    return original(Tensor(buffers[copy]))


def _written(uop: UOp) -> UOp:
    while uop.op in (Ops.AFTER, Ops.BITCAST):
        uop = uop.src[0].base
    return uop


def _lower_recording(original: Callable[..., UOp], linear: UOp, held: set[UOp], arguments: list[UOp]) -> UOp:
    arguments += state.outputs or ()  # in place, as TinyJit then runs on this list
    return original(linear, held, arguments)


def _select_in_one_type(choice: UOp) -> UOp | None:
    test, *sides = choice.src
    if state.in_session and any(side.dtype == dtypes.half for side in sides):
        return test.where(*(side.cast(dtypes.float) for side in sides))
    return None


_IMAGE_RULES = codegen.pm_simplify_add_image + PatternMatcher(
    [(UPat(Ops.WHERE, dtypes.float, name="choice"), _select_in_one_type)]
)
_SCHEDULER = PatternMatcher([(UPat(Ops.SINK, name="function"), _schedule)])

# These hold while a session is open, and on its thread alone: any other thread gets tinygrad's own behaviour.
IN_SESSION = [
    # Its algebra is that of exact numbers: x - x is 0 even for NaN, and x + 1 < 1 is x < 0 even where x + 1 wraps.
    Patch(PatternMatcher, "rewrite", arithmetic.exact_rewrite),
    # It works out the range of an integer as if none overflowed, and drops comparisons and casts by it.
    _property(UOp, "_min_max", arithmetic.bounds),
    # Its constant NaN equals itself, and its PYTHON device cannot divide.
    _container(ops, "python_alu", UserDict, lambda: arithmetic.IN_PYTHON),
    # Our kernels are written more strictly than its own, compiled by our clang, and kept in our caches.
    _call(realize, "lower_and_compile", _compile_schedule),
    # It cannot fold a side of 65,537 blocks, or any with so large a prime factor, into a GPU's grid.
    _call(codegen, "apply_opts", launch.fit_grid),
    # It drops the parameters that a kernel does not read, and a GPU's graph still passes their buffers.
    _call(codegen, "full_rewrite_to_sink", launch.keep_parameters),
    # A float16 image is read as float32, and it then fails on a choice between that and a float16.
    Patch(codegen, "pm_simplify_add_image", lambda _: _IMAGE_RULES),
    # Opening the CPU compiles four kernels, at every start.
    _call(
        "tinygrad.runtime.ops_cpu", "do_to_program", lambda _, kernel, renderer: kernels.program_for(kernel, renderer)
    ),
    # It compiles OpenCL only as it loads a kernel, and would do so at every start.
    _call(Compiler, "compile_cached", kernels.compile_by_disk),
    # Its caches grow with each new shape, and a schedule made by its algebra must not serve us, nor the reverse.
    _container(realize, "runtime_cache", UserDict, lambda: kernels.loaded),
    Patch(schedule, "pm_schedule", lambda _: _SCHEDULER),
    _setting(helpers.SCACHE, 0),
    # Its CPU buffers stay shared with a forked child, and are kept once freed.
    _call(Buffer, "allocate", _allocate),
    # After each schedule it searches every live Tensor, so a model's time would grow as its nodes times its weights.
    _call(tensor_module, "_apply_map_to_tensors", _point_at_buffers),
    # Reading a Tensor turns the values that it stores on the way into buffers, where gradients end as zeros.
    _call(Tensor, "_buffer", _read),
    # A TinyJit records the kernels of all threads: ours would take the caller's, and the caller's ours.
    *(_container(module, "capturing", UserList, lambda: state.jits) for module in (realize, schedule, jit)),
    # It passes a slice as a view, which a GPU replays on the first call's input, and which generated C cannot take.
    _call(UOp, "contiguous_view", lambda original, uop: None if state.viewless else original(uop)),
    # A replay overwrites the last one's results, so a stream would copy all its state at every step.
    _call(jit, "jit_lower", _lower_recording),
    # Left to pick a default device, it opens every driver, and writes its choice to os.environ.
    _property(type(Device), "DEFAULT", lambda _: helpers.DEV.device or "CPU"),
    # Its SQLite cache belongs to one thread, and needs a writable home.
    _setting(helpers.CACHELEVEL, 0),
    # Compile workers would lack these changes, and they hang a forked child.
    _setting(helpers.PARALLEL, 0),
    # It would split each CPU kernel, and run the parts one after another.
    _setting(helpers.NUM_CPU_THREADS, 1),
    # It forbids all threads to use a device while one lowers a kernel.
    _setting(helpers.ALLOW_DEVICE_USAGE, 1),
    # The caller's defaults would change the types inside our ops.
    _setting(helpers.DEFAULT_FLOAT, "float32"),
    _setting(helpers.DEFAULT_INT, "int32"),
    # `render` and `Replay` change these for a while.
    *map(_setting, (helpers.JIT, helpers.CAPTURING, helpers.IMAGE, helpers.FLOAT16, helpers.NO_MEMORY_PLANNER)),
]

_lock = threading.RLock()
_originals: list[tuple[object, str, object]] = []


@contextlib.contextmanager
def session(cache: Cache = None) -> Iterator[None]:
    """Holds tinygrad for this thread, with `IN_SESSION`. Sessions nest; the outermost one's `cache` keeps kernels."""
    if state.in_session:
        yield
        return
    lend_compiler()
    with _lock, changed_state(cache=cache, settings={}, jits=list(realize.capturing) if capturing() else []):
        try:
            for owner, name, replacement in IN_SESSION:
                owner = importlib.import_module(owner) if isinstance(owner, str) else owner
                _originals.append((owner, name, original := getattr(owner, name)))
                setattr(owner, name, replacement(original))
            with changed_state(in_session=True):
                yield
        finally:
            _restore()


def _restore() -> None:
    while _originals:
        setattr(*_originals[-1])
        _originals.pop()


def _after_fork() -> None:
    """A fork copies only the thread that calls it, so another thread's session would never end."""
    global _lock
    if not state.in_session:
        _restore()
        _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


# The patches below are permanent, because Tensors outlive a call. Each is applied when it is first needed.


@functools.cache
def lend_compiler() -> None:
    """tinygrad cannot open its CPU with no clang. Compile workers would lack ours."""
    if not kernels.is_clang(os.environ.get("CC", "clang")):
        ClangCompiler.compile_cached = kernels.compile_c  # type: ignore[method-assign, assignment]
        realize.get_worker_pool = lambda: None
        repair_kernels()


@functools.cache
def repair_kernels() -> None:
    """A CPU kernel crashes on a slice that is not aligned, and may not link with bfloat16. No other is touched."""
    original = realize._get_call_to_compile

    def kernel_and_renderer(call: UOp) -> tuple[UOp, Renderer] | None:
        found = original(call)
        if found and type(found[1]) is ClangRenderer and _needs_repair(call):
            return found[0], kernels.RepairedRenderer(found[1].target)
        return found

    realize._get_call_to_compile = kernel_and_renderer  # type: ignore[assignment]


def _needs_repair(call: UOp) -> bool:
    views = filter(None, (arg.contiguous_view() for arg in call.src[1:] if arg.op in (Ops.SHRINK, Ops.BITCAST)))
    return any(offset * buffer.dtype.itemsize % cpu_buffers.ALIGNMENT for buffer, offset in views) or any(
        uop.dtype == dtypes.bfloat16 for uop in call.src[0].toposort()
    )


def repair_when_needed(buffer: UOp) -> None:
    """Puts off `repair_kernels` until the caller makes a view of this result, which tinygrad does by tagging it."""

    def rtag(tag: object = True) -> UOp:
        if not state.in_session:
            repair_kernels()
        return UOp.rtag(helpers.unwrap(reference()), tag)

    reference = weakref.ref(buffer)
    vars(buffer)["rtag"] = rtag
    if buffer.dtype == dtypes.bfloat16 and not state.in_session:
        repair_kernels()


@functools.cache
def observe_launches() -> None:
    """tinygrad reports no writes to a buffer, and its kernels can neither raise nor be interrupted."""
    realize.pm_exec = types.SimpleNamespace(rewrite=functools.partial(observers.launch, realize.pm_exec))  # type: ignore[assignment]


@functools.cache
def refuse_lost_gradients() -> None:
    """Where a value has left its graph, tinygrad gives a gradient of zero."""
    for name, ours in ("gradient", gradients.gradient), ("backward", gradients.backward):
        setattr(Tensor, name, _wrapped(getattr(Tensor, name), ours))


def _wrapped(original: Callable[..., object], ours: Callable[..., object]) -> Callable[..., object]:
    return functools.wraps(original)(lambda *args, **options: ours(original, *args, **options))


_lazy_results: weakref.WeakKeyDictionary[UOp, Cache] = weakref.WeakKeyDictionary()


def realize_in_session(results: Iterable[Tensor]) -> None:
    """Reading or realising one of these lazy results later takes a session: it is exact, and safe on any thread."""
    _lazy_results.update((tensor.uop, state.cache) for tensor in results if not tensor.uop.has_buffer_identity())
    state.may_compile = True
    _watch_realize()
    repair_kernels()


@functools.cache
def _watch_realize() -> None:
    @functools.wraps(original := Tensor.realize)
    def realize(*tensors: Tensor, do_update_stats: bool = True) -> Tensor:
        uops = [_before_reading(tensor.uop) for tensor in tensors]
        with contextlib.ExitStack() as stack:
            if state.may_compile and not state.in_session:
                state.may_compile = False
                stack.enter_context(first_step.compiling())
            if all(uop in _lazy_results for uop in uops):
                stack.enter_context(session(_lazy_results[uops[0]]))
            return original(*tensors, do_update_stats=do_update_stats)

    Tensor.realize = realize  # type: ignore[method-assign, assignment]


def _before_reading(uop: UOp) -> UOp:
    """Looks through what `Tensor.numpy` adds."""
    while uop not in _lazy_results and uop.op in (Ops.CONTIGUOUS, Ops.CAST):
        uop = uop.src[0]
    return uop
