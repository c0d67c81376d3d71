"""Between arrays of numbers and Python's strings and maps. The engine does this too, without importing any op."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat

import numpy as np

from ..parse.dtypes import INT64

_UNKNOWN = repeat(-1)
_MANY_ROWS = 16  # from here on, maps are filled a column at a time, which is twice as quick for a few labels


def places_of(texts: np.ndarray, places: Mapping[str, int]) -> np.ndarray:
    """The place of each string, or -1."""
    return np.fromiter(map(places.get, texts.flat, _UNKNOWN), INT64, texts.size).reshape(texts.shape)


def encoder(vocabulary: np.ndarray) -> Callable[..., tuple[np.ndarray, ...]]:
    """Turns arrays of strings into their places in `vocabulary`."""
    places = repeat({text: at for at, text in enumerate(vocabulary.tolist())})
    return lambda *arrays: tuple(map(places_of, arrays, places))


def class_labels(ints: list[int] | None, strings: list[str] | None) -> Sequence[int | str]:
    if not (labels := ints or strings) or ints and strings:
        raise ValueError("it needs class labels, either integers or strings")
    return labels


def zip_rows(x: np.ndarray, labels: Sequence[int | str]) -> list[dict[int | str, float]]:
    """A map from the labels to the numbers of each row."""
    if x.ndim not in (1, 2):
        raise ValueError("the input must have rank 1 or 2")
    if x.shape[-1] != len(labels):
        raise ValueError(f"it needs a column for each of {len(labels)} labels")
    if x.ndim == 1 or len(x) < _MANY_ROWS:
        return list(map(dict, map(zip, repeat(labels), x.tolist() if x.ndim == 2 else [x.tolist()])))
    rows: list[dict[int | str, float]] = list(map(dict.copy, repeat(dict.fromkeys(labels, 0.0), len(x))))
    for label, column in zip(labels, x.T):
        for row, number in zip(rows, column.tolist()):
            row[label] = number
    return rows
