"""All that onnxops knows of tinygrad's internals. tests/test_tinygrad.py checks each assumption."""
from . import floats as floats  # importing these registers their overrides
from . import kernels as kernels
from .gradients import keeping_gradients
from .hardware import check_device, default_device, devices
from .locking import Unreadable, can_read, capturing, session
from .rendering import Rendered, render
from .tensors import adopt, is_tensor, numpy_dtype, realize, tiny_dtype, to_numpy, to_tensor

__all__ = ["Rendered", "Unreadable", "adopt", "can_read", "capturing", "check_device", "default_device", "devices",
           "is_tensor", "keeping_gradients", "numpy_dtype", "realize", "render", "session", "tiny_dtype", "to_numpy",
           "to_tensor"]
