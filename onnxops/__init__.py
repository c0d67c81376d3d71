"""Runs ONNX models on tinygrad."""
from typing import TYPE_CHECKING

from .core.consts import Const
from .errors import InputError, ModelError, NodeError, OnnxError, UnsupportedError
from .system import forking

if TYPE_CHECKING:
    from .core.run import run_onnx
    from .loading import devices, load, load_compiled
    from .model import Model
    from .validation.verdict import validate

__version__ = "0.1.0"
__all__ = ["Const", "InputError", "Model", "ModelError", "NodeError", "OnnxError", "UnsupportedError", "devices",
           "load", "load_compiled", "run_onnx", "validate"]


def __getattr__(name: str) -> object:
    """Each is imported on first use: the core needs no engine, and a warm start neither onnx nor tinygrad."""
    with forking.postponed():
        if name in ("load", "load_compiled", "devices", "Model"):
            from . import loading as module
        elif name == "run_onnx":
            from .core import run as module  # type: ignore[no-redef]
        elif name == "validate":
            from .validation import verdict as module  # type: ignore[no-redef]
        elif name in ("backend", "ort", "torch"):
            return __import__(f"{__name__}.{name}", fromlist=[name])
        else:
            raise AttributeError(f"module 'onnxops' has no attribute {name!r}")
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
