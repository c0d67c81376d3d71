"""The ops of ai.onnx.ml that prepare features or present results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core import dtypes
from ...core.graph import Value
from ...core.registry import Context, algebra, both, host_op
from ...system import limits
from ..lib.common import cast, dtype_of
from ..lib.either import as_int64, beside, check_range, take
from ..lib.memo import once
from ..lib.primitives import equal, is_nan, where
from ..pad import pad
from .scores import ML, as_rows, class_labels, each_row, elementwise

Floats = list[float] | None
Ints = list[int] | None
Strings = list[str] | None


def _per_feature(x: Value, values: Sequence[float], dtype: Any) -> Value:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ValueError(f"{len(values)} values do not fit the input's last axis")
    return beside(x, values[0] if len(values) == 1 else values, dtype)


@algebra("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = None, scale: Floats = None) -> Value:
    wide = np.float64 if dtype_of(x) == np.float64 else np.float32
    centred = cast(x, wide) - _per_feature(x, offset or [0], wide)
    return cast(centred * _per_feature(x, scale or [1], wide), np.float32)


@both("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    limit = threshold if dtypes.is_float(dtype_of(x)) or not math.isfinite(threshold) else math.floor(threshold)
    return cast(x > limit, dtype_of(x))


@algebra("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = None,
    imputed_value_int64s: Ints = None,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    floats = dtypes.is_float(dtype_of(x))
    new, old = (imputed_value_floats, replaced_value_float) if floats else (imputed_value_int64s, replaced_value_int64)
    if not new:
        raise ValueError(f"it has no imputed values for {dtype_of(x).name}")
    return where(is_nan(x) if math.isnan(old) else equal(x, old), _per_feature(x, new, dtype_of(x)), x)


@both("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: str = "MAX") -> Value:
    if norm not in ("MAX", "L1", "L2"):
        raise ValueError(f"norm '{norm}' is unknown")
    rows = cast(as_rows(x), np.float32)
    if 0 in x.shape:
        return rows.reshape(x.shape)
    if norm == "L2":
        size = elementwise("sqrt", each_row("sum", rows * rows))
    else:
        size = each_row("max", rows) if norm == "MAX" else each_row("sum", elementwise("abs", rows))
    return (rows / where(size == 0, 1, size)).reshape(x.shape)


@algebra("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    x = as_rows(x) if x.ndim < 2 else x
    check_range(indices, 0, x.shape[-1] - 1, "index")
    return take(x, as_int64(indices).reshape((math.prod(indices.shape),)), x.ndim - 1)


@host_op("FeatureVectorizer", domain=ML)
def feature_vectorizer(*xs: np.ndarray, inputdimensions: Ints = None) -> np.ndarray:
    tables = [as_rows(x) if x.ndim < 3 else x.reshape(len(x), math.prod(x.shape[1:])) for x in xs]
    widths = inputdimensions or [table.shape[1] for table in tables]
    if len(widths) != len(xs):
        raise ValueError(f"inputdimensions {widths} do not fit {len(xs)} inputs")
    return np.concatenate(
        [pad(table, [0, 0, 0, width - table.shape[1]]) for table, width in zip(tables, widths)],
        axis=1,
        dtype=np.float32,
    )


def _places(keys: Any) -> dict[Any, int]:
    """Where each key last stands. None stands for NaN, which equals nothing."""
    return {key if key == key else None: at for at, key in enumerate(keys)}


def _find(x: np.ndarray, places: dict[Any, int]) -> np.ndarray:
    """The place of each element, or -1."""
    if places and isinstance(next(iter(places)), str) != x.dtype.hasobject:
        raise TypeError("the input and the keys differ in type")
    found = (places.get(key if key == key else None, -1) for key in x.ravel().tolist())
    return np.fromiter(found, np.int64, x.size).reshape(x.shape)


def _translate(x: np.ndarray, keys: Any, values: Any, default: Any, dtype: Any, ctx: Context) -> np.ndarray:
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    places, table = once(ctx.node, lambda: (_places(keys), np.array([*values, default], dtype)))
    return take(table, _find(x, places))


@host_op("CategoryMapper", domain=ML)
def category_mapper(
    x: np.ndarray,
    *,
    cats_int64s: Sequence[int],
    cats_strings: Sequence[str],
    default_int64: int = -1,
    default_string: str = "_Unused",
    ctx: Context,
) -> np.ndarray:
    if x.dtype.hasobject:
        return _translate(x, cats_strings, cats_int64s, default_int64, np.int64, ctx)
    return _translate(x, cats_int64s, cats_strings, default_string, object, ctx)


@host_op("LabelEncoder", domain=ML)
def label_encoder_by_classes(
    x: np.ndarray,
    *,
    classes_strings: Sequence[str] = (),
    default_int64: int = -1,
    default_string: str = "_Unused",
    ctx: Context,
) -> np.ndarray:
    return category_mapper(
        x,
        cats_int64s=range(len(classes_strings)),
        cats_strings=classes_strings,
        default_int64=default_int64,
        default_string=default_string,
        ctx=ctx,
    )


@host_op("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: np.ndarray,
    *,
    keys_floats: Floats = None,
    keys_int64s: Ints = None,
    keys_strings: Strings = None,
    keys_tensor: Any = None,
    values_floats: Floats = None,
    values_int64s: Ints = None,
    values_strings: Strings = None,
    values_tensor: Any = None,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: Any = None,
    ctx: Context,
) -> np.ndarray:
    keys = [given for given in (keys_floats, keys_int64s, keys_strings, keys_tensor) if given is not None]
    values = [
        (given, np.dtype(dtype))
        for given, dtype in [
            (values_floats, np.float32),
            (values_int64s, np.int64),
            (values_strings, object),
            (values_tensor, getattr(values_tensor, "dtype", None)),
        ]
        if given is not None
    ]
    if len(keys) != 1 or len(values) != 1:
        raise ValueError("it needs one list of keys and one of values")
    table, dtype = values[0]
    default = default_string if dtype.hasobject else default_float if dtypes.is_float(dtype) else default_int64
    return _translate(x, keys[0], table, default if default_tensor is None else default_tensor.item(), dtype, ctx)


@host_op("OneHotEncoder", domain=ML)
def one_hot_encoder(
    x: np.ndarray, *, cats_int64s: Ints = None, cats_strings: Strings = None, zeros: int = 1, ctx: Context
) -> np.ndarray:
    categories = cats_strings or cats_int64s or []
    found = _find(x if x.dtype.hasobject else x.astype(np.int64), once(ctx.node, lambda: _places(categories)))
    if not zeros and (found < 0).any():
        raise ValueError(f"{x[found < 0].tolist()[0]!r} is not one of the categories")
    limits.check_allocation(x.size * len(categories) * 4)
    return (found[..., None] == np.arange(len(categories))).astype(np.float32)


def _check_map(value: Value) -> None:
    if not isinstance(value, dict):
        raise TypeError("the input must be a map")


@host_op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: dict[Any, Any], *, int64_vocabulary: Ints = None, string_vocabulary: Strings = None
) -> np.ndarray:
    _check_map(x)
    sample = next(iter(x.values()), np.float32(0))  # an empty map does not tell its type
    blank, dtype = ("", object) if isinstance(sample, str) else (0, np.asarray(sample).dtype)
    return np.array([[x.get(key, blank) for key in string_vocabulary or int64_vocabulary or ()]], dtype)


@host_op("CastMap", domain=ML)
def cast_map(x: dict[int, Any], *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> np.ndarray:
    _check_map(x)
    if cast_to not in ("TO_FLOAT", "TO_INT64", "TO_STRING") or map_form not in ("DENSE", "SPARSE"):
        raise ValueError(f"cannot cast {cast_to} in the form {map_form}")
    if map_form == "SPARSE" and min(x, default=0) < 0:
        raise IndexError(f"key {min(x)} is negative")
    limits.check_allocation(max_map * 8)
    values = [x.get(key) for key in (sorted(x) if map_form == "DENSE" else range(max_map))]
    if cast_to == "TO_STRING":
        return np.array([["0.f" if v is None else v if isinstance(v, str) else f"{v:f}" for v in values]], object)
    numbers = [0 if v is None else int(v) if isinstance(v, str) and v.isdecimal() else float(v) for v in values]
    return np.array([numbers], np.float32 if cast_to == "TO_FLOAT" else np.int64)


@host_op("ZipMap", domain=ML)
def zip_map(x: np.ndarray, *, classlabels_int64s: Ints = None, classlabels_strings: Strings = None) -> list[Value]:
    labels = class_labels(classlabels_int64s, classlabels_strings).tolist()
    if as_rows(x).shape[1] != len(labels):
        raise ValueError(f"it needs a column for each of {len(labels)} labels")
    return [dict(zip(labels, row)) for row in as_rows(x).tolist()]
