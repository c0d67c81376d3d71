"""Compiles tinygrad's kernels for onnxops: by our clang, and into caches that are bounded and apart from tinygrad's."""

from __future__ import annotations

import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tinygrad import codegen
from tinygrad.device import Compiler, Program
from tinygrad.helpers import to_function_name
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.schedule import indexing
from tinygrad.uop.divandmod import fold_divmod_general
from tinygrad.uop.ops import Ops, UOp

from ...errors import OnnxError
from ...parse import dtypes
from ...system import caching
from ...system.compiler import clang, failure, run
from ...system.platforms import HERE
from ...system.source import cache_root
from .arithmetic import exact_renderer
from .state import changed_state, state

_FLAGS = ("-x", "c", "-O2", "-fPIC", "-ffreestanding", "-fno-math-errno", "-nostdlib", "-fno-ident", "-fwrapv")
_SLOT_DIGITS = 4  # a kernel's file is named by this much of its key, which bounds the folder with no need to sweep it
_WAYS = 4  # possible files for each kernel; with one, two kernels of a model could evict each other at every start
_NOT_KEPT = ("CPU", "NULL", "PYTHON")  # with tinygrad's own renderers, these only stand in for other devices
_MAX_SCHEDULES, _MAX_KERNELS, _MAX_MEMOS = 256, 1024, 4096
_MEMOISED = (to_function_name, fold_divmod_general, indexing._apply_reshape, indexing.apply_movement_op)

schedules: dict[object, UOp] = {}
programs: dict[object, UOp] = {}
loaded: dict[object, Program] = {}
_compiled = 0


class RepairedRenderer(ClangRenderer):
    """A slice of a buffer may start anywhere, so no vector is aligned. bfloat16, which a kernel only loads and stores,
    becomes its bits: clang would call a library for it that tinygrad does not link."""

    def render(self, uops: list[UOp]) -> str:
        source = re.sub(r"aligned\(\d+\),ext_vector_type", "aligned(1),ext_vector_type", super().render(uops))
        source = re.sub(r'\(__bf16\)\((-?)(?:([\d.]+(?:e[-+]?\d+)?)f?|__builtin_(inf|nan)f\("*\))\)', _bits, source)
        return re.sub(r"\b__bf16\b", "unsigned short", source)


def _bits(constant: re.Match[str]) -> str:
    value = float("".join(constant.groups("")))
    return f"(unsigned short){np.array(value, dtypes.BY_NAME['bfloat16']).view(np.uint16)}"


class CpuRenderer(RepairedRenderer):
    """Ours. It fuses no product into a sum, so a value is the same in every kernel that computes it."""

    def render(self, uops: list[UOp]) -> str:
        return super().render(uops).replace(") {\n", ") {\n#pragma clang fp contract(off)\n", 1)


class _OurClang(ClangCompiler):
    def compile(self, src: str) -> bytes:
        return compile_c(self, src)


def compile_c(compiler: ClangCompiler, source: str) -> bytes:
    """By our clang, for the CPU that `compiler` was made for."""
    return _run((*_command(compiler), "-c"), source)


def is_clang(program: str) -> bool:
    try:
        return b"__clang__" in _run((program, "-x", "c", "-E", "-dM"))
    except OnnxError:
        return False


def _command(compiler: ClangCompiler) -> tuple[str, ...]:
    return (*clang(), *_FLAGS, *HERE.elf_flags, f"--target={compiler.arch}-none-unknown-elf", *compiler.args)


def _run(command: tuple[str, ...], source: str = "") -> bytes:
    if output := run([*command, "-", "-o", "-"], source):
        return output
    raise failure(command[0], "nothing")


def program_for(kernel: UOp, renderer: Renderer) -> UOp:
    """A scheduled kernel, compiled. It needs a session."""
    key = (*codegen.to_program_key(kernel, renderer), kernel.tag)
    if key not in programs:
        if type(renderer) is ClangRenderer:
            renderer = CpuRenderer(renderer.target)
            renderer.compiler = _OurClang(renderer.target.arch.split(","))
        root = (isinstance(renderer, CpuRenderer) or renderer.target.device not in _NOT_KEPT) and _cache_root()
        programs[key] = _lower_by_disk(kernel, renderer, key, root) if root else _lower(kernel, renderer)
    return programs[key]


def _cache_root() -> Path | None:
    """A session that names no cache has none: its kernels may come from a model that must stay off the disk."""
    return cache_root(state.cache or False)


@functools.cache
def _fingerprint(command: tuple[str, ...]) -> bytes:
    """All that a kernel depends on, besides its own key. The compiler's macros name its version and the real CPU."""
    sources = [*sorted(Path(__file__).parent.glob("*.py")), Path(codegen.__file__)]
    macros = _run((*command, "-E", "-dM")) if command else b""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sources)) + macros).digest()


def _lower_by_disk(kernel: UOp, renderer: Renderer, key: object, root: Path) -> UOp:
    """Lowering a kernel takes longer than compiling it, so the disk keeps the outcome of both."""
    command = _command(renderer.compiler) if isinstance(renderer.compiler, ClangCompiler) else ()
    name = _fingerprint(command) + repr(key).encode()
    return pickle.loads(_kept(root, name, lambda: pickle.dumps(_lower(kernel, renderer))))


def compile_by_disk(original: Callable[[Compiler, str], bytes], compiler: Compiler, source: str) -> bytes:
    """The key of an OpenCL compiler names the device and its driver. Other binaries are kept with their kernels."""

    def build() -> bytes:
        global _compiled
        _compiled += 1
        return original(compiler, source)

    if not (compiler.cachekey or "").startswith("compile_cl_"):
        return original(compiler, source)
    root = _cache_root()
    return _kept(root, f"{compiler.cachekey} {source}".encode(), build) if root else build()


def _kept(root: Path, name: bytes, make: Callable[[], bytes]) -> bytes:
    """What the cache has under `name`; or what `make` gives, which it then keeps."""
    digest = hashlib.sha256(name).digest()
    paths = [root / "tinygrad" / digest.hex()[way * _SLOT_DIGITS :][:_SLOT_DIGITS] for way in range(_WAYS)]
    usable = []
    for path in paths:
        try:
            with caching.open_file(root, path) as file:
                stored = file.read()
        except OSError:
            stored = b""
        if stored[:32] != hashlib.sha256(stored[32:]).digest():  # free, or damaged
            usable.append(path)
        elif stored[32:64] == digest:
            return stored[64:]
    content, path = make(), (usable or paths)[0]
    with caching.writing(root), caching.new_file(root, path, len(content)) as file:
        file.write(hashlib.sha256(digest + content).digest() + digest + content)
    return content


def _lower(kernel: UOp, renderer: Renderer) -> UOp:
    global _compiled
    _compiled += 1
    with changed_state(cache=False):  # of all that BEAM tries, only the winner is kept
        program = codegen.do_to_program(kernel, exact_renderer(renderer))
    if not isinstance(renderer, CpuRenderer) and renderer.target.device in _NOT_KEPT:
        return program
    sink, linear, *code = program.src
    parameters = tuple(uop for uop in linear.src if uop.op is Ops.PARAM)  # all that running it needs of its graph
    return program.replace(src=(sink.replace(src=parameters), linear.replace(src=parameters), *code))


def kernels_compiled() -> int:
    """How many kernels this process's sessions have found in no cache."""
    return _compiled


def trim_caches() -> None:
    """Forgets the oldest entries. It runs between schedules, since one schedule needs all its entries at once."""
    for cache, size in (schedules, _MAX_SCHEDULES), (programs, _MAX_KERNELS), (loaded, _MAX_KERNELS):
        while len(cache) > size:
            del cache[next(iter(cache))]
    for function in _MEMOISED:
        if function.cache_info().currsize > _MAX_MEMOS:
            function.cache_clear()
