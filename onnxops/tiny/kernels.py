"""How tinygrad's kernels are compiled and kept: our clang, and caches that are bounded and apart from the host's."""
from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import pickle
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tinygrad import codegen, schedule
from tinygrad.engine import realize
from tinygrad.helpers import getenv, to_function_name
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import ClangRenderer
from tinygrad.runtime import ops_cpu
from tinygrad.runtime.support.compiler_cpu import ClangCompiler
from tinygrad.schedule import indexing
from tinygrad.uop.divandmod import fold_divmod_general
from tinygrad.uop.ops import Ops, UOp

from .. import caching, dtypes
from ..compiler import ADVICE, clang
from ..errors import OnnxError
from ..source import cache_root
from .arithmetic import exact_renderer
from .locking import IN_SESSION, in_session, state

_FLAGS = ("-x", "c", "-O2", "-fPIC", "-ffreestanding", "-fno-math-errno", "-nostdlib", "-fno-ident", "-fwrapv")
_SLOT_DIGITS = 4  # a kernel's file is named by this much of its key, which bounds the folder with no need to sweep it


class _Recent(dict[Any, Any]):
    """A cache that forgets its oldest entries. tinygrad's own never do."""

    def __init__(self, size: int) -> None:
        self._size = size

    def trim(self) -> None:
        while len(self) > self._size:
            del self[next(iter(self))]


_schedules, _programs, _runtimes = _Recent(256), _Recent(1024), _Recent(1024)
_MEMOS = (to_function_name, fold_divmod_general, indexing._apply_reshape, indexing.apply_movement_op)
_MEMO_SIZE = 4096


def repaired(source: str) -> str:
    """A slice of a buffer may start anywhere, so no vector is aligned. bfloat16, which a kernel only loads and stores,
    becomes its bits: clang would call a library for it that tinygrad does not link. No product is fused into a sum."""
    source = source.replace(") {\n", ") {\n#pragma clang fp contract(off)\n", 1)
    source = re.sub(r"aligned\(\d+\),ext_vector_type", "aligned(1),ext_vector_type", source)
    source = re.sub(r'\(__bf16\)\((-?)(?:([\d.]+(?:e[-+]?\d+)?)f?|__builtin_(inf|nan)f\("*\))\)', _bits, source)
    return re.sub(r"\b__bf16\b", "unsigned short", source)


def _bits(constant: re.Match[str]) -> str:
    value = float("".join(constant.groups("")))
    return f"(unsigned short){np.array(value, dtypes.BFLOAT16).view(np.uint16)}"


def _run(command: tuple[str, ...], source: str = "") -> bytes:
    try:
        done = subprocess.run([*command, "-", "-o", "-"], input=source.encode(), capture_output=True)
        if done.stdout and not done.returncode:
            return done.stdout
        reason = done.stderr.decode(errors="replace")[:2000]
    except OSError as error:
        reason = str(error)
    raise OnnxError(f"the C compiler {command[0]} failed: {ADVICE}\n{reason}")


def _command(compiler: ClangCompiler) -> tuple[str, ...]:
    return (*clang(), *_FLAGS, f"--target={compiler.arch}-none-unknown-elf", *compiler.args)


@functools.cache
def _host_has_clang() -> bool:
    try:
        return b"__clang__" in _run((getenv("CC", "clang"), "-x", "c", "-E", "-dM"))
    except OnnxError:
        return False


def _compile(compiler: ClangCompiler, source: str) -> bytes:
    if not in_session() and _host_has_clang():
        return _hosts_compile(compiler, repaired(source))
    return _run((*_command(compiler), "-c"), repaired(source))


def _worker_pool() -> Any:
    """Compile workers would lack our compiler, and they hang a forked child."""
    return _hosts_pool() if not in_session() and _host_has_clang() else None


@functools.cache
def _fingerprint(command: tuple[str, ...]) -> bytes:
    """All that a kernel depends on, besides its own key. The compiler's macros name its version and the real CPU."""
    ours = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("arithmetic.py", "kernels.py"))
    tinygrads = Path(codegen.__file__).read_bytes()
    return hashlib.sha256(ours + tinygrads + (_run((*command, "-E", "-dM")) if command else b"")).digest()


def _lower_with_cache(ast: UOp, renderer: Renderer) -> UOp:
    """Lowering a kernel takes longer than compiling it, so the disk keeps the outcome of both."""
    if not isinstance(renderer, ClangRenderer) or ast.op is not Ops.SINK or not (root := cache_root(state.cache)):
        return _lower(ast, renderer)
    command = _command(renderer.compiler) if isinstance(renderer.compiler, ClangCompiler) else ()
    key = hashlib.sha256(_fingerprint(command) + repr((codegen.to_program_key(ast, renderer), ast.tag)).encode())
    folder = root / "tinygrad"
    path = folder / key.hexdigest()[:_SLOT_DIGITS]
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(key.digest() + stored[32:]).digest():
            return pickle.loads(stored[32:])
    program = _lower(ast, renderer)
    content = pickle.dumps(program)
    with caching.writing(root):
        caching.make_room(root, folder, len(content))
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(key.digest() + content).digest() + content)
        os.replace(file.name, path)
    return program


def _lower(ast: UOp, renderer: Renderer) -> UOp:
    state.compiled += 1
    program = _hosts_lower(ast, exact_renderer(renderer))
    if not isinstance(renderer, ClangRenderer):
        return program
    sink, linear, *code = program.src
    parameters = tuple(uop for uop in linear.src if uop.op is Ops.PARAM)  # all that running it needs of its graph
    return program.replace(src=(sink.replace(src=parameters), linear.replace(src=parameters), *code))


def kernels_compiled() -> int:
    """How many kernels this process's sessions have found in no cache."""
    return state.compiled


def _lower_all(linear: UOp) -> UOp:
    """The caches are trimmed between schedules, since one schedule needs all its entries at once."""
    lowered = _hosts_lower_all(linear)
    if in_session():
        trim_caches()
    return lowered


def trim_caches() -> None:
    for cache in (_schedules, _programs, _runtimes):
        cache.trim()
    for memo in _MEMOS:
        if memo.cache_info().currsize > _MEMO_SIZE:
            memo.cache_clear()


_hosts_lower, _hosts_lower_all = codegen.do_to_program, realize.lower_and_compile
IN_SESSION += [
    (schedule, "schedule_cache", _schedules), (realize, "runtime_cache", _runtimes),
    (codegen, "to_program_cache", _programs), (realize, "to_program_cache", _programs),
    (codegen, "do_to_program", _lower_with_cache), (ops_cpu, "do_to_program", _lower_with_cache),
    (realize, "lower_and_compile", _lower_all)]

# These two outlast a session, because the caller goes on to compute with our results.
_hosts_compile, _hosts_pool = ClangCompiler.compile_cached, realize.get_worker_pool
ClangCompiler.compile_cached = _compile  # type: ignore[method-assign, assignment]
realize.get_worker_pool = _worker_pool
