"""The lengths that one recording leaves open. Each is padded up to a size that is called its bucket."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ..errors import OnnxError
from ..parse.graph import Value
from ..shapes.size_program import evaluate
from ..shapes.symbols import Dim, Sym, Symbols
from ..tensors import tiny

_SHORTEST, _LONGEST_DOUBLED = 16, 256
_LARGEST_COUNT = 1 << 20  # a larger integer is not taken for a length
_SLOTS = 256  # for the sizes that kernels read
# Takes a call's lengths, and fills the table that a recording's kernels read. It returns the outputs' true shapes, or
# None if the recording does not serve those lengths.
Sizes = Callable[[Sequence[int]], list[tuple[int, ...] | None] | None]


class CannotPad(OnnxError):
    """A node needs an exact size."""


def bucket_for(size: int, axis: int = 0) -> int:
    """The next power of two, or 3/4 of it for a long axis. Only the first axis, mostly a batch, may be under 16."""
    power = 1 << max(size - 1, 0).bit_length()
    if power > _LONGEST_DOUBLED and size <= power * 3 // 4:
        return power * 3 // 4
    return max(power, _SHORTEST) if axis else power


def is_count(value: Value) -> bool:
    """Whether an input that the host reads is one integer that may be a length, as a decoder's total length is."""
    single = isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind == "i"
    return single and 0 <= value.item() <= _LARGEST_COUNT


@dataclass(frozen=True)
class Padding:
    """How one call's inputs are padded. Axes of one size share a length. A count stands as the shape (1, count)."""

    axes: dict[str, tuple[int | None, ...]]  # of each input that has any: which length each axis has
    buckets: dict[int, int]  # by length

    @staticmethod
    def of(shapes: Mapping[str, tuple[int, ...]], chosen: Sequence[tuple[str, int]]) -> Padding:
        """`chosen` are inputs' axes."""
        buckets: dict[int, int] = {}
        for name, axis in chosen:
            size = shapes[name][axis]
            buckets[size] = max(buckets.get(size, 0), bucket_for(size, axis))
        # A cache and its mask, which is one longer, then outgrow their bucket in the same call.
        buckets = {size: max(bucket, buckets.get(size + 1, 0)) for size, bucket in buckets.items()}
        places, axes = list(buckets), dict[str, list[int | None]]()
        for name, axis in chosen:
            axes.setdefault(name, [None] * len(shapes[name]))[axis] = places.index(shapes[name][axis])
        return Padding({name: tuple(marks) for name, marks in axes.items()}, buckets)

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name not in self.axes:
            return shape
        return tuple(size if length is None else self.buckets[size] for size, length in zip(shape, self.axes[name]))


class Lengths:
    """Tracks sizes during a recording. Each is a Sym over the inputs' lengths, so comparing it leaves a guard."""

    def __init__(self, padding: Padding, device: str) -> None:
        self.symbols, self._given_buckets = Symbols(), padding.buckets
        self._buckets, self._largest = dict(padding.buckets), dict(enumerate(padding.buckets.values()))
        self.given = [self.symbols.variable(at, size, signed=False) for at, size in enumerate(padding.buckets)]
        self.table = tiny.to_tensor(np.zeros(_SLOTS, np.int64), device)
        self._slots: dict[Sym, int] = {}

    def bucket(self, size: Dim) -> int:
        """The padded size of a new axis: its size if every input filled its bucket, so that any such input fits."""
        if not isinstance(size, Sym):
            return size
        if size.hint not in self._buckets:
            largest = self.symbols.value_at(size, self._largest)
            self._buckets[size.hint] = largest if largest >= max(size.hint, 1) else bucket_for(size.hint)
        return self._buckets[size.hint]

    def output_bucket(self, size: Dim, axis: int, bucket: int) -> int:
        """A sum of lengths may be the next call's state, so it gets the bucket that an input of its size would."""
        if isinstance(size, Sym) and all(len(atoms) == factor == 1 for atoms, factor in size.terms.items() if atoms):
            return self._given_buckets.get(size.hint, bucket_for(size.hint, axis))
        return bucket

    def on_device(self, size: Sym) -> Tensor:
        if size not in self._slots:
            if len(self._slots) == _SLOTS:
                raise CannotPad
            self._slots[size] = len(self._slots)
            _write(self.table, [size.hint for size in self._slots])
        return self.table[self._slots[size]]

    def sizes(self, shapes: Sequence[tuple[Dim, ...] | None]) -> Sizes:
        """What replays need, once the recording is made. `shapes` are those of its padded outputs."""
        results = [*self._slots, *(size for shape in shapes for size in shape or ())]
        program = self.symbols.program(range(len(self.given)), results)

        def set_lengths(lengths: Sequence[int]) -> list[tuple[int, ...] | None] | None:
            try:
                found = evaluate(program, lengths, range(len(results)), max)
            except (ValueError, ZeroDivisionError):
                return None
            sizes = (found[at] for at in range(len(results)))
            _write(self.table, [next(sizes) for _ in self._slots])
            return [None if shape is None else tuple(next(sizes) for _ in shape) for shape in shapes]

        return set_lengths


def _write(table: Tensor, sizes: Sequence[int]) -> None:
    if sizes:
        tiny.overwrite(table, np.array([*sizes, *[0] * (_SLOTS - len(sizes))], np.int64))
