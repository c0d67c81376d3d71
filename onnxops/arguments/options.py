"""Checks the arguments of `load` and of a call, and reads the environment."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..system import limits, processor
from ..system.records import record
from ..system.source import cache_root
from ..tensors.on_demand import tiny

Ops = Mapping[str, Callable[..., Any]]
PRECISIONS = (None, "float16", "bfloat16", "float32", "int8")


@record()
class Options:
    """What the user asked for. Defaults are left open, so that they are chosen afresh where a pickle is loaded."""

    device: str | None = None
    threads: int | None = None
    jit: bool = True
    precision: str | None = None
    ops: Ops | None = None
    cache: Any = None
    seed: int | None = None
    in_memory: bool = False  # the model came as bytes, a file object, a ModelProto or a pickle
    unpad: str | None = None

    def __post_init__(self) -> None:
        threads, precision, cache = self.threads, self.precision, self.cache
        _require(threads is None or _is_whole(threads) and threads > 0, "threads", threads, "a whole number from 1 up")
        _require(isinstance(self.jit, int | np.bool_) and self.jit in (0, 1), "jit", self.jit, "True or False")
        is_known = isinstance(precision, str | None) and precision in PRECISIONS
        _require(is_known, "precision", precision, "None, 'float16', 'bfloat16', 'float32' or 'int8'")
        _require(isinstance(self.ops, Mapping | None), "ops", self.ops, "a mapping of names to functions")
        for key, function in (self.ops or {}).items():
            if not isinstance(key, str) or not callable(function):
                raise InputError(f"ops maps 'Name' or 'domain:Name' to a function, got {key!r}: {function!r}")
        is_choice = isinstance(cache, bool | str | os.PathLike | None) and "\0" not in str(cache)
        _require(is_choice, "cache", cache, "a folder, True or False")
        _require(self.seed is None or _is_whole(self.seed), "seed", self.seed, "a whole number")
        _require(isinstance(self.unpad, str | None), "unpad", self.unpad, "the name of an input")

    def choose_device(self) -> str:
        """tinygrad is not imported just to learn that it is the CPU."""
        untouched = "tinygrad" not in sys.modules and os.environ.get("DEV", "") in ("", "CPU")
        if self.device in ("CPU", "cpu") or self.device is None and untouched:
            return "CPU"
        device = tiny().default_device() if self.device is None else self.device
        if device == "CPU":
            return device
        with tiny().session(self.choose_cache()):  # opening a device may compile kernels
            return tiny().check_device(device)

    def choose_cache(self) -> Path | None:
        """A model that was given in memory may be a secret, so it has no cache unless `cache` asks for one."""
        return None if self.in_memory and self.cache is None else cache_root(self.cache)

    def choose_threads(self) -> int:
        return min(int(self.threads or processor.default_threads()), 1024)


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _require(holds: Any, name: str, value: Any, expected: str) -> None:
    if not holds:
        raise InputError(f"{name} must be {expected}, got {value!r}")


def output_names(outputs: Any) -> tuple[str, ...]:
    names = [outputs] if isinstance(outputs, str) or not isinstance(outputs, Iterable) else list(outputs)
    _require(all(isinstance(name, str) for name in names), "outputs", outputs, "a list of names")
    return tuple(dict.fromkeys(names))


def check_watch(watch: object) -> None:
    _require(watch is None or callable(watch), "watch", watch, "a function that takes a step")


def debug_level(debug: Any) -> int:
    _require(isinstance(debug, int | np.integer | None) and (debug or 0) >= 0, "debug", debug, "a level from 0 to 4")
    return int(debug or limits.setting("DEBUGONNX") or 0)


_DEBUG, _LIMIT = (os.environ.encodekey(name) for name in ("DEBUGONNX", "ONNXLIMIT"))


def may_debug() -> bool:
    """Whether either variable is set. Two lookups in `os.environ` itself would cost a third of a small model's call."""
    variables = getattr(os.environ, "_data", None)
    return variables is None or _DEBUG in variables or _LIMIT in variables
