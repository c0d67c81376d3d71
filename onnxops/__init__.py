"""Runs ONNX models on tinygrad."""
from .consts import Const
from .errors import InputError, ModelError, NodeError, OnnxError, UnsupportedError
from .model import Model, load, run_onnx

__version__ = "0.1.0"
__all__ = ["Const", "InputError", "Model", "ModelError", "NodeError", "OnnxError", "UnsupportedError", "load",
           "run_onnx"]
