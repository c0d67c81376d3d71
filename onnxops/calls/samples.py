"""Made-up inputs that a model is likely to accept, for compiling and measuring it without data."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.graph import Definition, Value, ValueInfo
from ..errors import InputError
from ..system import limits

Shape = tuple[int, ...]
_WORDS = np.array(["the", "quick", "brown", "fox"], object)


def sample_inputs(
    definition: Definition,
    dims: Mapping[str, int] | None = None,
    seed: int = 0,
    batch: int = 1,
    size: int | None = None,
) -> dict[str, Value]:
    """A value for each input. An open dim that `dims` does not name is `batch`, or else `size` or a usual one."""
    infos, dims = definition.graph.inputs, dims or {}
    if unknown := [name for name in dims if name not in dim_names(definition)]:
        raise InputError(
            f"no input has the dim {', '.join(map(repr, unknown))}: their named dims are "
            f"{', '.join(map(repr, dim_names(definition))) or 'none'}"
        )
    shapes, past = _shapes(infos, dims, batch, size)
    length = max(
        (
            shapes[info.name][1]
            for info in infos
            if info.shape and len(info.shape) > 1 and not isinstance(info.shape[1], int)
        ),
        default=1,
    )
    rng, values = np.random.default_rng(seed), dict[str, Value]()
    for info in infos:
        try:
            limits.check_allocation(8 * prod(shapes[info.name]))
        except MemoryError as error:
            raise InputError(f"cannot make up the input {info.name!r}: {error}") from None
        array = _elements(info, shapes[info.name], rng, _table_rows(definition, info.name), past, length)
        values[info.name] = [array] if info.kind == "sequence" else {} if info.kind == "map" else array
    return values


def dim_names(definition: Definition) -> list[str]:
    """The inputs' named dims, and the terms of those that are sums."""
    labels = [dim for info in definition.graph.inputs for dim in info.shape or () if isinstance(dim, str)]
    terms = [term.strip() for label in labels for term in label.split("+")]
    return [name for name in dict.fromkeys(labels + terms) if not name.isdecimal()]


def has_open_dims(definition: Definition) -> bool:
    return any(not isinstance(dim, int) for info in definition.graph.inputs for dim in info.shape or ())


def corners(dims: Any) -> Iterator[dict[str, int]]:
    """Choices of sizes that cover ranges: one inside them all, the least, and each dim at each of its ends."""
    if not isinstance(dims, Mapping):
        raise InputError(f"dims must map names to a size or to (least, most), got {dims!r}")
    ranges = {name: _range(name, given) for name, given in dims.items()}
    # Unequal sizes, or a plan might rely on two dims being equal.
    inside = {name: min(max(size, low), high) for size, (name, (low, high)) in zip(itertools.count(3), ranges.items())}
    least = {name: low for name, (low, _) in ranges.items()}
    choices = [
        inside,
        least,
        *(inside | {name: low} for name, low in least.items()),
        *(least | {name: high} for name, (_, high) in ranges.items()),
    ]
    return (choice for index, choice in enumerate(choices) if choice not in choices[:index])


def _range(name: str, given: Any) -> tuple[int, int]:
    with suppress(TypeError, ValueError):
        low, high = given if isinstance(given, tuple | list) else (given, given)
        if isinstance(low, int | np.integer) and isinstance(high, int | np.integer) and 0 <= low <= high:
            return int(low), int(high)
    raise InputError(f"the dim {name!r} must be a size or (least, most), got {given!r}")


def _shapes(
    infos: tuple[ValueInfo, ...], dims: Mapping[str, int], batch: int, size: int | None
) -> tuple[dict[str, Shape], int]:
    """Each input's shape, and the length of a language model's past."""
    sizes = dict(dims)

    def resolve(info: ValueInfo, axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        if dim and dim not in sizes and "+" in dim:
            return sum(
                resolve(info, axis, int(term) if term.isdecimal() else term) for term in map(str.strip, dim.split("+"))
            )
        rank, label = len(info.shape or ()), (dim or "").lower()
        if "batch" in label or axis == 0 and rank > 1 and not re.search("seq|len|time", label):
            usual = batch
        elif "channel" in label or rank == 4 and axis == 1 and "past" not in info.name:
            usual = 3 if rank == 4 else 1
        else:
            usual = size or (224 if rank == 4 and "past" not in info.name else 16)
        return sizes.setdefault(dim, usual) if dim else usual

    shapes = {
        info.name: (size or 16,)
        if info.shape is None
        else tuple(resolve(info, axis, dim) for axis, dim in enumerate(info.shape))
        for info in infos
    }
    past = next(
        (shape[-2] for name, shape in shapes.items() if "past" in name and "encoder" not in name and len(shape) >= 4), 0
    )
    tokens = next(
        (shape[1] for name, shape in shapes.items() if re.search("input_ids|inputs_embeds", name) and len(shape) > 1), 0
    )
    for info in infos if past and tokens else ():  # the mask spans both, whatever its dim is called
        if "attention_mask" in info.name and "encoder" not in info.name and len(info.shape or ()) == 2:
            if info.shape and not isinstance(info.shape[1], int):
                shapes[info.name] = shapes[info.name][0], past + tokens
    return shapes, past


def _table_rows(definition: Definition, name: str) -> int:
    """How many indices are valid for an input: the rows of the smallest table that it is looked up in."""
    names, rows = {name}, []
    for node in definition.graph.nodes:
        if node.op in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze") and node.inputs[0] in names:
            names.update(node.outputs)
        elif node.op == "Gather" and node.inputs[1] in names:
            table = definition.weights.get(node.inputs[0])
            rows.append(len(table) if table is not None and table.ndim and not node.attrs.get("axis") else 2)
    return max(min(rows, default=2), 1)


def _elements(info: ValueInfo, shape: Shape, rng: np.random.Generator, rows: int, past: int, length: int) -> np.ndarray:
    dtype, name = info.dtype or dtypes.FLOAT32, info.name.lower()
    if dtype == dtypes.STRING:
        return np.array(_WORDS[rng.integers(len(_WORDS), size=shape)], object)
    if dtype == dtypes.BOOL or re.search("mask|scale|speed|temperature", name):
        return np.ones(shape, dtype)
    if dtypes.is_float(dtype) or dtype.kind == "c":
        return np.asarray(rng.standard_normal(shape, np.float32)).astype(dtype)
    values: Any = 1  # as a count, a size, an index or a divisor
    if "position" in name and shape:
        values = past + np.arange(shape[-1])
    elif re.search(r"(^|_)(sr|sampl\w+_rate)$", name):
        values = 16000
    elif re.search("len(gth)?s?$", name):
        values = length
    elif re.search("type|segment", name):
        values = 0
    elif len(shape) > 1 or rows > 2:
        values = rng.integers(
            256 if dtype == np.uint8 and len(shape) > 2 else min(rows, 2 ** (8 * dtype.itemsize - 1)), size=shape
        )
    return np.broadcast_to(values, shape).astype(dtype, order="C")
