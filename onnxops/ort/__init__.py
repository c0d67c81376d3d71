"""A stand-in for onnxruntime's Python interface: `import onnxops.ort as ort`, or `onnxops.ort.install()`."""

from . import capi as capi
from .interface import *  # noqa: F403
from .interface import __all__, __version__, cuda_version, package_name, version  # noqa: F401
