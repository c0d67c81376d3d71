"""ONNX's element types, as numpy dtypes. Strings are object arrays of `str`."""

from typing import Any

import ml_dtypes
import numpy as np

_TYPES: dict[int, Any] = {
    1: np.float32,
    2: np.uint8,
    3: np.int8,
    4: np.uint16,
    5: np.int16,
    6: np.int32,
    7: np.int64,
    8: object,
    9: np.bool_,
    10: np.float16,
    11: np.float64,
    12: np.uint32,
    13: np.uint64,
    14: np.complex64,
    15: np.complex128,
    16: ml_dtypes.bfloat16,
    17: ml_dtypes.float8_e4m3fn,
    18: ml_dtypes.float8_e4m3fnuz,
    19: ml_dtypes.float8_e5m2,
    20: ml_dtypes.float8_e5m2fnuz,
    21: ml_dtypes.uint4,
    22: ml_dtypes.int4,
    23: ml_dtypes.float4_e2m1fn,
    24: ml_dtypes.float8_e8m0fnu,
    25: ml_dtypes.uint2,
    26: ml_dtypes.int2,
    27: ml_dtypes.float6_e2m3fn,
    28: ml_dtypes.float6_e3m2fn,
}
BY_CODE: dict[int, np.dtype] = {code: np.dtype(kind) for code, kind in _TYPES.items()}
BY_NAME: dict[str, np.dtype] = {dtype.name: dtype for dtype in BY_CODE.values()}
CODES: dict[np.dtype, int] = {dtype: code for code, dtype in BY_CODE.items()}
FLOAT16, BFLOAT16, FLOAT32, FLOAT64, BOOL, STRING = (BY_CODE[code] for code in (10, 16, 1, 11, 9, 8))
UINT8, INT8, INT32, INT64, UINT64 = (BY_CODE[code] for code in (2, 3, 6, 7, 13))
HALVES = (FLOAT16, BFLOAT16)
# What a Tensor or a kernel computes in. Values of every other type stay in numpy, on the host.
NATIVE = frozenset(BY_CODE[code] for code in (1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 16))
_FLOATS = frozenset(dtype for name, dtype in BY_NAME.items() if "float" in name)
_PACKED_BITS = {
    "uint2": 2,
    "int2": 2,
    "uint4": 4,
    "int4": 4,
    "float4_e2m1fn": 4,
    "float6_e2m3fn": 6,
    "float6_e3m2fn": 6,
}


def from_code(code: int) -> np.dtype:
    """The dtype that a `TensorProto.DataType` number stands for."""
    if code not in BY_CODE:
        raise ValueError(f"{code} is not an ONNX element type")
    return BY_CODE[code]


def stored_bits(dtype: np.dtype) -> int:
    """Of one element in a file, where the smallest types are packed. In an array each takes a byte."""
    return _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)


def is_float(dtype: np.dtype) -> bool:
    return dtype in _FLOATS
