"""onnxruntime's own ops."""

from . import attention, blocks, experts, fused, hybrid, quantized, twins  # noqa: F401
