"""ONNX's element types, as numpy dtypes. Strings are object arrays of `str`.

Those that numpy lacks come from ml_dtypes, which takes longer to import than most models take to compile. So the
tables here go by name, and import it only when asked for such a type.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from ..system.imports import importing

_K = TypeVar("_K")
# In the order of their numbers in `TensorProto.DataType`, from 1.
_NAMES = """float32 uint8 int8 uint16 int16 int32 int64 object bool float16 float64 uint32 uint64 complex64 complex128
    bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz uint4 int4 float4_e2m1fn float8_e8m0fnu uint2
    int2 float6_e2m3fn float6_e3m2fn""".split()
_PACKED_BITS = {"uint2": 2, "int2": 2, "uint4": 4, "int4": 4, "float4": 4, "float6": 6}


@functools.cache
def _named(name: str) -> np.dtype:
    return np.dtype(name if name in np.sctypeDict else getattr(_ml_dtypes(), name))


def _ml_dtypes() -> Any:
    with importing():
        import ml_dtypes
    return ml_dtypes


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """As `dtype.name`, which is slow. Empty for a type in the other byte order, which nothing here computes in."""
    return dtype.name if dtype.isnative else ""


class _Table(Mapping[_K, np.dtype]):
    def __init__(self, names: Mapping[_K, str]) -> None:
        self._names = names

    def __getitem__(self, key: _K) -> np.dtype:
        return _named(self._names[key])

    def __iter__(self) -> Iterator[_K]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class _Set:
    def __init__(self, *names: str) -> None:
        self._names = dict.fromkeys(names)

    def __contains__(self, dtype: object) -> bool:
        return isinstance(dtype, np.dtype) and name_of(dtype) in self._names

    def __iter__(self) -> Iterator[np.dtype]:
        return map(_named, self._names)


BY_CODE = _Table(dict(enumerate(_NAMES, 1)))
BY_NAME = _Table({name: name for name in _NAMES})
FLOAT16, FLOAT32, FLOAT64, BOOL, STRING = map(_named, ("float16", "float32", "float64", "bool", "object"))
UINT8, INT8, INT32, INT64, UINT64 = map(_named, ("uint8", "int8", "int32", "int64", "uint64"))
HALVES = _Set("float16", "bfloat16")
# What a Tensor or a kernel computes in. Values of every other type stay in numpy, on the host.
NATIVE = _Set(*(name for name in _NAMES[: _NAMES.index("bfloat16") + 1] if not name.startswith(("object", "complex"))))


def from_code(code: int) -> np.dtype:
    """The dtype that a `TensorProto.DataType` number stands for."""
    if code not in BY_CODE:
        raise ValueError(f"{code} is not an ONNX element type")
    return BY_CODE[code]


def code_of(dtype: np.dtype) -> int:
    return _NAMES.index(name_of(dtype)) + 1


def onnx_name(dtype: np.dtype) -> str:
    """As ONNX writes it in `tensor(...)`. Only the oldest 8-bit floats keep their "fn" there."""
    name = {"float32": "float", "float64": "double", "object": "string"}.get(dtype.name, dtype.name).replace("_", "")
    return name if name.startswith(("float8e4", "float8e5")) else name.partition("fn")[0]


def stored_bits(dtype: np.dtype) -> int:
    """Of one element in a file, where the smallest types are packed. In an array each takes a byte."""
    return _PACKED_BITS.get(name_of(dtype).partition("_")[0], 8 * dtype.itemsize)


def is_float(dtype: np.dtype) -> bool:
    return "float" in name_of(dtype)


def is_bfloat16(dtype: np.dtype) -> bool:
    return name_of(dtype) == "bfloat16"


def info(dtype: np.dtype) -> Any:
    """Its `finfo` or its `iinfo`."""
    library = np if dtype.type.__module__ == "numpy" else _ml_dtypes()
    return (library.finfo if is_float(dtype) else library.iinfo)(dtype)
