"""All that onnxops knows of tinygrad's internals. tests/test_tiny.py checks what it assumes of them."""
from .arithmetic import isolated, opaque
from .hardware import check_device, default_device, device_for, devices, synchronize
from .kernels import kernels_compiled
from .laziness import hand_out, keeping_gradients, must_stay_lazy
from .locking import Unreadable, can_read, capturing, defer_check, session
from .rendering import Rendered, render
from .replay import Replay
from .tensors import adopt, is_tensor, numpy_dtype, realize, tiny_dtype, to_numpy, to_tensor

__all__ = ["Rendered", "Replay", "Unreadable", "adopt", "can_read", "capturing", "check_device", "default_device",
           "defer_check", "device_for", "devices", "hand_out", "is_tensor", "isolated", "keeping_gradients",
           "kernels_compiled", "must_stay_lazy", "numpy_dtype", "opaque", "realize", "render", "session", "synchronize",
           "tiny_dtype", "to_numpy", "to_tensor"]
