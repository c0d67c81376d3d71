"""Whether results match what is expected, and by how much they miss."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, printable
from ...ops import equations_of
from ...parse import dtypes
from ...parse.graph import Definition, Value, describe
from ...shapes.sizes import Sizes
from . import datasets

_USUAL = {"float32": (1e-3, 1e-4), "float16": (1e-2, 1e-2), "bfloat16": (5e-2, 5e-2)}
_IN_CACHE = 1 << 16  # elements


@dataclass(frozen=True)
class Tolerance:
    """Floats must be within `atol + rtol * |expected|`, where None is the usual bound. The rest must be equal."""

    rtol: float | None = None
    atol: float | None = None
    l2: float | None = None  # bounds |got - expected| / |expected|, in the L2 norm
    rms: float | None = None  # bounds how far |got| / |expected| is from 1
    precision: str | None = None  # the narrowest type that results were computed in

    def __post_init__(self) -> None:
        for name in "rtol", "atol", "l2", "rms":
            bound = getattr(self, name)
            if bound is not None and not (isinstance(bound, int | float | np.number) and 0 <= bound < math.inf):
                raise InputError(f"{name} must be a number from 0 up, got {bound!r}")

    def bounds(self, dtype: np.dtype) -> tuple[float, float]:
        rtol, atol = max(_USUAL.get(name or "", _USUAL["float32"]) for name in (dtype.name, self.precision))
        return rtol if self.rtol is None else self.rtol, atol if self.atol is None else self.atol


def tolerance_for(
    source: object,
    rtol: float | None = None,
    atol: float | None = None,
    precision: str | None = None,
    definition: Definition | None = None,
) -> Tolerance:
    """The bounds in the tolerance.json of a test folder, or beside its model.onnx. The arguments override them."""
    stored: Any = {}
    if isinstance(source, str | os.PathLike) and os.path.basename(source) == "model.onnx":
        source = Path(source).parent
    if definition and precision not in ("float16", "bfloat16"):  # its weights may be float16, and its outputs not
        types = {array.dtype for array in definition.weights.values()}
        precision = min((dtype.name for dtype in types if dtype in dtypes.HALVES), default=None)
    if datasets.is_folder(source) and (path := Path(source, "tolerance.json")).exists():
        stored = datasets.read_json(path)
        if not isinstance(stored, dict) or stored.keys() - {field.name for field in fields(Tolerance)}:
            raise InputError(printable(f"{path} must hold an object with any of rtol, atol, l2 and rms"))
    given: dict[str, Any] = {"rtol": rtol, "atol": atol, "precision": precision}
    return replace(Tolerance(**stored), **{name: value for name, value in given.items() if value is not None})


@dataclass(frozen=True)
class Difference:
    error: float = 0.0  # the largest absolute one
    l2: float = 0.0  # relative
    problem: str = ""  # empty where the values match

    @property
    def ok(self) -> bool:
        return not self.problem


def compare_outputs(
    got: Mapping[str, Value], expected: Mapping[str, Value], tolerance: Tolerance
) -> dict[str, Difference]:
    return {
        name: compare(got[name], value, tolerance) if name in got else _unlike("it is missing")
        for name, value in expected.items()
    }


def compare(got: Value, expected: Value, tolerance: Tolerance) -> Difference:
    if any(value is None or isinstance(value, list | dict) for value in (got, expected)):
        return _compare_containers(got, expected, tolerance)
    if isinstance(expected, np.ma.MaskedArray) and (got.dtype, got.shape) == (expected.dtype, expected.shape):
        got, expected = np.ma.array(got, mask=expected.mask).filled(0), expected.filled(0)
    got, expected = (
        np.asarray(value, object if np.asarray(value).dtype.kind in "UT" else None) for value in (got, expected)
    )
    if (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return _unlike(f"it is {describe(got)}, not {describe(expected)}")
    if got.dtype.hasobject:
        return Difference(problem=_first_wrong(got != expected, got, expected))
    with np.errstate(all="ignore"):
        a, b = (value.astype(np.complex128 if value.dtype.kind == "c" else np.float64) for value in (got, expected))
        gap = np.where((a == b) | np.isnan(a) & np.isnan(b), 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
        a, b = (np.where(np.isfinite(b), abs(value), 0) for value in (a, b))
        norm = np.linalg.norm(b)
        l2, rms = (float(miss / norm) if miss else 0.0 for miss in (np.linalg.norm(gap), abs(np.linalg.norm(a) - norm)))
        if not dtypes.is_float(got.dtype) and got.dtype.kind != "c":
            return Difference(float(gap.max(initial=0)), l2, _first_wrong(got != expected, got, expected))
        rtol, atol = tolerance.bounds(got.dtype)
        problem = _first_wrong(gap > atol + rtol * b, got, expected)
    for name, value, bound in ("relative L2 error", l2, tolerance.l2), ("RMS's relative error", rms, tolerance.rms):
        if not problem and bound is not None and not value <= bound:
            problem = f"its {name} is {value:.3g}, over {bound:g}"
    return Difference(float(gap.max(initial=0)), l2, problem)


def relative_error(got: np.ndarray, expected: np.ndarray) -> float:
    """The `l2` of `compare`, for float arrays of one shape. It is quick unless they are very large, small or NaN."""
    gap = norm = 0.0
    flat, other = got.ravel(), expected.ravel()
    for start in range(0, flat.size, _IN_CACHE):
        part = other[start : start + _IN_CACHE]
        miss = flat[start : start + _IN_CACHE] - part
        gap, norm = gap + float(np.einsum("i,i", miss, miss)), norm + float(np.einsum("i,i", part, part))
    if gap < math.inf and 1e-20 < norm < math.inf:
        return math.sqrt(gap / norm)
    return compare(got.astype(float), expected.astype(float), Tolerance()).l2


def mask_unspecified(
    definition: Definition, inputs: Mapping[str, Value], values: Mapping[str, Value]
) -> dict[str, Value]:
    """`values`, with the rows of windowed caches that hold no token masked. The schema leaves those unspecified, so
    two right answers may differ there, and `compare` skips them."""
    nodes = [node for node in definition.graph.nodes if node.attrs.get("sliding_window_cache")]
    results = dict(values)
    if not nodes:
        return results
    sizes = Sizes(equations := equations_of(definition))
    sizes.assume_shapes(definition.graph.inputs, {name: getattr(value, "shape", ()) for name, value in inputs.items()})
    sizes.solve()
    for node in nodes:
        name = node.inputs[5]  # each batch entry's last index. If it is unknown, we assume no padding.
        last = {**inputs, **values}.get(name, sizes[equations.elements.get(name)])
        for output in filter(values.__contains__, node.outputs[1:3] if last is not None else ()):
            cache, count = values[output], np.asarray(last).reshape(-1, 1, 1, 1) + 1
            capacity = cache.shape[2]
            group = max(capacity - node.attrs["local_window_size"] + 1, 1)  # so many rows are evicted at once
            held = count + np.minimum(capacity - count, 0) // group * group
            results[output] = np.ma.array(
                cache, mask=np.broadcast_to(np.arange(capacity)[:, None] >= held, cache.shape)
            )
    return results


def _compare_containers(got: Value, expected: Value, tolerance: Tolerance) -> Difference:
    if type(got) is not type(expected) or len(got or ()) != len(expected or ()):
        return _unlike(f"it is {describe(got)}, not {describe(expected)}")
    keys = list(expected) if isinstance(expected, dict) else range(len(expected or ()))
    if isinstance(expected, dict):
        if got.keys() != expected.keys():
            return _unlike("its keys differ")
        # Some runtimes give a map's values as Python numbers.
        expected = {key: np.asarray(expected[key], np.asarray(got[key]).dtype) for key in keys}
    parts = {key: compare(got[key], expected[key], tolerance) for key in keys}
    return Difference(
        max((part.error for part in parts.values()), default=0.0),
        max((part.l2 for part in parts.values()), default=0.0),
        next((f"in item {key!r}, {part.problem}" for key, part in parts.items() if part.problem), ""),
    )


def _unlike(problem: str) -> Difference:
    return Difference(math.inf, math.inf, problem)


def _first_wrong(wrong: np.ndarray, got: np.ndarray, expected: np.ndarray) -> str:
    if not (count := np.count_nonzero(wrong)):
        return ""
    place = tuple(map(int, np.unravel_index(np.argmax(wrong), got.shape)))
    shown = [
        f"{float(array[place]):.7g}" if dtypes.is_float(array.dtype) else repr(np.asarray(array[place]).item())
        for array in (got, expected)
    ]
    return f"{count:,} of {got.size:,} values differ; the first, at {list(place)}, is {shown[0]}, not {shown[1]}"
