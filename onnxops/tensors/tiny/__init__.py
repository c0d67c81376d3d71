"""All that onnxops knows of tinygrad's internals. What it changes in them is in patches.py."""

# ruff: noqa: F401  # every import is an export

from .arithmetic import in_memory, isolated
from .fallback import with_fallback
from .hardware import check_device, default_device, devices, has_tensor_cores, synchronize, uses_images
from .kernels import kernels_compiled
from .patches import lend_compiler, session
from .rendering import render
from .replay import Replay
from .state import Unreadable, can_read, capturing, defer_check
from .tensors import adopt, keeping_gradients, numpy_dtype, overwrite, realize, tiny_dtype, to_numpy, to_tensor
