"""What a trace is made of: element-wise maps, whose C is generated, calls of kernels, measures, and blocks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from ...parse.graph import Node
from ...runtime.units import Unit
from ...shapes.symbols import Dim
from ...system.records import record
from .expr import RESULT, Expr
from .views import View


@dataclass(eq=False)
class Map:
    """Fills `out` from `expr`, whose views all have its shape."""

    out: View
    expr: Expr
    nodes: list[Node]

    @property
    def reads(self) -> list[View]:
        return self.expr.views()

    @property
    def writes(self) -> list[View]:
        return [self.out]


@dataclass(eq=False)
class Output:
    """A kernel's result, which in float32 can take in the element-wise work after it: kernel.h's `Output`.

    The last axis is the columns. The others are the rows, which have one stride unless the kernel is `batched`.
    """

    view: View
    fused: bool = False  # the kernel applies `bias`, `residual`, `relu` and the bounds itself, before the epilogue
    batched: bool = False
    staged: bool = False  # the kernel leaves each block in scratch, and the epilogue stores it in `view`, in any dtype
    bias: View | None = None
    residual: View | None = None
    relu: bool = False
    low: View | None = None
    high: View | None = None
    epilogue: Expr = RESULT

    @property
    def reads(self) -> list[View]:
        return [view for view in (self.bias, self.residual, self.low, self.high) if view] + self.epilogue.views()


# A field of a C struct: an i64, a double, a pointer (a View or None), an `Output`, a struct or an array.
Field: TypeAlias = "Dim | float | View | None | Output | Mapping[str, Field] | Sequence[Field]"


@dataclass(eq=False)
class KernelCall:
    unit: Unit
    args: dict[str, Field]  # the fields of the kernel's struct. Their names, order and kinds are checked by the build.
    output: Output | None  # the one among `args` that it writes
    results: list[View]  # the Views among `args` that it writes
    nodes: list[Node]
    flops: Dim = 0
    faults: dict[int, str] = field(default_factory=dict)  # what each value of `team->fault` means

    @property
    def reads(self) -> list[View]:
        views = [view for arg in fields(self.args) for view in (arg.reads if isinstance(arg, Output) else [arg])]
        return [view for view in views if view not in self.results]

    @property
    def writes(self) -> list[View]:
        return self.results + ([self.output.view] if self.output else [])


@dataclass(eq=False)
class Measure:
    """Reads the integer in `source` as the variable of `level`. It checks the assumptions of that level, and that the
    buffers whose sizes have that level fit their memory."""

    source: View
    size: Dim  # that integer, for later steps
    level: int
    least: int | None
    done: View  # it holds nothing, and stands for the step in the flow of data
    nodes: list[Node]

    @property
    def reads(self) -> list[View]:
        return [self.source]

    @property
    def writes(self) -> list[View]:
        return [self.done]


@record()
class Move:
    """A copy between dense views at the end of a trip. A scan output is `piled`: it goes to the trip's row."""

    source: View
    target: View
    piled: bool = False


@dataclass(eq=False)
class Block:
    """Scheduled steps that run up to `limit` times: once if `first` is true, and then while `again` is."""

    steps: list[Step]
    counter: View
    limit: View
    first: View | None
    again: View | None
    moves: list[Move]
    nodes: list[Node]

    @property
    def reads(self) -> list[View]:
        """The views from outside the block, and those that are read at the end of each trip."""
        own = {view.buffer for step in self.steps for view in step.writes}
        views = [view for step in self.steps for view in step.reads if view.buffer not in own]
        return views + [move.source for move in self.moves] + list(filter(None, [self.limit, self.first, self.again]))

    @property
    def writes(self) -> list[View]:
        return [self.counter, *(move.target for move in self.moves)]


Step = Map | KernelCall | Measure | Block


def fields(values: Mapping[str, Field] | Sequence[Field]) -> list[View | Output]:
    """The views and outputs among `values`, through all their structs and arrays."""
    found: list[View | Output] = []
    for value in values.values() if isinstance(values, dict) else values:
        if isinstance(value, (View, Output)):
            found.append(value)
        elif isinstance(value, (dict, list, tuple)):
            found += fields(value)
    return found
