"""Turns a NodeArg's type into numpy's or torch's."""

from typing import Any

# The imports are absolute, as this module is also imported under onnxruntime's name.
from onnxops.ort.errors import InvalidArgument
from onnxops.parse.dtypes import BY_NAME, onnx_name

_DTYPES = {f"tensor({onnx_name(dtype)})": dtype for dtype in BY_NAME.values()}


class TypeHelper:
    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> type:
        if ort_type not in _DTYPES:
            raise InvalidArgument(f"{ort_type!r} is not a tensor's type")
        return bool if ort_type == "tensor(bool)" else _DTYPES[ort_type].type

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        import torch

        if ort_type not in _DTYPES or not hasattr(torch, _DTYPES[ort_type].name):
            raise InvalidArgument(f"torch has no dtype for {ort_type!r}")
        return getattr(torch, _DTYPES[ort_type].name)
