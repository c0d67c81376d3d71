"""The ops of ai.onnx.ml that prepare features or present results."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.objects import class_labels, zip_rows
from ...registry import Context, host_op, op
from ...system import limits
from ..lib.common import check_choice, once
from ..lib.elementwise import equal, is_nan, where
from ..lib.primitives import as_int64, beside, cast, check_range, dtype_of, take
from .scores import ML, as_rows

Floats = list[float] | None
Ints = list[int] | None
Strings = list[str] | None


def _per_feature(x: Value, values: Sequence[float], dtype: Any) -> Value:
    if len(values) != 1 and (len(values),) != x.shape[-1:]:
        raise ValueError(f"{len(values)} values do not fit the input's last axis")
    return beside(x, values[0] if len(values) == 1 else values, dtype)


@op("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = None, scale: Floats = None) -> Value:
    wide = np.float64 if dtype_of(x) == np.float64 else np.float32
    centred = cast(x, wide) - _per_feature(x, offset or [0], wide)
    return cast(centred * _per_feature(x, scale or [1], wide), np.float32)


@op("Binarizer", domain=ML, flat_from=0)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    limit = threshold if dtypes.is_float(dtype_of(x)) or not math.isfinite(threshold) else math.floor(threshold)
    return cast(x > limit, dtype_of(x))


@op("Imputer", domain=ML)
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


@op("Normalizer", domain=ML)
def normalizer(b: Builder, x: Value, *, norm: str = "MAX") -> Value:
    sizes = {"MAX": b.ReduceMax, "L1": b.ReduceL1, "L2": b.ReduceL2}
    check_choice("norm", norm, sizes)
    rows = cast(as_rows(x), np.float32)
    size = sizes[norm](rows, [1])
    return b.Div(rows, where(equal(size, 0), 1, size)).reshape(x.shape)


@op("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    x = as_rows(x) if x.ndim < 2 else x
    check_range(indices, 0, x.shape[-1] - 1, "index")
    return take(x, as_int64(indices).reshape((math.prod(indices.shape),)), x.ndim - 1)


@op("FeatureVectorizer", domain=ML)
def feature_vectorizer(b: Builder, *xs: Value, inputdimensions: Ints = None) -> Value:
    tables = [cast(as_rows(x) if x.ndim < 3 else b.Flatten(x), np.float32) for x in xs]
    widths = inputdimensions or [table.shape[1] for table in tables]
    if len(widths) != len(xs):
        raise ValueError(f"inputdimensions {widths} do not fit {len(xs)} inputs")
    fitted = [
        table if width == table.shape[1] else b.Pad(table, [0, 0, 0, width - table.shape[1]])
        for table, width in zip(tables, widths)
    ]
    return b.Concat(*fitted, axis=1)


def _check_map(value: Value) -> None:
    if not isinstance(value, dict):
        raise TypeError("the input must be a map")


@host_op("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: dict[Any, Any], *, int64_vocabulary: Ints = None, string_vocabulary: Strings = None, ctx: Context
) -> np.ndarray:
    _check_map(x)
    sample = next(iter(x.values()), np.float32(0))  # an empty map does not tell its type
    places, columns = once(ctx.node, lambda: _vocabulary(string_vocabulary or int64_vocabulary or []))
    size = len(columns) + 1  # the last is for the keys that it lacks
    row = np.full(size, "", object) if isinstance(sample, str) else np.zeros(size, type(sample))
    row.put(list(map(places.get, x, repeat(-1))), np.fromiter(x.values(), row.dtype, len(x)))
    return row.take(columns)[None]


def _vocabulary(keys: Sequence[int | str]) -> tuple[dict[int | str, int], np.ndarray]:
    """A place for each key, and that of each column, as a key may have several."""
    places = {key: at for at, key in enumerate(keys)}
    return places, np.array([places[key] for key in keys], np.int64)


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
    return zip_rows(x, class_labels(classlabels_int64s, classlabels_strings))
