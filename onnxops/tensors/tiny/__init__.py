"""All that onnxops knows of tinygrad's internals. What it changes in them is in patches.py."""

from .arithmetic import in_memory, isolated, opaque
from .fallback import with_fallback
from .hardware import check_device, default_device, devices, synchronize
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
from .tuning import PANEL, has_tensor_cores, is_processor, panel_product, uses_images

__all__ = [
    "PANEL",
    "Cache",
    "Rendered",
    "Replay",
    "Unreadable",
    "adopt",
    "can_read",
    "capturing",
    "check_device",
    "default_device",
    "defer_check",
    "devices",
    "hand_out",
    "has_tensor_cores",
    "in_memory",
    "is_processor",
    "is_tensor",
    "isolated",
    "keeping_gradients",
    "keeps_gradients",
    "kernels_compiled",
    "lend_compiler",
    "must_stay_lazy",
    "numpy_dtype",
    "opaque",
    "overwrite",
    "panel_product",
    "realize",
    "render",
    "session",
    "synchronize",
    "tiny_dtype",
    "to_numpy",
    "to_tensor",
    "uses_images",
    "with_fallback",
]
