"""The `onnxops` logger."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import forking

if TYPE_CHECKING:
    from logging import Logger


def logger() -> Logger:
    """Ask for it only when there is something to say: importing `logging` would slow a warm start."""
    with forking.postponed():
        import logging
    return logging.getLogger("onnxops")
