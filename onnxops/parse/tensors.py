"""Tensors, from every form that a file may store them in. A bad one raises ValueError."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..system import limits
from . import dtypes
from .files import Files
from .protos import SparseTensorProto, TensorProto
from .values import text

# The typed field of each dtype. The rest keep their bit patterns in `int32_data`.
_FIELDS = {
    "float32": ("float_data", "f4"),
    "complex64": ("float_data", "f4"),
    "float64": ("double_data", "f8"),
    "complex128": ("double_data", "f8"),
    "int64": ("int64_data", "i8"),
    "uint32": ("uint64_data", "u8"),
    "uint64": ("uint64_data", "u8"),
}


def read_tensor(proto: TensorProto | SparseTensorProto, files: Files, placeholder: bool = False) -> np.ndarray:
    """A dense, read-only array. A `placeholder` has the right shape and dtype, and takes no memory."""
    dtype = dtypes.from_code(stored_part(proto).data_type)
    shape = _checked_shape(proto.dims)
    if placeholder:
        return np.broadcast_to(_zeros((), dtype), shape)
    if isinstance(proto, SparseTensorProto):
        array = _densify(proto, dtype, shape, files)
    else:
        array = _elements(proto, dtype, math.prod(shape), files)
    array.flags.writeable = False
    return array.reshape(shape)


def write_tensor(array: np.ndarray, name: str, into: TensorProto | None = None) -> TensorProto:
    """Fills `into`, or a new message. Older releases of onnx's `from_array` refuse the types of ml_dtypes."""
    proto = TensorProto() if into is None else into
    proto.name, proto.data_type = name, element_type(array.dtype)
    proto.dims.extend(array.shape)
    if proto.data_type == TensorProto.STRING:
        proto.string_data.extend(item if isinstance(item, bytes) else item.encode() for item in array.flat)
        return proto
    dtype = dtypes.from_code(proto.data_type)
    data, bits = np.asarray(array, dtype).tobytes(), dtypes.stored_bits(dtype)
    if bits < 8:
        stream = np.unpackbits(np.frombuffer(data, np.uint8)[:, None], axis=1, count=bits, bitorder="little")
        data = np.packbits(stream, bitorder="little").tobytes()
    proto.raw_data = data
    return proto


def element_type(dtype: np.dtype) -> int:
    """Its number in `TensorProto.DataType`."""
    return (
        TensorProto.STRING if dtype.kind in "OUS" else dtypes.code_of(dtype if dtype.isnative else dtype.newbyteorder())
    )


def stored_part(proto: TensorProto | SparseTensorProto) -> TensorProto:
    return proto.values if isinstance(proto, SparseTensorProto) else proto


def _checked_shape(dims: Sequence[int]) -> tuple[int, ...]:
    if len(dims) > limits.MAX_RANK:
        raise ValueError(f"its rank is {len(dims)}, and the limit is {limits.MAX_RANK}")
    if any(dim < 0 for dim in dims):
        raise ValueError(f"its shape {list(dims)} has a negative dim")
    return tuple(dims)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return np.full(shape, "", dtype) if dtype.hasobject else np.zeros(shape, dtype)


def _elements(proto: TensorProto, dtype: np.dtype, count: int, files: Files) -> np.ndarray:
    def fitting(stored: np.ndarray, needed: int, unit: str) -> np.ndarray:
        if len(stored) != needed:
            raise ValueError(f"{dtype.name}{list(proto.dims)} needs {needed} {unit}, and it holds {len(stored)}")
        return stored

    if dtype.hasobject:
        return fitting(np.array([text(item) for item in proto.string_data], object), count, "strings")
    bits = dtypes.stored_bits(dtype)
    nbytes = -(-count * bits // 8)
    field, storage = _FIELDS.get(dtype.name, ("int32_data", "i4"))
    if files.holds(proto):
        data = files.read_data(proto, nbytes)
    elif raw := proto.raw_data:
        data = np.frombuffer(raw, np.uint8)
    else:
        values = np.array(getattr(proto, field), storage)
        if bits == 6:  # these are packed only in raw data
            return (fitting(values, count, "values") & 63).astype(np.uint8).view(dtype)
        data = (values if values.dtype.kind == "f" else values.astype(f"u{dtype.itemsize}")).view(np.uint8)
    fitting(data, nbytes, "bytes")
    files.reserve(count * dtype.itemsize)
    if dtype == dtypes.BOOL or bits < 8:
        files.wait()
    if dtype == dtypes.BOOL:  # kernels count on 0 or 1
        return data.view(dtype) if data.max(initial=0) <= 1 else data != 0
    return (_unpack(data, bits, count) if bits < 8 else data).view(dtype)


def _unpack(data: np.ndarray, bits: int, count: int) -> np.ndarray:
    """One byte for each element of a bit stream that starts with the lowest bit."""
    width = math.lcm(bits, 8) // 8  # the bytes that hold a whole number of elements
    groups = (np.pad(data, (0, -len(data) % width)) if len(data) % width else data).reshape(-1, width)
    result = np.empty((len(groups), 8 * width // bits), np.uint8)
    for index in range(result.shape[1]):
        byte, shift = divmod(index * bits, 8)
        element = groups[:, byte] >> shift
        if shift + bits > 8:
            element |= groups[:, byte + 1] << (8 - shift)
        np.bitwise_and(element, 2**bits - 1, out=result[:, index])
    return result.reshape(-1)[:count]


def _densify(proto: SparseTensorProto, dtype: np.dtype, shape: tuple[int, ...], files: Files) -> np.ndarray:
    files.reserve(math.prod(shape) * dtype.itemsize)
    dense, values = _zeros(shape, dtype), read_tensor(proto.values, files)
    if not values.size:
        return dense
    indices = read_tensor(proto.indices, files)
    files.wait()
    if indices.dtype.kind not in "iu" or indices.shape not in [(values.size,), (values.size, len(shape))]:
        raise ValueError(f"{values.size} sparse values have indices of {indices.dtype.name}{list(indices.shape)}")
    if (indices < 0).any() or (indices >= (dense.size if indices.ndim == 1 else np.array(shape))).any():
        raise ValueError(f"a sparse index lies outside its shape {list(shape)}")
    flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
    dense.reshape(-1)[flat] = values.reshape(-1)
    return dense
