"""The lengths that one recording leaves open. Each is padded up to a bucket size, called its room."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from tinygrad import Tensor

from ..errors import OnnxError
from ..parse.graph import Value
from ..shapes.symbols import Dim, Sym, Symbols, evaluate
from ..tensors import tiny

_SHORTEST, _LONGEST_DOUBLED = 16, 256
_LARGEST_COUNT = 1 << 20  # a larger integer is not taken for a length
_SLOTS = 256  # for the sizes that kernels read


class CannotPad(OnnxError):
    """A node needs an exact size."""


def room_for(size: int, axis: int = 0) -> int:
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
    rooms: dict[int, int]  # by length

    @staticmethod
    def of(shapes: Mapping[str, tuple[int, ...]], chosen: Sequence[tuple[str, int]]) -> Padding:
        """`chosen` are inputs' axes."""
        rooms: dict[int, int] = {}
        for name, axis in chosen:
            size = shapes[name][axis]
            rooms[size] = max(rooms.get(size, 0), room_for(size, axis))
        # A cache and its mask, which is one longer, then outgrow their room in the same call.
        rooms = {size: max(room, rooms.get(size + 1, 0)) for size, room in rooms.items()}
        places, axes = list(rooms), dict[str, list[int | None]]()
        for name, axis in chosen:
            axes.setdefault(name, [None] * len(shapes[name]))[axis] = places.index(shapes[name][axis])
        return Padding({name: tuple(marks) for name, marks in axes.items()}, rooms)

    def shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if name not in self.axes:
            return shape
        return tuple(size if length is None else self.rooms[size] for size, length in zip(shape, self.axes[name]))


class Lengths:
    """Tracks sizes during a recording. Each is a Sym over the inputs' lengths, so comparing it leaves a guard."""

    def __init__(self, padding: Padding, device: str) -> None:
        self.symbols, self._given_rooms = Symbols(), padding.rooms
        self._rooms, self._largest = dict(padding.rooms), dict(enumerate(padding.rooms.values()))
        self.given = [self.symbols.variable(at, size, signed=False) for at, size in enumerate(padding.rooms)]
        self.table = tiny.to_tensor(np.zeros(_SLOTS, np.int64), device)
        self._slots: dict[Sym, int] = {}

    def room(self, size: Dim) -> int:
        """The padded size of a new axis: its size if every input filled its room, so that any such input fits."""
        if not isinstance(size, Sym):
            return size
        if size.hint not in self._rooms:
            largest = self.symbols.value_at(size, self._largest)
            self._rooms[size.hint] = largest if largest >= max(size.hint, 1) else room_for(size.hint)
        return self._rooms[size.hint]

    def output_room(self, size: Dim, axis: int, room: int) -> int:
        """A sum of lengths may be the next call's state, so it gets the room that an input of its size would."""
        if isinstance(size, Sym) and all(len(atoms) == factor == 1 for atoms, factor in size.terms.items() if atoms):
            return self._given_rooms.get(size.hint, room_for(size.hint, axis))
        return room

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
        ranks = [None if shape is None else len(shape) for shape in shapes]
        program = self.symbols.program(range(len(self.given)), results)
        return Sizes(program, self.table, len(self._slots), len(results), ranks)


@dataclass(frozen=True)
class Sizes:
    """What a recording needs to know of a call's lengths."""

    program: np.ndarray
    table: Tensor  # which its kernels read
    slots: int
    count: int
    ranks: list[int | None]

    def set(self, lengths: Sequence[int]) -> list[tuple[int, ...] | None] | None:
        """Fills the table and gives the outputs' true shapes; or gives None if it does not serve these lengths."""
        try:
            found = evaluate(self.program, lengths, range(self.count), max)
        except (ValueError, ZeroDivisionError):
            return None
        sizes = (found[at] for at in range(self.count))
        _write(self.table, [next(sizes) for _ in range(self.slots)])
        return [None if rank is None else tuple(next(sizes) for _ in range(rank)) for rank in self.ranks]


def _write(table: Tensor, sizes: Sequence[int]) -> None:
    if sizes:
        tiny.overwrite(table, np.array([*sizes, *[0] * (_SLOTS - len(sizes))], np.int64))
