"""Spreads slow steps that let go of the interpreter, such as compiling and packing, over the cores."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

from . import limits, progress

_T = TypeVar("_T")
_R = TypeVar("_R")


def map_all(function: Callable[[_T], _R], items: Sequence[_T]) -> list[_R]:
    with ExitStack() as stack:
        try:
            from concurrent.futures import ThreadPoolExecutor

            pool = ThreadPoolExecutor(limits.cpu_count())
            stack.callback(pool.shutdown, cancel_futures=True)
            results = pool.map(function, items)
        except RuntimeError:  # no pool starts once the main thread has ended, though a server's threads go on
            results = (function(item) for item in items)
        return list(progress.track(results, len(items)))
