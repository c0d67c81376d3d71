"""Runs ONNX models on tinygrad."""
import importlib
from typing import TYPE_CHECKING, Any

from .core.consts import Const
from .errors import InputError, ModelError, NodeError, OnnxError, UnsupportedError
from .loading import devices, load, load_compiled, run_onnx
from .model import Model

if TYPE_CHECKING:
    from .validation.verdict import validate

__version__ = "0.1.0"
__all__ = ["Const", "InputError", "Model", "ModelError", "NodeError", "OnnxError", "UnsupportedError", "devices",
           "load", "load_compiled", "run_onnx", "validate"]


def __getattr__(name: str) -> Any:
    """These are imported on first use, since they import onnx or torch."""
    if name == "validate":
        return importlib.import_module(".validation.verdict", __name__).validate
    if name in ("backend", "ort", "torch"):
        return importlib.import_module(f".{name}", __name__)
    raise AttributeError(f"module 'onnxops' has no attribute {name!r}")
