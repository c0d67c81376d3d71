"""The ops of ai.onnx.ml that look values up in a list of keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...parse import dtypes
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import Attributes, Context, op
from ..cast import convert
from ..lib.common import once
from ..lib.elementwise import equal
from ..lib.keys import Keys, find
from ..lib.primitives import beside, cast, check, check_allocation, dtype_of
from .features import Floats, Ints, Strings
from .scores import ML


class Defaults(Attributes):
    """What a key that is not in the list maps to."""

    default_int64: int = -1
    default_string: str = "_Unused"


def _translate(b: Builder, x: Value, keys: Any, values: Any, default: Any, dtype: Any, ctx: Context) -> Value:
    if len(keys) != len(values):
        raise ValueError(f"it has {len(keys)} keys and {len(values)} values")
    known, table = once(ctx.node, lambda: (Keys(keys), np.array([*values, default], dtype)))
    return b.Gather(table, find(b, x, known))


@op("CategoryMapper", domain=ML)
def category_mapper(
    b: Builder, x: Value, *, cats_int64s: Sequence[int], cats_strings: Sequence[str], attrs: Defaults, ctx: Context
) -> Value:
    if dtype_of(x).hasobject:
        return _translate(b, x, cats_strings, cats_int64s, attrs.default_int64, np.int64, ctx)
    return _translate(b, x, cats_int64s, cats_strings, attrs.default_string, object, ctx)


@op("LabelEncoder", domain=ML)
def label_encoder_by_classes(
    b: Builder, x: Value, *, classes_strings: Sequence[str] = (), attrs: Defaults, ctx: Context
) -> Value:
    places = range(len(classes_strings))
    return category_mapper(b, x, cats_int64s=places, cats_strings=classes_strings, attrs=attrs, ctx=ctx)


@op("LabelEncoder", since=2, domain=ML)
def label_encoder(
    b: Builder,
    x: Value,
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
    attrs: Defaults,
    default_tensor: Any = None,
    ctx: Context,
) -> Value:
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
    number = default_float if dtypes.is_float(dtype) else attrs.default_int64
    default = attrs.default_string if dtype.hasobject else number
    return _translate(b, x, keys[0], table, default if default_tensor is None else default_tensor.item(), dtype, ctx)


@op("OneHotEncoder", domain=ML, flat_from=0)
def one_hot_encoder(
    b: Builder, x: Value, *, cats_int64s: Ints = None, cats_strings: Strings = None, zeros: int = 1, ctx: Context
) -> Value:
    categories = cats_strings or cats_int64s or []
    x = x if dtype_of(x).hasobject else convert(x, dtypes.INT64)
    found = find(b, x, once(ctx.node, lambda: Keys(categories)))
    if not zeros:
        check(x, lambda _: found < 0, "{!r} is not one of the categories")
    found = cast(found, np.int32).reshape((*x.shape, 1))
    check_allocation(found, math.prod(x.shape) * len(categories))
    return cast(equal(found, beside(found, np.arange(len(categories)), np.int32)), np.float32)
