"""What a model's clones, and all versions of its weights, have in common."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from ..arguments.options import Ops
from ..arguments.weights import Weights
from ..parse.graph import Definition
from ..system import forking, progress
from ..system.allocation import uncollected
from ..tensors.draws import Draws
from . import native, target
from .plan import Code
from .units import RUNTIME

if TYPE_CHECKING:
    from ..registry import Operators
    from ..runner import Walk


@dataclass(eq=False)
class Shared:
    definition: Definition  # its weights are not read
    custom_ops: Ops | None = None
    precision: str | None = None
    cache: Path | Literal[False] = False  # for tinygrad's kernels
    code: Code = field(default_factory=Code)
    binaries: dict[str, bytes] = field(default_factory=dict)
    target: target.Target = field(default_factory=lambda: target.best())
    lock: forking.Lock = field(default_factory=forking.Lock)  # held while compiling
    _operators: Operators | None = None

    @property
    def operators(self) -> Operators:
        """A warm start never asks for them, and so imports no op."""
        if not self._operators:
            with forking.postponed():
                from .. import (
                    ops,
                    runner,  # noqa: F401
                )
                from ..compiler import lower  # noqa: F401  # it registers the ops that pack weights
            self._operators = ops.Operators(self.custom_ops)
        return self._operators

    def host_walk(self, weights: Mapping[str, np.ndarray], draws: Draws) -> Walk:
        """A walk that runs single nodes on arrays: in numpy if it can, and then without tinygrad's lock."""
        graph, operators = self.definition.graph, self.operators
        from ..runner import Walk

        return Walk(graph, operators, Weights(weights, "CPU"), draws, "CPU", cache=self.cache, on_host=True)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with forking.postponed(), self.lock, progress.compiling(), uncollected():
            yield

    def drop_unused_binaries(self) -> None:
        units = {RUNTIME}.union(*(plan.table.units for plan in self.code.plans()))
        for key in set(self.binaries) - {native.key(unit, self.target) for unit in units}:
            del self.binaries[key]
