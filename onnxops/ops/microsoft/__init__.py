"""onnxruntime's own ops."""

from . import attention, blocks, experts, fused, grouped, hybrid, quantized, twins  # noqa: F401
