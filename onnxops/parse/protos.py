"""ONNX's protobuf classes, without the rest of the onnx package, whose import would double a first call's time.

Protobuf keeps one class for each message type, so these are the very classes that `onnx` exports.
"""

import importlib.util
from importlib.machinery import PathFinder
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx.onnx_ml_pb2 import *  # noqa: F403
elif _package := importlib.util.find_spec("onnx"):
    _spec = PathFinder.find_spec("onnx.onnx_ml_pb2", _package.submodule_search_locations)
    _spec.loader.exec_module(_module := importlib.util.module_from_spec(_spec))
    globals().update((name, value) for name, value in vars(_module).items() if "Proto" in name)
else:
    raise ModuleNotFoundError("reading a model needs the onnx package", name="onnx")
