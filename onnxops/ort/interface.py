"""The names at the top of onnxruntime. capi/ offers them too."""

from ..system.version import __version__ as _ours
from .allocators import (
    OrtAllocatorType,
    OrtArenaCfg,
    OrtDevice,
    OrtDeviceMemoryType,
    OrtDeviceVendorId,
    OrtMemoryInfo,
    OrtMemType,
)
from .binding import IOBinding
from .descriptions import ModelMetadata, NodeArg
from .options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from .providers import get_available_providers
from .session import InferenceSession, set_global_thread_pool_sizes, set_seed
from .standin import install
from .values import OrtValue

__version__ = version = "1.32.0"  # the release whose interface this follows; site/ states it too
__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtDevice",
    "OrtDeviceMemoryType",
    "OrtDeviceVendorId",
    "OrtExecutionProviderDevicePolicy",
    "OrtMemType",
    "OrtMemoryInfo",
    "OrtValue",
    "RunOptions",
    "SessionIOBinding",
    "SessionOptions",
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_version_string",
    "has_collective_ops",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
]
package_name, cuda_version = "onnxruntime", ""
SessionIOBinding = IOBinding
get_all_providers = get_available_providers


def get_device() -> str:
    return "GPU" if len(get_available_providers()) > 1 else "CPU"


def get_version_string() -> str:
    return __version__


def get_build_info() -> str:
    return f"onnxops {_ours}, standing in for onnxruntime {__version__}"


def has_collective_ops() -> bool:
    return False


def _nothing_to_set(*args: object, **kwargs: object) -> None:
    """onnxops has no telemetry, logger, arena or GPU library."""


disable_telemetry_events = enable_telemetry_events = preload_dlls = _nothing_to_set
set_default_logger_severity = set_default_logger_verbosity = _nothing_to_set
create_and_register_allocator = create_and_register_allocator_v2 = _nothing_to_set
