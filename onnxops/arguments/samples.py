"""Made-up inputs that a model is likely to accept, for compiling and measuring it without data."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from ..errors import InputError
from ..ops import equations_of
from ..parse import dtypes
from ..parse.graph import Definition, Value, ValueInfo
from ..shapes.sizes import Sizes
from ..system import limits

Shape = tuple[int, ...]
Floats = Callable[[Shape, np.dtype], np.ndarray]
_USUAL = 16
_SHORT, _MIDDLING, _LONG = 2, 5, 11  # lengths in a conversation. They differ, or a plan might rely on two being equal.
_LONGEST = 1 << 17  # a larger constant is not taken for a length
_ONES = "mask|scale|speed|temperature"  # the inputs with such names are all ones
_WORDS = np.array(["the", "quick", "brown", "fox"], object)


def sample_inputs(definition: Definition, dims: Mapping[str, int] | None = None, **options: Any) -> dict[str, Value]:
    return Sampler(definition).inputs(dims, **options)


class Sampler:
    def __init__(self, definition: Definition, custom_ops: Collection[str] = ()) -> None:
        self._definition, self._infos = definition, definition.graph.inputs
        self._equations = e = equations_of(definition, custom_ops)
        alone = Sizes(e)
        alone.assume_windows()
        alone.solve()
        self._pasts = {  # the dims that count a decoder's earlier tokens
            variable: None
            for info in self._infos
            for axis, variable in e.open_axes(info).items()
            if alone[variable] is None and _counts_past(info, axis, variable in e.growing)
        }

    def inputs(
        self,
        dims: Mapping[str, int] | None = None,
        *,
        given: Mapping[str, Sequence[int]] | None = None,
        seed: int = 0,
        batch: int = 1,
        size: int | None = None,
        past: int | None = None,
    ) -> dict[str, Value]:
        """A value for each input. An open dim follows `dims`, the `given` shapes and the graph, in that order.

        One that they leave free is `batch`, a decoder's `past`, or else `size` or a usual one.
        """
        names = [name for name in self._equations.named if not name.isdecimal()]
        if unknown := [name for name in dims or () if name not in names]:
            raise InputError(
                f"no input has the dim {', '.join(map(repr, unknown))}: their named dims are "
                f"{', '.join(map(repr, names)) or 'none'}"
            )
        sizes, rng = Sizes(self._equations), np.random.default_rng(seed)
        sizes.assume_names(dims or {})
        sizes.assume_shapes(self._infos, given or {})
        past = self._settle(sizes, batch, size, (size or _USUAL) if past is None else past)
        return self._fill(
            sizes, size, past, rng, lambda shape, dtype: np.asarray(rng.standard_normal(shape, np.float32), dtype)
        )

    def conversation(self, feeds: Mapping[str, Value]) -> Iterator[dict[str, Value]]:
        """A decoder's kinds of call: prompts, steps and later turns, on both sides of each length that it tests for.

        The caches are as in `feeds` but for their length. They hold zeros, which take no memory.
        """
        e, rng = self._equations, np.random.default_rng(0)
        caches = [
            info
            for info in self._infos
            if isinstance(feeds.get(info.name), np.ndarray)
            and any(axis in self._pasts or axis in e.windows for axis in e.open_axes(info).values())
        ]
        turns = list(itertools.product((0, 1, _MIDDLING), (1, _SHORT, _LONG))) if caches else []
        for limit in sorted(limit for limit in e.thresholds if caches and 1 < limit <= _LONGEST):
            turns += [(0, limit + 1), (_MIDDLING, limit + 1), (limit + 1, 1), (limit + 1, _SHORT)]
        for past, length in turns:
            sizes = Sizes(e)
            for info in caches:
                for axis, variable in e.open_axes(info).items():
                    sizes.assume(variable, past if variable in self._pasts else feeds[info.name].shape[axis])
            self._settle(sizes, 1, length, past)
            with suppress(InputError):  # it is too large
                yield self._fill(sizes, length, past, rng, functools.cache(np.zeros))

    def _settle(self, sizes: Sizes, batch: int, size: int | None, past: int) -> int:
        """Gives every open dim a size, and returns the length of the past."""
        e, pasts = self._equations, [*self._pasts, self._equations.history]
        sizes.assume_windows()
        sizes.solve()
        past = sizes.first(pasts, past if self._pasts or e.windows else 0)
        for variable in pasts:
            sizes.assume(variable, past)
        sizes.solve()
        # A mask's dims and a state's tend to follow from those of the tokens, so they are chosen last.
        infos = sorted(self._infos, key=lambda info: ("mask" in info.name, len(info.shape or ()) > 3))
        axes = [(info, axis, variable) for info in infos for axis, variable in e.open_axes(info).items()]
        batch = sizes.first([variable for info, axis, variable in axes if _is_batch(info, axis)], batch)
        for info, axis, variable in sorted(axes, key=lambda item: "+" in _label(*item[:2])):
            if sizes[variable] is None:
                sizes.assume(variable, batch if _is_batch(info, axis) else _usual(info, axis, size))
                sizes.solve()
        return past

    def _fill(
        self, sizes: Sizes, size: int | None, past: int, rng: np.random.Generator, floats: Floats
    ) -> dict[str, Value]:
        e, values = self._equations, dict[str, Value]()
        shapes = {
            info.name: (size or _USUAL,) if (shape := sizes.shape(info)) is None else tuple(dim or 0 for dim in shape)
            for info in self._infos
        }
        tokens = [
            shape[1] for name, shape in shapes.items() if re.search("input_ids|inputs_embeds", name) and shape[1:]
        ]
        for info in self._infos if past and tokens else ():  # the mask spans both, whatever its dim is called
            is_mask = "attention_mask" in info.name and "encoder" not in info.name and len(shapes[info.name]) == 2
            if is_mask and 1 in e.open_axes(info):
                shapes[info.name] = shapes[info.name][0], past + tokens[0]
        length = max((shapes[info.name][1] for info in self._infos if 1 in e.open_axes(info)), default=1)
        for info in self._infos:
            shape, dtype = shapes[info.name], info.dtype or dtypes.FLOAT32
            try:
                limits.check_allocation(8 * prod(shape))
            except MemoryError as error:
                raise InputError(f"cannot make up the input {info.name!r}: {error}") from None
            if (count := sizes[e.elements.get(info.name)]) is not None:
                array = np.full(shape, count, dtype)
            elif (dtypes.is_float(dtype) or dtype.kind == "c") and not re.search(_ONES, info.name.lower()):
                array = floats(shape, dtype)
            else:
                array = _elements(info, shape, rng, _table_rows(self._definition, info.name), past, length)
            values[info.name] = [array] if info.kind == "sequence" else {} if info.kind == "map" else array
        return values


def _label(info: ValueInfo, axis: int) -> str:
    return str(info.shape and info.shape[axis] or "").lower()


def _counts_past(info: ValueInfo, axis: int, grows: bool) -> bool:
    """Whether an axis counts past tokens. Any input of a final Concat `grows`, so names and ranks decide too."""
    rank, label = len(info.shape or ()), _label(info, axis)
    if "encoder" in info.name or "+" in label:
        return False
    if grows:
        return rank > 3 and axis > 1 or bool(re.search("past|cache", info.name + label))
    return "past" in label or "past" in info.name and rank > 3 and axis == rank - 2


def _is_batch(info: ValueInfo, axis: int) -> bool:
    label = _label(info, axis)
    return "batch" in label or axis == 0 and len(info.shape or ()) > 1 and not re.search("seq|len|time", label)


def _usual(info: ValueInfo, axis: int, size: int | None) -> int:
    is_image = len(info.shape or ()) == 4 and "past" not in info.name
    if "channel" in _label(info, axis) or is_image and axis == 1:
        return 3 if len(info.shape or ()) == 4 else 1
    return size or (224 if is_image else _USUAL)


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
    if dtype == dtypes.BOOL or re.search(_ONES, name):
        return np.full(shape, past > 0 or "use_cache" not in name, dtype)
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
