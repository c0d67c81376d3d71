"""Finds the C compiler: `ONNXOPS_CC`, else the clang inside the `ziglang` package, else one on the PATH."""

from __future__ import annotations

import importlib.util
import os
import shutil

from ..errors import MissingPackage, OnnxError
from .platforms import HERE

ADVICE = "install the `ziglang` package, or set ONNXOPS_CC to a clang of version 16 or later"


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
    raise MissingPackage(f"no C compiler was found: {ADVICE}")
