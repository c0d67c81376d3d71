"""Checks what a caller passes against the model's declared types. It imports neither tinygrad nor torch."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError, printable
from ..parse import dtypes
from ..parse.graph import Definition, Value, ValueInfo, describe, has_odd_bools
from ..tensors.on_demand import tiny

if TYPE_CHECKING:
    from tinygrad import Tensor

# Takes a value and its declared type. Gives it in that type if it is a tensor that is to stay one, and else None.
Keep = Callable[[Value, np.dtype | None], Value]
_FLOATS, _REALS = {dtypes.FLOAT32, dtypes.FLOAT64}, {float, np.float32, np.float64}.issuperset
LOWEST = float(np.finfo(np.float32).min), float(np.finfo(np.float64).min)


class Mismatch(Exception):
    """Describes the value that was given. `_check` puts the expected type before that."""


def check_inputs(
    definition: Definition, inputs: object, needed: Collection[str] | None = None, keep: Keep | None = None
) -> dict[str, Value]:
    """`inputs` by name, in graph order and with the declared types. Arrays are C-contiguous, and copied only if
    they must be. Inputs outside `needed` may be left out. A tensor is read into an array unless `keep` takes it."""
    declared = definition.graph.inputs
    given = inputs if type(inputs) is dict else _by_name(declared, inputs)
    feeds: dict[str, Value] = {}
    for info in declared:
        if info.name in given:
            feeds[info.name] = _check("input", info, given[info.name], keep)
    if len(feeds) < len(given):
        for info in definition.overridable:
            if info.name in given:
                feeds[info.name] = _check("input", info, given[info.name], keep)
        if unknown := [name for name in given if name not in feeds]:
            raise InputError(f"the model has no input {', '.join(map(repr, unknown))}: it takes {_listing(declared)}")
    absent = [info for info in declared if info.name not in feeds]
    if missing := [info for info in absent if not info.optional and (needed is None or info.name in needed)]:
        raise InputError(f"missing input {_listing(missing)}: got {', '.join(map(repr, given)) or 'none'}")
    return feeds | {info.name: None for info in absent if info.optional} if absent else feeds


def check_value(info: ValueInfo, value: object) -> Value:
    return _check("input", info, value, keep=None)


def check_array(name: str, value: object, dtype: np.dtype | None, shape: tuple[int, ...] | None) -> np.ndarray:
    """A new value for an initializer, by the rules for inputs. It may share the caller's memory."""
    return _check("weight", ValueInfo(name, dtype, shape), value, keep=None)


def holds_tensor(value: object) -> bool:
    """Whether `value` is a tinygrad Tensor, or a mapping or sequence with one inside."""
    if "tinygrad" not in sys.modules or isinstance(value, np.ndarray):
        return False
    try:
        if isinstance(value, Mapping | list | tuple):
            return any(map(holds_tensor, value.values() if isinstance(value, Mapping) else value))
    except RecursionError:
        raise InputError("the inputs are nested too deeply") from None
    return _is_instance(value, "tinygrad")


def _is_instance(value: object, library: str) -> bool:
    """Whether `value` is that library's Tensor. If nobody has imported the library, it cannot be."""
    return isinstance(value, getattr(sys.modules.get(library), "Tensor", ()))


def _listing(infos: Sequence[ValueInfo]) -> str:
    return ", ".join(f"{info.name!r} ({info})" for info in infos) or "no inputs"


def _by_name(declared: Sequence[ValueInfo], inputs: Any) -> Mapping[str, object]:
    if type(inputs) is list and len(inputs) <= len(declared):  # the abstract checks below cost a microsecond
        return {info.name: value for info, value in zip(declared, inputs)}
    if isinstance(inputs, Mapping):
        return inputs
    if hasattr(inputs, "columns") and hasattr(inputs, "__getitem__"):  # a data frame, which may have further columns
        names = {name for name in inputs.columns if isinstance(name, str)}
        return {info.name: _column(info, inputs[info.name]) for info in declared if info.name in names}
    if not isinstance(inputs, Sequence) or isinstance(inputs, str | bytes):
        raise InputError(
            f"inputs must be a mapping by name or a list in graph order, got {type(inputs).__name__}: "
            f"the model takes {_listing(declared)}"
        )
    if len(inputs) > len(declared):
        raise InputError(f"got {len(inputs)} inputs, and the model takes {len(declared)}: {_listing(declared)}")
    return _by_name(declared, list(inputs))


def _column(info: ValueInfo, column: object) -> np.ndarray:
    """Converters of pipelines declare each column as [rows, 1]."""
    array = np.asarray(column, object if info.dtype == dtypes.STRING else None)
    return array[:, None] if array.ndim == 1 and len(info.shape or ()) == 2 else array


def _check(role: str, info: ValueInfo, value: object, keep: Keep | None) -> Value:
    try:
        return _convert(info, value, keep)
    except Mismatch as mismatch:
        raise InputError(f"{role} {info.name!r} must be {info}, got {printable(mismatch)}") from None


def _convert(info: ValueInfo, value: Any, keep: Keep | None) -> Value:
    if value is None:
        if info.optional:
            return None
        raise Mismatch("None")
    if info.kind == "sequence":
        return _sequence(info, value, keep)
    if info.kind == "map":
        return _map(info, value)
    if keep and (tensor := keep(value, info.dtype)) is not None:
        _check_shape(info, value)
        return tensor
    if type(value) is not np.ndarray and _is_instance(value, "tinygrad"):
        value = tiny().to_numpy(value)
    array = value if type(value) is np.ndarray else _to_array(value, info.dtype)
    _check_shape(info, array)
    if array.dtype != info.dtype or array.dtype.hasobject:
        array = _cast(array, _own_dtype(array) if info.dtype is None else info.dtype)
    if array.dtype == dtypes.BOOL and has_odd_bools(array):
        array = np.asarray(array.view(np.uint8) != 0)
    return array if array.flags.c_contiguous and array.flags.aligned else np.array(array, order="C")


def _sequence(info: ValueInfo, value: object, keep: Keep | None) -> list[Value]:
    if not isinstance(value, list | tuple):
        raise Mismatch(f"{type(value).__name__}, which is not a list")
    notation = info.notation.partition("seq(")[2]
    kind = {"seq": "sequence", "map": "map"}.get(notation[:3], "tensor")
    # The elements of a sequence may differ in shape, and exporters declare just one's.
    element = replace(info, shape=None, kind=kind, optional=False, notation=notation)
    return [_convert(element, item, keep) for item in value]


def _map(info: ValueInfo, value: object) -> dict[str | int, Value]:
    if not isinstance(value, Mapping):
        raise Mismatch(f"{type(value).__name__}, which is not a mapping")
    key_type = str if "map(string" in info.notation else int
    if info.dtype in _FLOATS and {key_type}.issuperset(map(type, value)) and _REALS(map(type, value.values())):
        return dict(zip(value, _cast(np.fromiter(value.values(), np.float64, len(value)), info.dtype)))
    element = ValueInfo(info.name, info.dtype)
    result = {}
    for key, item in value.items():
        key = key.item() if isinstance(key, np.generic) else key
        if not isinstance(key, key_type):
            raise Mismatch(f"the key {key!r}, where keys are of type {key_type.__name__}")
        result[key] = _convert(element, item, keep=None)[()]
    return result


def shape_mismatch(info: ValueInfo, shape: tuple[Any, ...]) -> str | None:
    """How `shape` differs from the declared one, if it does."""
    if info.shape is None or info.shape == shape:
        return None
    if len(info.shape) != len(shape):
        return f"rank {len(shape)}, not {len(info.shape)}"
    for axis, (want, got) in enumerate(zip(info.shape, shape)):
        if type(want) is int and type(got) is int and want != got:
            return f"size {got} on axis {axis}, not {want}"
    return None


def _check_shape(info: ValueInfo, value: np.ndarray | Tensor) -> None:
    if info.shape != value.shape and (mismatch := shape_mismatch(info, value.shape)):
        raise Mismatch(f"{describe(value)}: {mismatch}")


def _to_array(value: Any, dtype: np.dtype | None) -> np.ndarray:
    try:
        if _is_instance(value, "torch"):
            return from_torch(value)
        if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
            try:
                return np.from_dlpack(value)
            except (BufferError, RuntimeError, TypeError):  # on another device, or of a type that numpy lacks
                if not hasattr(value, "__array__"):
                    raise
        if isinstance(value, list | tuple | str | bytes) and dtype == dtypes.STRING:
            return np.array(value, object)  # numpy's own strings drop trailing NULs, and take in numbers
        array = np.asarray(value)
        if isinstance(value, list | tuple) and array.dtype.kind == "f" and dtype is not None and dtype.kind in "iu":
            return np.array(value, object)  # one float in the list must not round the large integers beside it
        return array
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Mismatch(f"{type(value).__name__}, which gives no array: {error}") from None


def from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    dtype = dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is None or dtype.type.__module__ == "numpy":
        return tensor.numpy()
    bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")  # torch won't hand bfloat16 or float8 to numpy
    return tensor.view(bits).numpy().view(dtype)


def _own_dtype(array: np.ndarray) -> np.dtype:
    """The type for an input that declares none."""
    return dtypes.STRING if array.dtype.kind in "SUT" else dtypes.BY_NAME.get(array.dtype.name, dtypes.FLOAT32)


def _is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtypes.is_float(dtype)


def _cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    source = array.dtype
    if dtype == dtypes.STRING:
        return _strings(array)
    if not array.size:
        return np.empty(array.shape, dtype)
    numeric = source.kind in "biuf" or source.name in dtypes.BY_NAME
    if source.hasobject:
        numeric = numeric and all(isinstance(item, int | float | np.number) for item in array.flat)
    if not numeric or source.kind == "c" and dtype.kind != "c":
        raise Mismatch(f"{'string' if source.kind in 'SUT' else source.name}{list(array.shape)}")
    try:
        with np.errstate(all="ignore"):
            result = _astype(array, dtype)
            rounds = (_is_float(source) or source.kind == "c") and (_is_float(dtype) or dtype.kind == "c")
            if (rounds or _is_exact(array, result)) and not _overflows(array, result):
                return result
    except (OverflowError, ValueError):
        pass
    name = "numbers" if source.hasobject else source.name
    raise Mismatch(f"{name}{list(array.shape)}, with values that {dtype.name} cannot hold")


def _is_exact(array: np.ndarray, result: np.ndarray) -> bool:
    back = _astype(result.real, array.dtype)
    return np.array_equal(back, array) and np.array_equal(result.real < 0, array < 0)


def _overflows(array: np.ndarray, result: np.ndarray) -> bool:
    """Whether a cast to a float type met a value out of its range. The lowest float32 or float64, with which masks
    are filled, may become -inf."""
    if result.dtype.kind == "c":
        return _overflows(array.real, result.real) or array.dtype.kind == "c" and _overflows(array.imag, result.imag)
    if not _is_float(result.dtype):
        return False
    saturates = dtypes.stored_bits(result.dtype) < 8  # these types have neither inf nor NaN
    suspect = ~(np.abs(array.astype(np.float64)) < _float_limit(result.dtype)) if saturates else ~np.isfinite(result)
    if not suspect.any():
        return False
    old, new = array[suspect], result[suspect].astype(np.float64)
    old = old if old.dtype == np.longdouble else old.astype(np.float64)
    masks = (old.astype(np.float32) == LOWEST[0]) | (old == LOWEST[1])
    return not np.array_equal(np.where(masks, -np.inf, old), new, equal_nan=True)


def _float_limit(dtype: np.dtype) -> float:
    """The least value that rounds to more than the type's largest."""
    info = dtypes.info(dtype)
    return float(info.max) + float(info.eps) * 2.0 ** (math.frexp(float(info.max))[1] - 2)


def _astype(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Not every pair of the small types has a cast of its own, and float32 holds them all."""
    return (array if np.can_cast(array.dtype, dtype, "unsafe") else array.astype(np.float32)).astype(dtype, order="C")


def _strings(array: np.ndarray) -> np.ndarray:
    items = array.ravel().tolist()
    if array.dtype.kind == "O" and {str}.issuperset(map(type, items)):
        return array
    if not all(isinstance(item, str | bytes) for item in items):
        raise Mismatch(f"{array.dtype.name}{list(array.shape)}, with elements that are not strings")
    try:
        texts = [item.decode() if isinstance(item, bytes) else str(item) for item in items]
    except UnicodeDecodeError as error:
        raise Mismatch(f"bytes that are not UTF-8: {error}") from None
    return np.array(texts, object).reshape(array.shape)


def keep_tensor(tensor: Value, dtype: np.dtype | None) -> Tensor | None:
    """The `Keep` for tinygrad's Tensors."""
    if not _is_instance(tensor, "tinygrad") or dtype is not None and dtype not in dtypes.NATIVE:
        return None
    source = tiny().numpy_dtype(tensor.dtype)
    dtype = source if dtype is None else dtype
    widens = np.can_cast(source, dtype) and (source.itemsize < dtype.itemsize or source == dtypes.BOOL)
    with tiny().session():
        if source != dtype and not widens:
            if tiny().can_read():
                with tiny().keeping_gradients():
                    _cast(tiny().to_numpy(tensor), dtype)
            elif _is_float(source) and _is_float(dtype):
                tensor = _overflow_as_nan(tensor, source, dtype)
            else:
                raise Mismatch(f"{describe(tensor)}: cast it yourself, as under TinyJit its values cannot be checked")
        return tensor if tensor.dtype == tiny().tiny_dtype(dtype) else tensor.cast(tiny().tiny_dtype(dtype))


def _overflow_as_nan(tensor: Tensor, source: np.dtype, dtype: np.dtype) -> Tensor:
    """Turns values that overflow `dtype` into NaN. A TinyJit's replay cannot raise, and an inf could go unnoticed."""
    if (limit := _float_limit(dtype)) > float(dtypes.info(source).max):
        return tensor
    wide = tensor if source == dtypes.FLOAT64 else tensor.float()
    size, allowed = wide.abs(), (wide.float() == LOWEST[0])
    if source == dtypes.FLOAT64:
        allowed = allowed | (wide == LOWEST[1])
    return (((size > limit) | (size == limit)) & (size < math.inf) & ~allowed).where(math.nan, tensor)
