"""Compiles tinygrad's CPU kernels: with our clang in a session, and outside one if the host has none that works."""
from __future__ import annotations

import functools
import re
import subprocess

from tinygrad.device import CompileError
from tinygrad.engine import realize
from tinygrad.helpers import getenv
from tinygrad.runtime.support.compiler_cpu import ClangCompiler

from ..compiler import clang
from .locking import in_session

_FLAGS = ["-c", "-x", "c", "-O2", "-fPIC", "-ffreestanding", "-fno-math-errno", "-nostdlib", "-fno-ident"]
_hosts_compile, _hosts_pool = ClangCompiler.compile_cached, realize.get_worker_pool


def unaligned(source: str) -> str:
    """A slice of a buffer may start anywhere, and an aligned vector load from it would crash."""
    return re.sub(r"aligned\(\d+\),ext_vector_type", "aligned(1),ext_vector_type", source)


@functools.cache
def _host_has_clang() -> bool:
    command = [getenv("CC", "clang"), *_FLAGS, "--target=x86_64-none-unknown-elf", "-E", "-"]
    try:
        return subprocess.run(command, input=b"", capture_output=True).returncode == 0
    except OSError:
        return False


def _compile(compiler: ClangCompiler, source: str) -> bytes:
    if not in_session() and _host_has_clang():
        return _hosts_compile(compiler, unaligned(source))
    command = [*clang(), *_FLAGS, f"--target={compiler.arch}-none-unknown-elf", *compiler.args, "-", "-o", "-"]
    done = subprocess.run(command, input=unaligned(source).encode(), capture_output=True)
    if done.returncode:
        raise CompileError(f"{command[0]} failed: {done.stderr.decode(errors='replace')[:2000]}")
    return done.stdout


ClangCompiler.compile_cached = _compile  # type: ignore[method-assign, assignment]
realize.get_worker_pool = lambda: _hosts_pool() if not in_session() and _host_has_clang() else None
