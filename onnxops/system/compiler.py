"""Finds and runs the C compiler: `ONNXOPS_CC`, else the clang in the `ziglang` package, else one on the PATH."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Sequence

from ..errors import MissingPackage, OnnxError
from .platforms import HERE

_ADVICE = "install the `ziglang` package, or set ONNXOPS_CC to a clang of version 16 or later"


def clang() -> list[str]:
    """The command that runs clang."""
    if chosen := os.environ.get("ONNXOPS_CC"):
        if found := shutil.which(chosen):
            return [found]
        raise OnnxError(f"ONNXOPS_CC is {chosen!r}, which is not a program: unset it, or set it to a clang")
    spec = importlib.util.find_spec("ziglang")
    zig = spec and spec.origin and os.path.join(os.path.dirname(spec.origin), f"zig{HERE.program_suffix}")
    if zig and (found := shutil.which(zig)):  # by its whole path, or Windows looks in the working folder first
        return [found, "clang"]
    if found := shutil.which("clang"):
        return [found]
    raise MissingPackage(f"no C compiler was found: {_ADVICE}")


def run(command: Sequence[str], source: str = "", folder: str | None = None) -> bytes:
    """Runs the compiler or the linker in `folder`, with `source` as its standard input. Returns its standard output."""
    import subprocess  # a warm start never needs it

    try:
        done = subprocess.run(
            command, input=source.encode(), cwd=folder, capture_output=True, creationflags=HERE.process_flags
        )
    except OSError as error:
        raise failure(command[0], error) from None
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()[:2000]
        raise failure(command[0], said or f"exit status {done.returncode}")
    return done.stdout


def failure(program: str, reason: object) -> OnnxError:
    return OnnxError(f"the C compiler {program} failed; {_ADVICE}. It said: {reason}")
