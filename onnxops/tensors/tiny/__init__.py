"""All that onnxops knows of tinygrad's internals. What it changes in them is in patches.py."""

# ruff: noqa: F401  # every import is an export

from .arithmetic import in_memory, isolated, opaque
from .fallback import with_fallback
from .hardware import check_device, default_device, devices, has_tensor_cores, synchronize, uses_images
from .kernels import kernels_compiled
from .patches import lend_compiler, session
from .rendering import Rendered, render
from .replay import Replay
from .state import Cache, Unreadable, can_read, capturing, defer_check, keeps_gradients, must_stay_lazy
from .tensors import (
    adopt,
    hand_out,
    is_tensor,
    keeping_gradients,
    numpy_dtype,
    overwrite,
    realize,
    tiny_dtype,
    to_numpy,
    to_tensor,
)
