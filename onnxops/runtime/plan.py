"""What compiling yields. It is all plain data, and holds no weights, so that it can be stored and shared.

A graph runs as a chain of stages. A stage has a plan for each kind of input that it has met; a plan is a table of
kernel calls, then the nodes that need Python, then the next stage. Most graphs are one stage with one plan.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from ..parse.graph import Node
from ..system.records import record
from .constants import Recipe
from .units import Unit

FIXED_POINT = 1 << 40  # a float that is a plan's variable counts in steps of one over this
# For a value's dims or elements: a number that is expected to stay, a label shared by equal ones, or None.
Hints = tuple[int | str | None, ...]


class Source(IntEnum):
    """What a patch adds to a word of a table. runtime.c's `sources` has this order."""

    SIZE, ADDRESS, ARRAY, TABLE, ARENA = range(5)


@record()
class Cache:
    """An input whose memory a call may use for an output. Along `axis`, its buffer has spare capacity."""

    input: str
    output: str
    dtype: np.dtype  # as the model has it; it may be stored in half precision
    axis: int | None = None
    owned: bool = False  # by a stream, and not by the caller
    retained: bool = False  # its old value may be needed after the call, so it is never overwritten
    shared: bool = False  # it repeats each row of the matrix `rows_name(input)` equally often, and is filled on demand


def rows_name(name: str) -> str:
    return f"{name}\0distinct"


@record()
class Input:
    """A value that a plan uses. Its dims, and then its `elements`, are the plan's variables."""

    name: str
    dtype: np.dtype | None  # None: anything that a kernel cannot read
    rank: int = 0
    elements: int = 0
    content: bytes | None = None  # the plan is valid for this alone
    spaced: int | None = None  # in a growing cache, the axis before the growing one: its stride is one more variable


@record()
class Result:
    """A value that a plan makes. Its dims, then any `elements`, are positions among the plan's sizes."""

    name: str
    dtype: np.dtype
    dims: tuple[int, ...]
    elements: tuple[int, ...] | None = None
    segment: int | None = None  # the one that it is left in, if its size is measured


@record()
class InPlace:
    """A cache that a plan writes to. With a `name`, that output is the start of its buffer."""

    name: str
    cache: Cache
    dims: tuple[int, ...]
    used: int | None = None  # a position among the sizes: the rows from there on, along axis 2, must be zeros


@record()
class Fault:
    """Why a kernel may refuse its inputs. `message` is formatted with the value that it reports, then with `sizes`."""

    node: str
    message: str
    bad_index: bool  # whether the value is an index that is out of range
    sizes: tuple[int, ...] = ()


@record()
class Function:
    """A function in a unit's machine code."""

    unit: Unit
    name: str


@record(eq=False)
class Table:
    """What runtime.c runs."""

    words: np.ndarray  # a record for each kernel call
    patches: np.ndarray  # rows of (word, `Source`, index)
    addresses: tuple[str | Function, ...]  # constants by key, and code
    size_program: np.ndarray  # checks the guards and computes the sizes, the arena's first: see shapes/symbols.py
    size_count: int
    early_rows: int  # those of the size program that need no measured size. They come first.
    # For each segment, the positions of the sizes, in bytes, that it must hold. After the arena's size, the sizes list
    # each segment's address and capacity.
    segments: tuple[tuple[int, ...], ...]

    @property
    def units(self) -> set[Unit]:
        return {entry.unit for entry in self.addresses if isinstance(entry, Function)}

    @property
    def constants(self) -> list[str]:
        return [entry for entry in self.addresses if isinstance(entry, str)]


@dataclass(frozen=True)
class Kernel:
    """One call in a plan."""

    name: str
    nodes: tuple[str, ...]  # the labels of the model's nodes that it computes
    ops: tuple[str, ...]
    units: tuple[Unit, ...] = field(repr=False)
    flops: int = field(repr=False)  # a position among the sizes
    faults: dict[int, Fault] = field(repr=False)

    @property
    def source(self) -> str:
        return "\n".join(unit.source for unit in self.units)


@record()
class HostStep:
    """A node that runs in Python, and a stage for each of its subgraphs."""

    node: Node
    bodies: dict[str, Stage]


@record(eq=False)
class Plan:
    """A stage, compiled for the inputs that pass its guards. Its `host` nodes are its epilogue."""

    inputs: tuple[Input, ...]
    assumed: dict[str, str]  # a constant's key -> the digest of the value that was relied on
    table: Table
    results: tuple[Result, ...]
    in_place: tuple[InPlace, ...]
    kernels: tuple[Kernel, ...]
    renames: dict[str, str]  # new name -> the input that it stands for
    loads: dict[str, str]  # name -> key, of the constants that host steps read or that are outputs
    host: tuple[HostStep, ...]
    rest: Stage | None
    fallback: Stage | None  # if the plan measures sizes: what runs instead if they break one of its assumptions
    nodes: int  # how many of the model's nodes the table and its constants account for
    fusions: dict[str, int]
    unread: frozenset[str] = frozenset()  # the shared caches of which it needs only the shape and the distinct rows

    @property
    def constants(self) -> set[str]:
        return {*self.table.constants, *self.loads.values(), *self.assumed}


@dataclass(eq=False)
class Stage:
    """The nodes that are left to run when a call starts, or when it comes back from Python."""

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    needs: tuple[str, ...]  # the values that must be passed to it
    constants: dict[str, str]  # name -> key, for values folded by earlier stages
    dims: dict[str, Hints]
    elements: dict[str, Hints] = field(default_factory=dict)
    idle: int = 0  # how many stages in a row before it had no kernel
    plans: tuple[Plan, ...] = ()
    first_on_host: int = 0  # how many nodes are the prologue, which runs on the host before all the others
    writable: frozenset[str] = frozenset()  # the caches that its plans may write to, by input
    measures: bool = True  # whether its plans may measure sizes


@dataclass(eq=False)
class Program:
    """The model for one choice of outputs, of overridden initializers and of caches."""

    overridden: tuple[str, ...]
    assumed: dict[str, str]
    shape_like: frozenset[str]
    fusions: dict[str, int]
    root: Stage
    caches: tuple[Cache, ...] = ()
    # For each node, by its outputs: the sizes or values that it has needed plans of their own for.
    specialised: dict[tuple[str, ...], set[str]] = field(default_factory=dict)

    def plans(self, valid: Callable[[Plan], bool] | None = None) -> list[Plan]:
        """Those that can be reached through `valid` ones."""
        found, stages, seen = [], [self.root], {self.root}
        for stage in stages:
            for plan in filter(valid, stage.plans):
                found.append(plan)
                following = [plan.rest, plan.fallback, *(body for step in plan.host for body in step.bodies.values())]
                stages += [later for later in following if later and later not in seen]
                seen.update(filter(None, following))
        return found


@dataclass(eq=False)
class Code:
    """All that has been compiled for a model. Its clones, and all versions of its weights, share it."""

    programs: tuple[Program, ...] = ()
    recipes: dict[str, Recipe] = field(default_factory=dict)

    def plans(self) -> list[Plan]:
        return [plan for program in self.programs for plan in program.plans()]

    def constants(self) -> set[str]:
        """The keys of those that plans use."""
        return {key for program in self.programs for key in program.assumed}.union(*(p.constants for p in self.plans()))
