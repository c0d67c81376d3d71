"""The compiler as the runtime sees it. A warm start and a saved file call none of this, so they import no op."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ..arguments.options import Ops
from ..runtime.plan import Plan, Program
from ..runtime.target import Target
from ..runtime.units import Unit
from ..system.imports import importing

if TYPE_CHECKING:
    from ..registry import Operators


def operators(custom: Ops | None) -> Operators:
    with importing():
        from ..ops import Operators
        from . import lower  # noqa: F401  # it registers the ops that pack weights
    return Operators(custom)


def make_program(*args: Any) -> Program:
    with importing():
        from . import compile
    return compile.make_program(*args)


def make_plan(*args: Any) -> Plan:
    with importing():
        from . import compile
    return compile.make_plan(*args)


def build(unit: Unit, target: Target) -> bytes:
    with importing():
        from . import build
    return build.build(unit, target)
