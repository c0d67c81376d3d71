"""ONNX models in torch: `Module` runs one compiled, and `convert` makes one of torch's own ops."""

from ..system.imports import importing

with importing():
    from .converted import convert
    from .module import Module

__all__ = ["Module", "convert"]
Module.__module__ = __name__  # stored pickles name it so
