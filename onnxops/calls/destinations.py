"""The `out` argument: the caller's arrays, to be filled with results."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from ..core.graph import Value, describe
from ..errors import InputError


def check_destinations(out: Any, names: Collection[str]) -> dict[str, np.ndarray]:
    """What can be checked before the model has run."""
    if not isinstance(out, Mapping):
        raise InputError(f"out must map output names to arrays, got {type(out).__name__}")
    for name, array in out.items():
        if name not in names:
            raise InputError(f"out names {name!r}, and the call's outputs are {', '.join(map(repr, names))}")
        if not isinstance(array, np.ndarray):
            raise InputError(f"out[{name!r}] must be a numpy array, got {type(array).__name__}")
        if not array.flags.writeable:
            raise InputError(f"out[{name!r}] is read-only")
    for first, second in itertools.combinations(out, 2):
        if np.shares_memory(out[first], out[second]):
            raise InputError(f"out[{first!r}] and out[{second!r}] overlap")
    return dict(out)


def fill(out: Mapping[str, np.ndarray], results: dict[str, Value]) -> dict[str, Value]:
    """Writes to all of the arrays or to none. The results are complete by now, so one may also be an input."""
    for name, array in out.items():
        if name not in results:
            raise InputError(f"out names {name!r}, and ONNXLIMIT stopped the model before it")
        result = results[name]
        if not isinstance(result, np.ndarray) or result.shape != array.shape or result.dtype != array.dtype:
            raise InputError(f"out[{name!r}] must be {describe(result)}, got {describe(array)}")
    for name, array in out.items():
        array[...] = results[name]
        results[name] = array
    return results
