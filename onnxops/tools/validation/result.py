"""What `validate` finds and returns."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError
from .comparison import Difference, Tolerance
from .pieces import Piece, Values


@dataclass(frozen=True)
class Case:
    """A piece that fails, and what it should give."""

    piece: Piece
    expected: Values
    tolerance: Tolerance


@dataclass(frozen=True)
class Finding:
    """Why a model fails."""

    kind: str
    reason: str
    nodes: tuple[str, ...] = ()
    case: Case | None = None


@dataclass(frozen=True)
class Check:
    """One output, for one data set."""

    data: str
    output: str
    oracle: str
    difference: Difference


@dataclass(frozen=True)
class Layer:
    """A value of the model, and how far it is from the reference's. Errors are relative, in the L2 norm."""

    name: str
    node: str
    op: str
    reference: str
    error: float
    local_error: float  # what is left when its inputs are the reference's
    jump: bool = False  # whether most of the outputs' error enters here


@dataclass(frozen=True)
class Validation:
    ok: bool
    kind: str | None = None  # docs/cli.md lists them
    reason: str = ""
    nodes: tuple[str, ...] = ()  # more than one for a fused kernel or a function
    checks: tuple[Check, ...] = field(default=(), repr=False)
    notes: tuple[str, ...] = field(default=(), repr=False)
    layers: tuple[Layer, ...] = field(default=(), repr=False)
    _save: Callable[[Path], None] | None = field(default=None, repr=False)

    @property
    def node(self) -> str | None:
        """The name of the node at fault or, where it has none, that of its first output."""
        return self.nodes[0] if self.nodes else None

    @property
    def can_save(self) -> bool:
        return self._save is not None

    def __bool__(self) -> bool:
        return self.ok

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes the faulty nodes, with the oracle's inputs and outputs for them, as a test folder."""
        if not self._save:
            raise InputError("there is nothing to save: no node was found wrong against an oracle")
        self._save(Path(folder))
