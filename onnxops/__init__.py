"""Runs ONNX models on tinygrad."""

import sys
from typing import TYPE_CHECKING

if sys.maxsize < 2**32:  # kernels take pointers and sizes as 8-byte words
    raise ImportError("onnxops needs a 64-bit Python, and this one is 32-bit: install a 64-bit build")

from .consts import Const
from .errors import InputError, ModelError, NodeError, OnnxError, UnsupportedError
from .system import environment
from .system.allocation import uncollected
from .system.imports import importing
from .system.version import __version__ as __version__

if TYPE_CHECKING:
    from .loading import devices, load, load_compiled
    from .model import Model
    from .runner import run_onnx
    from .tools.validation.verdict import validate

__all__ = [
    "Const",
    "InputError",
    "Model",
    "ModelError",
    "NodeError",
    "OnnxError",
    "UnsupportedError",
    "devices",
    "load",
    "load_compiled",
    "run_onnx",
    "validate",
]

environment.guard_tinygrad()


def __getattr__(name: str) -> object:
    """Each is imported on first use: the core needs no engine, and a warm start neither onnx nor tinygrad."""
    module: object
    with importing(), uncollected():
        if name in ("load", "load_compiled", "devices", "Model"):
            from . import loading as module
        elif name == "run_onnx":
            from . import runner as module
        elif name == "validate":
            from .tools.validation import verdict as module
        elif name == "backend":
            import onnxops.backend
        elif name == "ort":
            import onnxops.ort
        elif name == "torch":
            import onnxops.torch
        elif name == "jax":
            import onnxops.jax  # noqa: F401
        else:
            raise AttributeError(f"module 'onnxops' has no attribute {name!r}")
    return globals().setdefault(name, globals().get(name) or getattr(module, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
