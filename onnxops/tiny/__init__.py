"""All that onnxops knows of tinygrad's internals. tests/test_tinygrad.py checks each assumption."""
from .hardware import check_device, default_device, devices
from .locking import can_read, capturing, session
from .tensors import adopt, is_tensor, numpy_dtype, realize, tiny_dtype, to_numpy, to_tensor

__all__ = ["adopt", "can_read", "capturing", "check_device", "default_device", "devices", "is_tensor", "numpy_dtype",
           "realize", "session", "tiny_dtype", "to_numpy", "to_tensor"]
