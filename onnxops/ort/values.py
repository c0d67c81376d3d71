"""`OrtValue`: an input or a result, around a numpy array that it may share with the caller."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..arguments.inputs import check_array, check_value
from ..parse.dtypes import BY_CODE, BY_NAME, code_of, is_float, name_of, onnx_name, stored_bits
from ..parse.graph import Value, ValueInfo, describe
from . import errors
from .allocators import OrtMemoryInfo, require_cpu

ElementType = DTypeLike | int | None  # numpy's, or a `TensorProto.DataType` number


class OrtValue:
    def __init__(self, value: Value, notation: str = "") -> None:
        """Use the class methods. `notation` is the declared type of a result that is not a tensor."""
        self._value, self._notation = value, notation

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        require_cpu(device_type)
        if not isinstance(numpy_obj, np.ndarray):
            raise errors.InvalidArgument(f"an OrtValue is made from a numpy array, got {type(numpy_obj).__name__}")
        element_dtype(numpy_obj.dtype)
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, /, onnx_element_type: int) -> OrtValue:
        """Takes the bits of `data` as another type of the same width."""
        dtype = stored_dtype(onnx_element_type)
        if dtype.itemsize != data.itemsize or data.dtype.hasobject:
            raise errors.InvalidArgument(f"cannot take {describe(data)} as {dtype.name}, whose width differs")
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
        memory_info: OrtMemoryInfo | None = None,
    ) -> OrtValue:
        require_cpu(memory_info.name if memory_info else device_type)
        return cls(np.zeros(check_shape(shape), element_dtype(element_type)))

    @classmethod
    def from_dlpack(cls, data: object, /) -> OrtValue:
        """Takes an object with `__dlpack__`, or the capsule that this returns."""
        array = check_array("data", data, None, None) if hasattr(data, "__dlpack__") else _from_capsule(data)
        return cls.ortvalue_from_numpy(array)

    def numpy(self) -> np.ndarray:
        if not self.is_tensor():
            raise errors.InvalidArgument(f"this OrtValue holds {describe(self._value)}, not a tensor")
        return self._value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype) if copy is None else np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()

    def update_inplace(self, data: ArrayLike) -> None:
        array, new = self.numpy(), np.asarray(data)
        if new.size != array.size:
            raise errors.InvalidArgument(f"cannot update {describe(array)} with {describe(new)}")
        array[...] = check_array("data", new.reshape(array.shape), array.dtype, array.shape)

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def element_type(self) -> int:
        return code_of(self.numpy().dtype)

    def data_type(self) -> str:
        return f"tensor({onnx_name(self._value.dtype)})" if self.is_tensor() else self._notation

    def device_name(self) -> str:
        return "cpu"

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list) and "map(" not in self._notation

    def is_sparse_tensor(self) -> bool:
        return False


def _from_capsule(capsule: object) -> np.ndarray:
    class Exporter:
        def __dlpack__(self, **options: object) -> Any:
            return capsule

    try:
        array = np.from_dlpack(Exporter())
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise errors.InvalidArgument(f"expected an unused DLPack capsule of a type that numpy has: {error}") from None
    if "versioned" in repr(capsule):
        return array
    # The older kind of capsule cannot say that it is writable. onnxruntime takes it to be, and numpy does not.
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))


def placeholder(info: ValueInfo) -> Value:
    """An empty or zero value, in place of a None for an input that nothing reads."""
    if info.kind != "tensor":
        return [] if info.kind == "sequence" else {}
    shape = [size if isinstance(size, int) else 0 for size in info.shape or ()]
    return to_feed(np.zeros(shape, info.dtype), info)


def to_feed(value: Value, info: ValueInfo) -> Value:
    """onnxruntime converts lists to the declared type, and never casts an array but for one of objects, to strings."""
    if isinstance(value, OrtValue):
        value = value._value
    if info.dtype is not None and info.dtype.hasobject and info.kind != "map":
        is_sequence = info.kind == "sequence" and isinstance(value, list)
        return [_texts(item) for item in value] if is_sequence else _texts(value)
    if info.kind != "tensor" or info.dtype is None:
        return value
    if isinstance(value, list):
        try:
            if is_float(info.dtype):  # numpy would turn an overflow into inf
                return check_value(ValueInfo(info.name, info.dtype), np.array(value, np.float64))
            return np.array(value, info.dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise errors.InvalidArgument(f"input {info.name!r} must be {info}, got a list: {error}") from None
    if isinstance(value, np.ndarray) and value.dtype != info.dtype:
        raise errors.InvalidArgument(f"input {info.name!r} must be {info}, got {describe(value)}")
    return value


def _texts(value: Value) -> Value:
    """Any object counts as its text, such as the None or NaN in a column with gaps. Bytes are decoded later."""
    if not (isinstance(value, list) or isinstance(value, np.ndarray) and value.dtype == object):
        return value
    array = np.asarray(value, object)
    if {str}.issuperset(map(type, array.flat)):
        return array
    if isinstance(value, list) and any(isinstance(item, list) for item in array.flat):
        return value  # its rows differ in length, which is refused
    texts = [item if isinstance(item, bytes) else str(item) for item in array.flat]
    return np.array(texts, object).reshape(array.shape)


def element_dtype(element_type: ElementType) -> np.dtype:
    """The dtype of a numeric ONNX type. Any other type is refused."""
    dtype = BY_CODE.get(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if element_type is None or dtype is None or name_of(dtype) not in BY_NAME or dtype.hasobject:
        raise errors.InvalidArgument(f"{element_type!r} is not one of ONNX's numeric types")
    return dtype


def stored_dtype(element_type: ElementType) -> np.dtype:
    """As `element_dtype`, for memory that the caller has laid out."""
    if stored_bits(dtype := element_dtype(element_type)) < 8:
        raise errors.NotImplemented(f"{dtype.name} in packed memory is not supported: pass an ml_dtypes array")
    return dtype


def check_shape(shape: Any) -> tuple[int, ...]:
    with suppress(TypeError):
        if min(sizes := tuple(map(operator.index, shape)), default=0) >= 0:
            return sizes
    raise errors.InvalidArgument(f"a shape is a list of whole numbers from 0 up, got {shape!r}")
