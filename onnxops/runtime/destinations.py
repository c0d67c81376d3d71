"""The `out` argument: the caller's arrays, to be filled with results."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InputError
from ..parse.graph import Value, describe
from .caches import Caches
from .plan import Cache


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
    for first, second in _overlaps(list(out.values())):
        raise InputError(f"out[{list(out)[first]!r}] and out[{list(out)[second]!r}] overlap")
    return dict(out)


def shared_buffers(out: Mapping[str, np.ndarray], feeds: Mapping[str, Value]) -> Caches | None:
    """The arrays in `out` that are exactly one input, and touch no other: a cache's past and present, as a rule."""
    inputs = [(name, x) for name, value in feeds.items() for x in _arrays_in(value)]
    touched: dict[int, list[int]] = {}
    for first, second in _overlaps([*out.values(), *(x for _, x in inputs)]):
        touched.setdefault(first, []).append(second - len(out))
    specs, buffers = [], {}
    for at, (output, array) in enumerate(out.items()):
        if len(others := touched.get(at, [])) == 1 and not array.dtype.hasobject:
            name, given = inputs[others[0]]
            if given is feeds[name] and (given is array or given.__array_interface__ == array.__array_interface__):
                specs.append(Cache(name, output, array.dtype))
                buffers[name] = array
    return Caches(tuple(sorted(specs, key=lambda cache: cache.input)), buffers) if specs else None


def fill(out: Mapping[str, np.ndarray], results: dict[str, Value], caches: Caches | None = None) -> dict[str, Value]:
    """Writes to all of the arrays or to none, and commits `caches` with them. The results are complete by now, so an
    array may also be an input."""
    pending = {name: array for name, array in out.items() if results.get(name) is not array}
    for name, array in pending.items():
        if name not in results:
            raise InputError(f"out names {name!r}, and ONNXLIMIT stopped the model before it")
        result = results[name]
        if not isinstance(result, np.ndarray) or result.shape != array.shape or result.dtype != array.dtype:
            raise InputError(f"out[{name!r}] must be {describe(result)}, got {describe(array)}")

    def write() -> None:
        if caches:
            caches.committed = True
        for name, array in pending.items():
            array[...] = results[name]

    try:
        write()
    except BaseException:  # an interrupt: the old contents are gone, so the rest must be written too
        write()
        raise
    return results | pending


def _arrays_in(value: Value) -> list[np.ndarray]:
    if isinstance(value, list):
        return [array for item in value for array in _arrays_in(item)]
    return [value] if isinstance(value, np.ndarray) else []


def _overlaps(arrays: Sequence[np.ndarray]) -> Iterator[tuple[int, int]]:
    """The pairs that share memory, by index. A decoder has too many to try every pair at each step."""
    open_spans: list[tuple[int, int]] = []
    for (low, high), at in sorted((_span(array), at) for at, array in enumerate(arrays)):
        open_spans = [(end, other) for end, other in open_spans if end > low]
        for _, other in open_spans:
            if np.shares_memory(arrays[at], arrays[other]):
                yield min(at, other), max(at, other)
        open_spans.append((high, at))


def _span(array: np.ndarray) -> tuple[int, int]:
    start = array.ctypes.data
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides)]
    return start + sum(min(reach, 0) for reach in reaches), start + sum(max(r, 0) for r in reaches) + array.itemsize
