"""What a model's clones, and all versions of its weights, have in common."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from ..arguments.options import Ops
from ..evaluators.draws import Draws
from ..parse.graph import Definition, Node, Value
from ..system import progress
from ..system.allocation import uncollected
from ..system.forking import Lock
from ..system.imports import importing
from . import native, target
from .plan import Code, Plan, Program
from .units import Unit, with_dependencies

if TYPE_CHECKING:
    from ..evaluators.on_host import HostWalk
    from ..registry import Operators


class Compiler(Protocol):
    """What the runtime asks for when a call has no code yet. compiler/on_demand.py provides it."""

    def operators(self, custom: Ops | None) -> Operators: ...
    def make_program(self, *args: Any) -> Program: ...
    def make_plan(self, *args: Any) -> Plan: ...
    def build(self, unit: Unit, target: target.Target) -> bytes: ...


@dataclass(eq=False)
class Shared:
    """The graph, the options that affect its code, and that code."""

    definition: Definition  # its weights are not read
    compiler: Compiler
    custom_ops: Ops | None = None
    precision: str | None = None
    cache: Path | Literal[False] = False  # for tinygrad's kernels
    code: Code = field(default_factory=Code)
    binaries: dict[str, bytes] = field(default_factory=dict)
    target: target.Target = field(default_factory=lambda: target.best())
    lock: Lock = field(default_factory=Lock)  # held while compiling
    _operators: Operators | None = None

    @property
    def operators(self) -> Operators:
        self._operators = self._operators or self.compiler.operators(self.custom_ops)
        return self._operators

    def host_walk(self, weights: Mapping[str, np.ndarray], draws: Draws) -> HostWalk:
        graph, operators = self.definition.graph, self.operators
        return _host_walk()(graph, operators, weights, draws, self.cache)

    def fold(self, node: Node, args: Sequence[Value]) -> Sequence[Value]:
        """Computes constants."""
        return self.host_walk({}, Draws(None)).run_node(node, args)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with importing(), self.lock, progress.compiling(), uncollected():
            yield

    def libraries(self, plan: Plan) -> dict[Unit, native.Library]:
        return native.libraries(plan.table.units, self.target, self.binaries, self.compiler.build)

    def drop_unused_binaries(self) -> None:
        units = with_dependencies(unit for plan in self.code.plans() for unit in plan.table.units)
        for key in set(self.binaries) - {native.key(unit, self.target) for unit in units}:
            del self.binaries[key]


@functools.cache
def _host_walk() -> type[HostWalk]:
    with importing():
        from ..evaluators.on_host import HostWalk
    return HostWalk
