"""The way to tinygrad for modules that a warm start imports."""

import functools
from types import ModuleType

from ..system.allocation import uncollected
from ..system.imports import importing


@functools.cache
def tiny() -> ModuleType:
    with importing(), uncollected():
        from . import tiny as module
    return module
