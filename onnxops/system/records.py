"""Dataclasses that are quick to define and to make, for the modules that a first call imports."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, dataclass_transform

_T = TypeVar("_T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(*, eq: bool = True, kw_only: bool = False) -> Callable[[type[_T]], type[_T]]:
    """As `dataclass(frozen=True)`, but only the type checker refuses an assignment.

    A dataclass compiles each of its methods when it is defined, and a frozen one is three times as slow to make.
    """

    def define(cls: type[_T]) -> type[_T]:
        cls.__repr__ = _describe  # type: ignore[assignment, method-assign]
        return dataclasses.dataclass(cls, repr=False, eq=eq, unsafe_hash=eq, kw_only=kw_only)  # type: ignore[call-overload, no-any-return]

    return define


def _describe(self: Any) -> str:
    shown = (f"{field.name}={getattr(self, field.name)!r}" for field in dataclasses.fields(self) if field.repr)
    return f"{type(self).__name__}({', '.join(shown)})"
