"""Looks values up in a fixed list of keys: strings in a dictionary, and numbers by binary search."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...parse.dtypes import FLOAT64, INT64, is_float
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.objects import places_of
from ...registry import host_op
from .elementwise import is_nan
from .primitives import cast, dtype_of


class Keys:
    """A key that is repeated has its last place."""

    def __init__(self, keys: Sequence[float | str] | np.ndarray) -> None:
        self.count = len(keys)
        self.strings: dict[str, int] = {key: at for at, key in enumerate(keys) if isinstance(key, str)}
        numbers = np.array([] if self.strings else keys)
        self.nan_place = int(np.flatnonzero(numbers != numbers).max(initial=-1))
        places = np.flatnonzero(numbers == numbers)[::-1]
        self.numbers, first = np.unique(numbers[places], return_index=True)
        self.places = places[first]


def find(b: Builder, x: Value, keys: Keys) -> Value:
    """The place of each element among `keys`, or -1. NaN finds NaN."""
    dtype = dtype_of(x)
    if keys.count and bool(keys.strings) != dtype.hasobject:
        raise TypeError("the input and the keys differ in type")
    if dtype.hasobject:
        return places_of(x, keys.strings)
    wide = FLOAT64 if is_float(dtype) or is_float(keys.numbers.dtype) else INT64
    found = b.Search(cast(x, wide), keys.numbers.astype(wide, copy=False), keys.places, domain="onnxops")
    return found if keys.nan_place < 0 else b.Where(is_nan(x), keys.nan_place, found)


@host_op("Search", domain="onnxops")
def search(x: np.ndarray, keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """For each element, the value of the key that equals it, or -1. The keys ascend."""
    if not len(keys):
        return np.full(x.shape, -1, INT64)
    at = np.searchsorted(keys, x)
    return np.where(keys.take(at, mode="clip") == x, values.take(at, mode="clip"), -1)
