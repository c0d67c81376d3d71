"""onnxruntime's own ops."""

from . import attention, blocks, fused, quantized, twins  # noqa: F401
